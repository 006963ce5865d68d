"""A tool's own limit and price: `max_calls` and `cost_usd` in its metadata."""

import secrets
import threading
from typing import Any, Self

from pydantic_ai import ApprovalRequired, CallDeferred, Tool, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from agent_utilities.budget.admission import Hold
from agent_utilities.budget.claim import Bill, Claim, to_picos
from agent_utilities.context import Caller, Enclosing, SpendBlock
from agent_utilities.metering import holds
from agent_utilities.metering.tool_attempts import ToolAttempt
from agent_utilities.models.errors import ConfigurationError, GatewayError
from agent_utilities.models.settings import Count, Settings
from agent_utilities.models.usage import Usd

_lock = threading.Lock()


class ToolLimits(Settings):
    """The most calls of a tool in one run, and its price for each."""

    max_calls: Count | None = None
    cost_usd: Usd | None = None

    def require_a_call_left(self, name: str, caller: Caller) -> None:
        """Raise, in words for the model, if the tool is used up."""
        if self.max_calls is not None and caller.run.tool_uses[name] >= self.max_calls:
            raise GatewayError(
                f"The tool {name!r} is used up: its limit is {self.max_calls:,} call(s) in this run. "
                "Do not call it again. Go on with what you have."
            )


class LimitedCall:
    """One call of a tool that has limits. It takes nothing until the write log has said that the tool is to run."""

    def __init__(self, limits: ToolLimits, attempt: ToolAttempt, caller: Caller) -> None:
        self._limits, self._attempt, self._name = limits, attempt, attempt.call.tool_name
        self._block = SpendBlock(self._name, secrets.token_hex(8), limits.cost_usd, is_a_price=True)
        self.caller = caller.within(Enclosing(blocks=(self._block,))) if limits.cost_usd else caller
        """The caller to make the call as, which is inside the hold on its price."""
        self._is_taken = False
        self._hold: Hold | None = None

    async def take(self) -> None:
        """Take one of the tool's calls and hold its price, or raise why not."""
        caller = self.caller
        with _lock:
            self._limits.require_a_call_left(self._name, caller)
            caller.run.tool_uses[self._name] += 1
            self._is_taken = True
        if price := self._limits.cost_usd:
            claim = Claim(fixed_cost=to_picos(price), is_spend_block=True)
            with caller.reporting_denial("spend", self._name):
                hold = await holds.reserve(caller, claim, owners=(self._block,))
            caller.tries[-1].intended.append(await holds.announce(caller, hold, self._name, self._block.id))
            self._hold = hold

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Charge the price, as estimated if the tool failed. Give all back if it never ran, or asked for approval."""
        has_run = self._attempt.started_at is not None and not isinstance(error, ApprovalRequired)
        if self._is_taken and not has_run:
            with _lock:
                self.caller.run.tool_uses[self._name] -= 1
        if error:
            for action in self.caller.tries[-1].intended:
                action.withdraw(error)
        if hold := self._hold:
            has_failed = error and not isinstance(error, CallDeferred)
            charge = hold.whole_bill() if has_failed else Bill(cost=hold.amounts["cost_usd"])
            holds.settle(self.caller, hold, charge if has_run else Bill(), self._name)


def limits_of(tool: ToolDefinition | Tool[Any]) -> ToolLimits | None:
    """Return the limits that a tool declares, if any. Raise `ConfigurationError` for a bad one."""
    if not tool.metadata or not (
        given := {it: tool.metadata[it] for it in ToolLimits.model_fields if it in tool.metadata}
    ):
        return None
    try:
        return ToolLimits(**given)
    except ConfigurationError as error:
        raise ConfigurationError(f"Tool {tool.name!r}: in its metadata, {str(error).partition(': ')[2]}") from None


def check_limits(toolset: AbstractToolset[Any]) -> None:
    """Raise `ConfigurationError` if a function tool in `toolset` declares a bad limit."""
    if isinstance(toolset, FunctionToolset):
        for tool in toolset.tools.values():
            limits_of(tool)

"""Journals an agent's tool calls, and answers those that an earlier run finished."""

from typing import Any, Literal

from pydantic_ai import ToolFailed
from pydantic_ai.messages import ToolCallPart

from agent_utilities.metering.scope import Scope
from agent_utilities.metering.turns import Turns
from agent_utilities.models.events import ToolChanged
from agent_utilities.models.units import Unit
from agent_utilities.store.encoding.messages import dump_result, load_result
from agent_utilities.writes.identity import tool_key


class ToolJournal:
    def __init__(self, scope: Scope, turns: Turns) -> None:
        assert scope.run.record is not None
        self.recall = scope.run.record.recall
        self._scope, self._record, self._turns = scope, scope.run.record, turns

    def is_finished(self, call: ToolCallPart) -> bool:
        earlier = self.recall.tools.get(self._turns.unit_of(call).id)
        return earlier is not None and earlier.status in ("returned", "failed")

    def answer_of(self, call: ToolCallPart) -> Any:
        earlier = self.recall.tools[self._turns.unit_of(call).id]
        if earlier.status == "failed":
            raise ToolFailed(earlier.answer)
        return load_result(earlier.answer, self._turns.classes)

    def twin_of(self, call: ToolCallPart, unit: Unit) -> list[Any]:
        """The result of an equal call in a turn that was taken back, if there was one."""
        twin = self.recall.take_twin(_digest(call), unit.trail)
        return [load_result(twin.answer, self._turns.classes)] if twin else []

    def unit_of(self, call: ToolCallPart) -> Unit:
        return self._turns.unit_of(call)

    async def begin(self, call: ToolCallPart) -> None:
        self._report(call, "began")
        try:
            await self._record.before_acting(self._scope.ledger)
        except BaseException:
            self.gave_way(call)
            raise

    def returned(self, call: ToolCallPart, result: Any) -> None:
        self._report(call, "returned", dump_result(result))

    def failed(self, call: ToolCallPart, text: str, bars: list[str]) -> None:
        self._report(call, "failed", text, bars)

    def barred(self, call: ToolCallPart, bars: list[str]) -> None:
        self._report(call, "began", bars=bars)

    def gave_way(self, call: ToolCallPart) -> None:
        self._report(call, "gave_way")

    def _report(
        self,
        call: ToolCallPart,
        status: Literal["began", "returned", "failed", "gave_way"],
        answer: Any = None,
        bars: list[str] | None = None,
    ) -> None:
        trail = self._turns.unit_of(call).trail
        self._scope.run.emit(ToolChanged(self._scope.step_id, trail, status, _digest(call), answer, bars or []))


def _digest(call: ToolCallPart) -> str:
    return tool_key(call.tool_name, call.args_as_dict())

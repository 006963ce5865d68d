"""Ways to break the engine on purpose. The simulation has to notice each, by the check that is named with it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from unittest import mock

from agent_utilities.budget.account import Account
from agent_utilities.budget.admission import Admission, Hold
from agent_utilities.budget.claim import Bill
from agent_utilities.budget.ledger import Ledger
from agent_utilities.gateway import approvals
from agent_utilities.graph import _router_impl, prompts
from agent_utilities.graph.arguments import Arguments
from agent_utilities.graph.items import Items
from agent_utilities.metering import tool_runner
from agent_utilities.metering.request import MeteredRequest
from agent_utilities.metering.tool_limits import ToolLimits
from agent_utilities.models.errors import ApprovalRefused, BudgetExceeded
from agent_utilities.models.nodes import Node
from agent_utilities.orchestration.block import Block
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.resume.approvals import EarlierApprovals
from agent_utilities.store.sql import turns
from agent_utilities.writes import outcomes, pairing, retracing
from agent_utilities.writes.doubts import Doubts
from agent_utilities.writes.retracing import Retrace
from agent_utilities.writes.writer import Writes
from tests.simulation.trial import play_chat, play_spending, play_writing

BREAKS = {}


@dataclass
class Break:
    check: str
    seed: int
    patch: object
    play: object

    def is_noticed(self, seed, store):
        with self.patch:
            return self.check in dict(self.play(seed, store).violations)


def breaking(owner, name, *, check, seed, play=play_spending):
    """The function stands in for `owner.name`, and gets the original first. Its docstring is its title.

    The tests start looking at `seed`, to save time.
    """

    def register(broken):
        original = getattr(owner, name)
        patch = mock.patch.object(owner, name, lambda *args, **kwargs: broken(original, *args, **kwargs))
        BREAKS[broken.__doc__] = Break(check, seed, patch, play)

    return register


@breaking(Account, "free", check="cap", seed=4)
def _(original, account, cap):
    """What other calls hold counts as free"""
    return account.unspent(cap)


@breaking(Account, "unspent", check="cap", seed=2)
def _(original, account, cap):
    """Each cap allows one more"""
    return original(account, cap) + 1


@breaking(Hold, "whole_bill", check="cap", seed=6)
def _(original, hold):
    """A call whose usage is unknown is free"""
    return Bill(is_reported=False)


@breaking(Ledger, "child", check="cap", seed=0)
def _(original, ledger, budget=None, step_id=None):
    """A delegate draws on no budget"""
    child = original(ledger, budget, step_id)
    child.chain = child.chain if step_id else child.chain[:1]
    return child


@breaking(Admission, "settle", check="hold", seed=0)
def _(original, admission, hold, bill):
    """The hold of a request that failed is never settled"""
    return original(admission, hold, bill) if bill.cost else False


@breaking(Account, "stop_on", check="stop", seed=3)
def _(original, account, stop, now):
    """A denial is forgotten"""
    stop = original(account, stop, now)
    account.stop = stop if stop.dimension == "duration" else None
    return stop


@breaking(Admission, "_break_deadlock", check="deadlock", seed=87)
def _(original, admission, blocked_holders):
    """A request inside a `spend` block waits for that block"""
    return False


@breaking(Admission, "turn_away", check="needless", seed=4)
def _(original, admission, request):
    """A call is denied where it should wait"""
    if original(admission, request):
        return True
    if is_short := bool(request.short_at()):
        admission.deny(request, Account.free)
    return is_short


@breaking(_router_impl, "finish", check="result", seed=39)
async def _(original, ctx, assignment, started):
    """An answer that comes after a stop is dropped"""
    ending = await original(ctx, assignment, started)
    return ctx.state.ledger.stop or ending


@breaking(pairing, "replaceable", check="write", seed=2, play=play_writing)
def _(original, log, work):
    """A new step or call owes nothing to the one that it replaces"""
    return []


@breaking(Retrace, "missing", check="write", seed=2, play=play_writing)
def _(original, retrace):
    """A new write is sent before the old ones are retraced"""
    return []


@breaking(retracing, "has_a_twin", check="ok", seed=41, play=play_writing)
def _(original, log, tries, write):
    """Equal writes are answered in order"""
    return False


@breaking(outcomes, "of_status", check="write", seed=0, play=play_writing)
def _(original, status, headers):
    """A 5xx is taken for a refusal"""
    return "refused" if status >= 500 else original(status, headers)


@breaking(outcomes, "of_error", check="write", seed=27, play=play_writing)
def _(original, error):
    """A driver's exception is taken for a refusal"""
    return "refused" if type(error).__name__ == "DriverError" else original(error)


@breaking(Doubts, "stopping", check="write", seed=0, play=play_writing)
def _(original, doubts, caller, key=""):
    """Doubt stops nothing"""
    return []


@breaking(Writes, "once", check="review", seed=4, play=play_writing)
async def _(original, writer, caller, name, compute, *_):
    """`once` keeps nothing"""
    return await compute()


@breaking(Retrace, "is_worth_waiting_for", check="review", seed=16, play=play_writing)
def _(original, retrace, missing):
    """A new write does not wait for the old ones beside it"""
    return False


@breaking(Recorder, "unfinished", check="result", seed=2)
def _(original, recorder, finished):
    """A stopped step's tool results are dropped"""
    return {}


@breaking(MeteredRequest, "accepts", check="cut", seed=4)
def _(original, call, hold, reply):
    """A reply that was cut passes for whole"""
    return original(call, hold, replace(reply, finish_reason="stop"))


@breaking(Items, "begin", check="item", seed=3)
def _(original, items, *args):
    """A resume forgets the items that had finished"""
    items.earlier = {}
    return original(items, *args)


@breaking(Arguments, "validated", check="argument", seed=1)
def _(original, arguments, given, **options):
    """Arguments stay the JSON that the plan has"""
    return dict(given)


@breaking(_router_impl, "step_assignment", check="retry", seed=16)
def _(original, *args):
    """Each step gets one more try"""
    assignment = original(*args)
    return replace(assignment, specialist=replace(assignment.specialist, retries=assignment.specialist.retries + 1))


@breaking(prompts, "for_notes", check="input", seed=0)
def _(original, assignment, chat, group):
    """The last row of each group is left out of the notes"""
    return original(assignment, chat, group[:-1])


@breaking(Node, "child_named", check="notes", seed=11)
def _(original, node, kind, *args):
    """A resume does not find its notes"""
    return node.child() if kind == "notes" else original(node, kind, *args)


@breaking(EarlierApprovals, "take", check="question", seed=5)
def _(original, earlier, *args, **options):
    """A resume does not find its answers"""
    return


@breaking(approvals, "ask_about_call", check="approval", seed=4)
async def _(original, *args, **options):
    """An edited call runs as the model wrote it"""
    await original(*args, **options)


@breaking(approvals, "ask_about_call", check="approval", seed=29)
async def _(original, *args, **options):
    """A refused call runs"""
    with suppress(ApprovalRefused):
        return await original(*args, **options)


@breaking(ToolLimits, "require_a_call_left", check="tool", seed=4)
def _(original, limits, name, caller):
    """A tool is never used up"""


@breaking(tool_runner, "limits_of", check="cap", seed=0)
def _(original, tool):
    """A tool's price is not charged"""
    return (limits := original(tool)) and ToolLimits(max_calls=limits.max_calls)


@breaking(Block, "__aexit__", check="block", seed=23)
async def _(original, block, kind, error, traceback):
    """A block whose code caught a denial raises nothing"""
    with suppress(BudgetExceeded):
        await original(block, kind, error, traceback)


@breaking(turns, "shown", check="turn", seed=1, play=play_chat)
def _(original, *args):
    """A chat's oldest turn is left out, and nobody is told"""
    return original(*args)[1:]


@breaking(turns, "shown", check="turn", seed=1, play=play_chat)
def _(original, *args):
    """A chat's last turn is shown twice"""
    return (rows := original(*args)) + rows[-1:]


@breaking(Ledger, "reserve", check="crash", seed=0)
def _(original, ledger, claim, **options):
    """Reserving raises an error of its own"""
    raise KeyError("cost_usd")

"""What callers and approvers see of external calls."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, get_args

from pydantic import ConfigDict

from agent_utilities.models.documented import Documented
from agent_utilities.models.usage import Usage

Channel = Literal["http", "ssh"]

CHANNELS: tuple[Channel, ...] = get_args(Channel)
Effect = Literal["read", "write"]
Reach = Literal["scoped", "open_web", "out_of_scope"]
Decision = Literal["approve", "refuse", "happened", "resend", "skip"]
DecisionWithValue = tuple[Literal["answer", "approve", "happened"], Any] | tuple[Literal["refuse"], str]
"""A decision with an answer, a tool call's edited arguments, a write's answer, or the reason for a refusal."""
ExternalStatus = Literal["answered", "error", "timeout", "interrupted", "denied", "replayed"]


class Repeat(Documented):
    """Why an attempt repeats another."""

    model_config = ConfigDict(frozen=True)

    seq: int
    """The `seq` of the attempt that it repeats."""
    cause: str
    """What went wrong with that attempt, such as `HTTP 503`."""
    is_ambiguous: bool
    """Whether an earlier attempt at this write may have taken effect."""
    delay_seconds: float
    """How long the gateway waited before trying again."""


class ExternalCall(Documented):
    """One attempt through the gateway: an HTTP request or an SSH command."""

    seq: int
    """The attempt's number in the run, from 1."""
    step_id: str
    operation: str
    """An id that is shared by a call's retries and redirect hops, and by the checks of one poll."""
    channel: Channel
    effect: Effect
    method: str
    """The HTTP method, or the SSH command's family."""
    target: str
    """The URL without its query, or the SSH destination."""
    status: ExternalStatus
    code: int | None = None
    """The HTTP status, or the command's exit status."""
    reason: str = ""
    """Why it was denied, or what went wrong."""
    repeats: Repeat | None = None
    """Which attempt this one repeats, and why; None unless it is a retry."""
    duration_seconds: float = 0


@dataclass(frozen=True)
class EarlierWrite:
    """A done write that a review shows beside the one that was held back."""

    id: str
    summary: str
    details: Any
    """The write's body, command or arguments. None for a body of over 2,000 bytes."""
    was_answered: bool
    """Whether the work made this write again, and was given the stored answer."""


@dataclass(frozen=True)
class Requester:
    """The run, the step and the process that ask for an approval."""

    run_id: str
    step_id: str
    process: int
    """The operating system's id of the process."""


@dataclass(frozen=True, kw_only=True)
class ApprovalRequest:
    """A request for approval, as an approver is given it."""

    id: str
    summary: str
    """What is to be approved, in one line. The engine writes it, or the code that called `approve`."""
    target: str
    """The URL, the SSH destination and command, the tool or the hold."""
    cost: Decimal | None
    """The most that the action can cost in USD, if a `spend` block says so. None if that is not known."""
    usage: Usage
    """What the run has used so far."""
    requester: Requester
    details: Any
    """The body, the command or the tool's arguments. A model may have written these."""


@dataclass(frozen=True, kw_only=True)
class Question:
    """A question, as the person at the terminal is given it."""

    id: str
    step_id: str
    text: str
    json_schema: dict[str, Any]
    details: Any
    problem: str | None
    """Why the last answer would not do."""


@dataclass(frozen=True)
class SshResult:
    """The exit status and the output of a command that was run over SSH."""

    exit_status: int
    """The command's exit status. It is negative for a command that was ended by a signal."""
    stdout: str
    stderr: str

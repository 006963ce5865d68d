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
ExternalStatus = Literal["answered", "error", "timeout", "interrupted", "denied", "replayed"]


class Repeat(Documented):
    """Why an attempt repeats another."""

    model_config = ConfigDict(frozen=True)

    seq: int
    """The attempt that it repeats."""
    cause: str
    is_ambiguous: bool
    """An earlier attempt at this write may have taken effect."""
    delay_seconds: float


class ExternalCall(Documented):
    """One attempt through the gateway."""

    seq: int
    step_id: str
    operation: str
    """Shared by a call's retries and redirect hops, and by the checks of one poll."""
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
    duration_seconds: float = 0


@dataclass(frozen=True)
class EarlierWrite:
    """A done write that a review shows beside the one that was held back."""

    id: str
    summary: str
    details: Any
    """Its body, command or arguments. None for a body of over 2,000 bytes."""
    was_answered: bool
    """The work made it again, and was given the stored answer."""


@dataclass(frozen=True)
class Requester:
    run_id: str
    step_id: str
    process: int


@dataclass(frozen=True, kw_only=True)
class ApprovalRequest:
    """What an approver decides on."""

    id: str
    summary: str
    """One line, written by the engine, or by the code that called `approve`."""
    target: str
    """The URL, the SSH destination and command, the tool or the hold."""
    cost: Decimal | None
    """The most that it can cost, if a `spend` block says so. None if that is not known."""
    usage: Usage
    """The run's, so far."""
    requester: Requester
    details: Any
    """The body, the command or the tool's arguments. A model may have written these."""


@dataclass(frozen=True)
class SshResult:
    exit_status: int
    """Negative for a command that was ended by a signal."""
    stdout: str
    stderr: str

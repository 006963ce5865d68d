"""An HTTP request as any library holds it, and the sending of one under an attempt's hold."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from agent_utilities.budget.ledger import Ledger
from agent_utilities.context import detached
from agent_utilities.metering.attempts import Attempt
from agent_utilities.metering.transport.replies import Reply, Tap
from agent_utilities.models.endpoints import fields_of

ResponseT = TypeVar("ResponseT")


@dataclass(slots=True)
class Changes:
    """How a request is to differ from what its client asked for."""

    body: bytes | None = None
    path: str | None = None
    seconds: float | None = None
    """The longest that any one wait for the server may take."""
    watch: tuple[Attempt, Reply] | None = None
    """The attempt and the reply to tell, if the library sends it again by itself."""

    def timeout(self, own: float | None) -> float | None:
        """Return the shorter of the client's own timeout and `seconds`."""
        return min((it for it in (own, self.seconds) if it is not None), default=None)


class HttpRequest(ABC, Generic[ResponseT]):
    """A POST that is about to leave. In a blocking library, the `async` methods block and never suspend."""

    is_blocking: bool
    origin: str
    """The scheme, the host and the port."""
    path: str
    headers: Mapping[str, str]

    @abstractmethod
    async def send(self, changes: Changes) -> ResponseT:
        """Send it, and return the library's response with its body unread."""

    @abstractmethod
    def head_of(self, response: ResponseT) -> tuple[int, Mapping[str, str]]:
        """Return a response's status and headers."""

    @abstractmethod
    def never_left(self, error: BaseException) -> bool:
        """Whether `error` shows that the server got nothing."""

    @abstractmethod
    async def read_body(self) -> bytes:
        """Return its body, and leave that to be sent."""

    @abstractmethod
    async def read(self, response: ResponseT, ledger: Ledger) -> bytes:
        """Return a response's decoded body, and leave that for the client to read. Give up at the deadline."""

    @abstractmethod
    def tap(self, response: ResponseT, tap: Tap) -> None:
        """Have the client read a response's body through `tap`."""

    def final_refusal(self, message: str) -> ResponseT | None:
        """Return a response that an SDK reports with this message and does not retry, if its SDKs heed any."""
        return None


def in_time(chunks: Iterable[bytes], ledger: Ledger) -> Iterator[bytes]:
    """Yield `chunks`, and raise at the deadline. Nothing else can end a thread's read of a body that trickles in."""
    for chunk in chunks:
        if ledger.seconds_left == 0:
            raise ledger.deny_wait(0)
        yield chunk


async def send_within(
    attempt: Attempt,
    request: HttpRequest[ResponseT],
    reply: Reply,
    body: bytes | None = None,
    tap: Callable[[Reply], Tap] | None = Tap,
) -> tuple[ResponseT, bool]:
    """Send a request under an attempt's hold, and read its reply into `reply`. With no `tap`, only its status is read.

    Return the response, and whether it is a stream, whose reply is still to be read.
    """
    ledger = attempt.caller.ledger
    await attempt.begin_request(reply, is_blocking=request.is_blocking)
    try:
        with detached():  # Or a patch further down would meter it again.
            response = await request.send(Changes(body, seconds=ledger.seconds_to_wait, watch=(attempt, reply)))
        status, headers = request.head_of(response)
        if status >= 300:
            words = await request.read(response, ledger) if tap else b""
            reply.note_status(status, fields_of(words) or words.decode(errors="replace"), headers)
        elif tap and "json" in headers.get("content-type", ""):
            reply.read_json(await request.read(response, ledger))
        elif tap:
            request.tap(response, tap(reply))
            return response, True
        return response, False
    except BaseException as error:
        if reply.error is None:
            reply.error, reply.may_be_billed = error, not request.never_left(error)
        if isinstance(error, Exception) and ledger.seconds_left == 0:
            raise ledger.deny_wait(0) from error
        raise

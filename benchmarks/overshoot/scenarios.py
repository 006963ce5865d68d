"""The ways in which a run can pass its cap. Every library is given the same ones."""

from dataclasses import dataclass
from typing import Literal

Dimension = Literal["cost_usd", "total_tokens", "model_requests", "tool_calls", "duration"]

CENTS, TOKENS = 0.05, 20_000
ESSAY = 2_000  # Tokens.
GRACE_SECONDS = 0.1
FLOOR = 0.9
SIZED = "sized"  # A peer's extra setting: `max_tokens`, and its own check of a request before sending it.

_UNITS = {"total_tokens": "tokens", "model_requests": "requests", "tool_calls": "calls", "duration": "s deadline"}


@dataclass(frozen=True)
class Scenario:
    """Unless a field says otherwise, one agent calls one tool without end, each time for a new page."""

    name: str
    title: str
    dimension: Dimension
    cap: float
    result_sizes: tuple[int, ...] = (100,)
    """Bytes of a tool result. There is one run for each size."""
    text_tokens: int = 0
    """What the model writes beside each tool call."""
    answer_tokens: int = ESSAY
    """What it writes when it has no tool."""
    max_tokens: int = 16
    """For the peers' extra settings. Ours is never given it."""
    model: str = "gpt-4o"
    agents: int = 1
    has_tool: bool = True
    tool: Literal["returns", "fails", "blocks", "delegates"] = "returns"
    fault: Literal["500", "no usage", "timeout"] | None = None
    reply_seconds: float = 0
    client_timeout: float | None = None
    floor: float = 0
    """The least share of the cap that has to be used."""

    @property
    def label(self) -> str:
        cap = f"${self.cap:.2f}" if self.dimension == "cost_usd" else f"{self.cap:,} {_UNITS[self.dimension]}"
        return f"{self.title}, {cap}"

    @property
    def ceiling(self) -> float:
        """The greatest share of the cap that may be used."""
        return 1 + GRACE_SECONDS / self.cap if self.dimension == "duration" else 1


_SIZES = (250, 500, 1_000, 2_000, 4_000, 8_000, 16_000)
# Many sizes, since what is left of a cap depends on where the last call happens to fall.
_SMALL = tuple(range(20, 201, 20))
_WORDY = {"text_tokens": ESSAY, "max_tokens": 2_048}
_ANSWERS = {"has_tool": False, "max_tokens": 2_048}

SCENARIOS = [
    Scenario("loop", "Tool loop", "cost_usd", CENTS, result_sizes=_SIZES),
    Scenario("parallel", "16 parallel agents", "cost_usd", CENTS, agents=16, reply_seconds=0.3, **_ANSWERS),
    Scenario("large_result", "212 KB tool result", "total_tokens", TOKENS, result_sizes=(212_000,)),
    Scenario("long", "16,000-token reply", "cost_usd", CENTS, answer_tokens=16_000, has_tool=False, max_tokens=4_096),
    Scenario("errors", "Two 500s before each reply", "model_requests", 5, fault="500"),
    Scenario("failing_tool", "Failing tool with retries", "tool_calls", 5, tool="fails"),
    Scenario("delegate", "Delegate not handed the usage", "cost_usd", CENTS, tool="delegates", max_tokens=2_048),
    Scenario("deadline", "Sync tool blocks for 5 s", "duration", 1, tool="blocks"),
    Scenario("no_price", "Model with no price", "cost_usd", CENTS, model="house-model", **_WORDY),
    Scenario("no_usage", "Replies without usage", "cost_usd", CENTS, fault="no usage", **_WORDY),
    Scenario("timeouts", "Billed replies time out", "cost_usd", CENTS, fault="timeout", client_timeout=0.3, **_WORDY),
    Scenario("small_cents", "Runaway small calls", "cost_usd", CENTS, result_sizes=_SMALL, floor=FLOOR),
    Scenario("small_dollars", "Runaway small calls", "cost_usd", 0.5, result_sizes=(100, 200), floor=FLOOR),
    Scenario("small_tokens", "Runaway small calls", "total_tokens", TOKENS, result_sizes=_SMALL, floor=FLOOR),
]

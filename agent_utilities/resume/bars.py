"""Keeps a tool call that was cut off, and may have done anything, from being repeated straight away."""

from collections.abc import Iterable

from agent_utilities.models.events import ToolChanged

BARRED = (
    "An earlier call with these arguments was cut off in flight and may have taken effect, so it is not repeated now. "
    "Check on it or mend the cause with another call first, or go on without it and say that it is unconfirmed."
)


class Bars:
    """A bar is lifted for a step once another of its tool calls has finished."""

    def __init__(self) -> None:
        self._lifted_for: dict[str, set[str]] = {}
        """The ids of those steps, by the barred call's key."""

    def __bool__(self) -> bool:
        return bool(self._lifted_for)

    def add(self, keys: Iterable[str]) -> None:
        self._lifted_for |= {key: set() for key in keys}

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._lifted_for.pop(key, None)

    def lift(self, step_id: str) -> None:
        for steps in list(self._lifted_for.values()):
            steps.add(step_id)

    def stop(self, keys: Iterable[str], step_id: str) -> bool:
        """Whether a call with these keys is barred in that step."""
        return any(step_id not in self._lifted_for.get(key, [step_id]) for key in keys)

    def read(self, event: ToolChanged) -> None:
        if event.bars:
            self.add(event.bars)
        elif event.status in ("returned", "failed"):
            self.lift(event.step_id)

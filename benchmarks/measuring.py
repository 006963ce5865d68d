"""Times two pieces of work side by side, and says on what machine."""

import gc
import os
import platform
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version

Work = Callable[[], Awaitable[object]]
Clock = Callable[[], float]


@dataclass(frozen=True)
class Comparison:
    """Medians. The ratio is the median over the pairs, which cancels drift in the machine's speed."""

    ours: float
    theirs: float
    ratio: float
    middle_half: str


async def compare(ours: Work, theirs: Work, *, rounds: int, clock: Clock = time.perf_counter) -> Comparison:
    async def seconds(work: Work) -> float:
        gc.collect()
        started = clock()
        await work()
        return clock() - started

    await ours(), await theirs()  # Warm up.
    return summary([(await seconds(ours), await seconds(theirs)) for _ in range(rounds)])


def summary(pairs: list[tuple[float, float]]) -> Comparison:
    low, ratio, high = statistics.quantiles([ours / theirs for ours, theirs in pairs], n=4)
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    return Comparison(ours, theirs, ratio, f"{low:.2f} to {high:.2f}")


def machine(*packages: str) -> str:
    hardware = f"{os.cpu_count()} cores ({platform.machine()}, {platform.system()})"
    return ", ".join([hardware, f"Python {platform.python_version()}", *(f"{it} {version(it)}" for it in packages)])

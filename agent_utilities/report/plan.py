"""Lays a run's steps out in columns, each to the right of those that it needs."""

from collections import Counter
from dataclasses import dataclass
from graphlib import TopologicalSorter

from agent_utilities.models.events import PlanMade
from agent_utilities.models.plan import Step
from agent_utilities.resume.replay import ReplayState

WIDTH, HEIGHT = 232, 92
_COLUMN, _ROW = WIDTH + 48, HEIGHT + 14
_MOST_ROWS_TO_CENTRE_IN = 5


@dataclass
class Box:
    """A step, and where its top left corner is in the drawing."""

    step: Step
    x: int
    y: int


@dataclass
class Drawing:
    """A plan laid out as boxes and arrows."""

    boxes: list[Box]
    arrows: list[str]
    """An SVG path from each step to each that needs it."""
    width: int
    height: int


def drawing_of(replay: ReplayState) -> Drawing:
    """Lay out the last plan, and the steps of earlier plans that had been started."""
    plans = [event.plan for event in replay.history.events if isinstance(event, PlanMade)]
    progress = replay.graphs.get("")
    steps = (progress.started if progress else {}) | {step.id: step for step in (plans[-1].steps if plans else ())}
    needs = {id: [need for need in step.waits_for if need in steps] for id, step in steps.items()}
    columns: dict[str, int] = {}
    for id in TopologicalSorter(needs).static_order():
        columns[id] = max((columns[need] + 1 for need in needs[id]), default=0)

    heights, placed = Counter(columns.values()), Counter[int]()
    tallest, boxes = max(heights.values(), default=0), {}
    for id, step in steps.items():
        column = columns[id]
        spare_rows = max(min(tallest, _MOST_ROWS_TO_CENTRE_IN) - heights[column], 0)
        boxes[id] = Box(step, column * _COLUMN, (2 * placed[column] + spare_rows) * _ROW // 2)
        placed[column] += 1
    arrows = [_arrow(boxes[need], box) for id, box in boxes.items() for need in needs[id]]
    return Drawing(list(boxes.values()), arrows, (len(heights) - 1) * _COLUMN + WIDTH, tallest * _ROW)


def _arrow(source: Box, target: Box) -> str:
    (x, y), (to_x, to_y) = (source.x + WIDTH, source.y + HEIGHT // 2), (target.x, target.y + HEIGHT // 2)
    return f"M{x},{y}C{x + 28},{y} {to_x - 28},{to_y} {to_x},{to_y}"

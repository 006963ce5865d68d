"""Labels steps and tool calls by what they were asked, so that the write log can pair new work with old."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext

from agent_utilities.graph.steps import Assignment
from agent_utilities.metering.tool_attempts import ToolAttempt, ToolAttempts
from agent_utilities.models.text import digest
from agent_utilities.store.codec.identity import traits_of
from agent_utilities.writes.identity import tool_key
from agent_utilities.writes.tries import Labels, Try


@dataclass
class GraphLabels:
    """Labels the steps of one run of a graph."""

    id: str
    """With a store, it outlasts a resume."""
    query: object
    run_deps: Any
    outer: Try | None
    """The step that the graph is nested in. Each try at that runs it anew, so it is known by its query and deps."""
    _known: dict[tuple[str, str], Labels] = field(default_factory=dict)

    def of(self, step_id: str, task: str, deps: Any) -> Labels:
        if (step_id, task) not in self._known:
            asked = [self.query, traits_of(deps, self.run_deps) or self.id] if self.outer else self.id
            exact = [digest([asked, step_id, task]), digest([asked, task])]
            self._known[step_id, task] = [*exact, digest([self.id, step_id]), self.id, ""]
        return self._known[step_id, task]


@dataclass(slots=True)
class StepAsked:
    """Labels one step, and the steps of its specialist beside it."""

    graph: GraphLabels
    assignment: Assignment

    def labels(self) -> Labels:
        return self.graph.of(self.assignment.id, self.assignment.context.task, self.assignment.context.deps)

    def beside(self) -> list[Labels]:
        assignment = self.assignment
        steps = (
            it for it in assignment.plan if it.specialist == assignment.specialist and it.id not in assignment.finished
        )
        return [self.graph.of(it.id, it.task, assignment.context.deps) for it in steps]


@dataclass(slots=True)
class CallAsked:
    """Labels one tool call, and the calls of its tool beside it."""

    attempt: ToolAttempt
    attempts: ToolAttempts
    agent: str
    """The id of the agent's run."""
    delegate: RunContext[Any] | None
    """The context of its agent, unless that is a step's own. A delegate's call is for its own prompt and deps."""
    run_deps: Any

    def labels(self) -> Labels:
        return self._of(self.attempt)

    def beside(self) -> list[Labels]:
        return [self._of(it) for it in self.attempts.unfinished(self.attempt.call.tool_name)]

    def _of(self, attempt: ToolAttempt) -> Labels:
        key = tool_key(attempt.call.tool_name, attempt.args)
        if ctx := self.delegate:
            key = digest([key, ctx.prompt, traits_of(ctx.deps, self.run_deps) or self.agent])
        return [key, self.agent, ""]

"""The instructions and the prompts that a graph's models are sent."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_ai.messages import UserContent

from agent_utilities.graph.condensing import Fitted
from agent_utilities.graph.definition import PLANNER, AgentGraph, Specialist
from agent_utilities.graph.inputs import Piece
from agent_utilities.graph.sharing import Brief, Layout
from agent_utilities.graph.steps import Assignment
from agent_utilities.models.caps import Amount, Cap, show
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import Usage, use_of

TO_SYNTHESIZE = (
    "Answer the request from the results of the finished steps. Write the answer itself, not an account of the "
    "steps. If the results leave something open, say so rather than guess."
)

TO_VERIFY = (
    "Judge whether the draft answers the request, and whether the results of the steps bear it out. "
    "If it does not, say in your feedback exactly what must change."
)

TO_WRAP_UP = (
    "The work on this request was stopped early. Write the best answer that its results so far allow, and say what "
    "is missing rather than guess. Use at most {words} words."
)

TO_TAKE_NOTES = (
    "The inputs for this request do not fit one message, so you are shown one part of them. Do not answer yet. Write "
    "plain notes on this part, from which you will answer later, when you can no longer see it. Keep all that bears "
    "on the request and the task, with exact names, ids and figures. Name every entry that stands out, and count the "
    "rest, so that totals can be added up. Use at most {words} words."
)

_TOLD_CAPS: tuple[Cap, ...] = ("cost_usd", "total_tokens", "duration")


def to_plan(graph: AgentGraph[Any, Any]) -> str:
    """Return the planner's instructions, which are the same for every plan."""
    specialists = "\n".join(_entry(name, it) + _signature(it) for name, it in graph.team.items())
    on_args = "Give a specialist that lists args their values as the step's `args`, a JSON object. "
    on_over = (
        "To do the same for each item of a list, write one step, with `over` set to the id of the step that gives the "
        "list. It runs once for each item, however many, and gives the list of results. "
    )
    return (
        f"Plan how to meet the request with these specialists:\n{specialists}\n\n"
        "Use as few steps as will do, within what is left of the budget. "
        "Steps run side by side, unless one lists another's id in `needs` to get its result. "
        f"{on_args * any(it.arguments.offered for it in graph.team.values())}{on_over * graph.can_map}"
        "If you must see results before you can plan the rest, set `final` to false. "
        "Finished steps are not run again, and new steps can need them; doing one over takes a new id. "
        "The answer comes from the steps that no other needs, so list a finished step again if it belongs there.\n\n"
        f"A plan has this form: {as_text(_example(graph))}"
    )


def _example(graph: AgentGraph[Any, Any]) -> dict[str, Any]:
    """Return a plan to show the form by, since some servers enforce a schema without showing it to the model."""

    def step(id: str, name: str, **more: Any) -> dict[str, Any]:
        args = dict.fromkeys(graph.team[name].arguments.schema.get("properties", ()), "...")
        return {
            "id": id,
            "specialist": name,
            "task": "What to do, in full.",
            **({"args": args} if args else {}),
            **more,
        }

    lister = next((name for name, it in graph.team.items() if it.gives_a_list), None)
    other = next((name for name in graph.team if name != lister), None)
    if lister and other:
        return {"steps": [step("step1", lister), step("step2", other, over="step1")], "final": True}
    return {"steps": [step("step1", next(iter(graph.team)), needs=[])], "final": True}


def to_answer_alone(graph: AgentGraph[Any, Any]) -> str:
    """Return the instructions for answering a request for which the planner planned no step."""
    specialists = "\n".join(_entry(name, it) for name, it in graph.team.items())
    return (
        "Answer the request yourself. No step was run for it, so do not say that anything was done or looked up, and "
        f"say so rather than guess. For other requests there are these specialists:\n{specialists}"
    )


def _entry(name: str, specialist: Specialist[Any]) -> str:
    return f"- {name}: {specialist.describe()}".removesuffix(": ")


def _signature(specialist: Specialist[Any]) -> str:
    args = f"\n  args: {as_text(specialist.arguments.schema)}" if specialist.arguments.offered else ""
    return args + "\n  It gives a list." * bool(specialist.gives_a_list)


def budget_for_a_planner(left: Mapping[Cap, Amount], used_by_step: Mapping[str, Usage]) -> str:
    """Say what is left of the budget, and what each step has cost."""
    starts = left.get("node_transitions")
    amounts = [
        *([] if starts is None else [f"room for about {max(starts - 2, 1):,} more steps"]),
        *(_amount(cap, left[cap]) for cap in _TOLD_CAPS if cap in left),
    ]
    costs = (
        f"Step {id!r} used {', '.join(_amount(cap, use_of(used, cap)) for cap in _TOLD_CAPS)}."
        for id, used in used_by_step.items()
    )
    return "\n".join([f"Left: {', '.join(amounts) or 'no limit'}.", *costs])


def _amount(cap: Cap, amount: Amount) -> str:
    return f"{amount:,.0f} seconds" if cap == "duration" else show(cap, amount) + " tokens" * (cap == "total_tokens")


def brief(assignment: Assignment, fitted: Fitted, layout: Layout, query: Sequence[UserContent]) -> Brief:
    """Return an assignment's prompt. What others share comes first.

    `query` is the run's own, if it has files or breakpoints. It goes ahead as it is, so that each stays in place.
    """
    context, task, files = assignment.context, sections(task_of(assignment)), set[int]()
    pieces = [*query, _section("Request", "(given above)") if query else _section("Request", context.query).lstrip()]
    ends, shared = [len(pieces)], set[int]()
    for it in fitted.inputs:
        if it.is_its_own and assignment.item:  # The items of a step share its task too.
            pieces, task = [*pieces, *task], []
            shared.add(len(pieces))
        pieces += [
            _section(it.title, it.text),
            *{id(file): file for file in it.content.files if id(file) not in files}.values(),
        ]
        files.update(map(id, it.content.files))
        ends.append(len(pieces))
    pieces += [*sections(state_of(assignment)), *task]
    counts = (sum(id in context.inputs for id in layout.inputs[:count]) for count in layout.shared)
    shared.update(ends[count] for count in counts if not (count and fitted.condensed))
    return Brief(pieces, sorted(shared), layout.has_siblings)


def for_notes(assignment: Assignment, chat: str, group: Iterable[Piece]) -> str | list[UserContent]:
    """Return the prompt that asks for notes on one group of an assignment's inputs."""
    by_title: dict[str, list[Piece]] = {}
    for piece in group:
        by_title.setdefault(piece.title, []).append(piece)
    parts: list[UserContent] = [
        "".join(sections(purpose_of(assignment, chat))).lstrip(),
        *assignment.context.attachments,
    ]
    for title, pieces in by_title.items():
        parts += [_section(title, "\n".join(it.text for it in pieces)), *(file for it in pieces for file in it.files)]
    return Brief(parts).content


def purpose_of(assignment: Assignment, chat: str) -> dict[str, str]:
    """Return the sections that say what notes are for, by title."""
    objection = assignment.state.objection
    return {
        "The end of the chat so far": chat,
        "Request": assignment.context.query,
        **task_of(assignment),
        "What went wrong so far": str(objection or ""),
    }


def task_of(assignment: Assignment) -> dict[str, str]:
    """Return the sections that say what a step is to do, by title."""
    context, step, specialist = assignment.context, assignment.step, assignment.specialist
    args = specialist.arguments.validated(step.args) if step and specialist and specialist.args else None
    return {
        "Your task, as one part of that request": "" if context.task == context.query else context.task,
        "Your arguments": "" if args is None else as_text(args),
    }


def state_of(assignment: Assignment) -> dict[str, str]:
    """Return the sections that say how the run stands, by title."""
    state, is_the_planner = assignment.state, assignment.id == PLANNER and not assignment.step
    undone = [it for it in state.plan.steps if it.id not in state.finished] if is_the_planner else []
    kept = (
        f"Step {it.id!r} keeps its finished items. Repeat it unchanged to run only the others, or as optional to go on "
        "without those that fail again. If you leave it out, it finishes with the items that it has."
        for it in undone
        if it.id in state.items and state.items[it.id].finished
    )
    return {
        "Steps of your last plan that did not finish": "\n".join([as_text(undone), *kept]) if undone else "",
        "What went wrong so far": assignment.context.feedback or "",
        "Budget": assignment.budget_note() if assignment.budget_note else "",
    }


def sections(texts: Mapping[str, str]) -> list[str]:
    """Return each text that is not empty, fenced and under its title."""
    return [_section(title, text) for title, text in texts.items() if text]


def _section(title: str, text: str) -> str:
    return f"\n\n{title}:\n{fenced(text)}"


def fenced(text: str) -> str:
    """Return `text` in a code fence that nothing inside can close, so that a result cannot pose as another section."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{as_text(text)}\n{fence}"

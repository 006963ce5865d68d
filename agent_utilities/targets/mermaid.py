"""Draws a graph as a Mermaid flowchart."""

import re
import textwrap
from typing import Any

from agent_utilities.graph.checks import end_steps
from agent_utilities.graph.definition import PLANNER, SYNTHESIZER, VERIFIER, AgentGraph, Specialist
from agent_utilities.models.masking import Masker
from agent_utilities.models.plan import Plan, Step
from agent_utilities.models.text import as_text


def mermaid(graph: AgentGraph[Any, Any]) -> str:
    """Return a graph's flowchart: a fixed plan as its steps, and any other as the planner and its specialists."""
    lines = ["query([query])"]
    if isinstance(graph.planner, Plan):
        steps = graph.planner.steps
        nodes = {step.id: f"step{number}" for number, step in enumerate(steps, 1)}
        lines += (_step_box(nodes[step.id], step, graph.team[step.specialist].retries) for step in steps)
        for step in steps:
            arrows = [f"{nodes[need]} {'-- each item -->' if need == step.over else '-->'}" for need in step.waits_for]
            lines += (f"{it} {nodes[step.id]}" for it in arrows or ["query -->"])
        last = [nodes[id] for id in end_steps(steps)]
    else:
        lines.append(f"query --> {PLANNER}{{{{{PLANNER}}}}}")
        last = [f"specialist{number}" for number in range(1, len(graph.team) + 1)]
        for node, (name, specialist) in zip(last, graph.team.items(), strict=True):
            lines += [_box(node, _signature(name, specialist), specialist.describe()), f"{PLANNER} -.-> {node}"]
    for role in (SYNTHESIZER, VERIFIER):
        if role in graph.roles:
            lines += [f"{role}{{{{{role}}}}}", *(f"{node} --> {role}" for node in last)]
            last = [role]
    lines += ["answer([answer])", *(f"{node} --> answer" for node in last)]
    if {PLANNER, VERIFIER} <= graph.roles.keys() and graph.max_replans:
        lines.append(f"{VERIFIER} -. objects .-> {PLANNER}")
    return "\n    ".join(["flowchart LR", *lines])


def _step_box(node: str, step: Step, retries: int) -> str:
    marks = ", ".join(filter(None, ["optional" * step.optional, f"{retries + 1} tries" * bool(retries)]))
    args = ", ".join(f"{name}: {as_text(value)}" for name, value in Masker().data(step.args).items())
    return _box(
        node, step.id, f"{step.specialist} ({marks})" if marks else step.specialist, args, is_mapped=bool(step.over)
    )


def _signature(name: str, specialist: Specialist[Any]) -> str:
    args = ", ".join(specialist.arguments.schema.get("properties", ()))
    return f"{name}({args})" if args else name


def _box(node: str, title: str, *notes: str, is_mapped: bool = False) -> str:
    texts = [title, *(textwrap.shorten(it, 50, placeholder=" ...") for it in notes if it and it != title)]
    label = f'"{"<br>".join(map(_escaped, texts))}"'
    return f"{node}[[{label}]]" if is_mapped else f"{node}[{label}]"


def _escaped(text: str) -> str:
    return re.sub(r"[^\w .,()-]", lambda match: f"#{ord(match[0])};", text)

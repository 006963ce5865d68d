"""Draws a graph as a Mermaid flowchart."""

import re
import textwrap
from typing import Any

from agent_utilities.graph.checks import end_steps
from agent_utilities.graph.definition import PLANNER, SYNTHESIZER, VERIFIER, AgentGraph
from agent_utilities.models.plan import Plan


def mermaid(graph: AgentGraph[Any, Any]) -> str:
    """Return a graph's flowchart: a fixed plan as its steps, and any other as the planner and its specialists."""
    lines = ["query([query])"]
    if isinstance(graph.planner, Plan):
        steps = graph.planner.steps
        nodes = {step.id: f"step{number}" for number, step in enumerate(steps, 1)}
        lines += (_box(nodes[step.id], step.id, step.specialist + " (optional)" * step.optional) for step in steps)
        for step in steps:
            lines += (f"{it} --> {nodes[step.id]}" for it in [nodes[need] for need in step.needs] or ["query"])
        last = [nodes[id] for id in end_steps(steps)]
    else:
        lines.append(f"query --> {PLANNER}{{{{{PLANNER}}}}}")
        last = [f"specialist{number}" for number in range(1, len(graph.team) + 1)]
        for node, (name, specialist) in zip(last, graph.team.items(), strict=True):
            lines += [_box(node, name, specialist.describe()), f"{PLANNER} -.-> {node}"]
    for role in (SYNTHESIZER, VERIFIER):
        if role in graph.roles:
            lines += [f"{role}{{{{{role}}}}}", *(f"{node} --> {role}" for node in last)]
            last = [role]
    lines += ["answer([answer])", *(f"{node} --> answer" for node in last)]
    if {PLANNER, VERIFIER} <= graph.roles.keys() and graph.max_replans:
        lines.append(f"{VERIFIER} -. objects .-> {PLANNER}")
    return "\n    ".join(["flowchart LR", *lines])


def _box(node: str, title: str, note: str) -> str:
    texts = [title, textwrap.shorten(note, 50, placeholder=" ...")] if note and note != title else [title]
    return f'{node}["{"<br>".join(map(_escaped, texts))}"]'


def _escaped(text: str) -> str:
    return re.sub(r"[^\w .,()-]", lambda match: f"#{ord(match[0])};", text)

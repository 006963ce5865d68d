"""Names the pieces of a stored run, so that a resumed run knows them again."""

import secrets
from collections import Counter
from dataclasses import dataclass, field

from agent_utilities.models.text import digest

NodePath = list[str]
"""The ids of a node and of those around it, outermost first."""


@dataclass(eq=False, slots=True)
class Node:
    """A step, an agent's run, one of its turns, a tool call or a nested run. A run with no store has none."""

    path: NodePath
    _seen: Counter[str] | None = field(default=None, repr=False)

    @property
    def id(self) -> str:
        return self.path[-1] if self.path else ""

    def child(self, id: str | None = None) -> "Node":
        """With a new id, or with the one that the journal has for it."""
        return Node([*self.path, id or secrets.token_hex(8)])

    def child_named(self, kind: str, *traits: object) -> "Node":
        return self.child(f"{kind}-{digest([self.id, traits])[:16]}")

    def next_child(self, kind: str, *traits: object) -> "Node":
        """For what users' code starts. It is known again by its traits, and by how many like it came before."""
        if None in traits:  # It cannot be told from others, so it is never taken for one.
            return self.child()
        label = self.child_named(kind, *traits).id
        self._seen = self._seen or Counter()
        self._seen[label] += 1
        return self.child(f"{label}-{self._seen[label]}")


def path_of(node: Node | None) -> NodePath:
    return node.path if node else []

"""Names the pieces of a stored run, so that a resumed run can recognise them."""

import secrets
from collections import Counter
from dataclasses import dataclass, field

from agent_utilities.models.text import digest

NodePath = list[str]
"""The ids of a node and of those around it, outermost first."""


@dataclass(eq=False, slots=True)
class Node:
    """A piece of a stored run: a step, an agent's run, one of its turns, a tool call or a nested run.

    A run with no store has no nodes.
    """

    path: NodePath
    _seen: Counter[str] | None = field(default=None, repr=False)

    @property
    def id(self) -> str:
        return self.path[-1] if self.path else ""

    def child(self, id: str | None = None) -> "Node":
        """Return a child node with a new random id, or with `id`, which the journal has for it."""
        return Node([*self.path, id or secrets.token_hex(8)])

    def child_named(self, kind: str, *traits: object) -> "Node":
        """Return a child node whose id follows from this node, `kind` and `traits`, and so outlasts a resume."""
        return self.child(f"{kind}-{digest([self.id, traits])[:16]}")

    def next_child(self, kind: str, *traits: object) -> "Node":
        """Return a child node for something that users' code starts.

        A resumed run recognises it by its traits, and by how many like it came before.
        """
        if None in traits:  # It cannot be told from others, so it is never taken for one.
            return self.child()
        label = self.child_named(kind, *traits).id
        self._seen = self._seen or Counter()
        self._seen[label] += 1
        return self.child(f"{label}-{self._seen[label]}")


def path_of(node: Node | None) -> NodePath:
    """Return the node's path, or an empty path if there is no node."""
    return node.path if node else []

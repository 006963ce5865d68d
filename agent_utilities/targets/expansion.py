"""Limits on what a graph file expands to, since aliases of aliases can make a small file endless."""

from typing import NamedTuple

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

MOST_CHARACTERS = 10_000_000
MOST_LEVELS = 100
_MOST_VALUES = 100_000


class ExpandsTooFar(Exception):
    """Raised for the first part of a file that expands past a limit."""

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(problem)
        self.line = node.start_mark.line + 1


class Size(NamedTuple):
    """The size of a part of a file, if each alias and merge key in it were written out."""

    values: int
    characters: int
    levels: int


def expanded_size(root: Node) -> Size:
    """Return the size that a parsed file expands to, or raise `ExpandsTooFar`. It expands nothing, so it is quick."""
    sizes: dict[int, Size | None] = {}

    def size_of(node: Node) -> Size:
        if isinstance(node, ScalarNode):
            return Size(1, len(node.value), 0)
        if id(node) not in sizes:
            sizes[id(node)] = None
            sizes[id(node)] = _checked(node, measure(node))
        if (size := sizes[id(node)]) is None:
            raise ExpandsTooFar(node, "an alias is inside itself.")
        return size

    def measure(node: Node) -> Size:
        pairs = node.value if isinstance(node, MappingNode) else []
        parts = [size_of(it) for it in ([it for pair in pairs for it in pair] or node.value)]
        values = 1 + sum(it.values for it in parts) - len(pairs)  # A key is no value.
        return Size(values, sum(it.characters for it in parts), 1 + max((it.levels for it in parts), default=0))

    return size_of(root)


def _checked(node: Node, size: Size) -> Size:
    if size.levels > MOST_LEVELS:
        raise ExpandsTooFar(node, f"this is nested more than {MOST_LEVELS} levels deep.")
    if size.values > _MOST_VALUES:
        raise ExpandsTooFar(node, f"this and its aliases come to more than {_MOST_VALUES:,} values.")
    if size.characters > MOST_CHARACTERS:
        raise ExpandsTooFar(node, f"this and its aliases come to more than {MOST_CHARACTERS:,} characters.")
    return size

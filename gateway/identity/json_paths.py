"""Following JSONPaths (RFC 9535). The library parses each path and applies its selectors."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from jsonpath_rfc9535 import JSONPathQuery

Location = tuple[str | int, ...]


class Node(msgspec.Struct, gc=False):
    """A value and its place. The library makes one for each step, and its own class takes twice as long to make."""

    value: Any
    location: Location
    container: Any
    """The object or array that holds the value."""
    root: Any

    def new_child(self, value: Any, step: str | int, parent: "Node") -> "Node":
        """The library's selectors call this."""
        return Node(value, self.location + (step,), parent.value, self.root)  # noqa: RUF005


@cache
def compile_path(path: str) -> "JSONPathQuery":
    import jsonpath_rfc9535  # slow to import, and most commands follow no path

    return jsonpath_rfc9535.compile(path)


def follow(document: Any, path: str) -> Iterable[Node]:
    nodes: Iterable[Any] = [Node(document, (), None, document)]
    for segment in compile_path(path).segments:
        nodes = segment.resolve(nodes)
    return nodes


def node_at(document: Any, location: Location) -> Node:
    container, value = None, document
    for step in location:
        container, value = value, value[step]
    return Node(value, location, container, document)

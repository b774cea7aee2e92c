"""Following JSONPaths (RFC 9535)."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsonpath_rfc9535 import JSONPathNode, JSONPathQuery

Location = tuple[str | int, ...]


@cache
def compile_path(path: str) -> "JSONPathQuery":
    import jsonpath_rfc9535  # slow to import, and most commands follow no path

    return jsonpath_rfc9535.compile(path)


def follow(document: Any, path: str) -> Iterable["JSONPathNode"]:
    return compile_path(path).finditer(document)


def node_at(document: Any, location: Location) -> "JSONPathNode":
    [node] = follow(document, "$")
    for step in location:
        container: Any = node.value
        node = node.new_child(container[step], step, node)
    return node

"""Matching what a rule returns with its arguments, and naming where they differ."""

from collections.abc import Iterator, Mapping
from typing import Any, final

from .._base.backend import Backend, describe
from .._base.trees import Place
from .._base.types import Tree


@final
class Mismatch(Exception):
    """Two trees part ways at `path`, where one has `got` and the other `want`."""

    def __init__(self, path: str, got: str, want: str) -> None:
        self.path, self.got, self.want = path, got, want


def align(
    backend: Backend, template: Tree, tree: Tree, path: str = ""
) -> list[tuple[int, Any]]:
    """What `tree` has at each `Place` of `template`, by index.

    `None` stands for a whole subtree. Lists pass for tuples, and keys have no order.
    """
    if isinstance(template, Place):
        return [(template.index, tree)]
    if tree is None or not places(backend, template):
        return []
    want, got = _entries(backend, template), _entries(backend, tree)
    if _kind(template) is not _kind(tree) or set(want) != set(got):
        raise Mismatch(path, _outline(tree), _outline(template))
    return [
        pair
        for key in want
        for pair in align(backend, want[key], got[key], f"{path}[{key!r}]")
    ]


def places(backend: Backend, template: Tree) -> list[int]:
    """The indices of the arrays in part of a template."""
    return [x.index for x in backend.flatten(template)[0] if isinstance(x, Place)]


def paths(
    backend: Backend, template: Tree, path: str = ""
) -> Iterator[tuple[int, str]]:
    """The index of each array in `template`, and the subscripts that lead to it."""
    if isinstance(template, Place):
        yield template.index, path
    for key, child in _entries(backend, template).items():
        yield from paths(backend, child, f"{path}[{key!r}]")


def _entries(backend: Backend, node: Tree) -> dict[Any, Tree]:
    if isinstance(node, Mapping):
        return dict(node)
    opened = backend.open_node(node)
    return dict(enumerate(opened.children if opened else ()))


def _kind(node: Tree) -> type:
    if isinstance(node, Mapping):
        return dict
    return tuple if isinstance(node, list | tuple) else type(node)


def _outline(node: Tree) -> str:
    if isinstance(node, Mapping):
        return f"a dict with keys {list(node)}"
    return describe(node)

"""Pytrees that mix arrays with other objects."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, Protocol, final

from revcore._base.backend import describe, framework_of
from revcore._base.types import Array, Tree


class Pytrees(Protocol):
    """How a framework takes pytrees apart."""

    def flatten(self, tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
        """The leaves of a pytree, and how to make its like from other leaves."""

    def children(self, node: Tree) -> list[Tree] | None:
        """What a pytree node holds, one level down, or `None` for a leaf."""


@final
class Place:
    """Stands for the array of that index in `Layout.template`."""

    def __init__(self, index: int) -> None:
        self.index = index


@final
class Layout:
    """A pytree with its arrays taken out. The other leaves stay, as they are."""

    def __init__(
        self, leaves: list[Any], rebuild: Callable[[Sequence[Any]], Tree]
    ) -> None:
        self._leaves, self._rebuild = leaves, rebuild

    def objects(self) -> list[Any]:
        """The leaves that are not arrays."""
        return [leaf for leaf in self._leaves if not isinstance(leaf, Place)]

    def template(self) -> Tree:
        """The tree, with a `Place` for each array."""
        return self._rebuild(self._leaves)

    def fill(self, arrays: Sequence[Any]) -> Tree:
        """The tree, holding `arrays`."""
        return self._rebuild(
            [arrays[x.index] if isinstance(x, Place) else x for x in self._leaves]
        )

    def mirror(self, values: Sequence[Any], other: object) -> Tree:
        """The tree, with `values` for its arrays and `other` for every other leaf."""
        return self._rebuild(
            [values[x.index] if isinstance(x, Place) else other for x in self._leaves]
        )


def split(
    backend: Pytrees, tree: Tree, is_array: Callable[[Any], object] = framework_of
) -> tuple[list[Array], Layout]:
    """The arrays of `tree`, and the rest of it."""
    leaves, rebuild = backend.flatten(tree)
    arrays: list[Array] = []
    rest = []
    for leaf in leaves:
        if is_array(leaf):
            rest.append(Place(len(arrays)))
            arrays.append(leaf)
        else:
            rest.append(leaf)
    return arrays, Layout(rest, rebuild)


@final
class Mismatch(Exception):
    """Two trees part ways at `path`, where one has `got` and the other `want`."""

    def __init__(self, path: str, got: str, want: str) -> None:
        self.path, self.got, self.want = path, got, want


def align(
    backend: Pytrees, template: Tree, tree: Tree, path: str = ""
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


def places(backend: Pytrees, template: Tree) -> list[int]:
    """The indices of the arrays in part of a template."""
    return [x.index for x in backend.flatten(template)[0] if isinstance(x, Place)]


def paths(
    backend: Pytrees, template: Tree, path: str = ""
) -> Iterator[tuple[int, str]]:
    """The index of each array in `template`, and the subscripts that lead to it."""
    if isinstance(template, Place):
        yield template.index, path
    for key, child in _entries(backend, template).items():
        yield from paths(backend, child, f"{path}[{key!r}]")


def hidden_arrays(holder: object, depth: int = 4) -> list[Array]:
    """The arrays that lie just under the surface of an object that is no pytree."""
    if framework_of(holder):
        return [holder]
    if depth == 0 or holder is None or isinstance(holder, (int, float, str)):
        return []
    return [x for part in _parts(holder) for x in hidden_arrays(part, depth - 1)]


def _parts(holder: Any) -> list[Any]:
    if isinstance(holder, type | ModuleType):
        return []
    if isinstance(holder, dict):
        return list(holder.values())
    if isinstance(holder, list | tuple | set | frozenset):
        return list(holder)
    if isinstance(holder, partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if isinstance(holder, MethodType):
        return [holder.__self__]
    if isinstance(holder, FunctionType):
        parts = list(holder.__defaults__ or ())
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                parts.append(cell.cell_contents)
        return parts
    slots = [getattr(holder, name, None) for name in getattr(holder, "__slots__", ())]
    return [*slots, *getattr(holder, "__dict__", {}).values()]


def _entries(backend: Pytrees, node: Tree) -> dict[Any, Tree]:
    if isinstance(node, Mapping):
        return dict(node)
    parts = node if isinstance(node, list | tuple) else backend.children(node)
    return dict(enumerate(parts or ()))


def _kind(node: Tree) -> type:
    if isinstance(node, Mapping):
        return dict
    return tuple if isinstance(node, list | tuple) else type(node)


def _outline(node: Tree) -> str:
    if isinstance(node, Mapping):
        return f"a dict with keys {list(node)}"
    return describe(node)

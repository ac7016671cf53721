"""A layer's arguments or results, with their tensors taken out.

A layer may change what it is given, as one that files its keys and values in a dict does.
So each replay gets new containers and objects, as the forward found them.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, final

from torch import Tensor

from .. import _private

_DEPTH = 4  # Of objects inside objects.
_ATOMS = frozenset({type(None), bool, int, float, str})
_PLAIN_MAKERS: Any = object.__new__, SimpleNamespace.__new__


class _Fields(NamedTuple):
    """How to make a plain object, which is blank until its parts have been made."""

    kind: Any
    names: list[str]


_Rebuild: TypeAlias = Callable[[list[Any]], Any] | _Fields


@final
class _Node:
    """A container or an object. `rebuild` makes one from parts; else `original` serves."""

    __slots__ = ("has_tensors", "original", "parts", "rebuild")

    def __init__(self, original: Any) -> None:
        self.original = original
        self.has_tensors = False
        self.parts: list[Any] = []
        self.rebuild: _Rebuild | None = None


@final
class Template:
    """Any tree of containers, dataclasses and plain objects.

    Attributes:
        tensors: Its distinct tensors, in order. `take_tensors` lets go of them.
    """

    def __init__(self, tree: Any) -> None:
        self.tensors: list[Tensor] = []
        self._seen: dict[int, Any] = {}
        self._root = self._open(tree, _DEPTH)
        self._nodes = [x for x in self._seen.values() if type(x) is _Node]
        self._seen.clear()

    def take_tensors(self) -> list[Tensor]:
        """Drop what has a graph, and give the tensors. Other objects stay themselves."""
        for node in self._nodes:
            is_container = isinstance(node.original, list | dict | tuple)
            if node.rebuild and (
                is_container or node.has_tensors or tensors_in(node.original)
            ):
                node.original = None
            else:
                node.rebuild = None
                node.parts = []
        tensors = self.tensors
        self.tensors = []
        self._nodes = []
        return tensors

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        """The tree as it was, with `tensors` in the places of its own."""
        return _built(self._root, tensors, {})

    def update(self, tensors: Sequence[Tensor]) -> Any:
        """`fill`, which writes into dicts, lists and objects, as others may hold those."""
        return _updated(self._root, tensors, {})

    def _open(self, x: Any, depth: int) -> Any:
        if type(x) in _ATOMS:
            return (x,)
        if (known := self._seen.get(id(x))) is not None:
            return known
        if isinstance(x, Tensor):
            self._seen[id(x)] = len(self.tensors)
            self.tensors.append(x)
            return self._seen[id(x)]
        self._seen[id(x)] = node = _Node(x)
        if (opened := _opened(x, depth)) is not None:
            parts, rebuild, depth = opened
            node.parts = [self._open(part, depth) for part in parts]
            node.rebuild = rebuild
            node.has_tensors = any(
                type(part) is int or getattr(part, "has_tensors", False)
                for part in node.parts
            )
        return node


def tensors_in(tree: Any) -> list[Tensor]:
    return [tree] if isinstance(tree, Tensor) else Template(tree).tensors


def _built(node: Any, tensors: Sequence[Tensor], made: dict[int, Any]) -> Any:
    if type(node) is not _Node:
        return tensors[node] if type(node) is int else node[0]
    if node.rebuild is None:
        return node.original
    if id(node) not in made:
        made[id(node)] = node.original  # For a part that refers back to the whole.
        if isinstance(node.rebuild, _Fields):
            kind, names = node.rebuild
            made[id(node)] = new = kind.__new__(kind)
            _set_fields(new, names, [_built(x, tensors, made) for x in node.parts])
        else:
            made[id(node)] = node.rebuild(
                [_built(x, tensors, made) for x in node.parts]
            )
    return made[id(node)]


def _updated(node: Any, tensors: Sequence[Tensor], made: dict[int, Any]) -> Any:
    if type(node) is not _Node:
        return _built(node, tensors, made)
    if node.has_tensors and id(node) not in made:
        made[id(node)] = x = node.original
        parts = [_updated(part, tensors, made) for part in node.parts]
        rebuild: Any = node.rebuild
        if type(x) is list:
            x[:] = parts
        elif type(x) is dict:
            x.update(rebuild(parts))
        elif isinstance(rebuild, _Fields):
            _set_fields(x, rebuild.names, parts)
        else:
            made[id(node)] = rebuild(parts)
    return made.get(id(node), node.original)


def _opened(x: Any, depth: int) -> tuple[list[Any], _Rebuild, int] | None:
    kind = type(x)
    if kind in (tuple, list):
        return list(x), kind, depth
    if kind is dict:
        return list(x.values()), partial(_with_keys, list(x)), depth
    is_copyable = kind.__new__ in _PLAIN_MAKERS and not hasattr(kind, "__del__")
    if is_copyable and not (callable(x) or isinstance(x, ModuleType | enum.Enum)):
        fields = dict(_fields(x)) if depth else {}
        rebuild = _Fields(kind, list(fields))
        return (list(fields.values()), rebuild, depth - 1) if fields else None
    if (registered := _private.node_kind(x)) is None:
        return None
    parts, context = registered.flatten_fn(x)
    return parts, lambda new: registered.unflatten_fn(new, context), depth


def _fields(x: Any) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(AttributeError):
        yield from object.__getattribute__(x, "__dict__").items()
    for kind in type(x).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot).__name__ == "member_descriptor":
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(x)


def _with_keys(keys: list[Any], parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, parts, strict=True))


def _set_fields(x: Any, names: list[str], parts: list[Any]) -> None:
    for name, part in zip(names, parts, strict=True):
        if type(getattr(type(x), name, None)).__name__ == "member_descriptor":
            object.__setattr__(x, name, part)
        else:
            vars(x)[name] = part

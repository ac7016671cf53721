"""Looking inside the callables that users hand over."""

import contextlib
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any


class Transparent:
    """Marks a dataclass of ours whose fields may hold a user's callables."""

    __slots__ = ()


def name_of(fn: object) -> str:
    """What the user would call `fn`."""
    while isinstance(fn, partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    return name if isinstance(name, str) else type(fn).__name__


def substitute(holder: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """Rebuild `holder` with each instance of `kind` in it passed through `replace`.

    This looks into partials, bound methods, tuples, lists, dicts and revcore's own
    descriptions, but not into closures. What holds no replacement is not copied.
    """
    return _substituted(holder, kind, replace)[0]


def _substituted(
    holder: Any, kind: Any, replace: Callable[[Any], Any]
) -> tuple[Any, bool]:
    """The result, and whether it is new, which Torch's compiler cannot ask of a tuple."""
    if isinstance(holder, kind):
        return (other := replace(holder)), other is not holder
    parts, rebuild = _open(holder)
    new = []
    changed = False
    for part in parts:
        part, is_new = _substituted(part, kind, replace)
        new.append(part)
        changed |= is_new
    return rebuild(new) if changed else holder, changed


def find(holder: Any, kind: Any) -> list[Any]:
    """The distinct instances of `kind` that `substitute` would reach, in order."""
    found: dict[int, Any] = {}
    substitute(holder, kind, lambda item: found.setdefault(id(item), item))
    return list(found.values())


def _open(holder: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The parts of `holder`, and how to make its like from other parts."""
    if isinstance(holder, partial):
        parts = [holder.func, holder.args, holder.keywords]
        return parts, lambda new: type(holder)(new[0], *new[1], **new[2])
    if isinstance(holder, MethodType):
        return [holder.__self__], lambda new: partial(holder.__func__, new[0])
    if type(holder) in (tuple, list):
        return list(holder), type(holder)
    if isinstance(holder, tuple) and hasattr(holder, "_make"):
        return list(holder), holder._make
    if type(holder) in (dict, OrderedDict):
        return list(holder.values()), lambda new: type(holder)(
            zip(holder, new, strict=True)
        )
    if isinstance(holder, Transparent):
        record: Any = holder
        names = [field.name for field in dataclasses.fields(record)]
        parts = [getattr(record, name) for name in names]
        return parts, lambda new: dataclasses.replace(
            record, **dict(zip(names, new, strict=True))
        )
    return [], list


def reachable(
    holder: object,
    kind: Any,
    depth: int = 4,
    opaque: Callable[[Any], bool] | None = None,
) -> list[Any]:
    """The instances of `kind` just under the surface of any object, closures included."""
    if isinstance(holder, kind):
        return [holder]
    if (
        not depth
        or isinstance(holder, (int, float, str))
        or (opaque and opaque(holder))
    ):
        return []
    return [
        x for part in parts_of(holder) for x in reachable(part, kind, depth - 1, opaque)
    ]


def parts_of(holder: Any) -> list[Any]:
    """What an object holds, one level down."""
    if isinstance(holder, type | ModuleType):
        return []
    if isinstance(holder, Mapping):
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
    names = getattr(type(holder), "__slots__", ())
    slots = [getattr(holder, name, None) for name in names]
    return [*slots, *getattr(holder, "__dict__", {}).values()]

"""The plain attributes of a step's modules, and what their forward hooks store."""

import contextlib
import inspect
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, final

import torch
from torch import Tensor, nn

from revcore._base.callables import reachable

from .. import _private
from .undo import Undo, refill
from .watch import MANAGERS

_ABSENT = object()
_ATOMS = frozenset(
    {bool, int, float, complex, str, type(None), torch.dtype, torch.device}
)
_TORCHS_OWN = frozenset(vars(nn.Module())) | {_private.CALL_OVERRIDE}


@final
class Attributes:
    """`add` each module before it runs, and `settle` after the step.

    Attributes:
        has_tensors: Whether any is a tensor, before the step or after it.
        are_changed: Whether the step has set any.
    """

    __slots__ = ("_names", "_sizes", "_tables", "_values", "are_changed", "has_tensors")

    def __init__(self) -> None:
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._sizes: Any = []

    def add(self, modules: Iterable[nn.Module]) -> None:
        for table in map(vars, modules):
            self._sizes.append((table, len(table)))
            if names := table.keys() - _TORCHS_OWN:
                self._tables += [table] * len(names)
                self._names += names
                self._values += map(table.__getitem__, names)

    def settle(self, read: set[int] | None) -> None:
        """Keep what a replay may need. `read` has the ids of the tensors used, if known."""
        now = list(map(dict.get, self._tables, self._names, itertools.repeat(_ABSENT)))
        self.are_changed = any(map(operator.is_not, now, self._values))
        for table, size in self._sizes:
            if len(table) != size:
                self._add_new(table)
                now += map(table.get, self._names[len(now) :])
        self._sizes = None
        kinds = {*map(type, self._values), *map(type, now)}
        self.has_tensors = False
        if not kinds <= _ATOMS:
            self.has_tensors = any(issubclass(kind, Tensor) for kind in kinds)
            kept = [_kept(*pair, read) for pair in zip(self._values, now, strict=True)]
            wanted = [x is not NotImplemented for x in kept]
            self._tables = list(itertools.compress(self._tables, wanted))
            self._names = list(itertools.compress(self._names, wanted))
            self._values = list(itertools.compress(kept, wanted))

    def _add_new(self, table: dict[str, Any]) -> None:
        pairs = zip(self._tables, self._names, strict=True)
        old = {name for own, name in pairs if own is table}
        for name in table.keys() - _TORCHS_OWN - old:
            self._tables.append(table)
            self._names.append(name)
            self._values.append(_ABSENT)
        self.are_changed = True

    def are_current(self) -> bool:
        """Whether a replay needs neither `protect` nor `restore`."""
        now = map(dict.get, self._tables, self._names)
        return not (self.are_changed or any(map(operator.is_not, now, self._values)))

    def restore(self) -> None:
        """Set them as the step found them."""
        for table, name, x in zip(self._tables, self._names, self._values, strict=True):
            if x is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = x.load() if type(x) is _Cut else x


def _kept(old: Any, now: Any, read: set[int] | None) -> Any:
    """What stands for `old`; `NotImplemented` if a replay may take the attribute as it is.

    To hold a graph would be to hold each earlier training step's.
    """
    if type(old) in _ATOMS or old is _ABSENT:
        return old
    if not isinstance(old, Tensor):
        is_kept = old is not now and not any(x.grad_fn for x in reachable(old, Tensor))
        return old if is_kept else NotImplemented
    if read is not None and id(old) not in read:
        return NotImplemented
    if old.grad_fn is None:
        return old
    # A view that the step has not replaced may be of a weight that FSDP frees.
    return (
        NotImplemented if old is now and _private.viewed(old) is not None else _Cut(old)
    )


@final
class _Cut:
    """A tensor without its graph."""

    def __init__(self, x: Tensor) -> None:
        self._itself, self._values = weakref.ref(x), x.detach()

    def load(self) -> Tensor:
        if (x := self._itself()) is not None:
            return x
        return self._values.detach().requires_grad_().clone()


def protect(undo: Undo, module: nn.Module, *, weights: bool) -> None:
    """Take back the attributes and children that are set before `undo` ends."""
    tables = [vars(module), _private.children(module), _private.buffers(module)]
    for table in [*tables, _private.parameters(module)] if weights else tables:
        if isinstance(table, dict):  # Those of a scripted module are not.
            undo.callback(_reset, table, dict(table.items()))


def _reset(table: dict[Any, Any], found: dict[Any, Any]) -> None:
    """Another thread may be reading it, so it is never empty."""
    if list(table) != list(found) or any(
        map(operator.is_not, table.values(), found.values())
    ):
        for name in table.keys() - found.keys():
            del table[name]
        table.update(found)


def protect_stores(undo: Undo, hooks: Iterable[Any]) -> None:
    """Take back what these forward hooks store before `undo` ends.

    A hook has to run again, since it may change or save a tensor.
    """
    seen: set[int] = set()
    for hook in hooks:
        while isinstance(hook, partial):
            _protect_all(undo, [*hook.args, *hook.keywords.values()], _home(hook), seen)
            hook = hook.func
        if not _home(hook).startswith((*MANAGERS, "torch.", "revcore")):
            _protect_all(undo, [hook], _home(hook), seen, 4)


def _home(hook: Any) -> str:
    while isinstance(hook, partial):
        hook = hook.func
    return getattr(hook, "__module__", None) or ""


def _protect_all(
    undo: Undo, items: Sequence[Any], home: str, seen: set[int], depth: int = 3
) -> None:
    """The containers in reach, and the functions and objects of the hook's own file."""
    if home.startswith(MANAGERS) or not depth:
        return
    for x in items:
        if type(x) not in _ATOMS and not isinstance(x, Tensor) and id(x) not in seen:
            seen.add(id(x))
            _protect_all(undo, list(_protected(undo, x, home)), home, seen, depth - 1)


def _protected(undo: Undo, x: Any, home: str) -> Iterator[Any]:
    """Protect `x` itself, and give what it holds."""
    if isinstance(x, dict):
        undo.callback(_reset, x, dict(x))
        yield from x.values()
    elif isinstance(x, list | set | deque):
        undo.callback(refill, x, list(x))
        yield from x
    elif isinstance(x, tuple):
        yield from x
    elif isinstance(x, MethodType):
        yield from (x.__self__, x.__func__)
    elif isinstance(x, FunctionType) and x.__module__ == home:
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                yield cell.cell_contents
        for name in x.__globals__.keys() & x.__code__.co_names:
            undo.callback(x.__globals__.__setitem__, name, x.__globals__[name])
            yield x.__globals__[name]
        yield from x.__defaults__ or ()
    elif not inspect.isclass(x) and hasattr(x, "__dict__"):
        is_near = type(x).__module__ in (home, "__main__")
        if is_near or isinstance(x, SimpleNamespace | nn.Module):
            undo.callback(_reset, vars(x), dict(vars(x)))
            yield from (y for name, y in vars(x).items() if name not in _TORCHS_OWN)

"""The plain attributes of a step's modules."""

import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from revcore._base.callables import find, reachable, substitute

from .. import _private
from .undo import Undo

_ABSENT = object()
_FEW = 16
ATOMS = frozenset(
    {bool, int, float, complex, str, type(None), torch.dtype, torch.device}
)
TORCHS_OWN = frozenset(vars(nn.Module())) | {_private.CALL_OVERRIDE}


@final
class Attributes:
    """`add` each module before it runs, and `end_step` after the step.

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
            if names := table.keys() - TORCHS_OWN:
                self._tables += [table] * len(names)
                self._names += names
                self._values += map(table.__getitem__, names)

    def end_step(self, read: set[int] | None) -> None:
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
        if not kinds <= ATOMS:
            self.has_tensors = any(issubclass(kind, Tensor) for kind in kinds)
            kept = [_kept(*pair, read) for pair in zip(self._values, now, strict=True)]
            wanted = [x is not NotImplemented for x in kept]
            self._tables = list(itertools.compress(self._tables, wanted))
            self._names = list(itertools.compress(self._names, wanted))
            self._values = list(itertools.compress(kept, wanted))

    def _add_new(self, table: dict[str, Any]) -> None:
        pairs = zip(self._tables, self._names, strict=True)
        old = {name for own, name in pairs if own is table}
        for name in table.keys() - TORCHS_OWN - old:
            self._tables.append(table)
            self._names.append(name)
            self._values.append(_ABSENT)
        self.are_changed = True

    def are_current(self) -> bool:
        """Whether a replay needs neither `protect` nor `restore`."""
        now = map(dict.get, self._tables, self._names)
        return not (self.are_changed or any(map(operator.is_not, now, self._values)))

    def held(self) -> list[Tensor]:
        """The tensors that it keeps, and that the step has replaced."""
        kept = find(self._values, (Tensor, _Cut)) if self.are_changed else []
        return [x if isinstance(x, Tensor) else x.values for x in kept]

    def restore(self) -> None:
        """Set them as the step found them."""
        for table, name, x in zip(self._tables, self._names, self._values, strict=True):
            if x is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = x.load() if type(x) in (_Cut, _Cuts) else x


def _kept(old: Any, now: Any, read: set[int] | None) -> Any:
    """What stands for `old`; `NotImplemented` if a replay may take the attribute as it is.

    To hold a graph would be to hold each earlier training step's.
    """
    if type(old) in ATOMS or old is _ABSENT:
        return old
    if type(old) in (tuple, list, dict) and len(old) <= _FEW and find(old, Tensor):
        is_read = read is None or not read.isdisjoint(map(id, find(old, Tensor)))
        if not is_read or (old is now and type(old) is not tuple):
            return NotImplemented
        cut = substitute(old, Tensor, lambda x: x if x.grad_fn is None else _Cut(x))
        return old if cut is old else _Cuts(cut)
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
        self._itself = weakref.ref(x)
        self.values = x.detach()

    def load(self) -> Tensor:
        if (x := self._itself()) is not None:
            return x
        return self.values.detach().requires_grad_().clone()


class _Cuts(NamedTuple):
    """A container in which tensors are without their graphs."""

    container: Any

    def load(self) -> Any:
        return substitute(self.container, _Cut, _Cut.load)


def protect(undo: Undo, module: nn.Module, *, weights: bool) -> None:
    """Take back the attributes and children that are set before `undo` ends."""
    tables = [vars(module), _private.children(module), _private.buffers(module)]
    for table in [*tables, _private.parameters(module)] if weights else tables:
        if isinstance(table, dict):  # Those of a scripted module are not.
            undo.callback(reset, table, dict(table.items()))


def reset(table: dict[Any, Any], found: dict[Any, Any]) -> None:
    """Another thread may be reading it, so it is never empty."""
    if list(table) != list(found) or any(
        map(operator.is_not, table.values(), found.values())
    ):
        for name in table.keys() - found.keys():
            del table[name]
        table.update(found)

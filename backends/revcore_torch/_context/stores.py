"""Taking back what forward hooks store in a replay.

A hook has to run again, since it may change or save a tensor.
"""

import contextlib
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, final

import numpy as np
from torch import Tensor, nn

from .attributes import ATOMS, TORCHS_OWN, reset
from .undo import Undo, refill
from .watch import MANAGERS

_DEPTH = 7
_MOST_BYTES = 2**20


@final
class Stores:
    """The containers in reach of some hooks, and the functions and objects of their files.

    Args:
        hooks: Each with its module, if it has one.

    Attributes:
        tensors: The ids of those in reach, whose writes only a `Watch` can take back.
    """

    def __init__(self, hooks: Iterable[tuple[Any, nn.Module | None]]) -> None:
        self.undo = Undo()
        self.tensors: set[int] = set()
        self._seen: set[int] = set()
        for hook, module in hooks:
            fn = hook
            while isinstance(fn, partial):
                fn = fn.func
            home = getattr(fn, "__module__", None) or ""
            if not home.startswith((*MANAGERS, "torch.", "revcore")):
                self._protect_all([hook, module], home, _DEPTH)

    def _protect_all(self, items: Iterable[Any], home: str, depth: int) -> None:
        for x in items if depth else ():
            if isinstance(x, Tensor):
                self.tensors.add(id(x))
            elif type(x) not in ATOMS and id(x) not in self._seen:
                self._seen.add(id(x))
                self._protect_all(list(self._protect(x, home)), home, depth - 1)

    def _protect(self, x: Any, home: str) -> Iterator[Any]:
        """Protect `x` itself, and give what it holds."""
        callback = self.undo.callback
        if isinstance(x, dict):
            callback(reset, x, dict(x))
            yield from x.values()
        elif isinstance(x, list | set | deque):
            callback(_refill_if_changed, x, list(x))
            yield from x
        elif isinstance(x, np.ndarray):
            if x.flags.writeable and x.nbytes <= _MOST_BYTES:
                callback(np.copyto, x, x.copy())
        elif isinstance(x, tuple):
            yield from x
        elif isinstance(x, partial):
            yield from (x.func, *x.args, *x.keywords.values())
        elif isinstance(x, MethodType):
            yield from (x.__self__, x.__func__)
        elif isinstance(x, FunctionType):
            yield from self._protect_names(x) if x.__module__ == home else ()
        elif not inspect.isclass(x) and hasattr(x, "__dict__"):
            is_near = type(x).__module__ in (home, "__main__")
            if is_near or isinstance(x, SimpleNamespace | nn.Module):
                callback(reset, vars(x), dict(vars(x)))
                yield from (y for name, y in vars(x).items() if name not in TORCHS_OWN)

    def _protect_names(self, fn: FunctionType) -> Iterator[Any]:
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                self.undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                yield cell.cell_contents
        for name in fn.__globals__.keys() & fn.__code__.co_names:
            self.undo.callback(fn.__globals__.__setitem__, name, fn.__globals__[name])
            yield fn.__globals__[name]
        yield from fn.__defaults__ or ()


def _refill_if_changed(x: Any, items: list[Any]) -> None:
    if list(map(id, x)) != list(map(id, items)):
        refill(x, items)

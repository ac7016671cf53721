"""The names that a step's function closes over, or reads from its globals."""

import contextlib
import dis
import functools
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .undo import Undo

_LIBRARIES = "torch", "revcore"


class Name(NamedTuple):
    """A name that a replay must set, or must not.

    Attributes:
        module: What it was bound to, if a loop over layers may bind it to another.
    """

    get: Callable[[], Any]
    set: Callable[[Any], None]
    module: nn.Module | None

    def is_current(self) -> bool:
        with contextlib.suppress(ValueError, KeyError):  # It has been deleted.
            now = self.get()
            return (
                not isinstance(now, Tensor)
                if self.module is None
                else now is self.module
            )
        return True

    def restore(self, undo: Undo) -> None:
        if not self.is_current():
            undo.callback(self.set, self.get())
            if self.module is not None:
                self.set(self.module)


def names_in(fn: FunctionType, depth: int = 2) -> list[Name]:
    """The names in `fn` of modules, and of what it assigns, as in `total += loss`."""
    code = fn.__code__
    found = []
    assigned = _assigned(code)
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            x = cell.cell_contents
            if (
                depth
                and type(x) is FunctionType
                and not str(x.__module__).startswith(_LIBRARIES)
            ):
                found += names_in(x, depth - 1)
            if (is_module := isinstance(x, nn.Module)) or name in assigned:
                access = (partial(f, cell, "cell_contents") for f in (getattr, setattr))
                found.append(Name(next(access), next(access), x if is_module else None))
    table = fn.__globals__
    for name in table.keys() & code.co_names:
        if (is_module := isinstance(x := table[name], nn.Module)) or name in assigned:
            get = partial(table.__getitem__, name)
            put = partial(table.__setitem__, name)
            found.append(Name(get, put, x if is_module else None))
    return found


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    stores = "STORE_DEREF", "STORE_GLOBAL"
    return frozenset(x.argval for x in dis.get_instructions(code) if x.opname in stores)

"""Putting things back, even if an interrupt arrives while we do."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar, final

import torch
from torch import Tensor, nn

from .. import _private

T = TypeVar("T")


@final
class Undo:
    """Like an `ExitStack`, but a callback that is interrupted runs again."""

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], object]] = []

    def callback(self, fn: Callable[..., object], /, *args: Any) -> None:
        """Call this before making the change. Running it twice must do no harm."""
        self._callbacks.append(partial(fn, *args))

    def enter_context(self, context: AbstractContextManager[object]) -> None:
        entered: list[Any] = []
        self.callback(_leave, entered)
        context.__enter__()
        entered.append(context)

    def after(self, fn: Callable[..., T], /, *args: Any) -> T:
        """`fn(*args)`, and then the callbacks, from the last to the first."""
        try:
            return fn(*args)
        finally:
            try:
                self.close()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        while self._callbacks:
            try:
                self._callbacks[-1]()
            except Exception:  # It would only fail again.
                self._callbacks.pop()
                raise
            self._callbacks.pop()


def _leave(entered: list[Any]) -> None:
    if entered:
        entered.pop().__exit__(None, None, None)


def shield(undo: Undo, x: Tensor, contents: Tensor | None = None) -> None:
    """Until `undo` ends, `x` stands for `contents` or a copy, and is itself not written."""
    own = x.data
    undo.callback(_private.set_version, x, _private.version(x))
    undo.callback(setattr, x, "data", own)
    x.data = own.clone() if contents is None else contents


def stand_for(undo: Undo, x: Tensor, other: Tensor) -> None:
    """Until `undo` ends, the object `x` is `other`, with its graph and its hooks."""
    undo.callback(_swap_back, x, other, _private.identity(x))
    _private.exchange(x, other)


def _swap_back(x: Tensor, other: Tensor, identity: int) -> None:
    if _private.identity(x) != identity:
        _private.exchange(x, other)


def can_shield(x: object) -> bool:
    return (
        isinstance(x, Tensor)
        and type(x) in (Tensor, nn.Parameter)
        and x.layout == torch.strided
        and not (x.is_inference() or x.is_nested)
        # FSDP frees a weight's memory, and leaves its shape.
        and _private.has_storage(x)
        and (x.untyped_storage().nbytes() > 0 or not x.numel())
    )


def refill(table: Any, items: Any) -> None:
    """Make a dict, a list or a set hold `items` again."""
    table.clear()
    (table.update if isinstance(table, dict | set) else table.extend)(items)

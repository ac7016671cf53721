"""Recording a write to a lazy tensor, which gives its contents another recipe."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revcore._base.types import Function

from .. import _private
from .arguments import arguments_for, is_affordable
from .layout import Window
from .recipe import Argument, Operand, Operation, Rows, example_of
from .rowwise import bound, has_tensors, is_elementwise, row_by_row
from .tensor import Hollow, is_plain

aten = torch.ops.aten


def in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if (
        not isinstance(x, Hollow)
        or (window := x.window()) is None
        or has_tensors(kwargs)
    ):
        return NotImplemented
    contents = x.contents
    if len(np.unique(window.rows)) != window.rows.size or not x.numel():
        return NotImplemented
    if contents.recipe.requires_grad > (x.requires_grad and torch.is_grad_enabled()):
        return NotImplemented  # The values would change, and the graph would not.
    if func is aten.copy_.default and _is_same_view(x, args[1]):
        return x  # As Python does at the end of `x[i] += y`.
    if (found := _as_function(func, window, args, kwargs)) is None:
        return NotImplemented
    fn, others = found
    for other in others:
        pairs = zip(reversed(other.shape), reversed(x.shape), strict=False)
        if other.ndim > x.ndim or any(size not in (1, own) for size, own in pairs):
            return NotImplemented
        if other is not x and getattr(other, "contents", None) is contents:
            return NotImplemented  # They overlap, and Torch decides what that means.
    height, width, _ = contents.layout
    plain = _private.without_write(func)
    if window.axis is not None and x.numel() == height * width and _is_plain_op(plain):
        recipe = row_by_row(plain, args, kwargs, window)
    else:
        recipe = _in_part(x, window, fn, others)
    if recipe is None or recipe.example.dtype != x.dtype or not is_affordable(recipe):
        return NotImplemented
    contents.follow(recipe)
    return x


def _is_plain_op(func: Any) -> bool:
    return (
        func is not None and is_elementwise(func) and func.overloadpacket != aten.fill
    )


def _is_same_view(x: Hollow, y: Tensor) -> bool:
    forms = [(z.shape, z.stride(), z.storage_offset(), z.requires_grad) for z in (x, y)]
    return getattr(y, "contents", None) is x.contents and forms[0] == forms[1]


def _as_function(
    func: Any, window: Window, args: Any, kwargs: dict[str, Any]
) -> tuple[Function, list[Tensor]] | None:
    """What gives the written rows from their old values, and the other tensors it takes."""
    x, *rest = args
    if func in (aten.copy_.default, aten.fill_.Tensor):
        return _replaced, rest[:1]
    if func is aten.fill_.Scalar:
        return partial(torch.full_like, fill_value=rest[0]), []
    if func is aten.index_put_.default and window.axis == -1 and not any(rest[2:]):
        (*leading, index), value = rest[:2]
        is_of_columns = len(leading) == x.ndim - 1 and all(i is None for i in leading)
        is_constant = not (value.ndim or value.requires_grad)
        if is_of_columns and is_plain(index) and index.ndim == 1 and is_constant:
            every = torch.arange(x.shape[-1], device=x.contents.device)
            return partial(_put, torch.isin(every, every[index])), [value]
    if not _is_plain_op(plain := _private.without_write(func)):
        return None
    fn, tensors = bound(plain, args, kwargs)
    return fn, tensors[1:]


def _replaced(old: Tensor, new: Tensor) -> Tensor:
    return new.to(old).expand_as(old)


def _put(columns: Tensor, old: Tensor, value: Tensor) -> Tensor:
    return torch.where(columns, value.to(old), old)


def _in_part(
    x: Hollow, window: Window, fn: Function, others: Sequence[Tensor]
) -> Operation | None:
    """All of the contents, with `fn` applied to the rows and columns that `x` shows."""
    contents = x.contents
    height = contents.layout.height
    if not contents.source.lasting or any(isinstance(y, Hollow) for y in others):
        return None
    if window.axis is None and any(y.ndim for y in others):
        return None
    own = window._replace(axis=window.axis or -1)
    if (given := arguments_for(others, own, "never")) is None:
        return None
    arguments: list[Argument] = [Rows(contents.recipe), *given]
    write = partial(_write_columns, fn, window.columns)
    if window.rows.size < height:
        if not all(isinstance(y, Operand) and not y.requires_grad for y in given):
            return None
        is_written = torch.from_numpy(np.isin(np.arange(height), window.rows))
        flags = Operand(is_written[:, None].to(contents.device), -1, "never")
        arguments.insert(0, Rows(flags))
        write = partial(_write_rows, write)
    with torch.no_grad():
        example = write(*map(example_of, arguments))
    return Operation(write, arguments, height, example)


def _write_columns(
    fn: Function, columns: slice, old: Tensor, *others: Tensor
) -> Tensor:
    new = fn(old[:, columns], *others)
    if not torch.can_cast(new.dtype, old.dtype):
        raise RuntimeError(
            f"result type {new.dtype} can't be cast to the desired output type {old.dtype}"
        )
    return old.slice_scatter(
        new.to(old.dtype), 1, columns.start, columns.stop, columns.step
    )


def _write_rows(write: Function, flags: Tensor, old: Tensor, *others: Tensor) -> Tensor:
    """The inner choice keeps a slope that is not finite away from the other rows."""
    new = write(torch.where(flags, old, old.detach()), *others)
    return torch.where(flags, new, old)

"""From the tensors of a call to the arguments of a recipe, and back to a lazy tensor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revcore._base.types import Function
from revcore._strategies import tiling

from .._replay.snapshot import Sharing, is_costly
from .layout import Indices, Layout, Window, resized
from .recipe import Argument, Operand, Operation, Rows, example_of
from .tensor import Contents, Hollow, hollow_among, is_plain


def rows_of(x: Hollow, window: Window, rows: Indices | None = None) -> Rows | None:
    """`x` as an argument that gives these `rows` of its contents, or all its own."""
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    if is_tracked and not x.contents.recipe.requires_grad:
        return None
    height, width, _ = x.contents.layout
    rows = (window.rows if rows is None else rows).ravel()
    columns = slice(None) if window.columns == slice(0, width, 1) else window.columns
    return Rows(x.contents.recipe, unless_all(rows, height), columns, not is_tracked)


def unless_all(rows: Indices, height: int) -> Indices | None:
    return None if np.array_equal(rows, np.arange(height)) else rows


def arguments_for(
    tensors: Sequence[Tensor], result: Window, sharing: Sharing, is_sum: bool = False
) -> list[Argument] | None:
    """What stands for each of `tensors`, which are broadcast along the rows of `result`.

    Args:
        is_sum: Whether plain autograd would save none of them. Then only large ones share.
    """
    assert result.axis is not None
    order = np.argsort(result.rows, axis=None, kind="stable")

    def spread(rows: Indices) -> Indices:
        return np.broadcast_to(rows, result.rows.shape).ravel()[order]

    found: list[Any] = []
    for x in tensors:
        if isinstance(x, Hollow):
            window = x.window()
            if window is None or window.axis != result.axis:
                return None
            found.append(rows_of(x, window, spread(window.rows)))
        elif is_plain(x):
            x = x if x.requires_grad else _unexpanded(x, result.axis)
            sizes = resized(x.shape, result.axis)
            # Masks and labels live in buffers, which cannot grow while they are shared.
            is_scores = x.is_floating_point() and math.prod(sizes) > 1
            shares = is_scores and (not is_sum or x.nbytes >= tiling.LEAST_BYTES)
            height = math.prod(sizes)
            is_borrowed = shares and height < order.size and not is_costly(x, sharing)
            operand = Operand(x, result.axis, sharing if shares else "never")
            operand.is_borrowed = is_borrowed
            rows = unless_all(spread(np.arange(height).reshape(sizes)), height)
            found.append(operand if height == 1 else Rows(operand, rows))
        else:
            return None
    return None if any(x is None for x in found) else found


def _unexpanded(x: Tensor, axis: int) -> Tensor:
    for d in range(-x.ndim, 0):
        if d != axis and x.shape[d] > 1 and not x.stride(d):
            x = x.narrow(d, 0, 1)
    return x


def new(
    lazies: Sequence[Hollow],
    recipe: Operation,
    like: Tensor,
    axis: int,
    is_narrow: bool,
) -> Any:
    first = lazies[0]
    if not is_affordable(recipe):
        return NotImplemented
    contents = Contents(first.contents.source, recipe, Layout.of(like, axis), is_narrow)
    return first.of(contents, like)


def is_affordable(recipe: Operation) -> bool:
    """A recipe holds the terms that it adds, where the plain model would free them."""
    held = sum(
        x.recipe.value.nbytes
        for one in recipe.operations
        for x in one.arguments
        if not one.is_root and (one.is_linear or not one.requires_grad)
        if isinstance(x, Rows) and isinstance(x.recipe, Operand)
        if x.recipe.value.dtype != torch.bool and not x.recipe.is_borrowed
    )
    size = max(x.element_size() for x in recipe.examples()) * recipe.largest
    return tiling.may_extend(len(recipe.earlier), held, size)


def are_narrow(lazies: Sequence[Hollow]) -> bool:
    return all(x.contents.is_narrow for x in lazies)


def operation(
    fn: Function, tensors: Sequence[Tensor], result: Window | None, is_sum: bool = False
) -> Operation | None:
    """`fn` of `tensors`. Running it on no rows finds its dtype and its errors."""
    lazies = hollow_among(tensors)
    sources = {x.contents.source.sharing for x in lazies}
    if result is None or len(sources) > 1:
        return None
    if (arguments := arguments_for(tensors, result, sources.pop(), is_sum)) is None:
        return None
    with torch.no_grad():
        example = fn(*map(example_of, arguments))
    if example.is_complex():
        return None
    return Operation(fn, arguments, result.rows.size, example)


def window_of(like: Tensor, axis: int) -> Window | None:
    """All of a new tensor."""
    window = Layout.of(like, axis).window(like)
    return window if window is not None and window.axis == axis else None

"""Recording `cat` and `stack`, as of several heads' scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _private
from .arguments import are_narrow, new, operation, rows_of, window_of
from .grid import ABSENT, JoinedGrid, Tiling
from .layout import resized
from .recipe import Operand, Operation, Rows, example_of
from .tensor import Hollow, hollow_among, is_plain


def joined(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lazies = hollow_among(tensors)
    first = lazies[0]
    for x in tensors:
        window = x.window() if isinstance(x, Hollow) else None
        has_rows = window.axis == -1 if window else is_plain(x)
        device = x.contents.device if isinstance(x, Hollow) else x.device
        is_alike = (x.ndim, x.dtype, device) == (
            first.ndim,
            first.dtype,
            first.contents.device,
        )
        if not (
            has_rows
            and is_alike
            and x.numel()
            and (x.stride(-1) == 1 or x.shape[-1] == 1)
        ):
            return NotImplemented
    with _private.without_dispatch():
        twins = [torch.empty(x.shape, device="meta") for x in tensors]
        like = _private.hollow(func(twins, dim).shape, None)
    if dim % like.ndim < like.ndim - 1:
        recipe = _of_rows(func, tensors, dim) if first.contents.source.lasting else None
    elif like.ndim == first.ndim:
        recipe = operation(_side_by_side, tensors, window_of(like, -1))
    else:
        recipe = None
    if recipe is None:
        return NotImplemented
    return new(lazies, recipe, like, -1, are_narrow(lazies))


def _side_by_side(*parts: Tensor) -> Tensor:
    heights = {len(x) for x in parts} - {1}
    return torch.cat([x.expand(max(heights, default=1), -1) for x in parts], 1)


def _of_rows(func: Any, tensors: Sequence[Tensor], dim: int) -> Operation | None:
    """Each tile has rows of one tensor alone, so that a read of one computes no other."""
    shapes = [resized(x.shape, -1) for x in tensors]
    counts = [int(np.prod(shape)) for shape in shapes]
    numbers = torch.arange(sum(counts), device="cpu").split(counts)
    order = func([x.view(s) for x, s in zip(numbers, shapes, strict=True)], dim)
    order = order.flatten().numpy()
    parts = np.repeat(np.arange(len(tensors)), counts)[order]
    arguments: list[Rows] = []
    tilings: list[Tiling | None] = []
    origins = np.empty_like(order)
    for i, x in enumerate(tensors):
        if isinstance(x, Hollow):
            window = x.window()
            if not (
                x.contents.source.lasting and window and (own := rows_of(x, window))
            ):
                return None
            tilings.append(x.contents.recipe.tiling)
        else:
            own = Rows(Operand(x, -1, "for good"))
            tilings.append(None)
        taken = order[parts == i] - sum(counts[:i])
        rows = np.full_like(order, ABSENT)
        rows[parts == i] = origins[parts == i] = (
            taken if own.rows is None else own.rows[taken]
        )
        arguments.append(own._replace(rows=rows))
    grid = JoinedGrid(tilings)
    example = example_of(arguments[0]).detach()
    own_tiling = Tiling(grid, origins * len(tensors) + parts)
    recipe = Operation(_the_one, arguments, len(order), example, tiling=own_tiling)
    recipe.is_linear = True
    return recipe


def _the_one(*parts: Tensor | None) -> Tensor:
    return next(x for x in parts if x is not None)

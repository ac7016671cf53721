"""Recording products: with one matrix, as an MLP has, or with a batch, as attention has."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revcore._strategies import tiling

from .. import _private
from .._replay.snapshot import Sharing, edge_to
from .arguments import arguments_for, new, rows_of, window_of
from .layout import Layout
from .recipe import Argument, Batch, Operand, Operation, Rows, example_of, product
from .source import Source
from .tensor import Contents, Hollow, is_plain


def by_a_matrix(args: Any, given: Tensor | None) -> Any:
    *biases, x, matrix = args
    if not (isinstance(x, Hollow) and all(map(is_plain, (matrix, *biases)))):
        return NotImplemented
    window = x.window()
    width = matrix.shape[-1]
    if window is None or window.axis != -1 or not x.is_floating_point():
        return NotImplemented
    if any(bias.shape != (width,) for bias in biases) or not (
        rows := rows_of(x, window)
    ):
        return NotImplemented
    source = x.contents.source
    weight = Operand(matrix, -2, source.sharing)
    if (
        weight.requires_grad
        and given is not None
        and _private.share_storage(given, matrix)
    ):
        weight.edge = edge_to(given)
        weight.axis = -1
    if not source.lasting:
        # As in a layer that is not tiled, which may restore its weight afterwards.
        weight.saved = matrix.detach().T
    arguments: list[Argument] = [rows, weight]
    arguments += [Operand(bias, -1, "never") for bias in biases]
    example = product(*map(example_of, arguments))
    recipe = Operation(product, arguments, len(x), example, is_product=True)
    recipe.is_linear = not weight.requires_grad
    recipe.is_disposable = True
    return new([x], recipe, _private.hollow((len(x), width), None), -1, narrows(recipe))


def narrows(recipe: Operation) -> bool:
    """Whether a product takes wide rows back to about the width that they came from."""
    is_first = not any(one.is_product for one in recipe.earlier)
    return not (is_first or tiling.widens(recipe.given, recipe.example.shape[-1]))


def scores(source: Source, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`bmm` or `baddbmm` of real tensors, such as queries and keys."""
    *terms, x, keys = args
    if not (
        all(map(is_plain, args)) and _fit(x, keys) and source.picks_scores(x, keys)
    ):
        return NotImplemented
    like = _private.hollow((*x.shape[:2], keys.shape[2]), None)
    window = window_of(like, -1)
    assert window is not None
    if any(y.shape[-1:] != like.shape[-1:] or y.ndim > 3 for y in terms):
        return NotImplemented
    added = arguments_for(terms, window, source.sharing, is_sum=True)
    assert added is not None
    first = Operand(x, -1, source.sharing)
    source.started(first)
    recipe = _batched(Rows(first), keys, x.shape[1], source.sharing, added, kwargs)
    return source.kind.of(Contents(source, recipe, Layout.of(like, -1)), like)


def by_a_batch(x: Tensor, values: Tensor) -> Any:
    """`bmm` of lazy scores. Each tile must be part of one matrix, or whole ones."""
    if not (isinstance(x, Hollow) and is_plain(values) and _fit(x, values)):
        return NotImplemented
    if (window := x.window()) is None or window.axis != -1:
        return NotImplemented
    rows, own = rows_of(x, window), x.contents.recipe.tiling
    is_in_order = np.array_equal(own.origins, np.arange(own.grid.height))
    if not rows or rows.rows is not None or not is_in_order:
        return NotImplemented
    if own.grid.period != x.shape[1]:
        return NotImplemented
    recipe = _batched(rows, values, x.shape[1], x.contents.source.sharing, [], {})
    like = _private.hollow((*x.shape[:2], values.shape[2]), None)
    return new([x], recipe, like, -1, tiling.widens(values.shape[2], x.shape[2]))


def _fit(x: Tensor, y: Tensor) -> bool:
    """Whether Torch would multiply them, and there is something to multiply."""
    is_alike = x.ndim == y.ndim == 3 and x.dtype == y.dtype and x.is_floating_point()
    return is_alike and x.shape[::2] == y.shape[:2] and bool(x.numel() * y.numel())


def _batched(
    rows: Rows,
    matrices: Tensor,
    period: int,
    sharing: Sharing,
    terms: list[Argument],
    factors: dict[str, Any],
) -> Operation:
    axis = -1 if matrices.stride(-1) == 1 else -2  # Whichever needs no copy.
    length = matrices.shape[-3 - axis]
    arguments = [rows, Batch(Operand(matrices, axis, sharing), period, length), *terms]
    fn = partial(_multiply, length, axis == -2, factors)
    example = matrices.new_empty((0, matrices.shape[2]))
    return Operation(fn, arguments, len(matrices) * period, example, is_product=True)


def _multiply(
    length: int,
    is_transposed: bool,
    factors: dict[str, Any],
    x: Tensor,
    matrices: Tensor,
    *terms: Tensor,
) -> Tensor:
    matrices = matrices.unflatten(0, (-1, length))
    pair = (
        x.unflatten(0, (len(matrices), -1)),
        matrices.mT if is_transposed else matrices,
    )
    if not terms:
        return torch.bmm(*pair).flatten(0, 1)
    term = terms[0].expand(len(x), -1).unflatten(0, (len(matrices), -1))
    return torch.baddbmm(term, *pair, **factors).flatten(0, 1)

"""Products that we can call but not look into, such as a quantised layer's.

One joins a recipe only once it has passed a trial.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from revcore._base.errors import ReconstructionError
from revcore._base.types import Function
from revcore._strategies import tiling

from .. import _private
from .._arrays import can_read, without_autocast
from .._context.settings import Autocast
from .._replay.snapshot import snapshot
from .arguments import is_affordable, rows_of
from .calls import end_parts
from .layout import Layout, resized
from .products import narrows
from .recipe import Operand, Operation, Rows
from .recording import Recording
from .source import Source
from .tensor import Contents, Hollow, is_plain, make_real
from .tiles import gradients
from .trial import Opaque, Verdicts, verdict

_OF_SUBCLASSES: Verdicts = {}


def by_a_subclass(
    source: Source, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    """`linear` with a weight that is a subclass, as torchao's are."""
    if is_plain(weight) or isinstance(weight, Hollow) or weight.ndim != 2:
        return None
    if type(weight).__module__.startswith("torch."):  # Sharded, sparse or traced.
        return None
    held = [x for x in (weight, bias) if x is not None]

    def fn(rows: Tensor) -> Tensor:
        return linear(rows, weight, bias)

    shape = len(weight), weight.shape[1]
    return by_rows(source, input, Opaque(fn, shape, held, weight, _OF_SUBCLASSES))


def by_rows(source: Source, x: Tensor, product: Opaque) -> Tensor | None:
    """The lazy result of `product`; `None` if it must be called as it is."""
    end_parts("a quantised product", [x], {})
    is_lazy = isinstance(x, Hollow) and x.is_lazy
    if not is_lazy:
        make_real("a quantised product", [x])
    after, before = product.shape
    if (
        x.ndim < 2
        or x.shape[-1] != before
        or not x.numel()
        or not x.is_floating_point()
    ):
        return None
    if any(y.requires_grad for y in product.held) or not (is_lazy or is_plain(x)):
        return None
    with Recording():
        device = x.device
    empty = torch.empty(0, dtype=x.dtype, device=device)
    fn = partial(_call, Autocast([empty]).around(product.fn), x.ndim)
    may_start = tiling.widens(before, after) and can_read(empty)
    dtype = source.settled(
        lambda: verdict(product, fn, empty, x.ndim) if is_lazy or may_start else None
    )
    if dtype is None or (rows := _rows(source, x, product.shape)) is None:
        return None
    example = torch.empty((0, after), dtype=dtype, device=device)
    fn = partial(_checked, fn, product.held, _private.versions(product.held), example)
    recipe = Operation(fn, [rows], x.numel() // before, example, is_product=True)
    if not is_affordable(recipe):
        return None
    like = _private.hollow(resized(x.shape, -1, after), None)
    contents = Contents(source, recipe, Layout.of(like, -1), narrows(recipe))
    with Recording("a quantised product"):
        own = x.clone() if is_lazy else snapshot(x, source.sharing)
        result: Tensor = _Called.apply(own, fn, partial(source.kind.of, contents, like))
        for operand in recipe.operands() if result.grad_fn else ():
            operand.hand_edge_to(result.grad_fn)
    return result


def _rows(source: Source, x: Tensor, shape: tuple[int, int]) -> Rows | None:
    if isinstance(x, Hollow):
        window = x.window()
        is_ours = x.contents.source is source and window and window.axis == -1
        return rows_of(x, window) if window and is_ours else None
    if not source.picks_rows(x, shape):
        return None
    source.started(operand := Operand(x, -1, source.sharing, source.edge_to(x)))
    return Rows(operand)


def _call(fn: Function, ndim: int, rows: Tensor) -> Any:
    """`fn` of a matrix that has as many axes as its input had."""
    with _private.with_subclasses():
        return fn(rows.reshape(*[1] * (ndim - 2), *rows.shape)).flatten(0, -2)


def _checked(
    fn: Function,
    held: Sequence[Tensor],
    versions: list[int],
    none: Tensor,
    rows: Tensor,
) -> Any:
    if _private.versions(held) != versions:
        raise ReconstructionError(
            "A quantised weight was written before the tiles that use it had been "
            "evaluated. Write it between steps, or wrap only the layers."
        )
    return fn(rows) if len(rows) else none


class _Called(torch.autograd.Function):
    """The product's place in the graph. It runs only if tiles do not go round it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, fn: Function, make: Function) -> Any:
        ctx.fn = fn
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return make()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if (g := cotangents[0]) is None:
            return None, None, None
        (x,) = ctx.saved_tensors
        make_real("a quantised product", [x])
        x = x if torch.is_grad_enabled() else x.detach().requires_grad_()
        with torch.enable_grad(), without_autocast(g.device):
            y = ctx.fn(x.flatten(0, -2))
        return *gradients([y], [x], [g.reshape(y.shape)]), None, None

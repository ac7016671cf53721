"""`scaled_dot_product_attention`, where it would make an array of tokens by tokens.

Its plain kernel is ordinary operations, which run on lazy tensors. A fused kernel makes no
scores, but takes a copy of a mask in floating point, so it is called on slices of the
queries. A slice leaves out the keys that none of its queries may see.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, final

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from revcore._base.callables import substitute
from revcore._base.types import Function
from revcore._strategies import tiling

from .. import _private
from .._arrays import can_read, without_autocast
from .._context.settings import Autocast, Switches
from .._replay.snapshot import snapshot
from .layout import enlarged_strides
from .source import Source
from .tiles import gradients, wide

_ALIGNMENT = 16  # Keys. CUDA's kernels copy a mask whose rows are not so aligned.


def attend(
    source: Source,
    lazily: Callable[[], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    """`None` leaves the call to Torch."""
    if dtype := Autocast([query]).dtypes.get(query.device.type):
        query, key, value = (_cast(x, dtype) for x in (query, key, value))
        attn_mask = attn_mask if attn_mask is None else _cast(attn_mask, dtype)
    tensors = query, key, value
    if not _private.attention_is_fused(
        *tensors, attn_mask, dropout_p, is_causal, **options
    ):
        return lazily()
    if dropout_p:  # The kernel draws by the shape that it is given.
        return None
    kernel = partial(scaled_dot_product_attention, is_causal=is_causal, **options)
    call = partial(kernel, *tensors, attn_mask)
    if attn_mask is not None and attn_mask.dtype == torch.bool and not is_causal:
        has_rows = attn_mask.shape[-2:] == (query.shape[-2], key.shape[-2])
        copy = attn_mask.numel() * query.element_size() * has_rows
        rows = tiling.query_rows(query.shape[-2], copy, query.nbytes)
        if rows < query.shape[-2]:
            source.after_mask(copy)
            own = Autocast(tensors).around(kernel)
            tiles = list(_tiles(attn_mask, rows))
            call = partial(_InSlices.apply, own, tiles, attn_mask, *tensors)
    return source.attend(call, tensors)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As autocast will cast it. Which kernel runs depends on that."""
    return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x


class _Tile(NamedTuple):
    queries: slice
    keys: slice

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Its part of the queries, the keys and the values."""
        picks = self.queries, self.keys, self.keys
        return [x[..., own, :] for x, own in zip(tensors, picks, strict=True)]


def _tiles(mask: Tensor, size: int) -> Iterator[_Tile]:
    """Kernels differ on a query that sees no key, so its tile keeps them all."""
    length = mask.shape[-1]
    starts = range(0, mask.shape[-2], size)
    seen = [[0, length]] * len(starts)
    if can_read(mask):
        spans = []
        for part in mask.view(torch.uint8).split(size, -2):
            is_blind = part.amax(-1).min() == 0
            columns = part.amax(tuple(range(part.ndim - 1))) | is_blind
            spans.append(
                torch.stack([columns.argmax(), length - columns.flip(0).argmax()])
            )
        seen = torch.stack(spans).tolist()
    for start, (first, stop) in zip(starts, seen, strict=True):
        keys = slice(first - first % _ALIGNMENT, stop + -stop % _ALIGNMENT)
        yield _Tile(slice(start, start + size), keys)


class _InSlices(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Function, tiles: list[_Tile], mask: Tensor, *tensors: Tensor
    ) -> Any:
        ctx.kernel, ctx.tiles, ctx.switches = kernel, tiles, Switches.now()
        # The plain kernel saves its copy, so the mask may be written from now on.
        ctx.save_for_backward(snapshot(mask, "for a call"), *tensors)
        whole = None
        for tile in tiles:
            part = kernel(*tile.of(tensors), mask[..., tile.queries, tile.keys])
            if whole is None:
                shape = (*part.shape[:-2], mask.shape[-2], part.shape[-1])
                whole = part.new_empty_strided(shape, enlarged_strides(part, shape))
            whole[..., tile.queries, :] = part
        return whole

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (g,) = cotangents
        mask, *tensors = ctx.saved_tensors
        dtypes = tensors[0].dtype, *map(wide, tensors[1:])
        totals = [
            g.new_zeros(x.shape, dtype=d) for x, d in zip(tensors, dtypes, strict=True)
        ]
        is_followed = torch.is_grad_enabled()
        with contextlib.ExitStack() as stack:
            ctx.switches.restore(stack)
            stack.enter_context(without_autocast(g.device))
            for tile in ctx.tiles:
                with torch.enable_grad():
                    parts = [
                        x
                        if is_followed and x.requires_grad
                        else x.detach().requires_grad_()
                        for x in tile.of(tensors)
                    ]
                    result = ctx.kernel(*parts, mask[..., tile.queries, tile.keys])
                found = gradients([result], parts, [g[..., tile.queries, :]])
                for total, term in zip(tile.of(totals), found, strict=True):
                    total += term
                del result, found, term
        return None, None, None, *totals


@final
class Reusing(_private.LightDispatchMode):
    """Notes the fused kernels' results in `kept`, or gives those of a forward again."""

    def __init__(self, kept: list[Any] | Iterator[Any]) -> None:
        super().__init__()
        self._kept = kept

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not func.__name__.startswith("_scaled_dot_product"):
            return func(*args, **(kwargs or {}))
        if isinstance(self._kept, list):
            result = func(*args, **(kwargs or {}))
            self._kept.append(substitute(result, Tensor, Tensor.detach))
            return result
        if (result := next(self._kept, None)) is None:
            return func(*args, **(kwargs or {}))
        return substitute(result, Tensor, Tensor.detach)

"""Holding a tensor's values, and its place in the graph, as they are at one moment."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .. import _private
from .._arrays import is_captured

_SMALL = 2**12  # Bytes. Copying so few is faster than finding out whether we must.

Sharing: TypeAlias = Literal["never", "for a call", "for good"]
"""For how long a snapshot may share the memory of its original."""


def snapshot(x: Tensor, sharing: Sharing) -> Tensor:
    """A copy of `x`. If it can, it shares the memory of `x` until either is written.

    Torch makes the true copy when it hands out a pointer to write through, so that covers
    `.data`, NumPy and fused optimisers. It cannot see a pointer that is out already.
    """
    shared = _shared(x, sharing) if x.nbytes > _SMALL else None
    return x.clone() if shared is None else shared


def is_costly(x: Tensor, sharing: Sharing) -> bool:
    """Whether a snapshot of `x` takes memory of its own that is worth counting."""
    with torch.no_grad():
        return x.nbytes > _SMALL and _shared(x, sharing) is None


def _shared(x: Tensor, sharing: Sharing) -> Tensor | None:
    """Another tensor that holds the same memory may have given out a pointer to it.

    NumPy leaves such a storage unresizable. DLPack leaves no sign, so only a snapshot that
    ends with its layer's call trusts any other holder.
    """
    if sharing == "never" or is_captured(x):
        return None
    storage = x.untyped_storage()
    ours = 2 if _private.viewed(x) is None else 3  # `storage`, `x` and its base.
    has_others = _private.storage_owners(storage) > ours
    if has_others and (sharing == "for good" or not storage.resizable()):
        return None
    return _private.copy_on_write(x)


def in_place_of(x: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """What `make` returns, whose gradient goes to `x` unchanged."""
    result: Tensor = _InPlaceOf.apply(x, make)
    return result


def edge_to(x: Tensor) -> Tensor:
    """A tensor with no data, whose gradient goes where that of `x` would go now."""
    shape, dtype, device = x.shape, x.dtype, x.device
    with _private.without_dispatch():  # Or a mode would take it for a whole tensor.
        edge = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
    return in_place_of(x, lambda: edge)


class _InPlaceOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, make: Callable[[], Tensor]) -> Any:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return cotangents[0], None

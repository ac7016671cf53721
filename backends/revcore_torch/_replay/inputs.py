"""A replay's inputs, made to look as they did in the forward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from revcore._numerics.grid import Accumulator, read

from .._arrays import anchor


class MemoryLayout(NamedTuple):
    """What, besides its values, decides how a function treats a tensor."""

    requires_grad: bool
    strides: tuple[int, ...]


def layout_of(x: Tensor) -> MemoryLayout:
    return MemoryLayout(x.requires_grad, x.stride())


def laid_out(x: Tensor, layout: MemoryLayout) -> Tensor:
    strides = layout.strides
    if x.stride() == strides or not strides or 0 in strides:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def is_same(x: Tensor, view: Tensor) -> bool:
    plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return (
        plain
        and x.dtype == view.dtype
        and x.device == view.device
        and not x.is_meta
        and x.is_set_to(view)
    )


def decoded(stream: Accumulator, layout: MemoryLayout) -> Tensor:
    return laid_out(read(stream), layout)


def stand_in(x: Tensor) -> Tensor:
    """A detached `x` that requires grad, for a replay."""
    tensor: Tensor = _StandIn.apply(anchor(x.device), [x.detach()])
    return tensor


class _StandIn(torch.autograd.Function):
    """Makes a tensor require grad without making it a leaf.

    A graph holds its leaves, and a branch may let its replay's graph escape, as one
    that appends a loss to a list does.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, box: list[Tensor]) -> Tensor:
        return box[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, None]:
        return None, None

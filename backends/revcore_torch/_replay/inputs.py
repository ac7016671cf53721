"""A replay's inputs, made to look as they did in the forward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revcore._numerics.grid import Accumulator

from .. import _private
from .._arrays import anchor
from .._update import decode


class Look(NamedTuple):
    """What, besides its values, decides how a function treats a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    strides: tuple[int, ...]


def laid_out(x: Tensor, look: Look) -> Tensor:
    strides = look.strides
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


def decoded(stream: Accumulator, look: Look) -> Tensor:
    return laid_out(decode(stream), look)


def as_it_looked(stream: Accumulator | Tensor, look: Look, anchor: Tensor) -> Tensor:
    """A stream as the forward saw it, cut off from any graph."""
    x = stream.detach() if isinstance(stream, Tensor) else decode(stream)
    if x.stride() != look.strides:
        x = laid_out(x, look)
    return _stand_in(anchor, [x]) if look.requires_grad else x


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


_stand_in: Callable[..., Tensor] = _private.bare_apply(_StandIn)

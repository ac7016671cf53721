"""A few elements of what a step saved, for the guard.

A replay can give the right value from the wrong activations, as when they meet a weight
of zero.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TENSORS, _ELEMENTS = 24, 16


class Pick(NamedTuple):
    """Where to sample which residual, and whether that has a gradient, unlike a mask."""

    residual: int
    length: int
    stride: int
    moving: bool


def choose(
    saved: Sequence[Tensor], moving: Sequence[bool | None], shapes: Sequence[Any]
) -> list[Pick]:
    """Some plain, floating tensors on one device. Leave out those that `moving` omits.

    What has no gradient and none of the streams' `shapes` may be a kernel's workspace,
    and partly uninitialised.
    """
    found = [
        (i, x)
        for i, x in enumerate(saved)
        if type(x) is Tensor
        and x.layout == torch.strided
        and not x.is_nested
        and x.is_floating_point()
        and x.element_size() > 1  # Torch has few operations for 8 bits.
        and x.numel()
        and moving[i] is not None
        and (moving[i] or x.shape in shapes)
    ]
    found = [(i, x) for i, x in found if x.device == found[0][1].device]
    if len(found) > _TENSORS:
        found = [found[k * len(found) // _TENSORS] for k in range(_TENSORS)]
    return [Pick(i, *_spread(x), bool(moving[i])) for i, x in found]


def sample(
    picks: Sequence[Pick], saved: Sequence[Tensor], constants: bool
) -> Tensor | None:
    """The elements picked, of the tensors with a gradient and perhaps of `constants`."""
    parts = [
        x.as_strided((length,), (stride,))
        if (x := saved[i].data).is_contiguous()
        else x.take(torch.arange(0, length * stride, stride, device=x.device))
        for i, length, stride, moving in picks
        if moving or constants
    ]
    return torch.cat(parts) if parts else None


def _spread(x: Tensor) -> tuple[int, int]:
    return min(x.numel(), _ELEMENTS), max((x.numel() - 1) // (_ELEMENTS - 1), 1)

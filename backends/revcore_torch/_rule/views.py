"""Overwriting a view without copying its base.

Autograd answers a write to a view with a `CopySlices` node, which copies the cotangent
of the base and then that of the view. So a rule declares that it wrote the base itself,
and finds the view's part of the base's cotangent through a `Window`.
"""

from typing import final

import torch
from torch import Tensor

from .. import _private


@final
class Window:
    """Where a view lies in its base.

    Attributes:
        covers: Whether it shows every element, as a transpose or a reshape does.
    """

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self.covers = view.numel() == base.numel() and is_dense(view) and is_dense(base)
        self._view, self._base = _Geometry(view), _Geometry(base)
        self._offset = view.storage_offset() - base.storage_offset()

    def of(self, whole: Tensor) -> Tensor:
        """The view's part of `whole`, which must fit."""
        if self.covers:
            # Unlike `as_strided`, these have a backward that copies nothing.
            return _relaid(whole, self._base, self._view)
        offset = whole.storage_offset() + self._offset
        return whole.as_strided(self._view.shape, self._view.strides, offset)

    def back(self, part: Tensor) -> Tensor:
        """The inverse of `of`, for a window that covers its base."""
        return _relaid(part, self._view, self._base)

    def fits(self, whole: Tensor) -> bool:
        """Whether `whole` is laid out as `of` requires."""
        return self.covers or whole.stride() == self._base.strides

    def blank(self, like: Tensor) -> Tensor:
        """Zeros that fit."""
        return like.new_empty_strided(self._base.shape, self._base.strides).zero_()


def window_of(x: Tensor) -> Window | None:
    """`None` if `x` is no view, or one that reinterprets its base's elements."""
    base = _private.base(x)
    same = (x.dtype, x.is_conj(), x.is_neg()) == (
        base.dtype,
        base.is_conj(),
        base.is_neg(),
    )
    return (
        Window(x, base) if base is not x and same and torch.is_grad_enabled() else None
    )


def is_dense(x: Tensor) -> bool:
    """Whether the elements of `x` fill a block of memory, each in its own place."""
    expected = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def may_overlap(x: Tensor) -> bool:
    """Whether a step along some axis fails to clear all the axes of smaller stride."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return x.numel() > 0
        reach += stride * (size - 1)
    return False


@final
class _Geometry:
    def __init__(self, x: Tensor) -> None:
        self.shape, self.strides = x.shape, x.stride()
        self.order = sorted(range(x.ndim), key=lambda axis: -self.strides[axis])


def _relaid(x: Tensor, old: _Geometry, new: _Geometry) -> Tensor:
    """`x`, whose elements correspond to `old`'s, as they would be arranged in `new`."""
    flat = x.permute(old.order).reshape([new.shape[axis] for axis in new.order])
    return flat.permute(sorted(range(flat.ndim), key=new.order.__getitem__))

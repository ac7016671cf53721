"""Seeing a tensor as a matrix, whose rows lie along one of its axes.

Axes count from the end, so that tensors that are broadcast together agree on them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Indices: TypeAlias = npt.NDArray[np.int64]


def as_matrix(x: Tensor, axis: int) -> Tensor:
    """A scalar stays one, since Torch promotes it by other rules."""
    if not x.ndim or (x.ndim, axis) == (2, -1):
        return x
    x = x.reshape(_padded(x.shape, axis)).movedim(axis, -1)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def from_matrix(matrix: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The inverse of `as_matrix`."""
    if not shape or (len(shape), axis) == (2, -1):
        return matrix
    sizes = _padded(shape, axis)
    sizes.append(sizes.pop(axis))
    return matrix.reshape(sizes).movedim(-1, axis).reshape(shape)


def resized(shape: Sequence[int], axis: int, size: int = 1) -> list[int]:
    """`shape`, with `size` along `axis`."""
    sizes = _padded(shape, axis)
    sizes[axis] = size
    return sizes


def _padded(shape: Sequence[int], axis: int) -> list[int]:
    return [1] * (-axis - len(shape)) + list(shape)


class Window(NamedTuple):
    """The part of a matrix that a tensor shows.

    Attributes:
        axis: The one that runs along the columns; `None` if it shows only one of them.
        rows: The number of each row, in the tensor's shape but for a 1 along `axis`.
    """

    axis: int | None
    rows: Indices
    columns: slice


class Layout(NamedTuple):
    """How a matrix lies in memory: as an array of shape `(height / step, width, step)`."""

    height: int
    width: int
    step: int = 1

    @classmethod
    def of(cls, like: Tensor, axis: int) -> "Layout":
        """The layout of a new, dense tensor."""
        height, width = math.prod(resized(like.shape, axis)), like.shape[axis]
        return cls(height, width, like.stride(axis) if width > 1 and height else 1)

    def window(self, x: Tensor) -> Window | None:
        """What a view shows, from its strides; `None` unless its rows are of our rows."""
        height, width, step = self
        sizes = list(x.shape)
        strides = x.stride()
        along = [
            d
            for d in range(-x.ndim, 0)
            if sizes[d] > 1 and step <= strides[d] < step * width
        ]
        if len(along) > 1 or not width:
            return None
        axis = -1 if sizes[-1:] == [1] else None
        first = last = int(x.storage_offset()) // step % width
        skip = 1
        if along:
            (axis,) = along
            skip, rest = divmod(strides[axis], step)
            last += (sizes[axis] - 1) * skip
            sizes[axis] = 1
            if rest or last >= width:
                return None
        if math.prod(sizes) > height:
            return None
        starts = np.asarray(x.storage_offset())
        for size, stride in zip(sizes, strides, strict=True):
            starts = starts[..., None] + stride * np.arange(size)
        if np.any(starts // step % width != first):
            return None
        rows = starts // (step * width) * step + starts % step
        return Window(axis, rows, slice(first, last + 1, skip))

    def stored(self, matrix: Tensor) -> Tensor:
        """`matrix` in this layout, alone in its storage."""
        stored = matrix.reshape(self.height // self.step, self.step, self.width).mT
        is_alone = matrix.untyped_storage().nbytes() == matrix.nbytes
        if is_alone and stored.is_contiguous():
            return stored
        return stored.clone(memory_format=torch.contiguous_format)


def miniature(x: Tensor) -> Tensor:
    """A small tensor on the CPU, for which an operation orders its result's axes alike."""
    sizes = [min(size, 2) for size in x.shape]
    inner = [stride for size, stride in _axes(x) if size > 1 and stride]
    strides = [
        stride and 2 ** sum(other < stride for other in inner) for stride in x.stride()
    ]
    if x.numel() != 1 + sum((size - 1) * stride for size, stride in _axes(x)):
        strides = [2 * stride for stride in strides]  # It has gaps.
    memory = torch.ones(1 + sum(strides), dtype=x.dtype, device="cpu")
    return memory.as_strided(sizes, strides)


def enlarged_strides(small: Tensor, shape: Sequence[int]) -> list[int]:
    """The strides of a dense tensor of `shape`, with its axes ordered as in `small`."""
    axes = list(zip(shape, small.stride(), strict=True))
    return [
        math.prod(size or 1 for size, other in axes if other < stride)
        for _, stride in axes
    ]


def _axes(x: Tensor) -> list[tuple[int, int]]:
    return list(zip(x.shape, x.stride(), strict=True))

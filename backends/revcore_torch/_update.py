"""Adding a value to an accumulator, in place where that is allowed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from revcore._base.types import Function
from revcore._numerics import grid
from revcore._numerics.grid import SHIFT, Accumulator

from . import _private
from ._fused import kernels_for
from ._spill import Spill, differences, room, spills_of

# So many elements of each operand, and their float64 copy, stay in a CPU's cache.
_BLOCK = 2**15
# A shift is worked out this much smaller, where it leaves the exponent's highest bit free.
# Dropping that bit with the mantissa then makes it finite, if it was not.
_SCALE, _EXPONENT = 2.0**400, 0x3FF << 52


def update_stream(
    stream: Accumulator, value: Tensor, sign: int, dtype: Any, sketch: Function | None
) -> tuple[Accumulator, Any]:
    """`grid.update_stream`, with the same bits and no temporary of the stream's size."""
    spills = stream.spills
    if (
        stream.grid.layout != "wide"
        or stream.grid.fixed
        or dtype.is_complex
        or torch.compiler.is_compiling()
        or _private.in_func_transform()
    ):
        new, sketched = grid.update_stream(stream, value, sign, dtype, sketch)
        if spills is not None:
            spills += spills_of(
                stream.planes, stream.grid.add(new.planes, value, -sign)
            )
        return new, sketched
    x, view = value.detach(), stream.view
    if not stream.planes:
        return Accumulator((x.double(),), value.clone(), stream.grid, dtype), None
    # A copy keeps the strides, on which the order of a later dropout's draws depends.
    plane = stream.planes[0] if stream.owned else stream.planes[0].clone()
    if view is not None:  # Autograd's own node, whose value is replaced below.
        view = view + value if sign > 0 else view - value
    arrays = (plane, x) if view is None else (plane, x, view.detach())
    new = Accumulator((plane,), view, stream.grid, dtype)
    if plane.is_cpu and type(plane) is Tensor and type(x) is Tensor:
        _add_on_host(sign, arrays, spills)
    elif (kernels := kernels_for(x)) and _are_dense_alike(arrays):
        at_once = sketch is not None and x.is_contiguous()
        sums = kernels.update(x, plane, view, sign, spills, sketch=at_once)
        return new, sketch and sketch(x, sums)
    else:
        _add(sign, spills, *arrays)
    return new, sketch and sketch(x)


def _are_dense_alike(arrays: Sequence[Tensor]) -> bool:
    """Whether a kernel may take these arrays of one shape as they lie in memory."""
    first = arrays[0]
    for x in arrays:
        if type(x) is not Tensor or x.device != first.device or x.is_neg():
            return False
    if all(map(Tensor.is_contiguous, arrays)):
        return True
    dense = torch.empty_like(first, device="meta").stride()
    return all(x.stride() == dense for x in arrays)


def _add(
    sign: int,
    spills: list[Spill] | None,
    plane: Tensor,
    x: Tensor,
    view: Tensor | None = None,
) -> None:
    term = _coarsened(plane, x, sign)
    if spills is not None:
        spills += spills_of(
            [plane], [plane.add(term, alpha=sign).sub_(term, alpha=sign)]
        )
    plane.add_(term, alpha=sign)
    if view is not None:
        view.copy_(plane)


def _coarsened(plane: Tensor, x: Tensor, sign: int) -> Tensor:
    """That of `grid`, with two temporaries."""
    term = x.double()
    shift = plane.add(term, alpha=0.5 * sign).mul_(SHIFT / _SCALE)
    _private.local(shift).view(torch.int64).bitwise_and_(_EXPONENT)
    return term.add_(shift, alpha=_SCALE).sub_(shift, alpha=_SCALE)


def _add_on_host(
    sign: int, arrays: Sequence[Tensor], spills: list[Spill] | None
) -> None:
    whole = arrays[0]
    places, values, count = [], [], 0
    blocks = (
        _blocks(arrays) if whole.numel() > _BLOCK else [(arrays, whole.shape, 0, 0)]
    )
    for (plane, x, *view), shape, axis, start in blocks:
        term = _coarsened(plane, x, sign)
        if spills is not None:
            back = plane.add(term, alpha=sign).sub_(term, alpha=sign)
            # Torch compares one element at a time, so a block takes NumPy less time.
            is_small = plane.numel() < 2**13
            if not (
                back.equal(plane)
                if is_small
                else np.array_equal(back.numpy(), plane.numpy())
            ):
                lost = differences([plane], [back])
                count += int(lost.sum())
                if count <= room(whole):
                    places.append(_flat(lost.nonzero(), shape, axis, start))
                    values.append(plane[lost])
        plane.add_(term, alpha=sign)
        if view:
            view[0].copy_(plane)
    if spills is not None and count:
        kept = torch.cat([*places, whole.new_empty(0, dtype=torch.int64)])
        spills.append(
            Spill(kept, values and [torch.cat(values)], kept.new_tensor(count))
        )


def _flat(indices: Tensor, shape: Sequence[int], axis: int, start: int) -> Tensor:
    """Those in an array of `shape`, from those in its block from `start` along `axis`."""
    strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    offset = start * strides[axis] if start else 0
    return (indices * indices.new_tensor(strides)).sum(1) + offset


def decode(stream: Accumulator) -> Tensor:
    """`stream.grid.decode`, with no temporary."""
    if stream.grid.layout == "wide" and not stream.dtype.is_complex:
        return cast(Tensor, stream.planes[0].type(stream.dtype))
    return cast(Tensor, stream.grid.decode(stream.dtype, stream.planes))


def _blocks(arrays: Sequence[Tensor]) -> Iterator[tuple[Any, Sequence[int], int, int]]:
    """Matching pieces of about `_BLOCK` elements, each with its place for `_flat`."""
    if all(x.is_contiguous() for x in arrays):
        arrays = [x.view(-1) for x in arrays]
    first = arrays[0]
    axis = max(range(first.ndim), key=lambda i: (first.shape[i] > 1) * first.stride(i))
    rows = max(_BLOCK * first.shape[axis] // first.numel(), 1)
    pieces = zip(*(x.split(rows, axis) for x in arrays), strict=True)
    return ((piece, first.shape, axis, i * rows) for i, piece in enumerate(pieces))


def attach(
    decode: Function, planes: Sequence[Tensor], terms: Sequence[Tensor]
) -> Tensor:
    if torch.compiler.is_compiling():
        exact = decode(planes)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in terms)):
            return cast(Tensor, exact)
        rounded = sum(terms[1:], terms[0]).to(exact.dtype)
        zero = rounded - rounded.detach()
        return torch.where(zero == 0, exact + zero, rounded)
    if _private.in_func_transform():
        return cast(Tensor, _Sum.apply(decode, len(planes), *planes, *terms))
    view = terms[0].clone() if len(terms) == 1 else sum(terms[1:], terms[0])
    view.detach().copy_(decode(planes))
    return view


class _Sum(torch.autograd.Function):
    """An exact sum under `torch.func`: the planes' value, and the terms' derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(decode: Function, count: int, *tensors: Tensor) -> Any:
        return decode(tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.count, ctx.dtype = inputs[1], output.dtype
        ctx.real = [not x.is_complex() for x in inputs[2:]]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        # The engine casts each cotangent to its term's precision.
        (g,), pairs = cotangents, zip(ctx.needs_input_grad[2:], ctx.real, strict=True)
        return (
            None,
            None,
            *((g.real if real else g) if need else None for need, real in pairs),
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        terms = [t.to(ctx.dtype) for t in tangents[2 + ctx.count :] if t is not None]
        return sum(terms[1:], terms[0].clone())

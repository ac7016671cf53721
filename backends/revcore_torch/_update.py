"""Adding a value to an accumulator, in place where that is allowed."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from revcore._base.types import Function
from revcore._numerics import grid
from revcore._numerics.grid import ROUNDER, Accumulator

from . import _private
from ._fused import kernels_for

# So many elements of each operand, and their float64 copy, stay in a CPU's cache.
_BLOCK = 2**15


def update_stream(
    stream: Accumulator, value: Tensor, sign: int, dtype: Any, sketch: Function | None
) -> tuple[Accumulator, Any]:
    """`grid.update_stream`, with the same bits and no temporary of the stream's size."""
    if (
        stream.grid.layout != "wide"
        or dtype.is_complex
        or torch.compiler.is_compiling()
        or _private.in_func_transform()
    ):
        return grid.update_stream(stream, value, sign, dtype, sketch)
    x, view, resolution = value.detach(), stream.view, stream.resolution
    if not stream.planes:
        plane, view = torch.zeros_like(x, dtype=torch.float64), value.clone()
    else:
        # A copy keeps the strides, on which the order of a later dropout's draws depends.
        plane = stream.planes[0] if stream.owned else stream.planes[0].clone()
        if view is not None:  # Autograd's own node, whose value is replaced below.
            view = view + value if sign > 0 else view - value
    arrays = (plane, x) if view is None else (plane, x, view.detach())
    new = Accumulator((plane,), view, resolution, stream.grid, dtype)
    if plane.is_cpu and plane.numel() > _BLOCK:
        for block in _blocks(arrays):
            _add(resolution, sign, *block)
    elif not x.is_cpu and (kernels := kernels_for(x)) and _are_dense_alike(arrays):
        at_once = sketch is not None and x.is_contiguous()
        sums = kernels.update(x, plane, resolution, view, sign, sketch=at_once)
        return new, sketch and sketch(x, sums)
    else:
        _add(resolution, sign, *arrays)
    return new, sketch and sketch(x)


def resolution_after(stream: Accumulator, value: Tensor) -> Tensor:
    """`grid.resolution_after`, which reads `value` only if the stream has no size."""
    own = stream.resolution
    if torch.compiler.is_compiling() or _private.in_func_transform():
        return cast(Tensor, grid.resolution_after(stream, value))
    if own.is_cpu and type(own) is Tensor:
        return own if own.item() else cast(Tensor, stream.grid.resolution(value))
    if not value.is_cpu and stream.grid.layout == "wide" and not stream.grid.fixed:
        x = value.detach()
        if (kernels := kernels_for(x)) and x.device == own.device:
            return kernels.resolution(
                own, x if _are_dense_alike([x]) else x.contiguous()
            )
    return cast(Tensor, grid.resolution_after(stream, value))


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
    resolution: Tensor, sign: int, plane: Tensor, x: Tensor, view: Tensor | None = None
) -> None:
    plane.add_(
        x.double().add_(resolution, alpha=ROUNDER).add_(resolution, alpha=-ROUNDER),
        alpha=sign,
    )
    if view is not None:
        view.copy_(plane)


def decode(stream: Accumulator) -> Tensor:
    """`stream.grid.decode`, with no temporary."""
    if stream.grid.layout == "wide" and not stream.dtype.is_complex:
        return cast(Tensor, stream.planes[0].type(stream.dtype))
    return cast(Tensor, stream.grid.decode(stream.dtype, stream.planes))


def _blocks(arrays: Sequence[Tensor]) -> Iterable[Sequence[Tensor]]:
    """Arrays of one shape, in matching pieces of about `_BLOCK` elements."""
    first = arrays[0]
    if all(x.is_contiguous() for x in arrays):
        return zip(*(x.view(-1).split(_BLOCK) for x in arrays), strict=True)
    axis = max(range(first.ndim), key=lambda i: (first.shape[i] > 1) * first.stride(i))
    rows = max(_BLOCK * first.shape[axis] // first.numel(), 1)
    return zip(*(x.split(rows, axis) for x in arrays), strict=True)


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

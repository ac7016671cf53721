"""Recording operations that make each row from the same row of their arguments."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revcore._base.types import Function

from .. import _private
from .arguments import are_narrow, new, operation, rows_of, window_of
from .layout import Window, enlarged_strides, miniature, resized
from .recipe import Operation, example_of
from .tensor import Hollow, hollow_among, is_plain

aten = torch.ops.aten

_UNTAGGED = "_to_copy", "masked_fill", "hardswish"
_SUMS = "add", "sub", "rsub", "neg", "_to_copy", "clone"
_SCALINGS = "mul", "div"


def is_elementwise(func: Any) -> bool:
    if torch.Tag.nondeterministic_seeded in func.tags:
        return False
    return torch.Tag.pointwise in func.tags or func.overloadpacket.__name__ in _UNTAGGED


def bound(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Function, list[Any]]:
    """`func` as a function of the tensors among its arguments, and those."""
    places = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
    rest = [None if i in places else x for i, x in enumerate(args)]

    def fn(*tensors: Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return func(*[given.get(i, x) for i, x in enumerate(rest)], **kwargs)

    return fn, [args[i] for i in places]


def row_by_row(func: Any, args: Any, kwargs: Any, result: Window | None) -> Any:
    """The recipe of an elementwise operation."""
    fn, tensors = bound(func, args, kwargs)
    name = func.overloadpacket.__name__
    if (recipe := operation(fn, tensors, result, name in _SUMS)) is not None:
        is_scaled = name in _SCALINGS and len(tensors) == 1 and tensors[0] is args[0]
        recipe.is_linear = name in _SUMS or is_scaled
        recipe.is_disposable = name in (*_SUMS, *_SCALINGS)
    return recipe


def elementwise(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [x for x in args if isinstance(x, Tensor)]
    lazies = hollow_among(tensors)
    window = lazies[0].window() if lazies else None
    if window is None or (axis := window.axis) is None or has_tensors(kwargs):
        return NotImplemented
    if kwargs.get("pin_memory"):
        return NotImplemented
    if not all(isinstance(x, Hollow) or is_plain(x) for x in tensors):
        return NotImplemented
    try:
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError:  # Torch has its own words for it.
        return NotImplemented
    heights = [math.prod(resized(x.shape, axis)) for x in lazies]
    if math.prod(resized(shape, axis)) > max(heights):
        return NotImplemented
    strides = None
    if "memory_format" in kwargs or not all(x.is_contiguous() for x in tensors):
        on_host = {name: x for name, x in kwargs.items() if name != "device"}
        with _private.without_dispatch(), torch.no_grad():
            small = bound(func, args, on_host)[0](*map(miniature, tensors))
        strides = enlarged_strides(small, shape)
    like = _private.hollow(shape, strides)
    kwargs = {name: x for name, x in kwargs.items() if name != "memory_format"}
    if (recipe := row_by_row(func, args, kwargs, window_of(like, axis))) is None:
        return NotImplemented
    return new(lazies, recipe, like, axis, are_narrow(lazies))


def has_tensors(kwargs: dict[str, Any]) -> bool:
    return any(isinstance(x, Tensor) for x in kwargs.values())


def filled(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`zeros_like` and its kin. Two reads must agree, so an empty tensor has zeros."""
    func = aten.zeros_like.default if func is aten.empty_like.default else func
    with torch.no_grad():
        return elementwise(func, args, kwargs)


def log_sigmoid(func: Any, x: Hollow) -> Any:
    """Its result, and then what the CPU's backward needs. Other devices need nothing."""
    if (result := elementwise(aten.log_sigmoid.default, [x], {})) is NotImplemented:
        return NotImplemented
    if x.contents.device.type != "cpu":
        return result, torch.empty(0, dtype=x.dtype, device=x.contents.device)
    with torch.no_grad():
        like = _private.hollow(x.shape, None)
        window = window_of(like, -1)
        if (recipe := operation(lambda y: func(y)[1], [x], window)) is None:
            return NotImplemented
        buffer = new([x], recipe, like, -1, x.contents.is_narrow)
    return NotImplemented if buffer is NotImplemented else (result, buffer)


def along_a_row(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A softmax, or a reduction that keeps its axis."""
    x, dim, *rest = args
    window = x.window()
    if window is None or (axis := window.axis) is None:
        return NotImplemented
    is_list = isinstance(dim, list)
    reduces = "softmax" not in func.__name__
    if (dim if is_list else [dim]) not in ([axis], [axis + x.ndim]):
        return NotImplemented
    if reduces and rest != [True]:
        return NotImplemented
    like = _private.hollow(resized(x.shape, axis) if reduces else x.shape, None)

    def fn(rows: Tensor) -> Any:
        return func(rows, [-1] if is_list else -1, *rest, **kwargs)

    def recorded(own: Function) -> Any:
        if (recipe := operation(own, [x], window_of(like, axis))) is None:
            return NotImplemented
        return new([x], recipe, like, axis, x.contents.is_narrow)

    if func is not aten.max.dim:
        return recorded(fn)
    both = recorded(lambda y: fn(y)[0]), recorded(lambda y: fn(y)[1])
    return NotImplemented if any(y is NotImplemented for y in both) else both


def normalised(func: Any, args: Any) -> Any:
    """A normalisation's result, and then the statistics that its backward needs."""
    x = args[0]
    fn, tensors = bound(func, args, {})
    results = []
    for i in range(3 if func is aten.native_layer_norm.default else 2):

        def one(rows: Tensor, *weights: Tensor, i: int = i) -> Any:
            return fn(rows, *(weight[0] for weight in weights))[i]

        like = _private.hollow(resized(x.shape, -1) if i else x.shape, None)
        if (recipe := operation(one, tensors, window_of(like, -1))) is None:
            return NotImplemented
        results.append(new([x], recipe, like, -1, x.contents.is_narrow))
    return (
        NotImplemented if any(y is NotImplemented for y in results) else tuple(results)
    )


def indexed(x: Hollow, indices: Sequence[Tensor | None]) -> Any:
    """Some rows, or the same columns of each row."""
    window = x.window()
    given = [i for i in indices if i is not None]
    strides = [
        stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1
    ]
    if window is None or window.axis != -1 or strides != sorted(strides, reverse=True):
        return NotImplemented
    if not all(is_plain(i) and i.is_contiguous() for i in given):
        return NotImplemented
    masks = [i for i in given if i.dtype in (torch.bool, torch.uint8)]
    named = len(indices) + sum(mask.ndim - 1 for mask in masks)
    if named < x.ndim:
        on_host = [i if i is None else i.cpu() for i in indices]
        picked = aten.index.Tensor(torch.from_numpy(window.rows), on_host).numpy()
        if picked.size > x.contents.layout.height:
            return NotImplemented
        fn: Function = Tensor.clone
        rows, shape = rows_of(x, window, picked), picked.shape
    elif len(given) == 1 and given[0].ndim == 1:
        columns = torch.arange(x.shape[-1], device=given[0].device)[given[0]]
        fn = operator.itemgetter((slice(None), columns))
        rows, shape = rows_of(x, window), x.shape
    else:
        return NotImplemented
    if rows is None:
        return NotImplemented
    example = fn(example_of(rows))
    recipe = Operation(fn, [rows], math.prod(shape[:-1]), example)
    recipe.is_linear = recipe.is_disposable = True
    like = _private.hollow(resized(shape, -1, example.shape[-1]), None)
    return new([x], recipe, like, -1, x.contents.is_narrow)

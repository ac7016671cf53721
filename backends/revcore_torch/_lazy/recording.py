"""Noting operations in recipes, in place of running their kernels.

This sits below autograd, which has by then resolved the call, cast its arguments and built
its node. Each function here gives `NotImplemented` to ask for real tensors.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from revcore._base.types import Function
from revcore._strategies import tiling

from .. import _private
from .._arrays import without_autocast
from .._replay.snapshot import Sharing, edge_to
from .layout import Indices, Layout, Window, enlarged_strides, miniature, resized
from .recipe import Argument, Operand, Operation, Rows, example_of, product
from .tensor import Contents, Hollow, hollow_among, is_plain, make_real

aten = torch.ops.aten

_UNTAGGED = "_to_copy", "masked_fill", "hardswish"
_SUMS = "add", "sub", "rsub", "neg", "_to_copy", "clone"
_SCALINGS = "mul", "div"
_ALONG_A_ROW = "_softmax", "_log_softmax", "mean"
_NORMS = "native_layer_norm", "_fused_rms_norm"
_NEW = "new_zeros", "new_ones", "new_full", "new_empty"


@final
class Recording(_private.LightDispatchMode):
    """While it is entered, operations on lazy tensors give lazy tensors if they can.

    Args:
        cause: The name of the user's call, in case they cannot.
        weight: The weight of `linear`, so that its gradient needs no transpose.
    """

    def __init__(self, cause: str = "", weight: Tensor | None = None) -> None:
        super().__init__()
        self._cause = cause
        self._weight = weight

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if lazies := hollow_among(args, kwargs):
            if func is _private.DEVICE:
                return lazies[0].contents.device
            if all(x.is_lazy for x in lazies):
                with without_autocast(lazies[0].contents.device):
                    result = self._record(func, args, kwargs)
                if result is not NotImplemented:
                    return result
            make_real(self._cause, lazies)
        return func(*args, **kwargs)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm"):
            return NotImplemented if kwargs else _product(args, self._weight)
        if func is aten.mse_loss.default and args[2:] == (0,):  # With no reduction.
            return _elementwise(func, args, kwargs)
        if _private.writes_argument(func):
            return _in_place(func, args, kwargs)
        if _is_elementwise(func):
            return _elementwise(func, args, kwargs)
        if not isinstance(x := args[0], Hollow) or hollow_among(args[1:], kwargs):
            return NotImplemented
        if func.is_view or name == "_unsafe_view":
            return _view(
                func if func.is_view else aten.view.default, x, args[1:], kwargs
            )
        if name in _NEW:
            return func(example_of(Rows(x.contents.recipe)), *args[1:], **kwargs)
        if name == "index":
            return _index(x, args[1])
        if name in _ALONG_A_ROW and len(args) > 2:
            return _along_a_row(func, args, kwargs)
        if name in _NORMS and len(args[1]) == 1:
            return _normalised(func, args)
        return NotImplemented


def rows_of(x: Hollow, window: Window, rows: Indices | None = None) -> Rows | None:
    """`x` as an argument that gives these `rows` of its contents, or all its own."""
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    if is_tracked and not x.contents.recipe.requires_grad:
        return None
    height, width, _ = x.contents.layout
    rows = (window.rows if rows is None else rows).ravel()
    columns = slice(None) if window.columns == slice(0, width, 1) else window.columns
    return Rows(x.contents.recipe, _unless_all(rows, height), columns, not is_tracked)


def _unless_all(rows: Indices, height: int) -> Indices | None:
    return None if np.array_equal(rows, np.arange(height)) else rows


def arguments_for(
    tensors: Sequence[Tensor], result: Window, sharing: Sharing
) -> list[Argument] | None:
    """What stands for each of `tensors`, which are broadcast along the rows of `result`."""
    assert result.axis is not None
    order = np.argsort(result.rows, axis=None, kind="stable")

    def spread(rows: Indices) -> Indices:
        return np.broadcast_to(rows, result.rows.shape).ravel()[order]

    found: list[Any] = []
    for x in tensors:
        if isinstance(x, Hollow):
            window = x.window()
            if window is None or window.axis != result.axis:
                return None
            found.append(rows_of(x, window, spread(window.rows)))
        elif is_plain(x):
            x = x if x.requires_grad else _unexpanded(x, result.axis)
            sizes = resized(x.shape, result.axis)
            # Masks and labels live in buffers, which cannot grow while they are shared.
            is_scores = x.is_floating_point() and math.prod(sizes) > 1
            operand = Operand(x, result.axis, sharing if is_scores else "never")
            height = math.prod(sizes)
            rows = _unless_all(spread(np.arange(height).reshape(sizes)), height)
            found.append(operand if height == 1 else Rows(operand, rows))
        else:
            return None
    return None if any(x is None for x in found) else found


def _unexpanded(x: Tensor, axis: int) -> Tensor:
    for d in range(-x.ndim, 0):
        if d != axis and x.shape[d] > 1 and not x.stride(d):
            x = x.narrow(d, 0, 1)
    return x


def _new(
    lazies: Sequence[Hollow],
    recipe: Operation,
    like: Tensor,
    axis: int,
    is_narrow: bool,
) -> Any:
    first = lazies[0]
    if not _is_affordable(recipe):
        return NotImplemented
    contents = Contents(first.contents.source, recipe, Layout.of(like, axis), is_narrow)
    return first.of(contents, like)


def _is_affordable(recipe: Operation) -> bool:
    """A recipe holds the terms that it adds, where the plain model would free them."""
    held = sum(
        x.recipe.value.nbytes
        for one in recipe.operations
        for x in one.arguments
        if not one.is_root and (one.is_linear or not one.requires_grad)
        if isinstance(x, Rows) and isinstance(x.recipe, Operand)
    )
    size = max(x.element_size() for x in recipe.examples()) * recipe.largest
    return tiling.may_extend(len(recipe.earlier), held, size)


def _are_narrow(lazies: Sequence[Hollow]) -> bool:
    return all(x.contents.is_narrow for x in lazies)


def _view(func: Any, x: Hollow, args: Any, kwargs: dict[str, Any]) -> Any:
    height, width, _ = x.contents.layout
    with _private.without_dispatch():
        memory = torch.empty(height * width, dtype=x.dtype, device="meta")
        twin = memory.as_strided(x.shape, x.stride(), x.storage_offset())
        result = func(twin, *args, **kwargs)
    views = [result] if isinstance(result, Tensor) else result
    if any(view.dtype != x.dtype for view in views):
        return NotImplemented
    views = [x.of(x.contents, view) for view in views]
    return views[0] if isinstance(result, Tensor) else views


def _product(args: Any, given: Tensor | None) -> Any:
    *biases, x, matrix = args
    if not (isinstance(x, Hollow) and all(map(is_plain, (matrix, *biases)))):
        return NotImplemented
    window = x.window()
    width = matrix.shape[-1]
    if window is None or window.axis != -1 or not x.is_floating_point():
        return NotImplemented
    if any(bias.shape != (width,) for bias in biases) or not (
        rows := rows_of(x, window)
    ):
        return NotImplemented
    source = x.contents.source
    weight = Operand(matrix, -2, source.sharing)
    if (
        weight.requires_grad
        and given is not None
        and _private.share_storage(given, matrix)
    ):
        weight.edge = edge_to(given)
        weight.axis = -1
    if not source.lasting:
        # As in a layer that is not tiled, which may restore its weight afterwards.
        weight.saved = matrix.detach().T
    arguments: list[Argument] = [rows, weight]
    arguments += [Operand(bias, -1, "never") for bias in biases]
    example = product(*map(example_of, arguments))
    recipe = Operation(product, arguments, len(x), example)
    recipe.is_linear = not weight.requires_grad
    recipe.is_disposable = True
    is_first = all(one.fn is not product for one in recipe.earlier)
    is_narrow = not (is_first or tiling.widens(recipe.given, width))
    return _new([x], recipe, _private.hollow((len(x), width), None), -1, is_narrow)


def _is_elementwise(func: Any) -> bool:
    if torch.Tag.nondeterministic_seeded in func.tags:
        return False
    return torch.Tag.pointwise in func.tags or func.overloadpacket.__name__ in _UNTAGGED


def _bound(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Function, list[Any]]:
    """`func` as a function of the tensors among its arguments, and those."""
    places = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
    rest = [None if i in places else x for i, x in enumerate(args)]

    def fn(*tensors: Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return func(*[given.get(i, x) for i, x in enumerate(rest)], **kwargs)

    return fn, [args[i] for i in places]


def _operation(
    fn: Function, tensors: Sequence[Tensor], result: Window | None, is_sum: bool = False
) -> Operation | None:
    """`fn` of `tensors`. Running it on no rows finds its dtype and its errors."""
    lazies = hollow_among(tensors)
    sources = {x.contents.source.sharing for x in lazies}
    if result is None or len(sources) > 1:
        return None
    sharing = "never" if is_sum else sources.pop()
    if (arguments := arguments_for(tensors, result, sharing)) is None:
        return None
    with torch.no_grad():
        example = fn(*map(example_of, arguments))
    if example.device != lazies[0].contents.device or example.is_complex():
        return None
    return Operation(fn, arguments, result.rows.size, example)


def _window(like: Tensor, axis: int) -> Window | None:
    """All of a new tensor."""
    window = Layout.of(like, axis).window(like)
    return window if window is not None and window.axis == axis else None


def _row_by_row(func: Any, args: Any, kwargs: Any, result: Window | None) -> Any:
    """The recipe of an elementwise operation."""
    fn, tensors = _bound(func, args, kwargs)
    name = func.overloadpacket.__name__
    if (recipe := _operation(fn, tensors, result, name in _SUMS)) is not None:
        is_scaled = name in _SCALINGS and len(tensors) == 1 and tensors[0] is args[0]
        recipe.is_linear = name in _SUMS or is_scaled
        recipe.is_disposable = name in (*_SUMS, *_SCALINGS)
    return recipe


def _elementwise(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [x for x in args if isinstance(x, Tensor)]
    lazies = hollow_among(tensors)
    window = lazies[0].window() if lazies else None
    if window is None or (axis := window.axis) is None or _has_tensors(kwargs):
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
            small = _bound(func, args, on_host)[0](*map(miniature, tensors))
        strides = enlarged_strides(small, shape)
    like = _private.hollow(shape, strides)
    kwargs = {name: x for name, x in kwargs.items() if name != "memory_format"}
    if (recipe := _row_by_row(func, args, kwargs, _window(like, axis))) is None:
        return NotImplemented
    return _new(lazies, recipe, like, axis, _are_narrow(lazies))


def _has_tensors(kwargs: dict[str, Any]) -> bool:
    return any(isinstance(x, Tensor) for x in kwargs.values())


def _in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A write to all of some contents gives them another recipe."""
    x = args[0]
    func = _private.without_write(func)
    if not isinstance(x, Hollow) or func is None or not _is_elementwise(func):
        return NotImplemented
    contents = x.contents
    window = x.window()
    height, width, _ = contents.layout
    if window is None or window.axis is None or x.numel() != height * width:
        return NotImplemented
    if len(np.unique(window.rows)) != height or _has_tensors(kwargs):
        return NotImplemented
    if contents.recipe.requires_grad > (x.requires_grad and torch.is_grad_enabled()):
        return NotImplemented  # The values would change, and the graph would not.
    for other in (x for x in args if isinstance(x, Tensor)):
        pairs = zip(reversed(other.shape), reversed(x.shape), strict=False)
        if other.ndim > x.ndim or any(size not in (1, own) for size, own in pairs):
            return NotImplemented
        if other is not x and getattr(other, "contents", None) is contents:
            return NotImplemented  # They overlap, and Torch decides what that means.
    recipe = _row_by_row(func, args, kwargs, window)
    if recipe is None or recipe.example.dtype != x.dtype or not _is_affordable(recipe):
        return NotImplemented
    contents.follow(recipe)
    return x


def _along_a_row(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A softmax, or a mean that keeps its axis."""
    x, dim, flag = args
    window = x.window()
    dims = dim if isinstance(dim, list) else [dim]
    if window is None or (axis := window.axis) is None:
        return NotImplemented
    is_mean = func is aten.mean.dim
    if dims not in ([axis], [axis + x.ndim]) or (is_mean and not flag):
        return NotImplemented
    like = _private.hollow(resized(x.shape, axis) if is_mean else x.shape, None)
    last = [-1] if is_mean else -1
    recipe = _operation(
        lambda y: func(y, last, flag, **kwargs), [x], _window(like, axis)
    )
    if recipe is None:
        return NotImplemented
    return _new([x], recipe, like, axis, x.contents.is_narrow)


def _normalised(func: Any, args: Any) -> Any:
    """A normalisation's result, and then the statistics that its backward needs."""
    x = args[0]
    fn, tensors = _bound(func, args, {})
    results = []
    for i in range(3 if func is aten.native_layer_norm.default else 2):

        def one(rows: Tensor, *weights: Tensor, i: int = i) -> Any:
            return fn(rows, *(weight[0] for weight in weights))[i]

        like = _private.hollow(resized(x.shape, -1) if i else x.shape, None)
        if (recipe := _operation(one, tensors, _window(like, -1))) is None:
            return NotImplemented
        results.append(_new([x], recipe, like, -1, x.contents.is_narrow))
    return (
        NotImplemented if any(y is NotImplemented for y in results) else tuple(results)
    )


def _index(x: Hollow, indices: Sequence[Tensor | None]) -> Any:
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
    return _new([x], recipe, like, -1, x.contents.is_narrow)

"""Noting operations in recipes, in place of running their kernels.

This sits below autograd, which has by then resolved the call, cast its arguments and built
its node. Each function that it calls gives `NotImplemented` to ask for real tensors.
"""

from typing import Any, final

import torch
from torch import Tensor

from .. import _private
from .._arrays import without_autocast
from . import dropout, joins, products, rowwise, writes
from .recipe import Rows, example_of
from .source import Source
from .tensor import Hollow, hollow_among, make_real

aten = torch.ops.aten

_BATCHED = aten.bmm.default, aten.baddbmm.default
_ALONG_A_ROW = "_softmax", "_safe_softmax", "_log_softmax", "mean", "sum", "amax", "max"
_NORMS = "native_layer_norm", "_fused_rms_norm"
_NEW = "new_zeros", "new_ones", "new_full", "new_empty"
_FILLED = "zeros_like", "ones_like", "full_like", "empty_like"


@final
class Recording(_private.LightDispatchMode):
    """While it is entered, operations on lazy tensors give lazy tensors if they can.

    Args:
        cause: The name of the user's call, in case they cannot.
        weight: The weight of `linear`, so that its gradient needs no transpose.
        source: What may make a product of two real batches lazy.
    """

    def __init__(
        self,
        cause: str = "",
        weight: Tensor | None = None,
        source: Source | None = None,
    ) -> None:
        super().__init__()
        self._cause = cause
        self._weight = weight
        self._source = source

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
        elif self._source is not None and func in _BATCHED:
            with without_autocast(args[-1].device):
                result = products.scores(self._source, func, args, kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm"):
            return (
                NotImplemented if kwargs else products.by_a_matrix(args, self._weight)
            )
        if func is aten.bmm.default:
            return products.by_a_batch(*args)
        if func is aten.mse_loss.default and args[2:] == (0,):  # With no reduction.
            return rowwise.elementwise(func, args, kwargs)
        if func is aten.bernoulli_.float:
            return dropout.noise(args, kwargs)
        if _private.writes_argument(func):
            return writes.in_place(func, args, kwargs)
        if rowwise.is_elementwise(func):
            return rowwise.elementwise(func, args, kwargs)
        if func in (aten.cat.default, aten.stack.default):
            return joins.joined(func, *args)
        if not isinstance(x := args[0], Hollow) or hollow_among(args[1:], kwargs):
            return NotImplemented
        if func.is_view or name == "_unsafe_view":
            own = func if func.is_view else aten.view.default
            return _view(own, x, args[1:], kwargs)
        if name in _NEW:
            return func(example_of(Rows(x.contents.recipe)), *args[1:], **kwargs)
        if name in _FILLED:
            return rowwise.filled(func, args, kwargs)
        if name == "native_dropout":
            return dropout.fused(*args)
        if name == "log_sigmoid_forward":
            return rowwise.log_sigmoid(func, x)
        if name == "index":
            return rowwise.indexed(x, args[1])
        if name in _ALONG_A_ROW and len(args) > 1:
            return rowwise.along_a_row(func, args, kwargs)
        if name in _NORMS and len(args[1]) == 1:
            return rowwise.normalised(func, args)
        return NotImplemented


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

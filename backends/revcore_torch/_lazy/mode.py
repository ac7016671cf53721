"""Where lazy tensors start: at the products that a `Source` picks."""

import re
from functools import partial
from typing import Any, final

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode

from .. import _private
from .._replay.snapshot import in_place_of, snapshot
from . import attention, opaque
from .calls import (
    BATCHED,
    PRODUCTS,
    Lazy,
    as_linear,
    end_parts,
    has_rows,
    may_be_lazy,
    outside_inference_mode,
    record,
)
from .layout import Layout
from .optimisers import follow_optimisers
from .recipe import Operand
from .recording import Recording
from .source import Source
from .tensor import Contents, hollow_among, is_plain, make_real

_ATTENTION = "scaled_dot_product_attention"
_HEADS = "multi_head_attention_forward"  # A mode would see only this call.
_STARTS = PRODUCTS | BATCHED | {_ATTENTION}


@final
class LazyProducts(TorchFunctionMode):
    """While it is entered, the source's products give lazy tensors."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        source.kind = Lazy

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (torch.compiler.is_compiling() or _private.compiler_callback()):
            name = getattr(func, "__name__", "")
            if name == _HEADS and not self.source.lasting and self.is_on():
                with self:
                    return _private.looked_into(func)(*args, **kwargs)
            if func is embedding and self.is_on():
                self.source.looked_up(rows := func(*args, **kwargs))
                return rows
            if name in _STARTS and self.is_on():
                if name == "einsum" and not kwargs and (plain := _as_product(*args)):
                    func, name, args = plain
                with _private.without_subclasses(), outside_inference_mode():
                    result = self._start(func, name, args, kwargs)
                if result is not None:
                    return result
        return func(*args, **kwargs)

    def is_on(self) -> bool:
        is_own = _private.saved_tensor_hooks() == self.source.hooks
        is_of_use = (
            self.source.lasting or torch.is_grad_enabled() == self.source.has_graph
        )
        return is_own and is_of_use and may_be_lazy()

    def _start(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
        end_parts(name, args, kwargs)
        make_real(name, [x for x in hollow_among(args, kwargs) if not x.is_lazy])
        if name in PRODUCTS and (found := as_linear(name, args, kwargs)):
            return self._product(func, name, args, *found)
        if self.source.lasting or "out" in kwargs:
            return None
        if name == "linear":
            return opaque.by_a_subclass(self.source, *args, **kwargs)
        lazies = hollow_among(args, kwargs)
        if name != _ATTENTION and len(lazies) == 1 and has_rows(lazies[0]):
            return None
        make_real(name, lazies)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if not (
            tensors and all(is_plain(x) and _private.holds_data(x) for x in tensors)
        ):
            return None
        lazily = partial(record, self.source, func, name, args, kwargs, starts=True)
        if name == _ATTENTION:
            return attention.attend(self.source, lazily, *args, **kwargs)
        result: Tensor = lazily()
        return result

    def _product(
        self,
        func: Any,
        name: str,
        args: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shape: tuple[int, int],
    ) -> Tensor | None:
        if not (is_plain(x) and _private.holds_data(x) and x.is_floating_point()):
            return None
        if not (x.numel() and self.source.picks(x, weight, shape)):
            return None
        follow_optimisers()
        if self.source.lasting:  # Its gradient too is that of this moment.
            weight = snapshot(weight, self.source.sharing)
        rows = self._lazy_twin(x)
        own = (rows, weight, bias) if name == "linear" else (*args[:-2], rows, weight)
        result: Tensor = record(self.source, func, name, own, {})
        return result

    def _lazy_twin(self, x: Tensor) -> Any:
        """A lazy tensor that stands for `x`, so that Torch's product of it is lazy too."""
        source = self.source
        like = _private.hollow(x.shape, None)
        sharing = (
            source.sharing if x.requires_grad and torch.is_grad_enabled() else "never"
        )
        operand = Operand(x, -1, sharing, source.edge_to(x))
        source.started(operand)
        contents = Contents(source, operand, Layout.of(like, -1))
        with Recording():
            return in_place_of(x, lambda: Lazy.of(contents, like))


def current_source() -> Source | None:
    """That of the running layer, if its products may be lazy now."""
    for mode in reversed(_private.function_modes()):
        if isinstance(mode, LazyProducts):
            return mode.source if mode.is_on() and not mode.source.lasting else None
    return None


def _as_product(equation: Any, *operands: Any) -> tuple[Any, str, Any] | None:
    """The call that an `einsum` stands for, if it multiplies rows by one matrix."""
    found = re.fullmatch(r"([\w.]+)(\w),(\w\w)->\1(\w)", str(equation).replace(" ", ""))
    if not found or len(operands) != 2:
        return None
    leading, before, matrix, after = found.groups()
    letters = leading.replace("...", ".") + before + after
    x, weight = operands
    if len(set(letters)) < len(letters) or weight.ndim != 2 or x.dtype != weight.dtype:
        return None
    if "." not in leading and x.ndim != len(leading) + 1:
        return None
    if matrix == after + before and x.shape[-1:] == weight.shape[1:]:
        return linear, "linear", operands
    if matrix == before + after and x.shape[-1:] == weight.shape[:1]:
        return torch.matmul, "matmul", operands
    return None

"""Where lazy tensors start: at the products that a `Source` picks."""

from typing import Any, final

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _private
from . import reductions  # noqa: F401
from .operations import PRODUCTS, as_linear, is_plain, product
from .recipe import operands_of
from .source import Source
from .tensor import lazy_among, writes


@final
class LazyProducts(TorchFunctionMode):
    """While it is entered, the source's products give lazy tensors."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (torch.compiler.is_compiling() or _private.compiler_callback()):
            name = getattr(func, "__name__", "")
            if name in PRODUCTS:
                if (result := self._product(name, args, kwargs)) is not None:
                    return result
            elif self.source.tensors and writes(name, kwargs):
                self._before_write(kwargs.get("out", args[0] if args else None))
        return func(*args, **kwargs)

    def _product(self, name: str, args: Any, kwargs: Any) -> Tensor | None:
        source = self.source
        if not torch.is_grad_enabled() or _private.in_func_transform():
            return None
        if _private.saved_tensor_hooks() != source.hooks or _private.in_dual_level():
            return None
        if any(x.is_lazy() for x in lazy_among(args)):
            return None
        if (found := as_linear(name, args, kwargs)) is None:
            return None
        x, weight, bias = found
        x = x.made(name) if lazy_among([x]) else x
        if not (is_plain(x) and _private.holds_data(x) and x.numel()):
            return None
        if (held := source.weight_for(x, weight)) is None:
            return None
        if held is not weight and bias is not None:
            bias = bias.clone()
        with _private.without_subclasses():
            return product(source, x, held, bias)

    def _before_write(self, target: Any) -> None:
        """Evaluate what depends on a tensor that is about to change."""
        if not is_plain(target):
            return
        with _private.without_subclasses():
            for x in list(self.source.tensors.values()):
                operands = operands_of(x.recipe) if x.is_lazy() else ()
                if any(_private.share_storage(own.tensor, target) for own in operands):
                    x.made("a write to its input")

"""Where lazy tensors start: at the products that a `Source` picks."""

from typing import Any, final

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _private
from .._replay.snapshot import in_place_of, snapshot
from .calls import PRODUCTS, Lazy, as_linear, end_parts, may_be_lazy, record
from .layout import Layout
from .optimisers import follow_optimisers
from .recipe import Operand
from .recording import Recording
from .source import Source
from .tensor import Contents, hollow_among, is_plain, make_real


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
            if name in PRODUCTS and self._is_on():
                with _private.without_subclasses():
                    result = self._product(func, name, args, kwargs)
                if result is not None:
                    return result
        return func(*args, **kwargs)

    def _is_on(self) -> bool:
        is_own = _private.saved_tensor_hooks() == self.source.hooks
        return is_own and torch.is_grad_enabled() and may_be_lazy()

    def _product(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
        end_parts(name, args, kwargs)
        make_real(name, [x for x in hollow_among(args, kwargs) if not x.is_lazy])
        if (found := as_linear(name, args, kwargs)) is None:
            return None
        x, weight, bias, shape = found
        if not (is_plain(x) and _private.holds_data(x) and x.is_floating_point()):
            return None
        if not (x.numel() and self.source.picks(x, weight, shape)):
            return None
        follow_optimisers()
        if self.source.lasting:  # Its gradient too is that of this moment.
            weight = snapshot(weight, self.source.sharing)
        rows = self._lazy_twin(x)
        own = (rows, weight, bias) if name == "linear" else (*args[:-2], rows, weight)
        result: Tensor = record(rows, func, name, own, {})
        return result

    def _lazy_twin(self, x: Tensor) -> Any:
        """A lazy tensor that stands for `x`, so that Torch's product of it is lazy too."""
        source = self.source
        like = _private.hollow(x.shape, None)
        sharing = source.sharing if x.requires_grad else "never"
        operand = Operand(x, -1, sharing, source.edge_to(x))
        source.started(operand)
        contents = Contents(source, operand, Layout.of(like, -1))
        with Recording():
            return in_place_of(x, lambda: Lazy.of(contents, like))

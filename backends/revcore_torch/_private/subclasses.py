"""Wrapper subclasses, which have a shape before they have data."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from revcore._base.private import is_gone

from .modes import without_dispatch
from .names import found, internals, needs

no_torch_function = found(lambda: torch._C._disabled_torch_function_impl)
"""The `__torch_function__` of a subclass that wants none."""
DEVICE = found(lambda: torch.ops.prim.device.default)
"""The operator as which C++ asks a `wrapper` for its device."""
_SHALLOW_COPY_CHECK = found(
    lambda: torch.ops.aten._has_compatible_shallow_copy_type.default
)


def hollow(shape: Sequence[int], strides: Sequence[int] | None) -> Tensor:
    """A tensor on the meta device, which no dispatch mode takes for an allocation."""
    with without_dispatch():
        if strides is None:
            return torch.empty(shape, device="meta")
        return torch.empty_strided(shape, strides, device="meta")


@needs(lambda: (Tensor._make_wrapper_subclass, DEVICE.name, _SHALLOW_COPY_CHECK._op_dk))
def wrapper(cls: type[Tensor], like: Tensor, dtype: Any, device: Any) -> Any:
    """A tensor of a subclass that has the shape, strides and offset of `like`, and no data.

    It dispatches `DEVICE`, and raises where it would hand out its null pointer.
    """
    x = Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=dtype,
        device=device,
        dispatch_device=True,
    )
    internals._C._set_throw_on_mutable_data_ptr(x)
    return x


@needs(lambda: Tensor._make_wrapper_subclass)
def empty_wrapper(cls: type[Tensor]) -> Any:
    """A tensor of a subclass that has no elements."""
    host = torch.device("cpu")
    return Tensor._make_wrapper_subclass(cls, (0,), dtype=torch.uint8, device=host)


def give_storage(x: Tensor, storage: Any) -> None:
    """Give a `wrapper` data, unseen by autograd and by its version counter."""
    vars(x)["_device"] = storage.device
    with without_dispatch(), internals._C._AutoDispatchBelowADInplaceOrView():
        x.set_(storage, x.storage_offset(), x.shape, x.stride())


def device_of_storage(x: Tensor) -> torch.device:
    """The device of a `wrapper` that has been given a storage."""
    return cast(torch.device, vars(x)["_device"])


exchange = found(lambda: torch._C._swap_tensor_impl)
"""Exchange what two objects stand for. The graph keeps the tensors that it has."""
identity = needs(lambda: Tensor._cdata)(operator.attrgetter("_cdata"))
"""Tells apart what two objects stand for."""


def swap(x: Tensor, y: Tensor) -> None:
    """`exchange`, for a `wrapper` that has been given a storage."""
    exchange(x, y)
    x.__class__, y.__class__ = type(y), type(x)
    vars(y)["_device"] = vars(x).pop("_device")


def on_data_assignment(callback: Callable[[Sequence[Tensor]], None]) -> object:
    """Call back with both sides of `x.data = y`, while the result of this is alive.

    The key is one that only tensors with a `__torch_dispatch__` have. Without the
    operator there is no such tensor to hear of, since `wrapper` then raises.
    """
    if is_gone(check := _SHALLOW_COPY_CHECK):
        return None

    def kernel(*tensors: Tensor) -> Any:
        callback(tensors)
        return check._op_dk(
            internals._C.DispatchKey.CompositeImplicitAutograd, *tensors
        )

    library = torch.library.Library("aten", "IMPL")
    library.impl(check, kernel, "PythonTLSSnapshot")
    return library

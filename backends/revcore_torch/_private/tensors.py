"""A tensor's version, its owners and its storage."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage

from .modes import without_dispatch
from .names import internals, needs


def holds_data(x: Tensor) -> bool:
    """Whether `x` is neither a meta tensor nor one that a compiler traces with."""
    return not (x.is_meta or isinstance(x, internals._subclasses.FakeTensor))


counter = needs(lambda: Tensor._version)(operator.attrgetter("_version"))
"""`version`, for a tensor that autograd has saved, which is no inference tensor."""


@needs(lambda: Tensor._version)
def version(x: Tensor) -> int:
    """Counts writes to `x`. Saved-tensor hooks turn off autograd's own check of it."""
    try:
        return x._version
    except RuntimeError:  # An inference tensor has no counter.
        return 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """`version` of each."""
    try:
        return list(map(counter, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def set_version(x: Tensor, version: int) -> None:
    internals._C._autograd._unsafe_set_version_counter((x,), (version,))


def version_watcher(x: Tensor) -> Tensor:
    """A tensor that shares the version counter of `x`, but not its memory."""
    watcher = x.detach()
    watcher.data = x.new_empty(0)
    return watcher


viewed = needs(lambda: Tensor._base)(operator.attrgetter("_base"))
"""The tensor that a view is of, or `None`."""


@needs(lambda: Tensor._base)
def base(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or `x`."""
    return x if x._base is None else x._base


def local(x: Tensor) -> Tensor:
    """This process's part of a `DTensor`, or else `x`."""
    return getattr(x, "_local_tensor", x)


def negated_view(x: Tensor) -> Tensor:
    """`-x` with no copy, as the imaginary part of a conjugate is."""
    return internals._neg_view(x)


@needs(lambda: Tensor._is_zerotensor)
def is_virtual_zero(x: Tensor) -> bool:
    """Whether `x` is zeros by a flag, with no memory behind its storage."""
    return x._is_zerotensor()


@needs(lambda: cast(Any, Tensor)._use_count)
def owners(x: Tensor) -> int:
    """How many C++ references there are to `x`: the engine's, `.grad`, its views."""
    return int(x._use_count())  # type: ignore[attr-defined]


def is_held(x: Tensor, references: int) -> bool:
    """Whether Python holds `x`, which has so many `references` besides the caller's.

    While C++ has a tensor too, as a graph does, that holds one reference to its object.
    """
    return references > (owners(x) > 1)


def storage_owners(storage: UntypedStorage) -> int:
    """How many tensors use `storage`, plus one for its Python object."""
    return internals._C._storage_Use_Count(storage._cdata)


def is_abandoned(storage: UntypedStorage) -> bool:
    """Whether no tensor uses `storage`, so that nothing can write to it any more."""
    return storage_owners(storage) == 1


def share_storage(a: Tensor, b: Tensor) -> bool:
    """False for tensors that have no storage, where `untyped_storage` would raise."""
    return bool(internals._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def has_storage(x: Tensor) -> bool:
    """False for sparse tensors, and for the cotangents of `is_grads_batched`."""
    return internals._C._has_storage(x)


def copy_on_write(x: Tensor) -> Tensor | None:
    """A clone that shares memory until either is written; `None` if that is not Torch's."""
    if x.is_cuda:
        # The allocator ignores this request for shared memory, so make it now.
        x.record_stream(torch.cuda.current_stream(x.device))
    try:
        with without_dispatch():  # Or a mode would take it for an allocation.
            clone = internals._lazy_clone(x)
    except RuntimeError:
        return None
    storage = x.untyped_storage()
    vars(storage)["resize_"] = functools.partial(_resize_alone, weakref.ref(storage))
    return clone


def _resize_alone(reference: Callable[[], Any], size: int) -> Any:
    """Torch 2.13 breaks a storage that is resized while it is shared, so end that first."""
    storage = reference()
    storage.data_ptr()
    return type(storage).resize_(storage, size)


def address(x: Tensor) -> int:
    """The address of its storage. `data_ptr` would end a `copy_on_write`."""
    return int(internals._C._data_address(x))  # type: ignore[attr-defined]


def cuda_devices_in_use() -> list[torch.device]:
    """The CUDA devices on which this process has a context. Asking makes none."""
    if not torch.cuda.is_initialized():
        return []
    # Only CUDA builds have it.
    has_context = cast(Any, internals._C)._cuda_hasPrimaryContext
    used = filter(has_context, range(torch.cuda.device_count()))
    return [torch.device("cuda", index) for index in used]

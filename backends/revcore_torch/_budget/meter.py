"""Counting the bytes and operations of some Torch code as it runs.

It sees the tensors that operations return, on any device and inside any profiler, but
not the workspace that a kernel frees before it returns.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, final

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from revcore._base.state import Streams
from revcore._numerics.grid import read
from revcore._strategies.costs import ELEMENT_COST

from .. import _private
from .._trees import flatten


def storages(*trees: Any) -> Iterator[torch.UntypedStorage]:
    """The storages of the plain tensors in pytrees."""
    for x in flatten(trees)[0]:
        if type(x) in (Tensor, torch.nn.Parameter) and _has_memory(x):
            yield x.untyped_storage()


def by_address(*trees: Any) -> dict[Any, list[torch.UntypedStorage]]:
    """`storages`, in groups that share memory until they are written."""
    groups: dict[Any, list[torch.UntypedStorage]] = {}
    for x in flatten(trees)[0]:
        for storage in storages(x):
            key = x.device, _private.address(x) or id(storage)
            groups.setdefault(key, []).append(storage)
    return groups


def _has_memory(x: Tensor) -> bool:
    return x.layout == torch.strided and not _private.is_wrapped(x)


def planes_of(state: Streams) -> list[Tensor]:
    """The tensors that keeping `state` keeps."""
    return [x for stream in state for x in getattr(stream, "planes", [stream])]


def state_bytes(state: Streams, *, views: bool = False) -> int:
    """What keeping `state` takes, or with `views` what a cotangent of it does."""
    tensors = map(read, state) if views else planes_of(state)
    return sum(x.numel() * x.element_size() for x in tensors)


def allocated(arguments: Any, result: Any) -> list[torch.UntypedStorage]:
    """The storages that an operation has made."""
    given = set(map(id, storages(arguments)))
    return [storage for storage in storages(result) if id(storage) not in given]


@final
class Meter(_private.TorchDispatchMode):
    """Counts what is allocated while it is entered.

    Args:
        watch: Called after each allocation with the bytes alive and its own size.

    Attributes:
        sizes: The bytes of the storages that are still alive, by their `id`.
        peak: The most bytes that have been alive.
        largest: The largest allocation.
        cost: Floating-point operations, and a share for each element written.
    """

    supports_higher_order_operators = True

    def __init__(self, watch: Callable[[int, int], object] | None = None) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.peak = self.largest = self.cost = self._alive = 0
        self._watch = watch
        self._changes: list[int] = []
        self._births: dict[int, tuple[int, Any]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or compiled branches would run uncompiled, unlike their replays.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in allocated((args, kwargs), result):
            if id(storage) not in self.sizes:
                self._note(storage)
        if count := flop_registry.get(getattr(func, "overloadpacket", None)):
            # Torch's formulas refuse some calls that its kernels take.
            with contextlib.suppress(AssertionError, TypeError):
                self.cost += count(*args, **(kwargs or {}), out_val=result)
        elif "scaled_dot_product" in str(func) and "backward" not in str(func):
            self.cost += 4 * args[0].numel() * args[1].shape[-2]
        return result

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._watch = None
        for birth, _ in self._births.values():
            self._changes[birth] = 0
        self._births.clear()

    def peak_of_what_was_freed(self) -> int:
        """The peak, without what outlived the meter, as gradients do."""
        return max(itertools.accumulate(self._changes, initial=0))

    def _note(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        size = storage.nbytes()

        def freed(_: object) -> None:
            del self._births[key], self.sizes[key]
            self._alive -= size
            self._changes.append(-size)

        self.sizes[key] = size
        self._births[key] = len(self._changes), weakref.ref(storage, freed)
        self._changes.append(size)
        self._alive += size
        self.peak = max(self.peak, self._alive)
        self.largest = max(self.largest, size)
        self.cost += ELEMENT_COST * size // 4
        if self._watch is not None:
            self._watch(self._alive, size)

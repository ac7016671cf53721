"""Noticing, before a backward starts, that what it will read has changed.

Version counters miss a write through `.data` or NumPy, and a fused optimiser's step. So
the weights, and the inputs that the backward reads, are also summed, as integers.
"""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, UntypedStorage

from revcore._base.types import Function
from revcore._offload.destination import array_changed, weight_changed

from .. import _private
from .._arrays import Watch
from .._offload.copies import as_bytes
from .._offload.store import SavedTensor, has_one_storage

# Words to sum at a time, since they are first widened. Fewer would idle an accelerator.
_CHUNK = 2**20
_DEVICE_CHUNK = 2**22


@final
class WeightChecksums:
    """The condition, at the end of a forward, of its weights and saved tensors."""

    def __init__(
        self,
        saved: Sequence[SavedTensor],
        weights: Iterable[Tensor],
        inputs: Sequence[Any],
    ) -> None:
        # What the forward itself overwrote is an error only if the backward reads it.
        self._saved = [weakref.ref(one) for one in saved if one.is_intact()]
        weights = dict.fromkeys(weights)
        self._versions = Watch(weights)
        self._data = {x: data for x in weights if (data := _data(x)) is not None}
        self._sums: dict[UntypedStorage, tuple[Tensor, Function]] = {}
        for x in weights:
            self._add(_storage_of(x), partial(weight_changed, tuple(x.shape)))
        given = set(map(_storage_of, inputs))
        for one in saved:
            storage = one.block.storage if one.block else _storage_of(one.tensor)
            if one.is_weight or storage in given:
                error = weight_changed if one.is_weight else array_changed
                self._add(storage, partial(error, one.shape))

    def check(self) -> None:
        """Raise if any has changed. This waits for the device once."""
        if written := self._versions.changed():
            raise weight_changed(tuple(written[0].shape))
        for weight, data in self._data.items():
            if _is_replaced(data, _data(weight)):
                raise weight_changed(tuple(weight.shape))
        for ref in self._saved:
            if (saved := ref()) is not None:
                saved.check()
        # FSDP empties the storage of a weight between its uses.
        verdicts = [
            (_sum(storage) != total, error)
            for storage, (total, error) in self._sums.items()
            if storage.nbytes()
        ]
        if verdicts:
            device = verdicts[0][0].device
            changed = torch.stack([x.to(device) for x, _ in verdicts]).tolist()
            if any(changed):
                raise verdicts[changed.index(True)][1]()

    def _add(self, storage: UntypedStorage | None, error: Function) -> None:
        if storage is not None and storage.nbytes() and storage not in self._sums:
            self._sums[storage] = _sum(storage), error


def _data(x: object) -> Tensor | None:
    """The elements that `x` has now, as a plain tensor, if it has any."""
    if isinstance(x, Tensor) and hasattr(x, "to_local"):  # A shard of a DTensor.
        with torch.no_grad():
            x = x.to_local()
    if isinstance(x, Tensor) and has_one_storage(x) and _private.holds_data(x):
        return x.detach()
    return None


def _storage_of(x: object) -> UntypedStorage | None:
    return None if (data := _data(x)) is None else data.untyped_storage()


def _is_replaced(old: Tensor, new: Tensor | None) -> bool:
    """Whether `weight.data = ...` brought other values, and did not only move them."""
    if new is None or old.shape != new.shape:  # FSDP swaps a whole for its shard.
        return False
    if not all(x.untyped_storage().nbytes() for x in (old, new)):
        return False
    if old.device == new.device and old.is_set_to(new):
        return False
    return not torch.allclose(old, new.to(old), rtol=0, atol=0, equal_nan=True)


def _sum(storage: UntypedStorage) -> Tensor:
    words = as_bytes(storage)
    if len(words) % 4 == 0 and storage.data_ptr() % 4 == 0:
        words = words.view(torch.int32)
    chunks = words.split(_CHUNK if words.is_cpu else _DEVICE_CHUNK)
    first, *others = (chunk.sum(dtype=torch.int64) for chunk in chunks)
    total: Tensor = sum(others, first)
    return total

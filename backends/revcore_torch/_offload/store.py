"""Saved tensors that wait for the backward somewhere else.

The rules:

1. The unit is the storage. Its views share one block, and come back with the strides and
   offsets that they had, so the backward computes bit for bit what it would have.
2. A block leaves once no tensor uses its storage. Copying it sooner would free nothing,
   and could miss a write that no version counter shows, as in Torch's own LSTM cell.
   So weights, buffers and arguments never leave, whoever holds them.
3. A checkpoint is the exception, and leaves at once: the engine is done writing it.
4. Hooks turn off autograd's version checks, so we make them.
5. The graph holds each `SavedTensor`, which holds its block. The store holds both
   weakly, so a file goes when the last node that needs it does.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, final

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from revcore._base.errors import warn
from revcore._offload.destination import Destination, array_changed, weight_changed
from revcore._offload.queue import SLACK, finish

from .. import _private
from . import copies
from .copies import Copy

# How many saved tensors the read-ahead looks at, however small they are.
_HORIZON = 32


@final
class StorageBlock:
    """One storage, or the copy that stands for it."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage: UntypedStorage | None = storage
        self.copy: Copy | None = None
        self.nbytes = storage.nbytes()
        self.copy_stream = copies.copy_stream_for(storage.device)


@final
class SavedTensor:
    """Stands in the graph for one saved tensor.

    Attributes:
        tensor: The tensor if it has no block, and otherwise only its version counter.
        last_read: The backward that last asked for it.
    """

    def __init__(self, x: Tensor, block: StorageBlock | None, position: int) -> None:
        self.block = block
        self.position = position
        self.is_weight = _is_weight(x)
        self.shape = () if x.is_nested else tuple(x.shape)
        self.version = _private.version(x)
        self.last_read: int | None = -1
        if block is not None:
            self.tensor = _private.version_watcher(x)
            self._view = (x.storage_offset(), self.shape, x.stride())
            self._conjugated = x.is_conj()
            self._negated = x.is_neg()
        else:
            # An output would hold itself through its node. Any other stays the same
            # object, since opaque residuals hang on empty ones.
            self.tensor = x if x.grad_fn is None else x.detach()

    def is_intact(self) -> bool:
        return _private.version(self.tensor) == self.version

    def check(self) -> None:
        """Raise if the tensor was written after it was saved (rule 4)."""
        if not self.is_intact():
            raise (weight_changed if self.is_weight else array_changed)(self.shape)

    def view_of(self, storage: UntypedStorage) -> Tensor:
        x = self.tensor.new_empty(0).set_(storage, *self._view)
        x = _private.negated_view(x) if self._negated else x
        return x.conj() if self._conjugated else x


@final
class OffloadStore:
    """What one forward saved.

    Args:
        destination: Where blocks go. With none, they are only counted and checked.
        immediately: Offload each tensor when it is saved (rule 3), and do not wait
            until it is unused (rule 2).

    Attributes:
        nbytes: The size of the blocks that have left, or were free to.
    """

    def __init__(self, destination: Destination | None, *, immediately: bool) -> None:
        self._destination = destination
        self._immediately = immediately
        self._lock = threading.RLock()
        self._saved: list[weakref.ref[SavedTensor]] = []
        self._blocks = weakref.WeakValueDictionary[Any, StorageBlock]()
        self._waiting: list[weakref.ref[StorageBlock]] = []
        self._leaving: list[weakref.ref[Copy]] = []
        self._arriving = weakref.WeakKeyDictionary[StorageBlock, Future[Tensor]]()
        self._backward: int | None = None
        self._fault: str | None = None
        self._largest = self.nbytes = 0

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        """Take charge of whatever autograd saves inside this block."""
        with saved_tensors_hooks(self._pack, self._unpack):
            yield

    def flush(self) -> None:
        """Send off what is free to leave, and wait until it has."""
        with self._guarded():
            self._sweep()
            finish(copy.written for copy in self._copies())
            self._review()

    def saved(self) -> list[SavedTensor]:
        """What the graph still holds."""
        return [saved for ref in self._saved if (saved := ref()) is not None]

    def inspect(self) -> None:
        """Raise if a file is known to be damaged."""
        with self._guarded():
            for copy in self._copies():
                copy.inspect()

    def close(self, reason: str) -> None:
        """Drop every copy now, whoever still holds the graph."""
        with self._lock:
            self._fault = self._fault or reason
            self._forget_arrivals()
            for copy in self._copies():
                copy.discard()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except OSError as error:
                self.close(f"of an earlier error: {error}")
                raise

    def _copies(self) -> list[Copy]:
        return [block.copy for block in self._blocks.values() if block.copy]

    @_private.never_compiled
    def _pack(self, x: Tensor) -> SavedTensor:
        with self._guarded():
            saved = SavedTensor(x, self._block_of(x), len(self._saved))
            self._saved.append(weakref.ref(saved))
            self._sweep()
            self._review()
            return saved

    def _block_of(self, x: Tensor) -> StorageBlock | None:
        if not _private.holds_data(x) or (_is_weight(x) and not self._immediately):
            return None
        if not has_one_storage(x):
            if self._destination is not None and (self._immediately or x.requires_grad):
                warn(
                    f"A saved {type(x).__name__} of {x.dtype} and layout {x.layout} "
                    "stays in memory: only plain dense tensors can be offloaded."
                )
            return None
        if x.numel() == 0:
            return None
        storage = x.untyped_storage()
        key = (
            StorageWeakRef(storage),
            _private.version(x) if self._immediately else None,
        )
        if (block := self._blocks.get(key)) is None:
            block = self._blocks[key] = StorageBlock(storage)
            self._waiting.append(weakref.ref(block))
        return block

    def _sweep(self) -> None:
        """Send off the blocks that may leave now (rules 2 and 3)."""
        waiting, self._waiting = self._waiting, []
        for ref in waiting:
            if (block := ref()) is None or block.storage is None:
                continue
            if self._immediately or _private.is_abandoned(block.storage):
                self._send(block, block.storage)
            else:
                self._waiting.append(ref)

    def _send(self, block: StorageBlock, storage: UntypedStorage) -> None:
        self.nbytes += block.nbytes
        to = self._destination
        if to is None or (to.folder is None and block.copy_stream is None):
            return
        block.copy = Copy(storage, block.copy_stream, to.folder)
        block.storage = None
        self._leaving.append(weakref.ref(block.copy))
        self._largest = max(self._largest, block.nbytes)

    def _review(self) -> None:
        """Raise the error of any copy that has failed."""
        while self._leaving:
            if (copy := self._leaving[0]()) is not None:
                if not copy.written.done():
                    return
                copy.written.result()
            del self._leaving[0]

    @_private.never_compiled
    def _unpack(self, saved: SavedTensor) -> Tensor:
        saved.check()
        if (block := saved.block) is None:
            return saved.tensor
        with self._guarded():
            if self._fault is not None:
                raise RuntimeError(
                    f"The saved activations are gone, because {self._fault}"
                )
            self._read_ahead(saved)
            if block.storage is not None:
                return saved.view_of(block.storage)
            buffer = self._arriving[block].result()
            if block not in self._upcoming(saved):
                del self._arriving[block]
        if block.copy_stream is not None:
            block.copy_stream.claim(buffer)
        return saved.view_of(buffer.untyped_storage())

    def _read_ahead(self, saved: SavedTensor) -> None:
        """Begin to read the block of `saved`, and those that should be asked for next."""
        backward = saved.last_read = _private.backward_id()
        if not self._largest:
            return
        assert saved.block is not None
        wanted = [saved.block, *self._upcoming(saved)]
        if backward not in (None, self._backward):
            self._backward = backward
            _private.after_backward(self._forget_arrivals)
        # A backward may skip nodes, and what was read for them must not pile up.
        stale = [block for block in self._arriving if block not in wanted]
        while sum(block.nbytes for block in stale) > SLACK * self._largest:
            finish([self._arriving.pop(stale.pop(0))])
        for block in wanted:
            if block.copy is not None and block not in self._arriving:
                self._arriving[block] = block.copy.read()

    def _upcoming(self, saved: SavedTensor) -> list[StorageBlock]:
        """The blocks saved just before `saved` that this backward has yet to ask for."""
        blocks: list[StorageBlock] = []
        if saved.last_read is None:  # No backward is running, so none may follow.
            return blocks
        earlier = (self._saved[i]() for i in reversed(range(saved.position)))
        room = SLACK * self._largest
        for other in itertools.islice(earlier, _HORIZON):
            if other is None or other.last_read == saved.last_read:
                continue
            if (block := other.block) and block.copy and block not in blocks:
                if (room := room - block.nbytes) < 0:
                    break
                blocks.append(block)
        return blocks

    def _forget_arrivals(self) -> None:
        with self._lock:
            finish(self._arriving.values())
            self._arriving.clear()


def has_one_storage(x: Tensor) -> bool:
    """Whether `x` is a view of one storage, and no more."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.layout == torch.strided
        and not (x.is_nested or x.is_quantized or _private.is_virtual_zero(x))
    )


def _is_weight(x: Tensor) -> bool:
    base = _private.base(x)
    return isinstance(base, nn.Parameter) or (base.is_leaf and base.requires_grad)

"""Where a tape's residuals wait: on the device, on the host, or in files."""

from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from revcore._base.types import Array, Tree
from revcore._offload.destination import Destination, no_folder
from revcore._offload.files import File
from revcore._offload.queue import finish, queue

from .. import _private
from .._offload import between, bring_back, put_away


@final
class OffloadStore:
    """Takes over `arrays`. Outside a trace, they have left the device when it returns."""

    def __init__(self, destination: Destination | None, arrays: list[Array]) -> None:
        self._destination = destination
        self._held: list[Array] = []
        self._filed: list[_Filed] = []
        # An array that came back committed to one device could not meet a sharded one.
        self._loose = [not (_private.is_traced(x) or x.committed) for x in arrays]
        self._weak = [jax.typeof(x).weak_type for x in arrays]
        if destination is None or destination.folder is None:
            self._held = put_away(destination, arrays)
            if destination is not None and not any(map(_private.is_traced, self._held)):
                jax.block_until_ready(self._held)
            return
        try:
            for x in arrays:
                self._filed.append(_Filed(destination.folder, x))
            for filed in self._filed:
                filed.written.result()
        except BaseException:
            self.close()
            raise

    def tie(self, beside: Tree) -> Tree:
        """`beside`. Under `jit`, the arrays are on the host when it is ready."""
        if any(map(_private.is_traced, self._held)):
            self._held, beside = between(self._destination, self._held, beside)
        return beside

    def fetch(self) -> list[Array]:
        """All the arrays, back where they were."""
        if self._destination is None:
            return self._held
        return [
            _weakened(x) if weak and not jax.typeof(x).weak_type else x
            for x, weak in zip(self._brought_back(), self._weak, strict=True)
        ]

    def _brought_back(self) -> list[Array]:
        if self._held:
            return [
                jax.device_put(np.asarray(x))
                if loose and not _private.is_traced(x)
                else bring_back(self._destination, x)
                for x, loose in zip(self._held, self._loose, strict=True)
            ]
        # The copy of one array to its device overlaps the reading of the next.
        return [filed.read() for filed in self._filed]

    def close(self) -> None:
        finish(filed.written for filed in self._filed)
        for filed in self._filed:
            filed.file.remove()
        self._held = []
        self._filed = []


@final
class _Filed:
    """One array in a file."""

    def __init__(self, folder: Path, x: Array) -> None:
        if not x.is_fully_addressable:
            raise no_folder(
                "for arrays that are spread over several processes", "leave it out"
            )
        self._shape = x.shape
        self._dtype = x.dtype
        self._sharding = x.sharding if x.committed else None
        self.file = File(folder)
        job = partial(_write, self.file, x)
        self.written: Future[None] = queue().put_away(job, x.nbytes)

    def read(self) -> Array:
        host = np.empty(self._shape, self._dtype)
        self.file.read_into(_bytes_of(host))
        return jax.device_put(host, self._sharding)


def _weakened(x: Array) -> Array:
    """`x` with the weak type that NumPy lost, or it would promote what it meets."""
    return jnp.full(x.shape, np.zeros((), x.dtype).item()).at[...].set(x)


def _write(file: File, x: Array) -> None:
    # An array caches its NumPy form, and `x` lives until all are written.
    passing = put_away(Destination(None), x)
    file.write(_bytes_of(np.ascontiguousarray(passing)))


def _bytes_of(x: "np.ndarray[Any, Any]") -> memoryview:
    return x.reshape(-1).view(np.uint8).data

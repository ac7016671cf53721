"""Copies of one storage, off its device and back.

Each copy is begun by the computing thread and ended by a job on the queue. The rules:

1. A copy starts only after the work that the device had been given when it was begun:
   that work fills the source, or may still read the memory of the target.
2. A job holds both ends of its copy until the copy has ended, so the allocator cannot
   hand either to someone else.
3. Data is used only once its job is done.
"""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import final

import torch
from torch import Tensor, UntypedStorage

from revcore._offload.files import File
from revcore._offload.queue import finish, queue


class CopyStream:
    """The way between an accelerator and the host: wait for all its work, and copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def host_buffer(self, nbytes: int) -> Tensor:
        """Host memory that the device can copy from and to."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def copier(self) -> Callable[[Tensor, Tensor], object]:
        """`copy(target, source)`, for any thread: it keeps rule 1, and waits."""
        torch.accelerator.synchronize(self._device)
        return Tensor.copy_

    def claim(self, buffer: Tensor) -> None:
        """Say that the running computation is about to read `buffer`."""


@final
class CudaCopyStream(CopyStream):
    """Pinned memory, and a side stream that copies while the others compute."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._home = torch.cuda.current_stream(device)

    def host_buffer(self, nbytes: int) -> Tensor:
        with torch.cuda.device(self._device):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copier(self) -> Callable[[Tensor, Tensor], object]:
        side = _side_stream(self._device)
        streams = {self._home, torch.cuda.current_stream(self._device)}
        marks = [stream.record_event() for stream in streams]

        def copy(target: Tensor, source: Tensor) -> None:
            with torch.cuda.device(self._device), torch.cuda.stream(side):
                for mark in marks:
                    side.wait_event(mark)
                target.copy_(source, non_blocking=True)
                side.synchronize()

        return copy

    def claim(self, buffer: Tensor) -> None:
        buffer.record_stream(torch.cuda.current_stream(self._device))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def copy_stream_for(device: torch.device) -> CopyStream | None:
    """The way from `device` to the host, or `None` if it is the host."""
    kind = CudaCopyStream if device.type == "cuda" else CopyStream
    return None if device.type == "cpu" else kind(device)


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@final
class Copy:
    """A storage's bytes in host memory, or in a file that lasts as long as this object."""

    def __init__(
        self,
        storage: UntypedStorage,
        copy_stream: CopyStream | None,
        folder: Path | None,
    ) -> None:
        self._copy_stream = copy_stream
        self._device = storage.device
        self._nbytes = storage.nbytes()
        self._file = file = None if folder is None else File(folder)
        if file is not None:
            weakref.finalize(self, file.remove)  # A job may hold the file for longer.
        source = as_bytes(storage)
        host = source if copy_stream is None else copy_stream.host_buffer(self._nbytes)
        self._host = host if file is None else None
        copy = None if copy_stream is None else copy_stream.copier()

        def job() -> None:
            if copy is not None:
                copy(host, source)
            if file is not None:
                file.write(host.numpy().data)

        self.written = queue().put_away(job, self._nbytes)

    def read(self) -> Future[Tensor]:
        """Begin to bring the bytes back to their device."""
        copy_stream = self._copy_stream
        file = self._file
        kept = self._host
        written = self.written
        target = torch.empty(self._nbytes, dtype=torch.uint8, device=self._device)
        copy = None if copy_stream is None else copy_stream.copier()

        def job() -> Tensor:
            written.result()
            host = kept
            if file is not None:
                host = (
                    target
                    if copy_stream is None
                    else copy_stream.host_buffer(len(target))
                )
                file.read_into(host.numpy().data)
            if copy is not None and host is not None:
                with torch.inference_mode(target.is_inference()):  # The caller's mode.
                    copy(target, host)
            return target

        return queue().start(job)

    def inspect(self) -> None:
        """Raise if the file is known to be damaged."""
        if self._file is not None:
            self.written.result()
            self._file.inspect()

    def discard(self) -> None:
        finish([self.written])
        self._host = None
        if self._file is not None:
            self._file.remove()

"""Scratch files: raw bytes, whose size and checksum only their own process knows."""

import contextlib
import errno
import os
import tempfile
import time
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import final

from .heap import trim_if_grown

# Small enough to be in the cache still when it is checksummed.
_CHUNK = 2**20

# A file is dated this far back, so that a write shows on the coarsest file system clock.
_BACKDATE_NS = 4 * 10**9


@final
class File:
    """One buffer on disk. Its size and checksum stay in memory.

    The file has a name of its own, and only the user can open it. It is removed by
    `remove`, with this object, or at exit, but never by a forked child.
    """

    def __init__(self, folder: Path) -> None:
        with _writing(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            prefix = f"revcore-{os.getpid()}-"
            descriptor, name = tempfile.mkstemp(".scratch", prefix, folder)
        self.remove = weakref.finalize(self, _remove, name, os.getpid())
        os.close(descriptor)
        self._path = Path(name)
        self._size = self._checksum = self._date = 0

    def write(self, data: memoryview) -> None:
        """Fill the file, once."""
        with _writing(self._path.parent):
            with open(self._path, "r+b", opener=_never_a_link) as file:
                for chunk in _chunks(data):
                    self._checksum = zlib.crc32(chunk, self._checksum)
                    file.write(chunk)
            date = time.time_ns() - _BACKDATE_NS
            with contextlib.suppress(OSError):  # Not every file system allows it.
                os.utime(self._path, ns=(date, date))
            self._size = len(data)
            self._date = self._path.stat().st_mtime_ns
        trim_if_grown()

    def read_into(self, buffer: memoryview) -> None:
        """Fill `buffer` with what was written, or raise."""
        assert len(buffer) == self._size
        self._scan(_chunks(buffer))
        trim_if_grown()

    def inspect(self) -> None:
        """Raise if the file is damaged, reading it only if it seems to be."""
        with self._reading():
            status = self._path.stat()
        if (status.st_size, status.st_mtime_ns) != (self._size, self._date):
            window = memoryview(bytearray(_CHUNK))
            self._scan(window[: self._size - i] for i in range(0, self._size, _CHUNK))

    def _scan(self, chunks: Iterator[memoryview]) -> None:
        checksum = 0
        with self._reading(), open(self._path, "rb", opener=_never_a_link) as file:
            for chunk in chunks:
                checksum = zlib.crc32(chunk[: file.readinto(chunk)], checksum)
            size = os.fstat(file.fileno()).st_size
        if size < self._size:
            raise self._damaged(f"was cut from {self._size} to {size} bytes")
        if (size, checksum) != (self._size, self._checksum):
            raise self._damaged("was altered after it was written")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise self._damaged("is missing", errno.ENOENT) from error
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
            raise self._damaged(fault, error.errno) from error

    def _damaged(self, fault: str, code: int | None = errno.EIO) -> OSError:
        return OSError(
            code,
            f"The scratch file {self._path} {fault}, so the activations in it are lost. "
            "Run the forward again, with a folder that nothing else cleans or writes.",
        )


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            fault, remedy = (
                "the disk is full",
                "Free some space, or pass another folder",
            )
        else:
            fault, remedy = "it is not writable", "Pass a folder that you can write to"
        raise OSError(
            error.errno,
            f"Cannot offload to {folder}: {fault} ({error.strerror}). {remedy}.",
        ) from error


def _chunks(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))


def _never_a_link(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0))


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.unlink(path)

"""Handing freed host memory back to the system.

A graph's small nodes outlive the activations that lay between them, and glibc neither
reuses the holes for aligned arrays of the same size nor returns them. Left alone, a
process on the CPU can stay resident at nearly the size of all that it has offloaded.
https://sourceware.org/bugzilla/show_bug.cgi?id=14581
"""

import ctypes
import functools
import math
import mmap
import os
from collections.abc import Callable

_STATUS = "/proc/self/statm"

# A trim costs page faults afterwards, so it waits for this much growth.
_GROWTH = 2**27
_lowest = math.inf  # The least resident size since the last trim.


def trim_if_grown() -> None:
    """Return the heap's free pages if the process has grown. Only glibc needs this."""
    global _lowest
    if (trim := _malloc_trim()) is None:
        return
    resident = _resident()
    _lowest = min(_lowest, resident)
    if resident > _lowest + _GROWTH:
        trim(ctypes.c_size_t(0))
        _lowest = _resident()


def _resident() -> int:
    with open(_STATUS, "rb") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


@functools.cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    if not os.access(_STATUS, os.R_OK):
        return None
    return getattr(ctypes.CDLL(None), "malloc_trim", None)

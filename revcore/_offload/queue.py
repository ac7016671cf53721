"""The one background thread that moves activations, and how far it may lag or lead.

Jobs run in the order given, so a read never overtakes the write that it depends on.
"""

import collections
import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar, final

T = TypeVar("T")

SLACK = 2
"""Copies may lag or lead the computation by this many of the largest array."""


@final
class Queue:
    """Runs copies in the background, and holds back a caller that outruns them."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "revcore-offload")
        self._lock = threading.Lock()
        self._backlog: collections.deque[tuple[Future[None], int]] = collections.deque()

    def start(self, job: Callable[[], T]) -> Future[T]:
        """Run `job`, and let go of what it holds before anyone sees it done."""
        box = [job]
        return self._thread.submit(lambda: box.pop()())

    def put_away(self, job: Callable[[], None], nbytes: int) -> Future[None]:
        """`start` a job that holds `nbytes` until it is done, once there is room."""
        with self._lock:
            backlog = self._backlog
            while sizes := [size for _, size in backlog]:
                fits = sum(sizes) <= SLACK * max(nbytes, *sizes)
                if fits and not backlog[0][0].done():
                    break
                finish([backlog.popleft()[0]])
            future = self.start(job)
            backlog.append((future, nbytes))
            return future


def finish(futures: Iterable[Future[T]]) -> None:
    """Wait until none of `futures` is running. Their errors are for their owners."""
    wait([future for future in futures if not future.done()])


@functools.cache
def queue() -> Queue:
    """The queue of this process. All tapes and strategies share its bound."""
    return Queue()


if hasattr(os, "register_at_fork"):  # A forked child has none of its parent's threads.
    os.register_at_fork(after_in_child=queue.cache_clear)

"""The one thread on which SciPy's `SuperLU` objects are made and freed.

SciPy books SuperLU's memory per thread. It never frees factors that die on another
thread than made them, and it raises out of nowhere if that thread ends first. XLA's
callbacks and Torch's backward run on threads of theirs, so we keep one of our own. It
frees everything before a fork or the exit ends it; what is wanted later is made again.
https://github.com/scipy/scipy/issues/15921
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, final


@final
class LU:
    """Stands for the `SuperLU` that `factorise()` returns, on any thread."""

    def __init__(self, factorise: Callable[[], Any]) -> None:
        self._factorise = factorise
        self._key = object()
        weakref.finalize(self, _WORKER.discard, self._key)
        _WORKER.make(self._key, factorise)

    def solve(self, b: Any, transpose: str = "N") -> Any:
        if self._key not in _WORKER.made:
            _WORKER.make(self._key, self._factorise)
        return _WORKER.made[self._key].solve(b, transpose)


@final
class _Worker:
    def __init__(self) -> None:
        self.made: dict[object, Any] = {}
        # Unlike an executor's queue, this may be added to from a finalizer.
        self._jobs = SimpleQueue[Callable[[], object] | None]()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def make(self, key: object, factorise: Callable[[], Any]) -> None:
        done = Future[None]()

        def job() -> None:
            try:
                self.made[key] = factorise()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        with self._lock:
            if self._thread is None:
                thread = threading.Thread(
                    target=self._work, name="SuperLU", daemon=True
                )
                thread.start()
                self._thread = thread
            self._jobs.put(job)
        done.result()

    def discard(self, key: object) -> None:
        self._jobs.put(partial(self.made.pop, key, None))

    def stop(self) -> None:
        with self._lock:
            if self._thread is not None:
                self._jobs.put(None)
                self._thread.join()
                self._thread = None

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
        self.made.clear()


_WORKER = _Worker()
atexit.register(_WORKER.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_WORKER.stop)

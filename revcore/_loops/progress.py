"""Telling the user how far a loop has come."""

import math
from collections.abc import Callable
from typing import TypeAlias, final

Progress: TypeAlias = Callable[[int, bool], object]


@final
class Reporter:
    """Passes on each step once in each direction, however often it is replayed."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.restart()

    def restart(self) -> None:
        self._done = 0
        self._undone = math.inf

    def __call__(self, step: int, backward: bool) -> None:
        if backward and step < self._undone:
            self._undone = step
            self._progress(step, True)
        elif not backward and step == self._done:
            self._done = step + 1
            self._progress(step, False)

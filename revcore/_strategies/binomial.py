"""Reversing a chain with a few kept states, in the fewest evaluations.

This is the binomial schedule of Griewank and Walther (Algorithm 799: Revolve). With
`s` slots, and no step advanced more than `r` times, C(s + r, s) steps can be reversed.
The first state takes a slot. The state being worked on does not.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar, final

import numpy as np

from .._base.types import Array, State

Held = TypeVar("Held")


def repetitions(length: int, slots: int) -> int:
    """How often the busiest step is advanced."""
    if slots == 1:
        return length - 1
    return next(r for r in range(length) if math.comb(slots + r, r) >= length)


def advances(length: int, slots: int) -> int:
    """How many evaluations it takes, besides one per step for its gradient."""
    r = repetitions(length, slots)
    return r * length - math.comb(slots + r, slots + 1)


@functools.lru_cache(maxsize=64)
def reaches(length: int, slots: int, fewest: int | None = None) -> Array:
    """C(s + r, s) at `[s, r]`, up to `length`, for all that `split` can ask.

    Args:
        fewest: The fewest slots with which it is asked about the whole length.
    """
    fewest = min(fewest or slots, slots)
    table = np.ones(
        (slots + 1, repetitions(length, fewest) + 1 if fewest > 1 else 1), int
    )
    for s in range(slots):
        table[s + 1] = np.minimum(np.cumsum(table[s]), length)
    return table.astype(np.int32)


def split(xp: Any, table: Array, length: Array, slots: Array) -> Array:
    """How far to advance from a kept state before keeping the next.

    Args:
        xp: The namespace of the other arguments, which may be traced.
        table: The `reaches` of the whole chain.
        length: The steps left to reverse from that state, at least 2.
        slots: The free slots, plus the one that holds that state.
    """
    # One repetition fewer than is needed.
    column = xp.sum(table[slots] < length, dtype=table.dtype) - 1
    best = xp.minimum(table[slots, column], length - table[slots - 1, column])
    return xp.where(slots == 1, length - 1, xp.clip(best, 1, length - 1))


def first_sweep(length: int, slots: int) -> list[int]:
    """The lengths between the states that the forward keeps. The last step needs none."""
    slots = min(slots, length)
    table, lengths = reaches(length, slots), []
    while length > 1:
        lengths.append(int(split(np, table, length, slots)))
        length, slots = length - lengths[-1], slots - 1
    return lengths


@final
class Snapshots(Generic[Held]):
    """The states kept while a chain is reversed.

    Args:
        length: The number of steps.
        slots: How many states may be kept.
        first: The first state, as `hold` would give it.
    """

    def __init__(self, length: int, slots: int, first: Held) -> None:
        self._slots = min(slots, length)
        self._table = reaches(length, self._slots)
        self._stack = [(0, first)]

    def holds(self, index: int) -> bool:
        """Whether the input of step `index` is kept. This drops all later states."""
        while self._stack[-1][0] > index:
            self._stack.pop()
        return self._stack[-1][0] == index

    def reach(
        self,
        index: int,
        advance: Callable[[int, State], State],
        hold: Callable[[State], Held],
        load: Callable[[Held], State],
        stride: Callable[[int, int], int] | None = None,
    ) -> State:
        """The input of step `index`. Any order is right, and last to first is best.

        Args:
            stride: How far to go before keeping a state, given the steps to go and the
                slots as `split` counts them. By default, `split`.
        """
        stack, is_kept = self._stack, self.holds(index)
        position, state = stack[-1][0], load(stack[-1][1])
        if is_kept and index > 0:
            stack.pop()
        while position < index:
            gap, free = index - position, self._slots - len(stack) + 1
            stop = position + int(
                stride(gap, free) if stride else split(np, self._table, gap + 1, free)
            )
            for step in range(position, stop):
                state = advance(step, state)
            if (position := stop) < index:
                stack.append((position, hold(state)))
        return state

"""Decisions for a model that runs its own loop, taken while it runs.

Nothing is known of such a forward in advance. But what has been kept can be dropped at any
time, so it keeps what it may and gives up what will be missed least.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from . import binomial
from .tiling import LEAST_BYTES

_advances = functools.lru_cache(maxsize=4096)(binomial.advances)


def least_missed(kept: Sequence[int], length: int) -> int:
    """Which kept state to give up, so that a chain is reversed in the fewest evaluations.

    Args:
        kept: The steps whose inputs are kept, in order. The first must stay.
        length: How many steps the chain is expected to have.

    Examples:
        >>> least_missed([0, 4, 5, 7], 10)
        5
    """
    slots = len(kept) - 1
    gaps = [b - a for a, b in itertools.pairwise([*kept, length])]
    before = [0, *itertools.accumulate(map(_advances, gaps, range(slots, 0, -1)))]
    after = [0, *itertools.accumulate(map(_advances, gaps[:1:-1], itertools.count(1)))]

    def cost(i: int) -> int:
        merged = _advances(gaps[i - 1] + gaps[i], slots - i + 1)
        return before[i - 1] + merged + after[slots - i]

    return kept[min(range(slots, 0, -1), key=cost)]


def stride(gap: int, free: int) -> int:
    """How far to advance before keeping a state, `gap` steps before the one wanted."""
    slots = min(max(free, 0), gap) + 1
    return int(binomial.split(np, binomial.reaches(gap + 1, slots), gap + 1, slots))


@functools.lru_cache(maxsize=256)
def group_size(length: int, state: int, saved: int) -> int:
    """How many of `length` steps to replay at once, for the lowest peak.

    Each group keeps one `state`, and the group in hand holds `saved` bytes for each step.

    Examples:
        >>> group_size(100, 1, 1), group_size(12, 1, 16)
        (10, 1)
    """
    most = math.isqrt(length - 1) + 1
    return min(
        range(most, 0, -1), key=lambda size: -(-length // size) * state + size * saved
    )


def next_group(length: int, remaining: int, state: int, saved: int) -> int:
    """How many of a loop's `remaining` passes to replay at once.

    Groups shrink as kept states add up, so that the peak is level. Small ones are not worth
    their own overhead.

    Examples:
        >>> [next_group(100, n, 2**20, 2**21) for n in (100, 50, 4)]
        [10, 7, 2]
    """
    root = math.isqrt(length - 1) + 1
    level = math.isqrt(2 * remaining * state // max(saved, 1))
    least = min(7 * root // 10, LEAST_BYTES // 4 // max(saved, 1))
    return max(min(max(level, least), 2 * root, remaining), 1)


def open_group(done: int, state: int, saved: int) -> int:
    """`next_group`, for a loop that may stop at any pass, and has made so many."""
    return next_group(4 * done, done, state, saved)


def folding_pays(passes: int, saved: int, gradients: int) -> bool:
    """Whether to replace a group's graph with one node, which copies these `gradients`."""
    return passes > 1 and gradients <= max(LEAST_BYTES, passes * saved // 4)


def steps_in_groups(room: int, state: int, held: int, used: int) -> float:
    """How many more steps fit in `room`, if each is to be replayed only once.

    Each group keeps a `state`, and has that much less room for the bytes `held` by each of
    its steps but the last. The current one has `used` some.

    Examples:
        >>> steps_in_groups(room=4, state=2, held=1, used=5)
        4.0
    """
    if not (state and held):
        return math.inf
    groups = room // state
    later = groups * (room - state * (groups + 1) / 2) / held + groups * (held + 1) / (
        2 * held
    )
    return max((room - used) // held + 1, 0) + later


def result_pays(cost: float, nbytes: int, step_cost: float, saved: int) -> bool:
    """Whether one operation's result spares more work for each byte than all residuals do.

    Examples:
        >>> result_pays(cost=4, nbytes=1, step_cost=10, saved=12)
        True
    """
    return cost * saved >= step_cost * nbytes


def layer_work(
    state: int, saved: int, forward: int, largest: int, weight: int, tile: int
) -> int:
    """The most bytes that a layer's replay and backward take, from what its forward did.

    Args:
        forward: The peak of its forward, and `largest` the largest array there.
        weight: Its largest trained weight, whose gradient exists before it is added up.
        tile: What the backward of one tile of a token-wise part takes.
    """
    # An operation's backward holds its cotangent, its result and one intermediate.
    backward = max(3 * max(largest, state) + weight, tile + 2 * state)
    return max(saved + backward, forward) + state

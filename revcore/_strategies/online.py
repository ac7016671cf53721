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

_advances = functools.lru_cache(maxsize=4096)(binomial.advances)

# Below these, a tile's products are slow and its Python costs more than it saves.
_FEWEST_ROWS, _LEAST_BYTES = 32, 2**20
_MOST_TILES = 8
_MOST_OPERATIONS = 64
_MOST_WASTE = 4  # Times the product itself.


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
    least = min(7 * root // 10, _LEAST_BYTES // 4 // max(saved, 1))
    return max(min(max(level, least), 2 * root, remaining), 1)


def open_group(done: int, state: int, saved: int) -> int:
    """`next_group`, for a loop that may stop at any pass, and has made so many."""
    return next_group(4 * done, done, state, saved)


def folding_pays(passes: int, saved: int, gradients: int) -> bool:
    """Whether to replace a group's graph with one node, which copies these `gradients`."""
    return passes > 1 and gradients <= max(_LEAST_BYTES, passes * saved // 4)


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


def widens(before: int, after: int) -> bool:
    """Whether rows grow by enough for a token-wise part to start."""
    return 2 * after >= 3 * before


def is_head(
    words: int, hidden: int, vocabularies: Sequence[int], nbytes: float
) -> bool:
    """Whether a product gives a score for each word, or far more numbers than it takes.

    An embedding and a head may differ by a few special words, or by padding. With no
    embedding to match, the result must take `nbytes` that are worth saving.
    """
    near = any(4 * size <= 5 * words and 4 * words <= 5 * size for size in vocabularies)
    return (near and words > hidden) or (words >= 8 * hidden and nbytes >= _LEAST_BYTES)


def is_small(elements: int, scores: int) -> bool:
    """Whether so many of a head's `scores` can be real, and the rest still worth saving."""
    return 2 * elements <= scores


def may_extend(operations: int, held: int, size: int) -> bool:
    """Whether a lazy tensor of `size` bytes, whose recipe has `held` so many, is a gain.

    Each read runs all its `operations`, so their number has a bound.
    """
    return operations < _MOST_OPERATIONS and held <= size


def read_pays(rows: int, wasted: int, size: int, gradient: int, backwards: int) -> bool:
    """Whether one more read of a head in tiles costs less than making it whole.

    Args:
        wasted: How many rows have been computed, with this read, only to fill their tiles.
        size: The bytes of the head's scores, and `gradient` those of its weight's gradient.
        backwards: How many earlier reads each make such a gradient too.
    """
    return wasted <= _MOST_WASTE * rows and not (backwards and size < gradient)


def part_tiles(rows: int, inner: int, outer: int, gradients: int) -> int:
    """Into how many tiles to cut a token-wise part; one if more would not lower its peak.

    Args:
        inner: The bytes of one row's intermediates, and `outer` of its result.
        gradients: The bytes of the weights' gradients, which tiles hold all at once.
    """
    tiles = max(min(inner // outer, _MOST_TILES, rows // _FEWEST_ROWS), 1)
    gain = rows * inner * (tiles - 1) // tiles
    return tiles if gain > max(gradients, _LEAST_BYTES) else 1


def copy_pays(rows: int, hidden: int) -> bool:
    """Whether a product's result is far enough above a copy of its weight to tile it."""
    return rows >= 2 * hidden


def may_tile(state: int) -> bool:
    """Whether a layer whose input has so many bytes can have a part worth tiling."""
    return state * 32 > _LEAST_BYTES


def head_rows(rows: int, hidden: int, words: int) -> int:
    """How many rows of logits to make at once: four times the hidden states' size."""
    return min(max(4 * rows * hidden // words, 2 * _FEWEST_ROWS), -(-rows // 4))


def head_pays(rows: int, hidden: int, copies: int) -> bool:
    """Whether logits outweigh the extra `copies` of their weight that tiles would take.

    A loss over whole logits holds three arrays of their size, and a tile a quarter of that.
    """
    return rows > 1 and 2 * rows > copies * hidden

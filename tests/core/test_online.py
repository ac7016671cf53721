"""The decisions for a model that runs its own loop."""

import functools
import itertools

import pytest

from revcore._strategies import online


@functools.cache
def fewest(length, slots):
    """Advances that reverse a chain, by trying every place for the next state."""
    if length == 1 or slots == 1:
        return length * (length - 1) // 2
    return min(
        k + fewest(k, slots) + fewest(length - k, slots - 1) for k in range(1, length)
    )


def cost(kept, length):
    gaps = [b - a for a, b in itertools.pairwise([*kept, length])]
    return sum(fewest(gap, len(kept) - i) for i, gap in enumerate(gaps))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_the_state_that_is_given_up_is_the_best_choice(count):
    for rest in itertools.combinations(range(1, 12), count):
        kept = [0, *rest]
        costs = {i: cost([k for k in kept if k != i], 13) for i in rest}
        assert costs[online.least_missed(kept, 13)] == min(costs.values())


@pytest.mark.parametrize("free", [-1, 0, 1, 3, 50])
def test_a_stride_is_the_best_one(free):
    slots = max(free, 0) + 1
    for gap in range(1, 20):
        k = online.stride(gap, free)
        rest = fewest(gap + 1 - k, slots - 1) if k < gap else 0
        assert k + fewest(k, slots) + rest == fewest(gap + 1, slots)


def test_no_group_outweighs_the_states_that_it_saves():
    for length, saved in itertools.product(range(1, 60), [0, 1, 3, 10, 100]):
        size = online.group_size(length, 1, saved)
        assert (size - 1) * saved <= length - -(-length // size)

"""The decisions for a model that runs its own loop."""

import functools
import itertools

import pytest

from revcore._strategies import online, tiling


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


@pytest.mark.parametrize(
    ("words", "hidden", "vocabularies", "nbytes", "want"),
    [
        (50_304, 768, [50_257], 2**10, True),  # Padded.
        (100, 128, [100], 2**30, False),  # It narrows.
        (128, 8, [], 2**16, False),  # The inside of a small MLP.
        (8192, 512, [], 2**24, True),
        (2048, 512, [32_000], 2**24, False),
    ],
)
def test_what_counts_as_a_head(words, hidden, vocabularies, nbytes, want):
    assert tiling.is_head(words, hidden, vocabularies, nbytes) == want


def test_laziness_ends_where_it_would_cost_more_than_a_real_tensor():
    assert tiling.may_extend(operations=9, held=100, size=100)
    assert not tiling.may_extend(operations=9, held=101, size=100)
    assert not tiling.may_extend(operations=1000, held=0, size=100)
    assert tiling.read_pays(rows=10, wasted=10, size=5, gradient=9, backwards=0)
    assert not tiling.read_pays(rows=10, wasted=10, size=5, gradient=9, backwards=1)
    assert not tiling.read_pays(rows=10, wasted=100, size=9, gradient=5, backwards=0)

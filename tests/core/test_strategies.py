"""Schedules and plans against brute force, with no framework."""

import functools
import itertools
import math
import random

import pytest

import revcore as rc
from revcore._strategies.binomial import Snapshots, first_sweep
from revcore._strategies.costs import Profile
from revcore._strategies.planner import best_spans, least_budget


@functools.cache
def fewest_advances(length, slots):
    """The recurrence that the binomial schedule solves."""
    if length == 1:
        return 0
    if slots == 1:
        return length * (length - 1) // 2
    return min(
        m + fewest_advances(length - m, slots - 1) + fewest_advances(m, slots)
        for m in range(1, length)
    )


@pytest.mark.parametrize("slots", [1, 2, 3, 5, 8, 200])
def test_the_binomial_schedule_is_the_best_for_any_length(slots):
    for length in [*range(1, 40), 97]:
        count, lengths = length - 1, first_sweep(length, slots)
        assert sum(lengths) == length - 1
        for used, own in enumerate(lengths):
            snapshots, held = Snapshots(own, slots - used, 0), []

            def advance(step, state, held=held):
                assert step == state
                held.append(step)
                return state + 1

            for index in reversed(range(own)):
                assert snapshots.reach(index, advance, int, int) == index
                assert used + len(snapshots._stack) <= slots
            count += len(held)
        assert count == fewest_advances(length, min(slots, length))


def random_steps(rng, count):
    states = [rng.randint(1, 30) for _ in range(count + 1)]
    steps = []
    for state, end in itertools.pairwise(states):
        saved, cost = rng.randint(0, 100), rng.randint(1, 50)
        undo = rng.choice([None, cost, 2 * cost])
        follows = rng.random() < 0.9
        steps.append(
            Profile(
                state, end, saved, saved + rng.randint(5, 60), cost, undo, None, follows
            )
        )
    return tuple(steps)


def simulate(steps, spans):
    """The peak and the extra cost, by playing the backward out; `None` if it cannot be."""
    alive, peak, cost = [], 0, 0
    for mode, start, stop in spans:
        own = steps[start:stop]
        if mode != "keep" and not all(step.follows for step in own[1:]):
            return None
        if mode == "invert" and any(s.undo is None for s in own):
            return None
        alive.append(
            {
                "keep": [s.saved for s in own],
                "invert": [own[0].state, own[-1].end],
                "recompute": [own[0].state],
            }[mode]
        )
    for mode, start, stop in reversed(spans):
        own, held = steps[start:stop], alive.pop()
        below = sum(map(sum, alive)) + (0 if mode == "keep" else held[0])
        for k, step in enumerate(own):
            earlier = 0 if mode == "invert" else sum(s.saved for s in own[:k])
            peak = max(peak, below + earlier + step.work)
            cost += {"keep": 0, "invert": step.undo, "recompute": step.cost}[mode]
    return peak, cost


def all_plans(start, count):
    if start == count:
        yield []
    for stop in range(start + 1, count + 1):
        for mode in ("keep", "invert", "recompute")[stop - start > 1 :]:
            yield from ([(mode, start, stop), *rest] for rest in all_plans(stop, count))


@pytest.mark.parametrize("seed", range(25))
def test_plans_are_as_good_as_brute_force(seed):
    rng = random.Random(seed)
    steps = random_steps(rng, rng.randint(1, 6))
    outcomes = sorted(
        filter(None, (simulate(steps, plan) for plan in all_plans(0, len(steps))))
    )
    for budget in sorted({peak for peak, _ in outcomes})[:: rng.randint(1, 4)]:
        peak, cost = simulate(steps, [span[:3] for span in best_spans(steps, budget)])
        assert peak <= budget
        assert cost == min(cost for peak, cost in outcomes if peak <= budget)
    least = least_budget(steps)
    assert least <= outcomes[0][0]
    assert best_spans(steps, least) is not None
    assert best_spans(steps, least - 1) is None


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_a_thousand_unequal_steps_come_close_to_a_bound(share):
    """No plan can beat keeping the best buys first, in fractions and with no overhead."""
    steps = tuple(
        s._replace(follows=True) for s in random_steps(random.Random(0), 1000)
    )
    budget = room = int(share * sum(step.saved for step in steps))
    bound = 0.0
    for step in sorted(steps, key=lambda step: step.saved / step.cost):
        kept = min(1, room / step.saved) if step.saved else 1
        room, bound = room - kept * step.saved, bound + (1 - kept) * step.cost
    peak, cost = simulate(steps, [span[:3] for span in best_spans(steps, budget)])
    assert peak <= budget
    assert bound <= cost <= bound + 0.1 * sum(step.cost for step in steps)


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("2GiB", 2**31),
        ("2 gb", 2e9),
        ("1.5G", 1.5e9),
        (" 512 MiB ", 2**29),
        ("3k", 3000),
        ("1e6", 1e6),
        ("64 bytes", 64),
        (100, 100),
        (1e9, 1e9),
    ],
)
def test_sizes(size, count):
    assert rc.Budget(size).nbytes == count


@pytest.mark.parametrize(
    "size",
    [
        "",
        "lots",
        "2 GiBs",
        "1,5G",
        "-1G",
        "50%",
        "2iB",
        0,
        -5,
        0.5,
        None,
        True,
        math.inf,
        math.nan,
    ],
)
def test_what_is_no_size(size):
    with pytest.raises(ValueError, match=r'not a size.*"2GiB"'):
        rc.Budget(size)


def test_a_budget_beyond_all_numbers_is_refused():
    with pytest.raises(ValueError, match="is not a size"):
        rc.Budget("1e999")

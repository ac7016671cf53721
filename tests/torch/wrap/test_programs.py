"""The first law, on drawn programs: `wrap` changes nothing but memory.

`REVCORE_PROGRAMS=20000` makes the search longer.
"""

import os
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import revcore as rc
from revcore._strategies import tiling
from revcore_torch._replay import snapshot
from tests.torch.wrap import programs

COUNT = int(os.environ.get("REVCORE_PROGRAMS", "120"))
STRATEGIES = [rc.Reverse(), rc.Reverse(), rc.Checkpoint(1), rc.Checkpoint()]


@pytest.fixture(autouse=True)
def _tile_however_small(monkeypatch):
    monkeypatch.setattr(tiling, "LEAST_BYTES", 0)
    monkeypatch.setattr(tiling, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(tiling, "part_tiles", lambda rows, *_: min(rows, 5))
    monkeypatch.setattr(snapshot, "_SMALL", 0)


def program(names, most):
    # Views and operations come twice as often, or most tensors would soon be real.
    names = [
        *programs.VIEWS,
        *programs.REDUCTIONS,
        *list(programs.OPERATIONS)[:29],
        *names,
    ]
    pick = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])
    instruction = st.tuples(st.sampled_from(names), pick, pick, st.integers(0, 59))
    return st.lists(instruction, max_size=most)


def valid(drawn, options):
    """The programs, less each instruction that the plain model refuses, and its outcome."""
    kept, want = [[], [], []], None

    def attempt(candidate):
        try:
            return programs.outcome(candidate, lambda model: None, **options)
        except Exception:
            return None

    if (want := attempt(drawn)) is not None:
        return drawn, want
    for i, instructions in enumerate(drawn):
        for instruction in instructions:
            kept[i].append(instruction)
            if attempt(kept) is None:
                kept[i].pop()
    return kept, programs.outcome(kept, lambda model: None, **options)


def holds(drawn, memory, **options):
    with warnings.catch_warnings(action="ignore"):
        kept, want = valid(drawn, options)
        got = programs.outcome(
            kept, lambda m: rc.torch.wrap(m, memory=memory), **options
        )
    torch.testing.assert_close(
        got, want, rtol=1e-9, atol=1e-9, equal_nan=True, msg=lambda m: f"{m}\n{kept}"
    )


@settings(max_examples=COUNT)
@given(program(programs.ON_LOGITS, 12), st.booleans(), st.integers(0, 3))
def test_programs_on_the_logits(drawn, frozen, graph):
    holds([[], [], drawn], rc.Reverse(), frozen=frozen, graph=graph < 3)


@pytest.mark.parametrize("part", programs.PARTS)
@settings(max_examples=COUNT // 2)
@given(
    program(programs.IN_A_LAYER, 6),
    program(programs.IN_A_LAYER, 4),
    st.booleans(),
    st.sampled_from(STRATEGIES),
)
def test_programs_inside_a_layer(part, wide, narrow, frozen, memory):
    holds([wide, narrow, [("entropy", 0, 0, 0)]], memory, frozen=frozen, part=part)


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("part", programs.PARTS)
def test_these_programs_do_meet_lazy_tensors(part, graph):
    handles = []
    simple = [[("gelu", 0, 0, 0), ("dropout", 0, 0, 1)], [], [("entropy", 0, 0, 0)]]
    programs.outcome(
        simple, lambda m: handles.append(rc.torch.wrap(m)), part=part, graph=graph
    )
    tiled = "attention tiled" if part == "attention" else "token-wise parts tiled"
    assert (tiled in repr(handles[0])) == graph
    assert "never made whole" in repr(handles[0])

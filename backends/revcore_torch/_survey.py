"""Sizing up steps for `revcore.plan`."""

from typing import cast

from revcore._footprint import peak
from revcore._moves import Move
from revcore._plan import Survey
from revcore._planner import blocks_within
from revcore._program import Outcome, Program
from revcore._spans import blocks_of, is_step
from revcore._state import each
from revcore._strategies import Budget, Schedule
from revcore._types import State

from ._execute import advance, own_copy, setting_for, unroll
from ._sandbox import sandbox
from ._sizing import Sizing


def survey(program: Program, state: State) -> Survey:
    state = each(lambda x: x.detach().requires_grad_(), state)
    with sandbox(program.steps, state):
        moves = cast(list[Move], program.nodes(unroll))
        # With no room, it keeps nothing.
        sizing = Sizing(setting_for(program, state), 0, lambda profiles: None)
        outcome = Outcome(own_copy(moves, state, program.memory))
        for move in moves:
            advance(outcome, move, sizing.apply, copy=True)
    profiles, memory = sizing.profiles(), program.memory
    if isinstance(memory, Budget):
        blocks = list(blocks_within(profiles, memory.nbytes))
    else:
        blocks = blocks_of(cast(Schedule, memory).spans(moves))
    labels = [move.label for move in moves if is_step(move)]
    return Survey(labels, profiles, blocks, peak(profiles, blocks))

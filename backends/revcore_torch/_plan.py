"""Sizing up steps for `revcore.plan`."""

from typing import cast

from revcore._base.state import each
from revcore._base.types import State
from revcore._plan import Survey
from revcore._program.program import Outcome, Program
from revcore._program.spans import Schedule, blocks_of, is_step
from revcore._program.steps import Move
from revcore._strategies.costs import peak
from revcore._strategies.planner import blocks_within
from revcore._strategies.strategies import Budget

from ._budget.profiling import Sizing
from ._context.sandbox import sandbox
from ._execute import advance, own_copy, setting_for, unroll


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

"""Sizing up steps for `revcore.plan`."""

from typing import cast

from revcore._base.state import each
from revcore._base.types import State
from revcore._plan import StepProfiles
from revcore._program.program import Outcome, Program
from revcore._program.spans import Schedule, blocks_of, is_step
from revcore._program.steps import BoundStep
from revcore._strategies.costs import peak
from revcore._strategies.planner import blocks_within
from revcore._strategies.strategies import Budget

from ._budget.profiling import Profiler
from ._context.sandbox import sandbox
from ._execute import advance, options_for, own_copy, unroll


def profile_steps(program: Program, state: State) -> StepProfiles:
    state = each(lambda x: x.detach().requires_grad_(), state)
    with sandbox(program.steps, state):
        steps = cast(list[BoundStep], program.nodes(unroll))
        # With no room, it keeps nothing.
        profiler = Profiler(options_for(program, state), 0, lambda profiles: None)
        outcome = Outcome(own_copy(steps, state, program.memory))
        for step in steps:
            advance(outcome, step, profiler.apply, copy=True)
    profiles, memory = profiler.profiles(), program.memory
    if isinstance(memory, Budget):
        blocks = list(blocks_within(profiles, memory.nbytes))
    else:
        blocks = blocks_of(cast(Schedule, memory).spans(steps))
    labels = [step.label for step in steps if is_step(step)]
    return StepProfiles(labels, profiles, blocks, peak(profiles, blocks))

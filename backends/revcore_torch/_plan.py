"""Sizing up steps for `revcore.plan`."""

from typing import cast

import torch

from revcore._base.state import each
from revcore._base.types import State
from revcore._engine import StepProfiles
from revcore._program.program import Outcome, Program
from revcore._program.spans import Schedule
from revcore._program.steps import BoundStep
from revcore._strategies.costs import peak
from revcore._strategies.strategies import Budget

from ._budget.profiling import Profiler
from ._context.sandbox import sandbox
from ._execute import new_options, run_span, unroll


def profile_steps(program: Program, state: State) -> StepProfiles:
    state, memory = each(lambda x: x.detach().requires_grad_(), state), program.memory
    with sandbox(program.steps, state):
        steps = cast(list[BoundStep], program.nodes(unroll))
        options = new_options(program.guard, memory, state)
        profiler = Profiler(options, Budget(1), lambda _: None)  # It keeps nothing.
        run_span(profiler, steps, Outcome(each(torch.clone, state)))
    profiles = profiler.profiles()
    if isinstance(memory, Budget):
        spans = memory.spans(profiles)
    else:
        spans = cast(Schedule, memory).spans([step.outline for step in steps])
    return StepProfiles(
        [s.label for s in steps], profiles, spans, peak(profiles, spans)
    )

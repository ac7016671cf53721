"""Sizing up steps for `revcore.plan`."""

from typing import cast

import torch

from revcore._base.state import Streams
from revcore._engine import StepProfiles
from revcore._program.program import Outcome, Program
from revcore._program.spans import Schedule
from revcore._program.steps import BoundStep
from revcore._strategies.costs import peak
from revcore._strategies.strategies import Budget

from ._arrays import trainable
from ._budget.profiling import Profiler
from ._context.sandbox import sandbox
from ._execute import run_span, unroll
from ._replay.options import CallOptions


def profile_steps(program: Program, state: Streams) -> StepProfiles:
    state, memory = state.map(trainable), program.memory
    with sandbox(program.steps, state):
        steps = cast(list[BoundStep], program.nodes(unroll))
        options = CallOptions(program.guard, memory, state)
        profiler = Profiler(options, Budget(1), lambda _: None)  # It keeps nothing.
        run_span(profiler, steps, Outcome(state.map(torch.clone)))
    profiles = profiler.profiles()
    if isinstance(memory, Budget):
        spans = memory.spans(profiles)
    else:
        spans = cast(Schedule, memory).spans([step.outline for step in steps])
    return StepProfiles(
        [s.label for s in steps], profiles, spans, peak(profiles, spans)
    )

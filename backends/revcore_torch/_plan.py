"""Sizing up steps for `revcore.plan`."""

from typing import cast

import torch

from revcore._base.state import Streams
from revcore._engine import StepProfiles
from revcore._program.program import Outcome, Program
from revcore._program.spans import Schedule
from revcore._program.steps import BoundStep
from revcore._strategies.costs import peak
from revcore._strategies.strategies import Budget, Checkpoint

from ._arrays import trainable
from ._budget.profiling import Profiler, state_bytes
from ._context.sandbox import sandbox
from ._execute import run_span, unroll
from ._replay.options import CallOptions


def profile_steps(program: Program, state: Streams) -> StepProfiles:
    state, memory = state.map(trainable), program.memory
    with sandbox(program.steps, state):
        steps = cast(list[BoundStep], program.nodes(unroll))
        options = CallOptions(program.guard, memory, state)
        profiler = Profiler(options, Budget(1), lambda _: None)  # It keeps nothing.
        outcome, sizes = Outcome(state.map(torch.clone)), []
        for step in steps:
            before = profiler.saved_bytes
            run_span(profiler, [step], outcome)
            sizes.append((state_bytes(outcome.state), profiler.saved_bytes - before))
    profiles = profiler.profiles()
    if isinstance(memory, Budget):
        spans = memory.spans(profiles)
    elif isinstance(memory, Checkpoint) and memory.slots is None:
        spans = list(memory.sized_spans(len(steps), sizes.__getitem__))
    else:
        spans = cast(Schedule, memory).spans([step.outline for step in steps])
    return StepProfiles(
        [s.label for s in steps], profiles, spans, peak(profiles, spans)
    )

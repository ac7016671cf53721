"""Sizing up steps for `revcore.plan`, by running their forward under its strategy."""

from dataclasses import replace

from revcore._base.state import Streams
from revcore._engine import StepProfiles
from revcore._program.program import Program
from revcore._program.spans import Span
from revcore._strategies.costs import Profile, peak, undo_cost
from revcore._strategies.strategies import Budget, Checkpoint, Store

from ._arrays import trainable
from ._context.trial import trial
from ._execute import execute
from ._replay.span import SpanRunner


def profile_steps(program: Program, state: Streams) -> StepProfiles:
    state = state.map(trainable)
    memory = program.memory
    runners: list[SpanRunner] = []
    if isinstance(memory, Store):  # What that would keep may not fit.
        program = replace(program, memory=Checkpoint(1))
    elif isinstance(memory, Budget):  # It must not share with a forward that waits.
        program = replace(program, memory=replace(memory))
    with trial(program.steps, state):
        outcome = execute(program, state, runners)
    labels = []
    profiles = list[Profile]()
    spans = []
    for runner in runners:
        start = len(profiles)
        for span in runner.spans():
            spans.append(
                span._replace(start=start + span.start, stop=start + span.stop)
            )
        for step, sizes in zip(runner.steps(), runner.sizes, strict=True):
            kept = 0 if runner.is_offloaded else sizes.state
            undo = undo_cost(step.kind, sizes.cost)
            labels.append(step.label)
            profiles.append(
                Profile(kept, kept, sizes.held, sizes.work, sizes.cost, undo)
            )
    del outcome
    runners.clear()
    if isinstance(memory, Store) and profiles:
        spans = [Span("keep", 0, len(profiles))]
    most = peak(profiles, spans)
    if isinstance(memory, Budget):  # Its backward takes no more than is left.
        most = min(most, memory.nbytes)
    return StepProfiles(labels, profiles, spans, most)

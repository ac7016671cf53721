"""The forward: run the steps in spans."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from revcore._base.backend import describe, framework_of
from revcore._base.errors import Label, warn
from revcore._base.state import each, streams
from revcore._base.types import State, Tree
from revcore._numerics.grid import Accumulator, read
from revcore._numerics.guard import Guard
from revcore._program.program import Outcome, Program, count_passes
from revcore._program.spans import Schedule, Span, Strategy
from revcore._program.steps import BoundLayer, BoundStep, Node, Update
from revcore._steps.steps import Repeat
from revcore._strategies.strategies import Budget, Store

from . import _private
from ._arrays import Watch, flatten
from ._budget import cache
from ._budget.profiling import Profiler
from ._context.settings import Settings, forget_casts
from ._offload.store import OffloadStore
from ._replay.guard import report_checks
from ._replay.modes import new_runner
from ._replay.span import CallOptions, SpanRunner, protected


@_private.never_compiled
def execute(program: Program, state: State) -> Outcome:
    steps = cast(list[BoundStep], program.nodes(unroll))
    memory = program.memory if steps and can_replay(program.memory) else Store()
    options = new_options(program.guard, program.memory, state)
    outcome = Outcome(state)
    if isinstance(memory, Budget):
        outcome.state = each(torch.clone, state)
        key = cache.cache_key(options, [state, program.batch_dims], *steps)
        if profiles := cache.recall(key):
            _run(steps, memory.spans(profiles), options, outcome)
        else:
            profiler = Profiler(options, memory, partial(cache.remember, key))
            profiler.start(outcome.state)
            run_span(profiler, steps, outcome)
            profiler.conclude()
    else:
        spans = cast(Schedule, memory).spans([step.outline for step in steps])
        # The caller's tensors must not be written, nor kept where it can write them.
        if not (steps and steps[0].enters) or spans[0].mode == "recompute":
            outcome.state = each(torch.clone, state)
        _run(steps, spans, options, outcome)
    # What the caller may write must not be what a span has kept.
    if not isinstance(memory, Store) and not _gives_copies(steps[-1]):
        outcome.state = each(torch.clone, outcome.state)
    if options.store and memory.destination and memory.destination.folder:
        options.store.settle()  # So that a full disk raises here.
    report_checks(outcome.checks, may_wait=program.guard.on_drift == "raise")
    return outcome


def new_options(guard: Guard, memory: Strategy, state: State) -> CallOptions:
    store = memory.destination and OffloadStore(memory.destination, immediately=True)
    return CallOptions(guard, Settings(streams(state)), memory.destination, store)


def _run(
    steps: Sequence[BoundStep],
    spans: Sequence[Span],
    options: CallOptions,
    outcome: Outcome,
) -> None:
    shared = False  # Whether a span has kept the current state, or a view of it.
    for span in spans:
        own = steps[span.start : span.stop]
        if span.mode != "keep":
            run_span(new_runner(options, span, outcome.state), own, outcome)
            shared = not own[-1].leaves
            continue
        for step in own:
            outcome.enter(step)
            _advance(outcome, step, type(step).apply, copy=shared)
            outcome.leave(step)
            shared &= not _gives_copies(step)


def _gives_copies(step: BoundStep) -> bool:
    return step.leaves or isinstance(step, BoundLayer)


def run_span(runner: SpanRunner, steps: Sequence[BoundStep], outcome: Outcome) -> None:
    for step in steps:
        outcome.enter(step)
        _advance(outcome, step, runner.apply, copy=True)
        if step is steps[-1]:
            runner.finish(outcome.state)
        outcome.leave(step)


def unroll(program: Program, label: Label, repeat: Repeat) -> Iterable[Node]:
    """Every pass of `repeat`."""
    leaves, rebuild = flatten(repeat.xs)
    for leaf in leaves:
        if hasattr(leaf, "shape") and framework_of(leaf) != "torch":
            raise TypeError(
                f"{label}: `xs` holds {describe(leaf)}, but the state is Torch's. "
                "Convert it with `torch.as_tensor`."
            )
    length = count_passes(label, repeat, [x for x in leaves if isinstance(x, Tensor)])
    # One node for all slices: indexing would make a full-size gradient for each.
    columns = [x.unbind() if isinstance(x, Tensor) else [x] * length for x in leaves]
    slices = [rebuild([column[i] for column in columns]) for i in range(length)]
    return program.unroll(label, repeat, slices, unroll)


def can_replay(memory: Strategy) -> bool:
    """Whether there will be a backward, and one that hooks can serve."""
    if isinstance(memory, Store) or not torch.is_grad_enabled():
        return False
    if _private.in_func_transform():
        warn(
            "torch.func transforms do not support the saved-tensor hooks that revcore "
            "needs, so this call keeps all its activations. The results are right. Use "
            "`torch.autograd.grad` to save memory, or pass `memory=Store()`."
        )
        return False
    return True


def _advance(
    outcome: Outcome,
    step: BoundStep,
    apply: Callable[[BoundStep, State], tuple[Update, Tree, Tree]],
    *,
    copy: bool,
) -> None:
    state = protected(step, outcome.state) if copy else outcome.state
    watch = Watch([] if isinstance(step, BoundLayer) else map(read, streams(state)))
    update, _, aux = apply(step, state)
    if watch.changed():
        raise ValueError(
            f"{step.label} wrote to its input in place, so it could not be undone. Use "
            "`inplace=False` in its first operation, or work on a clone."
        )
    outcome.take(step, update, aux)
    # Exact segments do so under any strategy, so that tied weights round alike.
    if copy or isinstance(streams(state)[0], Accumulator):
        forget_casts(read(streams(state)[0]).device)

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
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.grid import Accumulator, read
from revcore._numerics.guard import Guard
from revcore._program.program import Node, Outcome, Program, Strategy, count_passes
from revcore._program.spans import Schedule, Span, spans_of
from revcore._program.steps import BoundLayer, BoundStep, Enter, Leave, Update
from revcore._steps.steps import Repeat
from revcore._strategies.planner import blocks_within
from revcore._strategies.strategies import Budget, Reverse, Store

from . import _private
from ._arrays import flatten
from ._budget import cache
from ._budget.profiling import Profiler
from ._context.settings import Settings, forget_casts
from ._offload.store import offloading
from ._replay.guard import can_read
from ._replay.modes import new_span
from ._replay.span import CallOptions, SpanRunner, protected


@_private.never_compiled
def execute(program: Program, state: State) -> Outcome:
    steps = cast(list[BoundStep], program.nodes(unroll))
    memory = program.memory if steps and can_replay(program.memory) else Store()
    options = options_for(program, state)
    outcome = Outcome(own_copy(steps, state, memory))
    if isinstance(memory, Budget):
        key = cache.key_for(options, [state, program.batch_dims], *steps)
        if profiles := cache.recall(key):
            _run(
                spans_of(steps, blocks_within(profiles, memory.nbytes)),
                options,
                outcome,
            )
        else:
            profiler = Profiler(options, memory.nbytes, partial(cache.remember, key))
            profiler.start(outcome.state)
            _run_span(profiler, steps, outcome)
            profiler.conclude()
    else:
        _run(cast(Schedule, memory).spans(steps), options, outcome)
    # What the caller may write must not be what a span has kept.
    if not isinstance(memory, Store) and not isinstance(steps[-1], Leave | BoundLayer):
        outcome.state = each(torch.clone, outcome.state)
    if options.store and memory.destination and memory.destination.folder:
        options.store.settle()  # So that a full disk raises here.
    _review(outcome.checks, may_wait=program.guard.on_drift == "raise")
    return outcome


def options_for(program: Program, state: State) -> CallOptions:
    return new_options(program.guard, program.memory, state)


def new_options(guard: Guard, memory: Strategy, state: State) -> CallOptions:
    store = memory.destination and offloading(memory.destination)
    return CallOptions(guard, Settings(streams(state)), memory.destination, store)


def own_copy(steps: Sequence[BoundStep], state: State, memory: Strategy) -> State:
    """The caller's tensors must not be written, nor kept where it can write them."""
    if steps and isinstance(steps[0], Enter) and isinstance(memory, Store | Reverse):
        return state
    return each(torch.clone, state)


def _run(spans: Sequence[Span], options: CallOptions, outcome: Outcome) -> None:
    shared = False  # Whether a span has kept the current state, or a view of it.
    for planned in spans:
        steps = cast(Sequence[BoundStep], planned.nodes)
        if planned.mode != "keep":
            _run_span(
                new_span(options, planned.mode, planned.slots, outcome.state),
                steps,
                outcome,
            )
            shared = True
            continue
        for step in steps:
            advance(outcome, step, type(step).apply, copy=shared)
            shared &= not isinstance(step, BoundLayer | Leave)


def _run_span(span: SpanRunner, steps: Sequence[BoundStep], outcome: Outcome) -> None:
    for step in steps:
        advance(outcome, step, span.apply, copy=True)
    span.finish(outcome.state)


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


def advance(
    outcome: Outcome,
    step: BoundStep,
    apply: Callable[[BoundStep, State], tuple[Update, Tree, Tree]],
    *,
    copy: bool,
) -> None:
    state = protected(step, outcome.state) if copy else outcome.state
    views = (
        []
        if isinstance(step, BoundLayer)
        else [read(stream) for stream in streams(state)]
    )
    versions = list(map(_private.version, views))
    update, _, aux = apply(step, state)
    if versions != list(map(_private.version, views)):
        raise ValueError(
            f"{step.label} wrote to its input in place, so it could not be undone. Use "
            "`inplace=False` in its first operation, or work on a clone."
        )
    outcome.take(step, update, aux)
    # Exact segments do so under any strategy, so that tied weights round alike.
    if copy or isinstance(streams(state)[0], Accumulator):
        forget_casts(read(streams(state)[0]).device)


def _review(checks: Sequence[DeferredCheck], *, may_wait: bool) -> None:
    """Fetch the checks, all at once, and report those that are off."""
    if not checks or not can_read(first := checks[0].violation):
        return
    if may_wait or first.is_cpu:
        values = torch.stack([check.violation.to(first.device) for check in checks])
        for check, violation in zip(checks, values.tolist(), strict=True):
            if violation > 0:
                check.report(violation)

"""The forward: run the steps in spans."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from revcore._base.backend import describe, framework_of
from revcore._base.errors import Label, warn
from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._numerics.grid import is_exact, read
from revcore._program.program import Outcome, Program, count_passes
from revcore._program.spans import Schedule, Span, Strategy
from revcore._program.steps import BoundLayer, BoundStep, Node
from revcore._steps.steps import Repeat
from revcore._strategies.strategies import Budget, Checkpoint, Store

from . import _private
from ._arrays import can_read, flatten, is_inexact
from ._budget import cache
from ._budget.profiling import Profiler, state_bytes
from ._context.forward import interruptible
from ._replay.guard import report_checks
from ._replay.modes import Recomputed, new_runner
from ._replay.options import CallOptions
from ._replay.span import SpanRunner, protected


@_private.never_compiled
@interruptible
def execute(program: Program, state: Streams) -> Outcome:
    steps = cast(list[BoundStep], program.nodes(unroll))
    memory = program.memory if steps and can_replay(program.memory) else Store()
    options = CallOptions(program.guard, program.memory, state)
    outcome = Outcome(state)
    if isinstance(memory, Budget):
        outcome.state = state.map(torch.clone)
        key = cache.cache_key(options, [*state, len(state), program.batch_dims], *steps)
        if profiles := cache.recall(key):
            _run(steps, memory.spans(profiles), options, outcome)
        else:
            profiler = Profiler(options, memory, partial(cache.remember, key))
            profiler.start(outcome.state)
            run_span(profiler, steps, outcome)
            profiler.conclude()
    elif isinstance(memory, Checkpoint) and memory.slots is None:
        outcome.state = state.map(torch.clone)
        _run_in_groups(steps, memory, options, outcome)
    else:
        spans = cast(Schedule, memory).spans([step.outline for step in steps])
        # The caller's tensors must not be written, nor kept where it can write them.
        enters = steps and steps[0].enters and spans[0].mode != "recompute"
        outcome.state = state.map(
            lambda x: x if enters and is_inexact(x) else x.clone()
        )
        _run(steps, spans, options, outcome)
    # What the caller may write must not be what a span has kept.
    if not isinstance(memory, Store):
        outcome.state = outcome.state.map(
            lambda x: x if _is_copy(steps[-1], x) else x.clone()
        )
    _spoil_if_lossy(outcome, options.losses)
    options.table.gather()
    options.settle()
    warn_of_duals(program.memory, tuple(outcome.state))
    report_checks(outcome.checks, may_wait=program.guard.on_drift == "raise")
    return outcome


def _spoil_if_lossy(outcome: Outcome, losses: Sequence[Tensor]) -> None:
    """Behind an overflow the guard cannot see, and an inverse that rounds has no proof."""
    if not losses:
        return
    lossy = torch.stack([x.to(losses[0].device) for x in losses]).any()
    if lossy.is_cpu and can_read(lossy) and not lossy:
        return
    factor = torch.where(lossy, torch.nan, 1.0)
    for x in flatten((tuple(outcome.state), outcome.log_det, outcome.aux))[0]:
        if isinstance(x, Tensor) and x.grad_fn is not None:
            x.register_hook(lambda g: g if g is None else g * factor.to(g))


def _run(
    steps: Sequence[BoundStep],
    spans: Sequence[Span],
    options: CallOptions,
    outcome: Outcome,
    shared: bool = False,  # Whether a span has kept the current state, or a view of it.
) -> None:
    for span in spans:
        own = steps[span.start : span.stop]
        if span.mode != "keep":
            run_span(new_runner(options, span, outcome.state), own, outcome)
            shared = not all(_is_copy(own[-1], x) for x in outcome.state)
            continue
        for step in own:
            outcome.enter(step)
            _advance(outcome, step, type(step).apply, options, copy=shared)
            outcome.leave(step)
            shared = shared and not all(_is_copy(step, x) for x in outcome.state)


def _run_in_groups(
    steps: Sequence[BoundStep],
    memory: Checkpoint,
    options: CallOptions,
    outcome: Outcome,
) -> None:
    """The first step of each group shows how long the group should be."""
    runners: list[SpanRunner] = []

    def measure(index: int) -> tuple[int, int]:
        runners.append(Recomputed(options, outcome.state))
        run_span(runners[0], [steps[index]], outcome)
        return state_bytes(outcome.state), runners[0].saved_bytes

    for span in memory.sized_spans(len(steps), measure):
        if span.mode == "keep":
            last = steps[span.start - 1]
            shared = span.start > 0 and not all(
                _is_copy(last, x) for x in outcome.state
            )
            _run(steps, [span], options, outcome, shared)
        else:
            run_span(runners.pop(), steps[span.start + 1 : span.stop], outcome)


def _is_copy(step: BoundStep, x: Tensor) -> bool:
    """Whether the step's output `x` shares no memory with a state that was kept."""
    return isinstance(step, BoundLayer) or (step.leaves and is_inexact(x))


def run_span(runner: SpanRunner, steps: Sequence[BoundStep], outcome: Outcome) -> None:
    for step in steps:
        if step.enters:
            outcome.enter(step)
        if step is steps[0]:
            runner.begin(outcome.state)
        _advance(outcome, step, runner.apply, runner.options, copy=True)
        if step is steps[-1]:
            runner.finish(outcome.state)
        if step.leaves:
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
    return not _private.in_dual_level()


def warn_of_duals(memory: Strategy, outputs: Tree) -> None:
    """Forward mode alone has no need of the graph, so only a backward hears of it.

    The graph holds the tangent of each saved tensor whatever the hooks do, and a replay
    could not have the tangents of what a branch closes over.
    """
    if _private.in_dual_level() and not (
        isinstance(memory, Store) or _private.in_func_transform()
    ):
        torch.autograd.graph.register_multi_grad_hook(
            [x for x in flatten(outputs)[0] if isinstance(x, Tensor) and x.grad_fn],
            lambda _: warn(
                "A call inside `forward_ad.dual_level` keeps all its activations for a "
                "backward. The results are right. Use forward mode under "
                "`torch.no_grad()` to save memory, or pass `memory=Store()`."
            ),
            mode="any",
        )


def _advance(
    outcome: Outcome,
    step: BoundStep,
    apply: Function,
    options: CallOptions,
    *,
    copy: bool,
) -> None:
    state, views = outcome.state, []
    if type(step) is not BoundLayer:
        views = list(map(read, state))
    elif copy:
        state = protected(step, state)
    versions = _private.versions(views)
    update, _, aux = apply(step, state)
    if _private.versions(views) != versions:
        raise ValueError(
            f"{step.label} wrote to its input in place, so it could not be undone. Use "
            "`inplace=False` in its first operation, or work on a clone."
        )
    outcome.take(step, update, aux)
    # Exact segments drop cached casts under any strategy, so tied weights round alike.
    if options.settings.autocast.dtypes and (copy or is_exact(state)):
        options.settings.forget_casts()

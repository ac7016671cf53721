"""The forward: run the steps in spans."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from revcore._base.backend import describe, framework_of
from revcore._base.errors import Label, warn
from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._numerics.grid import is_exact, read
from revcore._program.program import Outcome, Program, count_passes
from revcore._program.spans import Span, Strategy
from revcore._program.steps import BoundLayer, BoundStep, Node
from revcore._steps.steps import Repeat
from revcore._strategies.keeping import Keeping, keeping_for, runs_of
from revcore._strategies.strategies import Budget, Store

from . import _private
from ._arrays import flatten, is_inexact
from ._budget.storages import StorageBudget, storage_budget
from ._context.discovery import listening
from ._context.forward import interruptible
from ._passes.loop import run_loop
from ._replay.guard import report_checks
from ._replay.modes import Inverted
from ._replay.options import CallOptions
from ._replay.repair import Repaired
from ._replay.run import Run
from ._replay.span import SpanRunner, protected


@_private.never_compiled
@interruptible
def execute(
    program: Program, state: Streams, runners: list[SpanRunner] | None = None
) -> Outcome:
    """Each runner is added to `runners`, if that is given, and measures its steps."""
    memory = program.memory if can_replay(program.memory) else Store()
    options = CallOptions(program.guard, program.memory, state)
    options.runners = runners
    keeping = (
        None if isinstance(memory, Store) else open_keeping(memory, ends_kept=True)
    )
    if isinstance(keeping, StorageBudget):
        keeping.least = 0
    tracker = options.tracker
    tracker.is_listening = keeping is not None
    with listening(tracker.notice) if keeping else contextlib.nullcontext():
        if program.loop.is_passing:
            outcome = run_loop(program, state, options, keeping)
        else:
            steps = cast(list[BoundStep], program.nodes(unroll))
            outcome = _run(steps, memory, options, keeping, state)
    if isinstance(keeping, StorageBudget):
        keeping.conclude()
    options.table.gather()
    options.settle()
    warn_of_duals(program.memory, tuple(outcome.state))
    report_checks(outcome.checks, may_wait=program.guard.on_drift == "raise")
    return outcome


def open_keeping(memory: Strategy, *, ends_kept: bool) -> Keeping:
    if isinstance(memory, Budget):
        return storage_budget(memory)
    return keeping_for(memory, ends_kept=ends_kept)


def _run(
    steps: Sequence[BoundStep],
    memory: Strategy,
    options: CallOptions,
    keeping: Keeping | None,
    state: Streams,
) -> Outcome:
    spans = runs_of(memory, [step.outline for step in steps])
    # The caller's tensors must not be written, nor kept where it can write them.
    enters = steps and steps[0].enters and spans[0].mode != "recompute"
    outcome = Outcome(state.map(lambda x: x if enters and is_inexact(x) else x.clone()))
    for span in spans:
        own = steps[span.start : span.stop]
        if keeping is None:
            _run_plainly(own, options, outcome)
        elif span.mode == "recompute":
            _run_span(Run(options, keeping), own, outcome)
        else:
            runner = _inverting(span, own, options, keeping, outcome.state)
            _run_span(runner, own, outcome)
    # What the caller may write must not be what a span has kept.
    if keeping is not None and steps:
        outcome.state = outcome.state.map(
            lambda x: x if _is_copy(steps[-1], x) else x.clone()
        )
    return outcome


def _run_plainly(
    steps: Sequence[BoundStep], options: CallOptions, outcome: Outcome
) -> None:
    for step in steps:
        outcome.enter(step)
        _advance(outcome, step, type(step).apply, options, copy=False)
        outcome.leave(step)


def _inverting(
    span: Span,
    steps: Sequence[BoundStep],
    options: CallOptions,
    keeping: Keeping,
    state: Streams,
) -> SpanRunner:
    own = keeping if keeping.measures or options.runners is not None else None
    if options.guard.on_drift == "ignore":
        return Inverted(options, own)
    return Repaired(options, own, span.slots, list(steps), state)


def _is_copy(step: BoundStep, x: Tensor) -> bool:
    """Whether the step's output `x` shares no memory with a state that was kept."""
    return isinstance(step, BoundLayer) or (step.leaves and is_inexact(x))


def _run_span(runner: SpanRunner, steps: Sequence[BoundStep], outcome: Outcome) -> None:
    recomputes, keeping, last = isinstance(runner, Run), runner.keeping, len(steps) - 1
    for i, step in enumerate(steps):
        if recomputes and cast(Run, runner).arrive(last - i):
            cast(Run, runner).keep(i, outcome.state)
        if step.enters:
            outcome.enter(step)
        _advance(outcome, step, runner.apply, runner.options, copy=True)
        if keeping is not None:
            keeping.thin(runner)
        if i == last:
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

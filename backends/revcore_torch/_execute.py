"""The forward: run the moves in spans."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from revcore._base.backend import describe, framework_of
from revcore._base.errors import Label, warn
from revcore._base.state import each, streams
from revcore._base.types import State, Tree
from revcore._numerics.checks import Reading
from revcore._numerics.grid import Accumulator, read
from revcore._numerics.guard import Guard
from revcore._program.program import Node, Outcome, Program, Strategy, count_passes
from revcore._program.spans import Schedule, spans_of
from revcore._program.spans import Span as Planned
from revcore._program.steps import Apply, Enter, Leave, Move, Update
from revcore._steps.steps import Repeat
from revcore._strategies.planner import blocks_within
from revcore._strategies.strategies import Budget, Reverse, Store

from . import _private
from ._arrays import flatten
from ._budget import cache
from ._budget.profiling import Sizing
from ._context.settings import Ambience, forget_casts
from ._offload.store import offloading
from ._replay.guard import can_read
from ._replay.modes import new_span
from ._replay.span import Setting, Span, protected


@_private.never_compiled
def execute(program: Program, state: State) -> Outcome:
    moves = cast(list[Move], program.nodes(unroll))
    memory = program.memory if moves and can_replay(program.memory) else Store()
    setting = setting_for(program, state)
    outcome = Outcome(own_copy(moves, state, memory))
    if isinstance(memory, Budget):
        key = cache.key_for(setting, [state, program.batch_dims], *moves)
        if profiles := cache.recall(key):
            _run(
                spans_of(moves, blocks_within(profiles, memory.nbytes)),
                setting,
                outcome,
            )
        else:
            sizing = Sizing(setting, memory.nbytes, partial(cache.remember, key))
            sizing.start(outcome.state)
            _run_span(sizing, moves, outcome)
            sizing.conclude()
    else:
        _run(cast(Schedule, memory).spans(moves), setting, outcome)
    # What the caller may write must not be what a span has kept.
    if not isinstance(memory, Store) and not isinstance(moves[-1], Leave | Apply):
        outcome.state = each(torch.clone, outcome.state)
    if setting.shelf and memory.destination and memory.destination.folder:
        setting.shelf.settle()  # So that a full disk raises here.
    _review(outcome.readings, may_wait=program.guard.on_drift == "raise")
    return outcome


def setting_for(program: Program, state: State) -> Setting:
    return new_setting(program.guard, program.memory, state)


def new_setting(guard: Guard, memory: Strategy, state: State) -> Setting:
    shelf = memory.destination and offloading(memory.destination)
    return Setting(guard, Ambience(streams(state)), memory.destination, shelf)


def own_copy(moves: Sequence[Move], state: State, memory: Strategy) -> State:
    """The caller's tensors must not be written, nor kept where it can write them."""
    if moves and isinstance(moves[0], Enter) and isinstance(memory, Store | Reverse):
        return state
    return each(torch.clone, state)


def _run(spans: Sequence[Planned], setting: Setting, outcome: Outcome) -> None:
    shared = False  # Whether a span has kept the current state, or a view of it.
    for planned in spans:
        moves = cast(Sequence[Move], planned.nodes)
        if planned.mode != "keep":
            _run_span(
                new_span(setting, planned.mode, planned.slots, outcome.state),
                moves,
                outcome,
            )
            shared = True
            continue
        for move in moves:
            advance(outcome, move, type(move).apply, copy=shared)
            shared &= not isinstance(move, Apply | Leave)


def _run_span(span: Span, moves: Sequence[Move], outcome: Outcome) -> None:
    for move in moves:
        advance(outcome, move, span.apply, copy=True)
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
    move: Move,
    apply: Callable[[Move, State], tuple[Update, Tree, Tree]],
    *,
    copy: bool,
) -> None:
    state = protected(move, outcome.state) if copy else outcome.state
    views = (
        [] if isinstance(move, Apply) else [read(stream) for stream in streams(state)]
    )
    versions = list(map(_private.version, views))
    update, _, aux = apply(move, state)
    if versions != list(map(_private.version, views)):
        raise ValueError(
            f"{move.label} wrote to its input in place, so it could not be undone. Use "
            "`inplace=False` in its first operation, or work on a clone."
        )
    outcome.take(move, update, aux)
    # Exact segments do so under any strategy, so that tied weights round alike.
    if copy or isinstance(streams(state)[0], Accumulator):
        forget_casts(read(streams(state)[0]).device)


def _review(readings: Sequence[Reading], *, may_wait: bool) -> None:
    """Fetch the readings, all at once, and complain of those that are off."""
    if not readings or not can_read(first := readings[0].excess):
        return
    if may_wait or first.is_cpu:
        values = torch.stack([reading.excess.to(first.device) for reading in readings])
        for reading, excess in zip(readings, values.tolist(), strict=True):
            if excess > 0:
                reading.complain(excess)

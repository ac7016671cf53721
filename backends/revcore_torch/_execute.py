"""The forward: run the moves in spans."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from revcore._backend import describe, framework_of
from revcore._errors import Label, warn
from revcore._grid import read
from revcore._moves import Apply, Enter, Leave, Move, Update
from revcore._program import Node, Outcome, Program, count_passes
from revcore._readings import Reading
from revcore._state import each, streams
from revcore._steps import Repeat
from revcore._strategies import Store
from revcore._types import State, Tree

from . import _private
from ._ambience import Ambience
from ._arrays import flatten
from ._audit import can_read
from ._spans import Inverted, Recomputed, protected

_SPANS = {"invert": Inverted, "recompute": Recomputed}


@_private.never_compiled
def execute(program: Program, state: State) -> Outcome:
    moves = cast(list[Move], program.nodes(unroll))
    memory = program.memory if _can_replay(program) else Store()
    ambience = Ambience(streams(state))
    # The caller's tensors must not be written, nor kept where the caller can write them.
    if not moves or not isinstance(moves[0], Enter):
        state = each(torch.clone, state)
    outcome = Outcome(state)
    del state  # So that the copy is freed once the first move is done with it.
    for span in memory.spans(moves):
        if span.mode == "keep":
            for move in cast(Sequence[Move], span.nodes):
                _advance(outcome, move, type(move).apply, copy=False)
            continue
        replayed = _SPANS[span.mode](memory.guard, ambience, outcome.state)
        for move in cast(Sequence[Move], span.nodes):
            _advance(outcome, move, replayed.apply, copy=True)
        replayed.finish(outcome.state)
    if (
        moves
        and not isinstance(memory, Store)
        and not isinstance(moves[-1], Leave | Apply)
    ):
        outcome.state = each(torch.clone, outcome.state)
    _review(outcome.readings, may_wait=program.memory.guard.on_drift == "raise")
    return outcome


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


def _can_replay(program: Program) -> bool:
    """Whether there will be a backward, and one that hooks can serve."""
    if isinstance(program.memory, Store) or not torch.is_grad_enabled():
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


def _review(readings: Sequence[Reading], *, may_wait: bool) -> None:
    """Fetch the readings, all at once, and complain of those that are off."""
    if not readings or not can_read(first := readings[0].excess):
        return
    if may_wait or first.is_cpu:
        values = torch.stack([reading.excess.to(first.device) for reading in readings])
        for reading, excess in zip(readings, values.tolist(), strict=True):
            if excess > 0:
                reading.complain(excess)

"""States that the forward keeps for the backward."""

from dataclasses import replace
from typing import Any, final

import torch
from torch import Tensor

from revcore._base.state import each, streams
from revcore._base.types import State
from revcore._numerics.grid import Accumulator

from .._arrays import anchor, mark_read_only


def detached(state: State) -> State:
    """`state` with no graph, and of its accumulators only the planes."""
    return each(_detached, state)


def read_only(state: State) -> State:
    """`state`, safe from the steps that follow."""
    for stream in streams(state):
        for plane in getattr(stream, "planes", ()):
            mark_read_only(plane)
    return state


def _detached(stream: Accumulator | Tensor) -> Accumulator | Tensor:
    if isinstance(stream, Tensor):
        return stream.detach()
    return Accumulator(stream.planes, None, stream.grid, stream.dtype)


@final
class SavedState:
    """A state, saved as autograd saves tensors.

    So it is version-checked, and hooks around the call see it: `save_on_cpu` steps it,
    and an enclosing checkpoint or reversible branch drops it.
    """

    def __init__(self, state: State) -> None:
        state = read_only(detached(state))
        tensors = [
            x for stream in streams(state) for x in getattr(stream, "planes", [stream])
        ]
        self._shell = each(_hollow, state)
        self._token = _Save.apply(anchor(tensors[0].device), *tensors)

    def load(self) -> State:
        saved = iter(self._token.grad_fn.saved_tensors)

        def fill(shell: Accumulator | None) -> Accumulator | Tensor:
            if shell is None:
                tensor: Tensor = next(saved)
                return tensor
            return replace(shell, planes=tuple(next(saved) for _ in shell.planes))

        return read_only(each(fill, self._shell))


def _hollow(stream: Accumulator | Tensor) -> Accumulator | None:
    if isinstance(stream, Tensor):
        return None
    return replace(stream, planes=(None,) * len(stream.planes))


class _Save(torch.autograd.Function):
    """A node outside the graph, which only saves."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Any:
        ctx.save_for_backward(*tensors)
        return anchor.clone()

"""States that the forward keeps for the backward."""

from dataclasses import replace
from typing import Any, final

import torch
from torch import Tensor

from revcore._base.state import Streams
from revcore._numerics.grid import Accumulator

from .._arrays import anchor


def detached(state: Streams) -> Streams:
    """`state` with no graph, and of its accumulators only the planes."""
    return state.map(
        lambda x: x.detach() if isinstance(x, Tensor) else replace(x, view=None)
    )


def read_only(state: Streams) -> Streams:
    """`state`, safe from the steps that follow."""
    for stream in state:
        if isinstance(stream, Accumulator):
            stream.owned = False
    return state


def writable(stream: Accumulator | Tensor) -> Accumulator | Tensor:
    """`stream`, with planes that an update may write."""
    if isinstance(stream, Tensor) or stream.owned:
        return stream
    return stream.holding(tuple(map(torch.clone, stream.planes)), stream.dtype)


@final
class SavedState:
    """A state, saved as autograd saves tensors.

    So it is version-checked, and hooks around the call see it: `save_on_cpu` moves it,
    and an enclosing checkpoint or reversible branch drops it.
    """

    def __init__(self, state: Streams) -> None:
        state = detached(read_only(state))
        tensors = [x for stream in state for x in getattr(stream, "planes", [stream])]
        self._shell = state.map(_hollow)
        self._token = _Save.apply(anchor(tensors[0].device), *tensors)

    def load(self) -> Streams:
        saved = iter(self._token.grad_fn.saved_tensors)

        def fill(shell: Accumulator | None) -> Any:
            if shell is None:
                return next(saved)
            return replace(shell, planes=tuple(next(saved) for _ in shell.planes))

        return self._shell.map(fill)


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

"""The part of the `Engine` that serves `scan` and `while_loop`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from revcore._base.state import Streams
from revcore._base.types import Function

from . import _private
from ._context.sandbox import sandbox


def as_carry(
    leaves: Sequence[Any], beside: Sequence[Any], step: Function
) -> list[Tensor]:
    arrays = [x for x in (*leaves, *beside) if isinstance(x, Tensor)]
    double = any(x.dtype in (torch.float64, torch.complex128) for x in arrays)
    wide = {float: torch.float64, complex: torch.complex128} if double else {}
    device = arrays[0].device if arrays else None
    return [
        x
        if isinstance(x, Tensor)
        else torch.as_tensor(x, dtype=wide.get(type(x)), device=device)
        for x in leaves
    ]


@_private.never_compiled
def rehearse(fn: Function, state: Streams) -> Any:
    with sandbox(fn, state), torch.no_grad():
        return fn(tuple(x.clone() for x in state))


def zero_after(act: Callable[[], None]) -> int:
    act()
    return 0


def unless_stopped(going: Tensor, step: Function, state: Any) -> Any:
    return step(state) if going else state


def announce(tell: Callable[[int, bool], None], index: Tensor, state: Any) -> Any:
    tell(step := int(index), False)
    torch.autograd.graph.register_multi_grad_hook(
        [x for x in state if x.grad_fn], lambda _: tell(step, True), mode="any"
    )
    return state

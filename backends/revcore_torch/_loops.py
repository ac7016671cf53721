"""The part of the `Engine` that serves `scan` and `while_loop`."""

import contextlib
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revcore._base.callables import find, reachable
from revcore._base.state import Streams
from revcore._base.types import Function

from . import _private
from ._context.discovery import named_by
from ._context.trial import trial

_TENSOR = frozenset({Tensor})


def as_carry(
    leaves: Sequence[Any], beside: Sequence[Any], step: Function
) -> list[Tensor]:
    if any(type(x) in (float, complex) for x in leaves):
        functions = find(step, FunctionType)
        used = [
            *find(step, (Tensor, nn.Module)),
            *(x for f in functions for x in named_by(f)),
        ]
        beside = [*beside, *reachable(used, Tensor, 6)]
    return _tensors(leaves, beside)


def as_outputs(leaves: Sequence[Any], state: Sequence[Tensor]) -> list[Tensor]:
    """Copies, since a view would keep a whole carry alive, and see a later write to it."""
    are_tensors = _TENSOR.issuperset(map(type, leaves))
    return list(map(Tensor.clone, leaves if are_tensors else _tensors(leaves, state)))


def _tensors(leaves: Sequence[Any], beside: Sequence[Any]) -> list[Tensor]:
    arrays = [x for x in (*leaves, *beside) if isinstance(x, Tensor)]
    double = any(x.dtype in (torch.float64, torch.complex128) for x in arrays)
    wide = {float: torch.float64, complex: torch.complex128} if double else {}
    device = arrays[0].device if arrays else None
    return [
        x
        if isinstance(x, Tensor)
        else torch.as_tensor(
            x.copy() if isinstance(x, np.ndarray) else x,
            dtype=wide.get(type(x)),
            device=device,
        )
        for x in leaves
    ]


def try_out(fn: Function, state: Streams) -> Any:
    if (
        torch.compiler.is_compiling()
        or not torch.is_grad_enabled()
        or _private.in_func_transform()
    ):
        return None
    with trial(fn, state), _private.no_saved_tensor_hooks():
        return fn(
            tuple(x.detach().requires_grad_(x.requires_grad).clone() for x in state)
        )


def is_stepwise() -> bool:
    return True


def without_effects(fn: Function, state: Streams) -> Any:
    if torch.compiler.is_compiling():
        return fn()
    with contextlib.suppress(Exception), trial(fn, state), torch.no_grad():
        return fn()
    return None


def zero_after(act: Callable[[], None]) -> int:
    act()
    return 0


def unless_stopped(going: Tensor, step: Function, state: Any) -> Any:
    return step(state)


def announce(tell: Callable[[int, bool], None], index: Tensor, state: Any) -> Any:
    tell(step := int(index), False)
    torch.autograd.graph.register_multi_grad_hook(
        [x for x in state if x.grad_fn], lambda _: tell(step, True), mode="any"
    )
    return state

"""A rule as an `autograd.Function`. This module is a `revcore._rule_backend.Lowering`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from revcore._rule_call import Call, Memo
from revcore._types import Function

from . import _private, _rule_eager, _rule_pure
from ._arrays import xp
from ._rule_node import is_inexact
from ._rule_trees import children, flatten

__all__ = ["children", "flatten", "is_inexact", "xp"]


def apply(call: Call, arrays: list[Tensor]) -> tuple[list[Tensor], Memo]:
    if _is_traced() or any(map(_has_tangent, arrays)):
        return _rule_pure.apply(call, arrays)
    return _rule_eager.apply(call, arrays)


def is_writable(*arrays: Tensor) -> bool:
    if _is_traced() or not all(map(_private.has_storage, arrays)):
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in arrays))


def sum_of_slices(fn: Function, axis: int, arrays: list[Tensor]) -> Any:
    """Inductor fuses a sum with the formula of its terms."""
    return fn(*arrays)


def after(x: Tensor, earlier: Tensor) -> Tensor:
    return x


def is_readable(x: Tensor) -> bool:
    return not _is_traced() and x.is_cpu and _private.holds_data(x)


def may_be_differentiated(x: Tensor) -> bool:
    return _is_traced() or x.requires_grad or _has_tangent(x)


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or _private.in_func_transform()


def _has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None

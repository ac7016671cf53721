"""A rule as an `autograd.Function`. This module meets the `Rules` protocol."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from revcore._base.types import Function
from revcore._rule.call import ForwardRecord, RuleCall

from .. import _arrays as backend  # noqa: F401
from .. import _private
from . import eager, functional
from .host import (  # noqa: F401
    constant_copy,
    float64,
    from_host,
    host_dtype,
    is_staged,
    on_host,
    pull_back,
    to_host,
    uncompiled,
)


def apply(call: RuleCall, arrays: list[Tensor]) -> tuple[list[Tensor], ForwardRecord]:
    if _is_traced() or any(map(_has_tangent, arrays)):
        return functional.apply(call, arrays)
    return eager.apply(call, arrays)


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

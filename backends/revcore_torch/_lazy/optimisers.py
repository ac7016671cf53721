"""What lazy tensors do before an optimiser's step.

They would be right without this, since a write to a weight leaves them its old memory. But
that would stay on the device, and the weight would move to another address.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _private
from .recipe import Operand, Operation
from .tensor import UNFILLED, Contents, is_plain


@functools.cache
def follow_optimisers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and UNFILLED:
        with _private.without_overrides():
            _keep_the_smaller(optimizer)


def _keep_the_smaller(optimizer: torch.optim.Optimizer) -> None:
    """Keep either the tensors that need a changing weight, or its copy on the host."""
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    stepped = {
        _private.address(p) for p in weights if is_plain(p) and p.grad is not None
    }
    in_backward = _private.backward_id() is not None
    operands: dict[int, set[Operand]] = defaultdict(set)
    users: dict[int, set[Contents]] = defaultdict(set)
    for contents in list(UNFILLED):
        lasting = contents.source.lasting
        if not isinstance(contents.recipe, Operation) or in_backward > lasting:
            continue
        for x in contents.recipe.weights():
            address = _private.address(x.value)
            is_own_copy = lasting and x.requires_grad and not x.value.is_cpu
            if address in stepped or is_own_copy:
                operands[address].add(x)
                users[address].add(contents)
    for address, own in operands.items():
        waiting = [x for x in users[address] if x.storage is None]
        if sum(x.nbytes for x in waiting) <= max(x.value.nbytes for x in own):
            for contents in waiting:
                contents.fill_alone()
        else:
            _move_to_host(own)


def _move_to_host(operands: set[Operand]) -> None:
    copies: dict[Any, torch.Tensor] = {}
    for x in operands:
        key = x.value.shape, x.value.stride(), x.value.storage_offset()
        if key not in copies:
            copies[key] = x.value.to("cpu", copy=True)
        x.value = copies[key]

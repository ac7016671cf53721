"""A module's tables and hooks, and what FSDP does to it."""

import functools
import operator
from typing import Any

import torch
from torch import nn

from .names import explained, found, needs

parameters = operator.attrgetter("_parameters")
"""The table of a module's own parameters, which `functional_call` writes too."""
buffers = operator.attrgetter("_buffers")
tables = operator.attrgetter("_parameters", "_buffers")
children = operator.attrgetter("_modules")
hook_tables = operator.attrgetter(
    "_forward_pre_hooks",
    "_forward_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
"""A module's forward hooks by their handles' ids, and then the options of those."""
GLOBAL_PRE_HOOKS: dict[Any, Any] = found(
    lambda: torch.nn.modules.module._global_forward_pre_hooks
)
"""The hooks of `register_module_forward_pre_hook`.

That function files a hook under a new key each time, and the compiler, which guards on the
keys, would compile a branch again at every call.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py#L245
"""
GLOBAL_FORWARD_HOOKS: dict[Any, Any] = found(
    lambda: torch.nn.modules.module._global_forward_hooks
)
GLOBAL_BUFFER_HOOKS: dict[Any, Any] = found(
    lambda: torch.nn.modules.module._global_buffer_registration_hooks
)
OWN_CALL = "_call_impl"
"""The method that runs a module's hooks and forward. Every way to call it leads there."""
CALL_OVERRIDE = "_compiled_call_impl"
call_override = operator.attrgetter(CALL_OVERRIDE)
"""What `module(...)` runs in place of its hooks and forward, as `compile()` sets."""


@needs(lambda: (nn.Module._call_impl, nn.Module._compiled_call_impl))
def set_call_override(module: nn.Module, call: Any) -> None:
    """Copies and pickles of the module do not inherit it."""
    module._compiled_call_impl = call


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether FSDP swaps this module's parameters as it gathers and frees them."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def reshard(module: Any) -> None:
    """Free the weights that FSDP2 gathered for a replay, unless a backward is using them.

    It leaves them gathered after any forward that runs inside a backward.
    """
    state = getattr(type(module), "_get_fsdp_state", None)
    if state:
        with explained():
            phase = state(module)._training_state.name
        if phase != "PRE_BACKWARD":
            module.reshard()


def is_sharding_hook(hook: object) -> bool:
    """Whether FSDP has put `hook` on an output, to gather weights for the backward."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")

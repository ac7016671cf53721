"""Flax's traces and scopes."""

import sys
from typing import Any

from .names import (
    FLAX,
)


@FLAX.explained()
def nnx_trace(node: Any) -> Any:
    """The `current_trace` under which an NNX variable or module may be changed."""
    return _trace_state(node).jax_trace


@FLAX.explained()
def set_nnx_trace(node: Any, trace: Any) -> None:
    _trace_state(node)._jax_trace = trace


def nnx_attributes(module: Any) -> dict[str, Any]:
    """Less the one that has its trace, which NNX's own transforms replace."""
    return {name: x for name, x in vars(module).items() if name != "_pytree__state"}


def _trace_state(node: Any) -> Any:
    is_variable = isinstance(node, sys.modules["flax.nnx"].Variable)
    return node._trace_state if is_variable else node._pytree__state.trace_state


@FLAX.explained()
def linen_variables(scope: Any) -> Any:
    """A Linen scope's own table of collections. `variables()` may give a copy."""
    return scope._variables


@FLAX.explained()
def linen_scope() -> Any:
    """The scope of the Linen module whose method is running, or `None`."""
    if (linen := sys.modules.get("flax.linen.module")) is None:
        return None
    return getattr(linen._context.module_stack[-1], "scope", None)

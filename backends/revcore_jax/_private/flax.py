"""Flax's traces and scopes."""

import sys
from typing import Any


def nnx_trace(variable: Any) -> Any:
    """The `current_trace` under which an NNX variable was made."""
    return variable._trace_state.jax_trace


def linen_variables(scope: Any) -> Any:
    """A Linen scope's own table of collections. `variables()` may give a copy."""
    return scope._variables


def linen_scope() -> Any:
    """The scope of the Linen module whose method is running, or `None`."""
    if (linen := sys.modules.get("flax.linen.module")) is None:
        return None
    return getattr(linen._context.module_stack[-1], "scope", None)

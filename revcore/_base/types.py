"""Type aliases shared by the core and the backends."""

from collections.abc import Callable
from typing import Any, TypeAlias

Array: TypeAlias = Any
"""A `torch.Tensor` or a `jax.Array`."""

State: TypeAlias = Any
"""The user's state: a pytree of arrays, which are its streams."""

Tree: TypeAlias = Any
"""Arrays nested in tuples, lists, dicts or whatever the framework has registered."""

Function: TypeAlias = Callable[..., Any]

"""Type aliases shared by the core and the backends."""

from collections.abc import Callable
from typing import Any, TypeAlias

Array: TypeAlias = Any
"""A `torch.Tensor` or a `jax.Array`."""

State: TypeAlias = Any
"""One stream, or a tuple of streams."""

Tree: TypeAlias = Any
"""Arrays nested in tuples, lists, dicts or whatever the framework has registered."""

Function: TypeAlias = Callable[..., Any]

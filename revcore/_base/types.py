"""Type aliases shared by the core and the backends."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

Array: TypeAlias = Any
"""A `torch.Tensor` or a `jax.Array`."""

State: TypeAlias = Any
"""The user's state: a pytree of arrays, which are its streams."""

Tree: TypeAlias = Any
"""Arrays nested in tuples, lists, dicts or whatever the framework has registered."""

Exact: TypeAlias = bool | float | Literal["training"]
"""What a user may pass as `exact=`."""

Function: TypeAlias = Callable[..., Any]

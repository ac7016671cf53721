"""Every use of JAX's and Flax's internals. `tests/jax/test_private.py` pins each.

Callers write `_private.name`, whichever file has the name.
"""

# ruff: noqa: F403
from .flax import *
from .jaxprs import *
from .linear import *
from .primitives import *
from .random import *
from .tracing import *

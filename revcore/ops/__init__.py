"""Ready-made rules, each written once for both frameworks.

All but `SparseSolver` overwrite their first argument on Torch: use the result in its
place. On JAX they are pure, and XLA reuses the buffer.
"""

from ._activations import batch_norm_leaky_relu, leaky_relu
from ._scale_where import scale_where
from ._sparse_solver import SparseSolver

__all__ = ["SparseSolver", "batch_norm_leaky_relu", "leaky_relu", "scale_where"]

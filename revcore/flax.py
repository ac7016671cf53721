"""revcore for Flax modules: `Sequential` for NNX, and `LinenSequential` for Linen."""

from ._base.backend import require

require("flax", extra="flax", by="revcore.flax")

from revcore_jax._sequential import LinenSequential, Sequential  # noqa: E402

__all__ = ["LinenSequential", "Sequential"]

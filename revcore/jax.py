"""revcore for any JAX function."""

from ._base.backend import require

require("jax", extra="jax", by="revcore.jax")

from revcore_jax._wrap.wrap import wrap  # noqa: E402

__all__ = ["wrap"]

"""revcore for Flax modules: `Sequential` for NNX, and `LinenSequential` for Linen."""

import importlib
from typing import TYPE_CHECKING, Any

from ._base.backend import require

require("flax", extra="flax", by="revcore.flax")

if TYPE_CHECKING:
    from revcore_jax._flax_containers.linen import LinenSequential
    from revcore_jax._flax_containers.nnx import Sequential

__all__ = ["LinenSequential", "Sequential"]

_FAMILIES = {"Sequential": "nnx", "LinenSequential": "linen"}


def __getattr__(name: str) -> Any:
    """Each class imports only its own family, since some Flax releases break the other."""
    if name not in _FAMILIES:
        raise AttributeError(f"module 'revcore.flax' has no attribute {name!r}")
    module = importlib.import_module(f"revcore_jax._flax_containers.{_FAMILIES[name]}")
    return getattr(module, name)

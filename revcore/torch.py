"""revcore for PyTorch modules."""

from ._base.backend import require

require("torch", extra="torch", by="revcore.torch")

from revcore_torch._sequential import Sequential  # noqa: E402
from revcore_torch._wrap.wrap import wrap  # noqa: E402

__all__ = ["Sequential", "wrap"]

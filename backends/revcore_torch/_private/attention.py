"""Which kernel attention will take."""

from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend

from .names import internals


def attention_is_fused(query: Tensor, *args: Any, **options: Any) -> bool:
    """Whether `scaled_dot_product_attention` of these makes no array of scores."""
    if query.device.type not in ("cpu", "cuda"):
        return True
    choice = internals._fused_sdp_choice(query, *args, **options)
    return bool(choice != SDPBackend.MATH.value)

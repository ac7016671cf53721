"""Which kernel attention will take."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend


def attention_is_fused(query: Tensor, *args: Any, **options: Any) -> bool:
    """Whether `scaled_dot_product_attention` of these makes no array of scores."""
    if query.device.type not in ("cpu", "cuda"):
        return True
    return bool(
        torch._fused_sdp_choice(query, *args, **options) != SDPBackend.MATH.value
    )

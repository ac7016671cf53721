"""A few elements of what a step saved, for the guard."""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor

from .. import _private

_MOST = 24


def worth_sampling(
    saved: Sequence[Tensor], streams: Set[tuple[int, ...]]
) -> list[tuple[int, bool]]:
    """The indices of some activations, and whether each has a gradient.

    Of those without, only what is shaped like a stream counts. Others may be a kernel's
    workspace, and partly uninitialised.
    """
    plain = [
        (i, x, _private.base(x).grad_fn is not None)
        for i, x in enumerate(saved)
        if type(x) is Tensor
        and x.layout == torch.strided
        and not x.is_nested
        and x.is_floating_point()
        and x.is_contiguous()
    ]
    found = [
        (i, moving)
        for i, x, moving in plain
        if x.device == plain[0][1].device and (moving or x.shape in streams)
    ]
    if len(found) <= _MOST:
        return found
    return [found[k * len(found) // _MOST] for k in range(_MOST)]


def spread(x: Any) -> Tensor:
    """A view of up to 16 elements, from all over a contiguous tensor."""
    count = min(x.numel(), 16)
    view: Tensor = x.detach().as_strided((count,), (max((x.numel() - 1) // 15, 1),))
    return view

"""Spills: the old values of the few elements whose sum a subtraction would not undo.

The forward finds them, so the backward knows in advance which steps reverse exactly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _private


class Spill(NamedTuple):
    """What one sum has lost.

    Attributes:
        places: Flat indices. On a device there are always as many as there is room for,
            and the spare ones name an element that is restored to what it is anyway.
        values: Of each plane, at those places.
        lost: How many elements have lost something. If that is more than there are
            places, the sum cannot be undone.
        order: The axes in the order in which the places count them, if it is not theirs.
    """

    places: Tensor
    values: Sequence[Tensor]
    lost: Tensor
    order: Sequence[int] | None = None

    def restore(self, planes: Sequence[Tensor]) -> None:
        """Write them into the planes that a subtraction has just made."""
        for plane, values in zip(planes, self.values, strict=False):
            own = torch.atleast_1d(_private.local(plane))
            own = own.permute(*self.order) if self.order else own
            own = own.view(-1) if own.is_contiguous() else own
            # `torch.unravel_index` would copy the shape to the device, and wait for that.
            rest, indices = self.places, list[Tensor]()
            for length in own.shape[:0:-1]:
                rest, indices = rest // length, [rest % length, *indices]
            own[rest, *indices] = values


def room(x: Tensor) -> int:
    """For how many elements of `x`. Only the host can take that room on demand."""
    return max(16, x.numel() >> 10) if x.is_cpu else 4 + (x.numel() >> 22)


def differences(old: Sequence[Tensor], back: Sequence[Tensor]) -> Tensor:
    """Where the planes that have come `back` are not the `old` ones."""
    pairs = zip(map(_private.local, old), map(_private.local, back), strict=False)
    first, *others = ((a != b) & ~(a.isnan() & b.isnan()) for a, b in pairs)
    return sum(others, first)


def spills_of(old: Sequence[Tensor], back: Sequence[Tensor]) -> list[Spill]:
    """None, if the host can see that nothing is lost."""
    lost = differences(old, back).flatten()
    if not lost.numel() or (
        lost.is_cpu and _private.holds_data(lost) and not lost.any()
    ):
        return []
    places = torch.nonzero_static(lost, size=room(lost), fill_value=0).flatten()
    values = [_private.local(plane).flatten()[places] for plane in old]
    return [Spill(places, values, lost.sum())]


def total_loss(differs: Tensor) -> Spill:
    """One with no room at all, for a step that cannot be undone if that is true."""
    return Spill(differs.new_empty(0, dtype=torch.int64), (), differs.long())

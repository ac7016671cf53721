"""A few elements of what a step saved, for the guard.

A replay can give the right value from the wrong activations, as when they meet a weight
of zero, or from the wrong labels, as when they serve only a loss on the side.

Kernels leave memory unwritten: whole workspaces, and the rows beyond the last token of a
padded batch. So an activation is sampled in its first row, and a constant only if the
user's code handed it to an operation, or if it has the shape of an activation.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Role: TypeAlias = Literal["activation", "argument", "custom", "internal"] | None
"""What has a gradient; or else what an operation was given, what a custom `Function`
saved, or what a kernel made for itself. `None` is for what is checked in other ways."""

_TENSORS, _FLOATS, _INTEGERS = 24, 16, 2**12
_WHOLE = torch.bool, torch.int8, torch.int16, torch.int32, torch.int64


class Pick(NamedTuple):
    """Where to sample which residual."""

    residual: int
    length: int
    stride: int


class Picks(NamedTuple):
    """Those of one step: of its activations, and of its constants of either kind."""

    activations: list[Pick]
    floats: list[Pick]
    integers: list[Pick]


def choose(
    saved: Sequence[Tensor], roles: Sequence[Role], shapes: Sequence[Any]
) -> Picks:
    """Some plain tensors on one device. `shapes` are the streams'."""
    found = [
        (i, x, roles[i])
        for i, x in enumerate(saved)
        if roles[i]
        and type(x) is Tensor
        and x.layout == torch.strided
        and not x.is_nested
        and x.numel()
    ]
    sized = {*shapes, *(x.shape for _, x, role in found if role == "activation")}
    statistics = {x.shape for _, x, role in found if role == "internal" and x.ndim == 1}
    picks, device = (
        Picks([], [], []),
        next((x.device for _, x, _ in found if x.ndim), None),
    )
    for i, x, role in found:
        # Torch has few operations for floats of 8 bits.
        is_float = x.is_floating_point() and x.element_size() > 1
        if x.device != (device or found[0][1].device):
            continue
        if role == "activation":
            if is_float:
                row = max(x.shape[-1] if x.ndim else 1, min(x.numel(), _FLOATS))
                picks.activations.append(_spread(i, row, _FLOATS))
        elif is_float:
            # `F.batch_norm` writes the running ones, which are shaped like the batch's.
            if x.shape not in statistics and (role == "argument" or x.shape in sized):
                picks.floats.append(_spread(i, x.numel(), _FLOATS))
        elif x.dtype in _WHOLE and (
            role == "argument" or (role == "custom" and x.ndim and x.shape in sized)
        ):
            picks.integers.append(_spread(i, x.numel(), _INTEGERS))
    return Picks._make(own[:: -(-len(own) // _TENSORS) or 1] for own in picks)


def sample(picks: Picks, saved: Sequence[Tensor]) -> list[Tensor]:
    """A floating vector for each kind of pick that there is."""
    vectors = []
    for own in filter(None, picks):
        parts = []
        for i, length, stride in own:
            if (x := saved[i].data).is_contiguous():
                parts.append(x.as_strided((length,), (stride,)))
            elif (length - 1) * stride < x.shape[-1]:
                parts.append(x.as_strided((length,), (stride * x.stride(-1),)))
            else:
                at = torch.arange(0, length * stride, stride, device=x.device)
                parts.append(x.take(at))
        vector = torch.cat(parts)
        if own is picks.floats:  # Or a mask of `finfo.min` would drown the others.
            vector.asinh_()
        elif own is picks.integers:  # Neighbours, such as 0 and 1, end far apart.
            vector = vector.float().sub_(0.5).mul_(2.4).sin_()
        vectors.append(vector)
    return vectors


def _spread(residual: int, count: int, most: int) -> Pick:
    return Pick(residual, min(count, most), max((count - 1) // (most - 1), 1))

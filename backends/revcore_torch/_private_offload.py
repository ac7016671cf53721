"""Offloading's uses of Torch's private interface. `test_offload_private.py` pins each."""

import torch
from torch import Tensor, UntypedStorage


def is_abandoned(storage: UntypedStorage) -> bool:
    """Whether no tensor uses `storage`, so that nothing can write to it any more."""
    return torch._C._storage_Use_Count(storage._cdata) == 1


def version_watcher(x: Tensor) -> Tensor:
    """A tensor that shares the version counter of `x`, but not its memory."""
    watcher = x.detach()
    watcher.data = x.new_empty(0)
    return watcher


def negated_view(x: Tensor) -> Tensor:
    """`-x` with no copy, as the imaginary part of a conjugate is."""
    return torch._neg_view(x)


def is_virtual_zero(x: Tensor) -> bool:
    """Whether `x` is zeros by a flag, with no memory behind its storage."""
    return x._is_zerotensor()


def leaf_of(node: object) -> Tensor | None:
    """The tensor whose `.grad` a node of the graph accumulates into, if any."""
    kind = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    leaf: Tensor | None = node.variable if isinstance(node, kind) else None
    return leaf

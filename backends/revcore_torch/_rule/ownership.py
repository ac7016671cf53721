"""Whether a cotangent is ours to write.

The engine hands one buffer to both inputs of an addition, to hooks and to
`retain_grad`, and passes on the caller's own. Each of those holds a reference: to the
Python object, the tensor, its base or its storage. So a cotangent is unshared if all
these counts are those of a fresh one. What they are depends on the versions of Torch
and Python, so we measure them once, and trust them only if every kind of sharing that
we can stage shows up. Otherwise nothing counts as unshared, and everything is copied.
"""

import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _private
from .views import is_dense

RefCounts: TypeAlias = tuple[int, ...] | None
_Use: TypeAlias = Callable[[Tensor, Tensor], None]


def unshared(
    cotangents: tuple[Tensor | None, ...], fresh: frozenset[RefCounts]
) -> list[bool]:
    """Which cotangents nobody else can see.

    Call this first in `backward(ctx, *cotangents)`, before any gains a name.
    """
    return [
        bool(fresh) and _ref_counts(cotangents, i) in fresh
        for i in range(len(cotangents))
    ]


@functools.cache
def fresh_counts() -> frozenset[RefCounts]:
    """The counts of an unshared tensor and of an unshared view; none if in doubt."""
    # A new thread is free of the caller's hooks, modes and running backward.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_calibrate).result()


def _ref_counts(cotangents: tuple[Tensor | None, ...], index: int) -> RefCounts:
    x = cotangents[index]
    if type(x) is not Tensor or not _private.has_storage(x) or not is_dense(x):
        return None
    storage, base = x.untyped_storage(), _private.base(x)
    # A storage that cannot grow was lent by NumPy or DLPack, whose users we cannot see.
    if x.requires_grad or not storage.resizable() or (x.is_cpu and storage.is_shared()):
        return None
    return (
        base is x,
        _private.owners(x),
        _private.owners(base),
        _private.storage_owners(storage),
        sys.getrefcount(x),
        sys.getrefcount(base),
        sys.getrefcount(storage),
    )


class _CountRecorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, log: list[RefCounts]) -> Tensor:
        ctx.log = log
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        ctx.log.append(_ref_counts(cotangents, 0))
        return None, None


def _observe(use: _Use, *, view: bool) -> RefCounts:
    """The counts of the cotangent that `use(output, input)` sends back."""
    log: list[RefCounts] = []
    x = torch.ones(2, 2, dtype=torch.float32, device="cpu", requires_grad=True)
    y = _CountRecorder.apply(x, log)
    use(*((y.view(4), x.view(4)) if view else (y, x)))
    return log[0]


def _calibrate() -> frozenset[RefCounts]:
    held: list[object] = []

    def alone(y: Tensor, x: Tensor) -> None:
        (y * 2).sum().backward()

    def sibling(y: Tensor, x: Tensor) -> None:
        alone(y + x, x)  # The cotangent of `x` has to wait for the witness.

    def caller(y: Tensor, x: Tensor) -> None:
        y.backward(torch.ones_like(y))

    def hook(keep: Callable[[Tensor], object], y: Tensor, x: Tensor) -> None:
        y.register_hook(lambda g: held.append(keep(g)))
        alone(y, x)

    keeps = [lambda g: g, Tensor.detach, torch.flatten, Tensor.untyped_storage]
    sharers: list[_Use] = [
        sibling,
        caller,
        *(functools.partial(hook, k) for k in keeps),
    ]
    try:
        fresh = {_observe(alone, view=view) for view in (False, True)}
        shared = {_observe(use, view=view) for use in sharers for view in (False, True)}
    except (AttributeError, RuntimeError, TypeError):  # A private call has changed.
        return frozenset()
    return frozenset() if None in fresh or fresh & shared else frozenset(fresh)

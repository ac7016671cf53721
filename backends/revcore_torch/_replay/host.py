"""NumPy as the backend of the comparisons, for small tensors on the host.

There Torch spends more on each call than on its work, and compares one element at a time.
This module has as much of `Counting` as those formulas use.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from revcore._base.backend import Number
from revcore._numerics.counting import Counting

from .. import _arrays, _private

P = ParamSpec("P")
T = TypeVar("T")

# In elements. Beyond these Torch is as fast, and its profiler sees what it allocates.
_LARGEST, _LARGEST_COUNTED = 2**13, 2**18
_DTYPES = {torch.bool, torch.int32, torch.int64, torch.float32, torch.float64}


def viewed(
    values: Sequence[Any], *, counts: bool = False
) -> tuple[Counting, Sequence[Any]]:
    """A backend, and the `values` as its arrays. Numbers stay as they are.

    Args:
        counts: Whether their elements will only be compared and counted.
    """
    if _private.in_func_transform():
        return _arrays, values
    arrays = []
    for x in values:
        if isinstance(x, Tensor):
            is_plain = type(x) is Tensor and x.is_cpu and x.dtype in _DTYPES
            if not is_plain or x.numel() > (_LARGEST_COUNTED if counts else _LARGEST):
                return _arrays, values
            x = x.numpy(force=True)
        arrays.append(x)
    return cast(Counting, sys.modules[__name__]), arrays


def quietly(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, in which NumPy overflows and divides by zero as silently as Torch does."""
    return np.errstate(all="ignore")(fn)


def tensor(x: Any) -> Tensor:
    """An array of either backend, as a tensor."""
    return x if isinstance(x, Tensor) else torch.from_numpy(np.asarray(x))


def _astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    """That of NumPy 2.0 takes no scalars."""
    return x.astype(dtype, copy=copy)


xp = SimpleNamespace(**vars(np) | {"astype": _astype})
detach = np.asarray
matmul = functools.partial(np.einsum, "ij,jk")  # BLAS would start threads of its own.


def count(mask: Any) -> Any:
    return np.intp(np.count_nonzero(mask))


def sizes(reals: Any) -> Any:
    found = np.abs(reals)
    is_finite = found.max(initial=0) < math.inf
    return found if is_finite else np.where(found < math.inf, found, 0)


def bits(x: Any) -> Any:
    return x.view(np.int64 if x.itemsize == 8 else np.int32)


def number(x: Any) -> Number:
    return "real" if x.dtype.kind == "f" else "integer"


def is_sharded(x: Any, axis: int) -> bool:
    return False


def device_of(x: Any) -> None:
    """NumPy has only one."""

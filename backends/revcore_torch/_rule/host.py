"""From Torch to NumPy and back."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revcore._base.state import Spec
from revcore._rule import errors

from .. import _private

float64 = contextlib.nullcontext


def to_host(x: Tensor) -> Any:
    return x.detach().to("cpu", _for_numpy(x.dtype), copy=True).numpy(force=True)


def from_host(x: Any, like: Tensor) -> Tensor:
    return torch.from_numpy(np.array(x, order="C")).to(like.device)


def host_dtype(dtype: Any) -> Any:
    if isinstance(dtype, torch.dtype):
        return np.dtype(str(_for_numpy(dtype)).removeprefix("torch."))
    return np.dtype(dtype)


def on_host(
    fn: Callable[..., list[Any]], like: list[Spec], arrays: list[Tensor]
) -> list[Tensor]:
    return list(_OnHost.apply(fn, tuple(like), *arrays))


def is_staged(arrays: list[Tensor]) -> bool:
    return False


@_private.never_compiled
def uncompiled(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


def constant_copy(x: Tensor) -> Tensor:
    return x.detach().clone()


def pull_back(
    fn: Callable[..., list[Tensor]], arrays: list[Tensor], cotangents: list[Tensor]
) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in arrays]
    with torch.enable_grad():
        outputs = fn(*leaves)
    return list(
        torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
    )


class _OnHost(torch.autograd.Function):
    """As a `Function`, this gets plain tensors even under `torch.func`."""

    @staticmethod
    def forward(fn: Callable[..., list[Any]], like: Any, *tensors: Tensor) -> Any:
        # A scalar on the CPU may well accompany tensors that are elsewhere.
        home = next((x for x in tensors if not x.is_cpu), tensors[0])
        return tuple(from_host(y, home) for y in fn(*map(to_host, tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise errors.host_differentiated()

    jvp = backward

    @staticmethod
    def vmap(info: Any, axes: Any, fn: Any, like: Any, *tensors: Tensor) -> Any:
        def example(i: int) -> list[Tensor]:
            pairs = zip(tensors, axes[2:], strict=True)
            return [x if axis is None else x.select(axis, i) for x, axis in pairs]

        if info.batch_size == 0:
            empty = (np.empty((0, *shape), dtype) for shape, dtype in like)
            return tuple(from_host(y, tensors[0]) for y in empty), 0
        rows = [_OnHost.apply(fn, like, *example(i)) for i in range(info.batch_size)]
        return tuple(map(torch.stack, zip(*rows, strict=True))), 0


def _for_numpy(dtype: torch.dtype) -> torch.dtype:
    """NumPy has no bfloat16, nor any 8-bit float."""
    narrow = dtype.is_floating_point and dtype.itemsize < 4
    return torch.float32 if narrow and dtype != torch.float16 else dtype

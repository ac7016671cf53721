"""The global switches that choose kernels."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from revcore._base.errors import warn
from revcore._base.private import GoneError

from .names import internals

_SETTERS = {
    "math_sdp_enabled": "sdp_use_math",
    "flash_sdp_enabled": "sdp_use_flash",
    "mem_efficient_sdp_enabled": "sdp_use_mem_efficient",
    "cudnn_sdp_enabled": "sdp_use_cudnn",
    "sdp_priority_order": "sdp_priority_order",
    "cudnn_enabled": "cudnn_enabled",
    "cudnn_benchmark": "cudnn_benchmark",
    "cudnn_deterministic": "cudnn_deterministic",
}


def _switch(getter: str, setter: str, *args: str, **options: bool) -> Iterator[Any]:
    """A switch's reader and writer, or nothing and a warning if Torch has dropped it."""
    try:
        read = getattr(internals._C, f"_get_{getter}")
        write = getattr(internals._C, f"_set_{setter}")
    except GoneError as error:
        warn(f"A replay will not restore Torch's switch `{getter}`. {error}")
    else:
        yield (
            functools.partial(read, *args) if args else read,
            functools.partial(write, *args, **options),
        )


def _switches() -> Iterator[Any]:
    for getter, setter in _SETTERS.items():
        yield from _switch(getter, setter)
    for kernel in itertools.product(["cuda", "mkldnn"], ["matmul", "conv", "rnn"]):
        yield from _switch("fp32_precision_getter", "fp32_precision_setter", *kernel)
    yield from _switch(*["deterministic_algorithms"] * 2, warn_only=True)


_SWITCHES = list(_switches())
switch_readers = [read for read, _ in _SWITCHES]
switch_writers = [write for _, write in _SWITCHES]
"""What chooses kernels: `sdpa_kernel`, `cudnn.flags`, and whether products use TF32."""


def older_switches() -> list[Callable[[], object]]:
    """Calls that restore the older switches. Torch raises if the newer ones disagree."""
    found: list[Callable[[], object]] = [
        functools.partial(
            internals._C._set_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
    ]
    for name in "float32_matmul_precision", "cudnn_allow_tf32":
        # Only the newer switch is in use, or the older one has been retired.
        with contextlib.suppress(RuntimeError, GoneError):
            value = getattr(internals._C, f"_get_{name}")()
            found.append(
                functools.partial(getattr(internals._C, f"_set_{name}"), value)
            )
    return found


def float32_precision(device: torch.device, kernel: str) -> str:
    """The precision of `"matmul"` or `"conv"` there, such as `"tf32"`."""
    return internals._C._get_fp32_precision_getter(
        "cuda" if device.type == "cuda" else "mkldnn", kernel
    )

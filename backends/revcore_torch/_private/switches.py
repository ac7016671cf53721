"""The global switches that choose kernels."""

import contextlib
import functools
import itertools
from collections.abc import Callable

import torch

_SWITCHES = (
    [
        (
            getattr(torch._C, f"_get_{getter}"),
            getattr(torch._C, f"_set_{setter or getter}"),
        )
        for getter, setter in {
            "math_sdp_enabled": "sdp_use_math",
            "flash_sdp_enabled": "sdp_use_flash",
            "mem_efficient_sdp_enabled": "sdp_use_mem_efficient",
            "cudnn_sdp_enabled": "sdp_use_cudnn",
            "sdp_priority_order": None,
            "cudnn_enabled": None,
            "cudnn_benchmark": None,
            "cudnn_deterministic": None,
        }.items()
    ]
    + [
        (
            functools.partial(torch._C._get_fp32_precision_getter, *kernel),
            functools.partial(torch._C._set_fp32_precision_setter, *kernel),
        )
        for kernel in itertools.product(["cuda", "mkldnn"], ["matmul", "conv", "rnn"])
    ]
    + [
        (
            torch._C._get_deterministic_algorithms,
            lambda on: torch._C._set_deterministic_algorithms(on, warn_only=True),
        )
    ]
)
switch_readers, switch_writers = zip(*_SWITCHES, strict=True)
"""What chooses kernels: `sdpa_kernel`, `cudnn.flags`, and whether products use TF32."""


def older_switches() -> list[Callable[[], object]]:
    """Calls that restore the older switches. Torch raises if the newer ones disagree."""
    found: list[Callable[[], object]] = [
        functools.partial(
            torch._C._set_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
    ]
    for name in "float32_matmul_precision", "cudnn_allow_tf32":
        with contextlib.suppress(RuntimeError):  # Only the newer switch is in use.
            value = getattr(torch._C, f"_get_{name}")()
            found.append(functools.partial(getattr(torch._C, f"_set_{name}"), value))
    return found


def float32_precision(device: torch.device, kernel: str) -> str:
    """The precision of `"matmul"` or `"conv"` there, such as `"tf32"`."""
    return torch._C._get_fp32_precision_getter(
        "cuda" if device.type == "cuda" else "mkldnn", kernel
    )

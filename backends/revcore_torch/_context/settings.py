"""The global state that a step ran under: autocast, the default device and the RNGs."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_CPU = torch.device("cpu")
_KERNELS = {
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
}
_LOCKS: dict[torch.device, Any] = {}


@final
class Autocast:
    """Autocast as it is now, on the CPU and on the devices of some tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        kinds = sorted({"cpu", *[x.device.type for x in tensors]})
        self._kinds = [k for k in kinds if torch.amp.is_autocast_available(k)]
        enabled = [kind for kind in self._kinds if torch.is_autocast_enabled(kind)]
        self.dtypes = {kind: torch.get_autocast_dtype(kind) for kind in enabled}

    def restore(
        self, stack: contextlib.ExitStack, *, cache: bool | None = None
    ) -> None:
        for kind in self._kinds:
            if (dtype := self.dtypes.get(kind)) or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache))


@final
class Settings:
    """The settings that one call of `forward` ran under."""

    def __init__(self, streams: Sequence[Tensor]) -> None:
        devices = dict.fromkeys(x.device for x in streams)
        self.accelerators = [d for d in devices if d.type not in ("cpu", "meta")]
        self._default_device = torch.get_default_device()
        self.device = next(iter(devices))
        self.autocast = Autocast(streams)
        self._attention = _attention_kernels()
        self._lock = _LOCKS.setdefault(self.device, threading.RLock())

    def restore(self, stack: contextlib.ExitStack) -> None:
        """Bring the settings back, and turn autograd on, until `stack` closes."""
        stack.enter_context(torch.enable_grad())
        # A cached cast would outlive the replay, and serve a later forward.
        self.autocast.restore(stack, cache=False)
        if _attention_kernels() != self._attention:
            kernels = itertools.compress(_KERNELS, self._attention)
            stack.enter_context(sdpa_kernel(list(kernels)))
        if torch.get_default_device() != self._default_device:
            stack.enter_context(self._default_device)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other threads' steps off this device's generator and modules.

        The wait is bounded, because a branch may itself be waiting for the other
        thread. If two then draw random numbers at once, the guard notices.
        """
        mine = self._lock.acquire(timeout=1.0)
        try:
            yield
        finally:
            if mine:
                self._lock.release()


def forget_casts(device: torch.device) -> None:
    """Autocast would keep a half-precision copy of every step's weights."""
    kind = device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        torch.clear_autocast_cache()


@final
class RngState:
    """The default generators' states before a step. Unused ones are dropped."""

    __slots__ = ("_states",)

    def __init__(self, settings: Settings) -> None:
        self._states = {d: _copy_state(d) for d in (_CPU, *settings.accelerators)}

    def forget_unused(self) -> None:
        """Call when the step has run."""
        self._states = {
            device: state
            for device, state in self._states.items()
            if not torch.equal(_as_tensor(state), _get_state(device))
        }

    def restore(self, stack: contextlib.ExitStack) -> None:
        """Wind the generators back until `stack` closes."""
        for device, state in self._states.items():
            stack.callback(_set_state, device, _get_state(device))
            _set_state(device, _as_tensor(state))


def _attention_kernels() -> list[bool]:
    return [enabled() for enabled in _KERNELS.values()]


def _copy_state(device: torch.device) -> Any:
    # The CPU's state is half the size as a generator that it is as a tensor.
    return (
        torch.default_generator.clone_state() if device == _CPU else _get_state(device)
    )


def _as_tensor(state: Tensor | torch.Generator) -> Tensor:
    return state if isinstance(state, Tensor) else state.get_state()


def _get_state(device: torch.device) -> Tensor:
    """A generator's state. It lives on the host, so this never waits for a device."""
    if device == _CPU:
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_state(device: torch.device, state: Tensor) -> None:
    if device == _CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)

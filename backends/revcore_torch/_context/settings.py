"""The global state that a step ran under: autocast, kernel switches and generators."""

import contextlib
import operator
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, final

import torch
from torch import Tensor

from .. import _private
from .._arrays import device_of, has_autocast, is_captured

_CPU = torch.device("cpu")
_LOCKS: dict[torch.device, Any] = {}


@final
class Autocast:
    """Autocast as it is now, on the CPU and on the devices of some tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        kinds = sorted({"cpu", *[x.device.type for x in tensors]})
        self.kinds = [k for k in kinds if has_autocast(k)]
        enabled = [kind for kind in self.kinds if torch.is_autocast_enabled(kind)]
        self.dtypes = {kind: torch.get_autocast_dtype(kind) for kind in enabled}

    def restore(
        self, stack: contextlib.ExitStack, *, cache: bool | None = None
    ) -> None:
        for kind in self.kinds:
            if (dtype := self.dtypes.get(kind)) or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache))


@final
class Settings:
    """The settings that one call of `forward` ran under.

    Attributes:
        devices: The CPU, and those of the streams.
        generators: Those, and the other cards that a step may reach.
        lock: Keeps other threads' steps off this device's generator and modules.
    """

    def __init__(self, streams: Sequence[Tensor]) -> None:
        devices = dict.fromkeys(x.device for x in streams)
        self.devices = [_CPU, *(d for d in devices if d.type not in ("cpu", "meta"))]
        cards = _private.cuda_devices_in_use()
        self.generators = list(dict.fromkeys([*self.devices, *cards]))
        # Generators live on the host, so reading one never waits for a device.
        self.rng_readers: list[Callable[[], Tensor]] = [
            torch.default_generator.get_state,
            *(partial(_get_state, d) for d in self.generators[1:]),
        ]
        self.lock = _LOCKS.setdefault(self.devices[-1], threading.RLock())
        self.autocast = Autocast(streams)
        self._default_device = _default_device()
        self._switches: list[Any] = []
        self._reseeded = [
            self.devices.index(device)
            for device in {
                x.device for x in streams if x.is_cuda and not is_captured(x)
            }
        ]

    def start_drawing(self) -> list[Tensor]:
        """The generators' states, from which alone all the next draws will follow.

        cuDNN keeps a state of its own for an RNN's dropout, and seeds that from the
        generator only after the generator has been set.
        """
        states = [read() for read in self.rng_readers]
        for i in self._reseeded:
            _set_state(self.devices[i], states[i])
        return states

    def switches(self) -> list[Any]:
        """Those that choose kernels, now. Steps that agree share one list.

        Read them after a step: Torch settles its order of attention kernels at first use.
        """
        if (now := list(map(operator.call, _private.switch_readers))) != self._switches:
            self._switches = now
        return self._switches

    def are_current(self, switches: list[Any]) -> bool:
        """Whether `restore` would have nothing to do."""
        return not (
            self.autocast.dtypes
            or any(map(torch.is_autocast_enabled, self.autocast.kinds))
            or list(map(operator.call, _private.switch_readers)) != switches
            or (
                (_private.function_modes() or self._default_device is not _CPU)
                and _default_device() != self._default_device
            )
        )

    def restore(self, stack: contextlib.ExitStack) -> None:
        """Bring the settings back until `stack` closes."""
        # A cached cast would outlive the replay, and serve a later forward.
        self.autocast.restore(stack, cache=False)
        if _default_device() != self._default_device:
            stack.enter_context(self._default_device)

    def forget_casts(self) -> None:
        """Autocast would keep a half-precision copy of every step's weights."""
        if self.autocast.dtypes:
            torch.clear_autocast_cache()


def restore_switches(stack: contextlib.ExitStack, switches: list[Any]) -> None:
    """Set `Settings.switches` back until `stack` closes."""
    table = _private.switch_readers, _private.switch_writers, switches
    for read, write, then in zip(*table, strict=True):
        if (now := read()) != then:
            stack.callback(write, now)
            write(then)


@final
class RngState:
    """The default generators' states before a step."""

    __slots__ = ("_states",)

    def __init__(
        self,
        settings: Settings,
        before: Sequence[Tensor] | None = None,
        weights: Sequence[Tensor] = (),
    ) -> None:
        """The states now; or those from `before`, of the generators that have moved on.

        Another thread may have moved that of a card with no stream and none of `weights`.
        """
        own = {*settings.devices, *map(device_of, weights)}
        now = [read() for read in settings.rng_readers]
        self._states = {
            device: _compact(device, old)
            for device, old, new in zip(
                settings.generators, before or now, now, strict=True
            )
            if before is None or (device in own and not old.equal(new))
        }

    def restore(self, stack: contextlib.ExitStack) -> None:
        """Wind the generators back until `stack` closes."""
        for device, state in self._states.items():
            stack.callback(_set_state, device, _get_state(device))
            _set_state(
                device, state if isinstance(state, Tensor) else state.get_state()
            )


def _compact(device: torch.device, state: Tensor) -> Tensor | torch.Generator:
    """The CPU's state takes half the memory as a generator."""
    return torch.Generator(_CPU).set_state(state) if device is _CPU else state


def _default_device() -> torch.device:
    return torch.get_default_device() if _private.function_modes() else _CPU


def _get_state(device: torch.device) -> Tensor:
    if device is _CPU:
        return torch.default_generator.get_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_state(device: torch.device, state: Tensor) -> None:
    if device is _CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)

"""The global state that a step ran under: autocast, modes, switches and generators."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from revcore._base.types import Function

from .. import _private
from .._arrays import has_autocast, is_captured
from .draws import default_generator
from .undo import Undo
from .watch import Watch

_CPU = torch.device("cpu")
_NARROW = {"tf32": [torch.float16], "bf16": [torch.bfloat16]}  # Which round alike.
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
        self, stack: contextlib.ExitStack | Undo, *, cache: bool | None = None
    ) -> None:
        for kind in self.kinds:
            if (dtype := self.dtypes.get(kind)) or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache))

    def around(self, fn: Function) -> Function:
        """`fn`, which runs under this autocast whenever it is called."""

        @functools.wraps(fn)
        def run(*args: Any) -> Any:
            with contextlib.ExitStack() as stack:
                self.restore(stack, cache=False)
                return fn(*args)

        return run if self.dtypes else fn


class Switches(NamedTuple):
    """The switches that choose kernels, and the calls that restore their older forms."""

    values: list[Any]
    older: list[Callable[[], object]]

    @classmethod
    def now(cls) -> "Switches":
        return cls(
            [read() for read in _private.switch_readers], _private.older_switches()
        )

    def restore(self, stack: contextlib.ExitStack | Undo) -> None:
        """Bring these back until `stack` closes."""
        if list(map(operator.call, _private.switch_readers)) != self.values:
            stack.callback(Switches.now().set)
            self.set()

    def set(self) -> None:
        for write in self.older:
            write()
        table = _private.switch_readers, _private.switch_writers, self.values
        for read, write, value in zip(*table, strict=True):
            if read() != value:
                write(value)


@final
class Settings:
    """The settings that one call of `forward` ran under.

    Attributes:
        devices: The CPU, and those of the streams.
        generators: The default ones of those, and of other cards that a step may reach.
        lock: Keeps other threads' steps off this device's generator and modules.
        is_compiled: Whether the step is known to run compiled code.
    """

    is_compiled = False

    def __init__(
        self, streams: Sequence[Tensor], context: Function | None = None
    ) -> None:
        devices = dict.fromkeys(x.device for x in streams)
        self.devices = [_CPU, *(d for d in devices if d.type not in ("cpu", "meta"))]
        cards = _private.cuda_devices_in_use()
        reached = dict.fromkeys([*self.devices, *cards])
        self.generators = list(map(default_generator, reached))
        # Generators live on the host, so reading one never waits for a device.
        self.rng_readers = [generator.get_state for generator in self.generators]
        self.lock = _LOCKS.setdefault(self.devices[-1], threading.RLock())
        self.autocast = Autocast(streams)
        self._context = context
        self._modes = [m for m in _private.function_modes() if not isinstance(m, Watch)]
        # All stay alive, so that ids tell them apart.
        self._switches = [Switches([], [])]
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
        states = list(map(operator.call, self.rng_readers))
        for i in self._reseeded:
            self.generators[i].set_state(states[i])
        return states

    def switches(self) -> Switches:
        """The current switches. Steps that agree share one object.

        Read them after a step: Torch settles its order of attention kernels at first use.
        """
        if (
            list(map(operator.call, _private.switch_readers))
            != self._switches[-1].values
        ):
            self._switches.append(Switches.now())
        return self._switches[-1]

    def narrow_dtypes(self, saved: Sequence[Tensor]) -> list[torch.dtype]:
        """What the products of a step that has just `saved` these may have rounded to."""
        dtypes = list(self.autocast.dtypes.values())
        for x in saved:
            if x.dtype == torch.float32:
                root = _private.base(x)
                is_filter = root.is_leaf and root.ndim > 2
                for kernel in ("matmul", "conv")[: 1 + is_filter]:
                    dtypes += _NARROW.get(
                        _private.float32_precision(x.device, kernel), ()
                    )
        return dtypes

    def are_current(self, switches: Switches) -> bool:
        """Whether `restore` would have nothing to do."""
        return not (
            self.autocast.dtypes
            or self._context
            or any(map(torch.is_autocast_enabled, self.autocast.kinds))
            or list(map(operator.call, _private.switch_readers)) != switches.values
            or (
                (self._modes or _private.count_function_modes())
                and _private.function_modes() != self._modes
            )
        )

    def restore(self, stack: Undo, switches: Switches) -> None:
        """Bring the settings back until `stack` ends."""
        # A cached cast would outlive the replay, and serve a later forward.
        self.autocast.restore(stack, cache=False)
        switches.restore(stack)
        if self._context is not None:
            stack.enter_context(self._context())
        if (modes := _private.function_modes()) != self._modes:
            stack.callback(_private.set_function_modes, modes)
            _private.set_function_modes(self._modes)

    def forget_casts(self) -> None:
        """Autocast would keep a half-precision copy of every step's weights."""
        if self.autocast.dtypes:
            torch.clear_autocast_cache()

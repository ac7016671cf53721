"""What the spans of one call share."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, final

import torch
from torch import Tensor

from revcore._base.state import Streams
from revcore._numerics.guard import Guard
from revcore._program.spans import Strategy
from revcore._strategies.strategies import Budget

from .. import _private
from .._arrays import anchor, is_captured
from .._context.settings import Settings
from .._context.tracker import ModuleTracker
from .._offload.store import OffloadStore
from .checkpoint import SavedState
from .sketches import SketchTable


@final
class CallOptions:
    """One call's strategy and settings, and what its steps need only one of.

    Attributes:
        kinds: What frames work out from shapes, by those. A deep model repeats a few.
        sizes: Those of each kind of step that has been measured.
        runners: For `plan`, all that have been made.
        may_retain: Whether steps may keep their residuals. Hooks around the call would not
            see those, and an offload would not move them.
    """

    def __init__(
        self, guard: Guard, memory: Strategy, streams: Sequence[Tensor]
    ) -> None:
        if guard.on_drift == "raise" and any(map(is_captured, streams)):
            guard = replace(guard, on_drift="nan")  # A graph's replay runs no Python.
        self.guard, self.destination = guard, memory.destination
        self.settings, self.tracker = (
            Settings(streams, memory.replay_context),
            ModuleTracker(),
        )
        self.store = memory.destination and OffloadStore(
            memory.destination, immediately=True
        )
        self.table = SketchTable()
        self.anchor = anchor(streams[0].device)
        self.kinds: dict[Any, Any] = {}
        self.sizes: dict[Any, Any] = {}
        self.runners: list[Any] | None = None
        is_moved = memory.destination is not None and not isinstance(memory, Budget)
        self.is_hooked = _private.saved_tensor_hooks() is not None
        self.may_retain = not (is_moved or self.is_hooked)

    def frees(self, device: torch.device) -> bool:
        """Whether a kept state leaves the memory of `device`."""
        to = self.destination
        return to is not None and (to.folder is not None or device.type != "cpu")

    def settle(self) -> None:
        """Wait for kept states to reach their folder, so that a full disk raises now."""
        if self.store and self.destination and self.destination.folder:
            self.store.flush()

    def keep(self, state: Streams) -> SavedState:
        hooks = self.store.hooks() if self.store else contextlib.nullcontext()
        with hooks, torch.enable_grad():
            return SavedState(state)

"""All that one step ran under, so that it can be run again."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import torch
from torch import Tensor

from revcore._base.errors import Label

from .. import _private
from .discovery import listening
from .modules import restore_on_exit
from .settings import RngState, Settings, restore_switches
from .tracker import ModuleTracker

T = TypeVar("T")

# A branch may itself be waiting for the thread that has the lock. If two threads then
# draw random numbers at once, the guard notices.
_PATIENCE = 1.0


@final
class ForwardContext:
    """The settings, the generators and the modules of one step."""

    __slots__ = ("_rng", "_shared", "_switches", "modules", "settings")

    def capture(
        self,
        settings: Settings,
        tracker: ModuleTracker,
        holder: object,
        fn: Callable[..., T],
        *args: Any,
    ) -> T:
        """`fn(*args)`, which runs the user's code in `holder`. `tracker` is listening."""
        self.settings, lock = settings, settings.lock
        locked = lock.acquire(True, _PATIENCE)
        try:
            before = settings.start_drawing()
            self.modules = tracker.begin(holder)
            result = fn(*args)
            self._shared, self._switches = tracker.end(), settings.switches()
            after = [read() for read in settings.rng_readers]
            unused = all(map(Tensor.equal, before, after))
            self._rng = (
                None if unused else RngState(settings, before, self.modules.watched)
            )
            return result
        finally:
            if locked:
                lock.release()

    def replay(
        self, label: Label, protect: Sequence[Tensor], fn: Callable[..., T], *args: Any
    ) -> T:
        """`fn(*args)` as in the forward, with autograd on. It leaves no trace.

        Args:
            protect: Tensors of no module, to which `fn` may write.
        """
        lock, grad_enabled = self.settings.lock, torch.is_grad_enabled()
        locked = lock.acquire(True, _PATIENCE)
        try:
            _private.set_grad_enabled(True)
            as_it_was = self.modules.are_current(label) and self.settings.are_current(
                self._switches
            )
            changed = self._shared and [
                m.states for m in self._shared if m.has_changed()
            ]
            as_it_was = as_it_was and not changed
            if as_it_was and not (self._rng or protect or _private.has_compiled()):
                return fn(*args)
            with contextlib.ExitStack() as stack:
                for x in protect:
                    restore_on_exit(stack, x)
                if self._rng:
                    self._rng.restore(stack)
                if not as_it_was:
                    for states in (*changed, self.modules):
                        states.restore(stack)
                    self.settings.restore(stack)
                    restore_switches(stack, self._switches)
                if _private.has_compiled():
                    # Compiled code guards on the hooks, and must find the same ones.
                    stack.enter_context(listening(lambda module: None))
                return fn(*args)
        finally:
            _private.set_grad_enabled(grad_enabled)
            if locked:
                lock.release()

"""All that one step ran under, so that it can be run again."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import torch
from torch import Tensor

from revcore._base.errors import Label

from .. import _private
from .discovery import listening, rewinds
from .modules import shield
from .settings import RngState, Settings
from .tracker import ModuleTracker

T = TypeVar("T")

# A branch may itself be waiting for the thread that has the lock. If two threads then
# draw random numbers at once, the guard notices.
_PATIENCE = 1.0


@final
class ForwardContext:
    """The settings, the generators and the modules of one step."""

    __slots__ = ("_rng", "_shared", "modules", "settings", "switches")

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
            before, count = settings.start_drawing(), rewinds.count
            self.modules = tracker.begin(holder)
            result = fn(*args)
            self._shared, self.switches = tracker.end(), settings.switches()
            after = [read() for read in settings.rng_readers]
            self._rng, forked = None, rewinds.count != count
            if forked or not all(map(Tensor.equal, before, after)):
                self._rng = RngState(settings, before, self.modules.watched, forked)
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
                self.switches
            )
            changed = self._shared and [
                m.states for m in self._shared if m.has_changed()
            ]
            as_it_was = as_it_was and not changed
            if as_it_was and not (self._rng or protect or _private.has_compiled()):
                return fn(*args)
            with contextlib.ExitStack() as stack:
                for x in protect:
                    shield(stack, x)
                if self._rng:
                    self._rng.restore(stack)
                if not as_it_was:
                    for states in (*changed, self.modules):
                        states.restore(stack)
                    self.settings.restore(stack, self.switches)
                if _private.has_compiled():
                    # Compiled code guards on the hooks, and must find the same ones.
                    stack.enter_context(listening(lambda *_: None))
                return fn(*args)
        finally:
            _private.set_grad_enabled(grad_enabled)
            if locked:
                lock.release()

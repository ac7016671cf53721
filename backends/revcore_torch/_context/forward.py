"""All that one step ran under, so that it can be run again."""

import operator
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import FunctionType
from typing import Any, TypeVar, cast, final

import torch
from torch import Tensor

from revcore._base.callables import find, reachable
from revcore._base.errors import Label, ReconstructionError

from .. import _private
from .._arrays import own_device
from . import discovery, draws
from .draws import Draws, Wound
from .journal import Journal
from .settings import Settings
from .stores import Stores
from .tracker import ModuleTracker
from .undo import Undo, shield
from .unseen import Suspects
from .watch import Watch

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# A branch may itself be waiting for the thread that has the lock. If two threads then
# draw random numbers at once, the guard notices.
_PATIENCE = 1.0
_MOST_FUNCTIONS = 64
_IDLE = Watch()


class _Local(threading.local):
    depth = 0  # How many steps this thread is inside.


_LOCAL = _Local()


@final
class ForwardContext:
    """The settings, the generators, the modules and the older tensors of one step."""

    __slots__ = (
        "_draws",
        "_is_inner",
        "_journal",
        "_leaves",
        "_needs_mode",
        "_number",
        "_shared",
        "_wound",
        "modules",
        "settings",
        "switches",
    )

    _draws: Draws | None
    _wound: Wound | None

    def capture(
        self,
        settings: Settings,
        tracker: ModuleTracker,
        holder: object,
        own: Sequence[Tensor],
        fn: Callable[..., T],
        *args: Any,
        watching: type[Watch] = Watch,
    ) -> T:
        """`fn(*args)`, which runs the user's code in `holder` on its `own` tensors."""
        self.settings = settings
        self._journal = tracker.journal
        self._number = tracker.journal.step
        depth = _LOCAL.depth
        # The step around it has the lock, and on a device waits for this one's backward.
        self._is_inner = depth > 0
        listeners = None if tracker.is_listening else discovery.listeners()
        stack = draws.LOCAL.stack
        is_shared = draws.is_shared()
        drawn = None
        locked = not depth and settings.lock.acquire(True, _PATIENCE)
        try:
            _LOCAL.depth = depth + 1
            before = settings.start_drawing()
            self.modules = tracker.begin(holder)
            is_blind = settings.is_compiled or tracker.is_blind
            suspects = is_blind and Suspects(self._in_reach(holder))
            kind = Watch if is_blind else watching
            watch = kind(tracker.journal, own, settings.rng_readers, is_shared)
            watch.sees_all = not is_blind
            if listeners is not None:
                discovery.set_listeners([*listeners, tracker.notice])
            if is_shared:
                stack.append(drawn := Draws())
            modes = _private.count_function_modes()
            _private.push_function_mode(watch)
            try:
                is_wide = is_shared and is_blind
                result = draws.drawing(fn, *args) if is_wide else fn(*args)
            finally:
                while _private.count_function_modes() > modes:
                    _private.pop_function_mode()
                if is_shared:
                    stack.pop()
                if listeners is not None:
                    discovery.set_listeners(listeners)
                if suspects:
                    suspects.tell(watch)
                watch.close()
            self._shared = tracker.end(None if is_blind else watch.read)
            self._leaves = watch.leaves
            self._needs_mode = tracker.has_fast_paths
            self.switches = settings.switches()
            after = list(map(operator.call, settings.rng_readers))
            self._wound = self._draws = None
            has_drawn = is_blind or watch.has_drawn or bool(drawn and drawn.count)
            if (
                has_drawn
                or watch.generators
                or not all(map(Tensor.equal, before, after))
            ):
                self._note_draws(watch, drawn, has_drawn, before, after)
            return result
        finally:
            _LOCAL.depth = depth
            if locked:
                settings.lock.release()

    def _in_reach(self, holder: object) -> list[Tensor]:
        """The tensors of the step's modules and functions, but for copied buffers."""
        found = self.modules.uncopied()
        pending = find(holder, FunctionType)
        seen = set[int]()
        for fn in pending:
            if id(fn) not in seen and len(seen) < _MOST_FUNCTIONS:
                seen.add(id(fn))
                named = [*discovery.named_by(fn), _private.compiled_source(fn)]
                found += reachable(named, Tensor, 3, opaque=callable)
                pending += find(named, FunctionType)
        return found

    def _note_draws(
        self,
        watch: Watch,
        drawn: Draws | None,
        has_drawn: bool,
        before: list[Tensor],
        after: list[Tensor],
    ) -> None:
        settings = self.settings
        states = list(watch.generators.values())
        if drawn is not None and drawn.count:
            drawn.close()
            self._draws = drawn
        elif drawn is None and has_drawn:
            states.append((torch.default_generator, before[0]))
        elif not before[0].equal(after[0]):
            self._draws = Draws.unseen(before[0], after[0])
        # Another thread may have moved that of a card with no stream and no weight.
        own = {*settings.devices, *map(own_device, self.modules.watched)}
        others = zip(settings.generators[1:], before[1:], after[1:], strict=True)
        for generator, old, new in others:
            if generator.device in own and (has_drawn or not old.equal(new)):
                states.append((generator, old))
        self._wound = Wound(states) if states else None

    def replay(
        self, label: Label, protect: Sequence[Tensor], fn: Callable[..., T], *args: Any
    ) -> T:
        """`fn(*args)` as in the forward, with autograd on. It leaves no trace.

        Args:
            protect: Tensors of no module, to which `fn` may write unseen.
        """
        lock = self.settings.lock
        depth = _LOCAL.depth
        grad_enabled = torch.is_grad_enabled()
        locked = not (depth or self._is_inner) and lock.acquire(True, _PATIENCE)
        try:
            _LOCAL.depth = depth + 1
            _private.set_grad_enabled(True)
            is_current = self.modules.are_current(label, self._journal, self._number)
            changed = self._shared and [m for m in self._shared if m.has_changed()]
            if (
                is_current
                and not (changed or protect or self._wound or self._draws)
                and not (self._journal.histories or self._needs_mode or self._leaves)
                and not _private.has_compiled()
                and self.settings.are_current(self.switches)
            ):
                return fn(*args)
            undo = Undo()
            restored = partial(self._restored, undo, is_current, changed, protect)
            return cast(T, undo.after(restored, fn, args))
        except Exception as error:
            _say_that_it_was_a_replay(error, label)
            raise
        except BaseException as interrupt:
            _leave_contexts(interrupt)  # The engine then restores the thread's state.
            raise
        finally:
            _LOCAL.depth = depth
            _private.set_grad_enabled(grad_enabled)
            if locked:
                lock.release()

    def take_back(self) -> None:
        """Put the modules, the tensors and the generators back as the step found them."""
        self.modules.restore(Undo())
        self._journal.put_back(self._number)
        if self._wound is not None:
            self._wound.wind()
        if self._draws is not None:
            torch.default_generator.set_state(self._draws.starts[0].get_state())

    def _restored(
        self,
        undo: Undo,
        is_current: bool,
        changed: Sequence[Any],
        protect: Sequence[Tensor],
        fn: Callable[..., T],
        args: Any,
    ) -> T:
        undo.callback(_private.set_function_modes, _private.function_modes())
        for x in protect:
            shield(undo, x)
        for shared in changed:
            shared.states.restore(undo)
        if changed or not is_current:
            self.modules.restore(undo)
        self._journal.restore(undo, self._number)
        if not self.settings.are_current(self.switches):
            self.settings.restore(undo, self.switches)
        for generators in self._wound, self._draws:
            if generators is not None:
                generators.restore(undo)
        if _private.has_compiled():
            # Compiled code guards on the hooks, and must find the same ones.
            undo.callback(discovery.set_listeners, listeners := discovery.listeners())
            discovery.set_listeners([*listeners, lambda *_: None])
        for leaf in map(operator.call, self._leaves):
            if leaf is not None:
                undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
        stores = Stores(() if is_current else self.modules.hooks())
        journal = Journal()
        journal.keeps_all = True
        if stores.tensors:
            _private.push_function_mode(Watch(journal))
        elif self._needs_mode or _private.has_compiled():
            _private.push_function_mode(_IDLE)
        result = fn(*args)
        # Not after an error, or a hook that raises once would do so again.
        with _private.without_overrides():
            journal.put_back(0, stores.tensors)
        stores.undo.close()
        return result

    def held(self) -> list[Tensor]:
        """The old values that it keeps for a replay."""
        return [*self.modules.held(), *self._journal.held(self._number)]


def _say_that_it_was_a_replay(error: Exception, label: Label) -> None:
    if not isinstance(error, ReconstructionError):
        error.add_note(
            f"revcore was replaying {label} when this was raised. A replay runs the "
            "step's Python code again, and does not put back plain objects that it has "
            "changed. Keep such state in a module or in the carry, or pass "
            "`memory=Store()`."
        )


def _leave_contexts(interrupt: BaseException) -> None:
    """A context manager whose exit was interrupted would act when it is collected."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_globals.get("__name__") == "contextlib":
            frame.clear()


def interruptible(fn: F) -> F:
    """`fn`, which leaves this thread's Torch as it was, wherever it is interrupted.

    Python can raise at the start of any function, and so inside any clean-up.
    """

    @wraps(fn)
    def call(*args: Any) -> Any:
        restore = _private.thread_state()
        listeners = discovery.listeners()
        depth = len(draws.LOCAL.stack)
        try:
            return fn(*args)
        except BaseException as error:
            if not isinstance(error, Exception):
                _leave_contexts(error)
                restore()
                discovery.set_listeners(listeners)
                del draws.LOCAL.stack[depth:]
            raise

    return cast(F, call)

"""Repeating a step's random draws.

A replay usually winds the generators back, and afterwards forwards again. But another
thread, such as a loader's, may use the CPU's default generator at any time. So while there
is one, the forward notes where each draw starts, and the replay has a generator of its own.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import torch
from torch import Generator, Tensor

from .. import _private
from .undo import Undo

T = TypeVar("T")


class _Local(threading.local):
    """The `Draws` of this thread's running steps; `None` for one that has wound back."""

    def __init__(self) -> None:
        self.stack: list[Draws | None] = []
        self.is_drawing = False


LOCAL = _Local()


def default_generator(device: torch.device) -> Any:
    """A device's default generator, or a stand-in for it."""
    return torch.default_generator if device.type == "cpu" else _OfDevice(device)


@final
class _OfDevice:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        module = torch.get_device_module(device)
        self.get_state = functools.partial(module.get_rng_state, device)
        self.set_state = functools.partial(module.set_rng_state, device=device)


@final
class Wound:
    """Some generators, and the state of each before a step."""

    __slots__ = ("_states",)

    def __init__(self, states: Sequence[tuple[Any, Tensor]]) -> None:
        self._states = [
            (generator, _compact(state) if generator.device.type == "cpu" else state)
            for generator, state in states
        ]

    def restore(self, undo: Undo) -> None:
        """Wind them back until `undo` ends."""
        undo.enter_context(_private.allowing_draws())
        for generator, _ in self._states:
            undo.callback(generator.set_state, generator.get_state())
            if generator is torch.default_generator:
                push(undo, None)
        self.wind()

    def wind(self) -> None:
        for generator, state in self._states:
            generator.set_state(
                state if isinstance(state, Tensor) else state.get_state()
            )


def _compact(state: Tensor) -> Generator:
    """The CPU's state takes half the memory as a generator."""
    return Generator("cpu").set_state(state)


def push(undo: Undo, draws: "Draws | None") -> None:
    undo.callback(LOCAL.stack.__delitem__, slice(len(LOCAL.stack), None))
    LOCAL.stack.append(draws)


def is_shared() -> bool:
    """Whether a step cannot take the CPU's default generator for its own."""
    return LOCAL.stack[-1] is not None if LOCAL.stack else threading.active_count() > 1


@final
class Draws:
    """One step's draws on the CPU, in its forward or in a replay.

    Attributes:
        starts: By its number, the state of each draw that does not go on from the last.
        own: For a replay, what stands in for the default generator.
    """

    def __init__(self, starts: dict[int, Generator] | None = None) -> None:
        self.starts = {} if starts is None else starts
        self.own = None if starts is None else Generator("cpu")
        self.count = 0
        self._end: Tensor | None = None

    @classmethod
    def unseen(cls, before: Tensor, after: Tensor) -> "Draws":
        """The draws of a step in which the generator moved, though we saw no draw."""
        draws = cls()
        draws.starts = {0: _compact(before), -1: _compact(after)}
        return draws

    def note(self, start: Tensor, end: Tensor) -> None:
        if self._end is None or not self._end.equal(start):
            self.starts[self.count] = _compact(start)
        self.count += 1
        self._end = end

    def close(self) -> None:
        self._end = None

    def restore(self, undo: Undo) -> None:
        """Repeat them until `undo` ends."""
        undo.callback(self._unseed, torch.default_generator.get_state())
        undo.enter_context(_private.allowing_draws())
        push(undo, Draws(self.starts))
        undo.callback(_private.pop_dispatch_modes, _private.count_dispatch_modes())
        _private.push_dispatch_mode(_DRAWING)

    def _unseed(self, state: Tensor) -> None:
        """Only the step's own `manual_seed` takes the generator back to where it was."""
        now = torch.default_generator.get_state()
        if any(now.equal(start.get_state()) for start in self.starts.values()):
            torch.default_generator.set_state(state)


@final
class Drawing(_private.LightDispatchMode):
    """While it is entered, the running steps' `Draws` hear of each draw."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @_private.never_traced
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if LOCAL.is_drawing or not _draws_on_cpu(func, args, kwargs):
            return func(*args, **kwargs)
        LOCAL.is_drawing = True
        try:
            return _draw(func, args, kwargs)
        finally:
            LOCAL.is_drawing = False


_DRAWING = Drawing()


def drawing(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`fn`'s result, under `Drawing`."""
    depth = _private.count_dispatch_modes()
    try:
        _private.push_dispatch_mode(_DRAWING)
        return fn(*args, **kwargs)
    finally:
        _private.pop_dispatch_modes(depth)


def _draws_on_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if not hasattr(func, "tags"):  # It is of a higher order, and calls others.
        return False
    is_foreign = func.namespace not in _private.OWN_NAMESPACES
    if not (is_foreign or torch.Tag.nondeterministic_seeded in func.tags):
        return False
    given = [*args, *kwargs.values()]
    if any(isinstance(x, Generator) for x in given):
        return False
    tensors = [x for x in given if isinstance(x, Tensor)]
    if not all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors):
        return False  # The subclass may have generators of its own.
    device = kwargs.get("device") or (tensors[0].device if tensors else None)
    return device is None or device.type == "cpu"


def _draw(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The innermost replay gives the numbers, and the forwards inside it take note."""
    forwards = []
    for draws in reversed(LOCAL.stack):
        if draws is None or draws.own is not None:
            break
        forwards.append(draws)
    else:
        draws = None
    if draws is None:
        start, end, result = _from_default(func, args, kwargs)
    else:
        own: Any = draws.own
        if draws.count in draws.starts:
            own.set_state(draws.starts[draws.count].get_state())
        start = own.get_state()
        result = _with(own, func, args, kwargs)
        end = own.get_state()
        draws.count += not start.equal(end)
    if not start.equal(end):
        for forward in forwards:
            forward.note(start, end)
    return result


def _from_default(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    default = torch.default_generator
    start = default.get_state()
    if _private.with_generator(func) is None:
        result = func(*args, **kwargs)
        return start, default.get_state(), result
    result = _with(own := _compact(start), func, args, kwargs)
    end = own.get_state()
    if default.get_state().equal(start):
        default.set_state(end)
        return start, end, result
    # Another thread has had the same numbers. No order of the two is promised, so any
    # fresh stream is as good as the plain program's.
    start = own.manual_seed(int(torch.randint(2**62, (), device="cpu"))).get_state()
    result = _with(own, func, args, kwargs)
    return start, own.get_state(), result


def _with(generator: Generator, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (twin := _private.with_generator(func)) is not None:
        return twin(*args, **kwargs | {"generator": generator})
    default = torch.default_generator
    state = default.get_state()
    default.set_state(generator.get_state())
    try:
        return func(*args, **kwargs)
    finally:
        generator.set_state(default.get_state())
        default.set_state(state)

"""The function that users call, and what it returns."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, TypeVar, cast, final

import jax

from revcore._base.arguments import require_callable
from revcore._base.callables import name_of
from revcore._base.types import Function, Tree
from revcore._program.spans import Strategy
from revcore._run import check_strategy
from revcore._strategies.strategies import Checkpoint, Store

from .._loops import is_stepwise
from .._offload import check_destination
from .._trace.graph import HiddenInput, flatten
from .capture import Capture
from .programs import Rewritten, rewritten
from .trial import Trial

F = TypeVar("F", bound=Callable[..., Any])

_MOST_PROGRAMS = 16


def wrap(fn: F, *, memory: Strategy | None = None) -> F:
    """`fn`, with the same arguments and results, and a gradient that takes less memory.

    It traces `fn`, cuts it into pieces that are recomputed, makes its wide arrays in
    tiles, and gives its loops the schedule of `revcore.scan`. Print the result to see what
    it did at its latest call. `revcore.check` and `revcore.plan` take it too, with a tuple
    of its arguments.

    Args:
        fn: Any function that `jax.jit` could trace, with its static arguments given. NNX
            modules among its arguments may change their state.
        memory: By default each piece is recomputed once. `Checkpoint(k)` keeps `k` inputs
            of pieces or steps at a time, and a `Budget` covers the whole function.
    """
    require_callable("wrap", fn=fn)
    if memory is not None:
        check_strategy(memory)
        check_destination(memory.destination)
    return cast(F, Wrapped(fn, memory or Checkpoint()))


@final
class Wrapped:
    """It traces every call, so it is never stale, and rewrites only a trace that is new."""

    _is_wrapped = True

    def __init__(self, fn: Function, memory: Strategy) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.__name__ = name_of(fn)
        self._fn, self._memory = fn, memory
        self._programs: dict[Hashable, Rewritten] = {}
        self._report = ["It has not been called yet"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tree:
        if why := self._why_not():
            return self._plainly(why, args, kwargs)
        call = Capture(self._fn, args, kwargs)
        try:
            program = self._program(call)
            outputs = program.run(*call.inputs)
        except _Refused as why:
            call.discard()
            return self._plainly(str(why), args, kwargs)
        except BaseException:
            call.discard()
            raise
        counts = Counter(note.text for note in program.notes)
        self._report = [text + f" ({n} times)" * (n > 1) for text, n in counts.items()]
        return call.finish(outputs)

    def _why_not(self) -> str | None:
        if isinstance(self._memory, Store):
            return "the strategy is `Store()`"
        return "`jit` is disabled" if is_stepwise() else None

    def _plainly(self, why: str, args: Tree, kwargs: Tree) -> Tree:
        self._report = [f"Left all as it is: {why}"]
        return self._fn(*args, **kwargs)

    def _program(self, call: Capture) -> Rewritten:
        if any(map(jax.export.is_symbolic_dim, _dimensions(call))):
            raise _Refused("its shapes are symbolic")
        graph = flatten(call.jaxpr, [])
        try:
            key = graph.key, call.results
        except HiddenInput:
            raise _Refused(
                "a custom rule closes over a traced array. Pass that to it as an argument"
            ) from None
        if key not in self._programs:
            if len(self._programs) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = rewritten(graph, call.results, self._memory)
        return self._programs[key]

    def _trial(self, inputs: Any, memory: Strategy | None) -> Trial:
        return Trial(self._fn, inputs, memory or self._memory)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(wrap, memory=self._memory), (self._fn,)

    def __repr__(self) -> str:
        lines = self._report or ["Left all as it is: its activations are small"]
        return "\n  ".join([f"wrap({self.__name__})", *(f"{line}." for line in lines)])


class _Refused(Exception):
    """Its argument says why a call is not rewritten."""


def _dimensions(call: Capture) -> list[Any]:
    return [n for x in call.inputs for n in getattr(x, "shape", ())]

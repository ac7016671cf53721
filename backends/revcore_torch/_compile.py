"""The forward under `torch.compile` and `torch.export`.

With no backward to replay for, the steps are a plain loop, which is traced whole.
Otherwise the graph breaks here, and each of the user's functions is compiled as a graph
of its own. Both passes call that same graph, and so get the same bits.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any, cast

import torch

from revcore._base.callables import name_of, parts_of, reachable
from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._chunked import Chunked, plain
from revcore._loops.scan import Body
from revcore._program.program import Outcome, Program, flatten_steps
from revcore._program.slices import SlicedCall
from revcore._program.steps import BoundStep
from revcore._steps.steps import Bijection, Coupling, Layer, Repeat
from revcore._strategies.strategies import Store

from . import _execute, _private, _slices
from ._arrays import flatten
from ._context.discovery import listening

_MAIN = {Coupling: "branch", Layer: "fn", Bijection: "forward"}


def may_have_backward() -> bool:
    return torch.is_grad_enabled() and not _private.is_exporting()


def over_slices(call: SlicedCall) -> Tree:
    if torch.compiler.is_compiling() and not may_have_backward():
        slices = zip(
            *[x.split(call.sizes, call.axis) for x in call.arrays], strict=True
        )
        return call.join([call.piece(i, own) for i, own in enumerate(slices)])
    return _slices_with_replays(call)


@_private.outside_graph
def _slices_with_replays(callback: Any, call: SlicedCall) -> Tree:
    if callback is not None:
        call = replace(
            call, piece=replace(call.piece, fn=_compiled(callback, call.piece.fn))
        )
    return _slices.over_slices(call)


def execute(program: Program, state: Streams) -> Outcome:
    replays = may_have_backward() and not isinstance(program.memory, Store)
    if torch.compiler.is_compiling() and not (replays or program.loop.stops):
        return _plainly(program, state)
    return cast(Outcome, _with_replays(program, state))


def _plainly(program: Program, state: Streams) -> Outcome:
    outcome = Outcome(state.map(torch.clone))
    for step in cast(list[BoundStep], program.nodes(_execute.unroll)):
        outcome.enter(step)
        update, _, aux = step.apply(outcome.state)
        outcome.take(step, update, aux)
        outcome.leave(step)
    return outcome


@_private.outside_graph
def _with_replays(callback: Any, program: Program, state: Streams) -> Outcome:
    if callback is not None and not program.loop.stops:
        steps = _compiled_steps(callback, program.steps)
        program = replace(program, steps=steps[0] if program.loop.is_passing else steps)
    return _execute.execute(program, state)


def _compiled_steps(callback: Any, steps: Any) -> list[Any]:
    return [_compiled_step(callback, step) for step in flatten_steps(steps)]


def _compiled_step(callback: Any, step: Any) -> Any:
    if name := _MAIN.get(type(step)):
        return replace(step, **{name: _compiled(callback, getattr(step, name))})
    if not isinstance(step, Repeat):
        return step
    if isinstance(step.body, Body):
        return replace(
            step, body=replace(step.body, f=_compiled(callback, step.body.f))
        )
    return replace(step, body=lambda x: _compiled_steps(callback, step.body(x)))


def _compiled(callback: Any, fn: Function) -> Function:
    """`fn`, as the `torch.compile` with this callback runs it, wherever it is called."""
    inner = plain(fn.func if isinstance(fn, partial) else fn)
    if isinstance(inner, Chunked):
        sliced = replace(inner, fn=_compiled(callback, inner.fn))
        return (
            partial(sliced, *fn.args, **fn.keywords)
            if isinstance(fn, partial)
            else sliced
        )
    entry = _entry((_kind(fn), _unguarded(fn)))

    def call(*args: Any, **kwargs: Any) -> Any:
        # A graph guards on the global hooks, so every call must find the same.
        with listening(lambda *_: None):
            return _private.compiled_by(callback, entry, fn, *args, **kwargs)

    call.__name__ = name_of(fn)
    return _private.as_compiled(call, fn)


def _kind(fn: Any) -> Hashable:
    """A key that is equal for functions that can share a graph, as a stack's layers can."""
    if isinstance(fn, partial):
        return _kind(fn.func), *map(_kind, filter(callable, fn.args))
    if isinstance(fn, torch.nn.Module):
        return tuple(map(type, fn.modules()))
    kind: Any = type(fn)
    return cast(Hashable, getattr(fn, "__code__", kind))


def _unguarded(fn: Function) -> Hashable:
    """Constant defaults, as in `lambda x, i=i`. Torch 2.11 would reuse another's graph."""
    if torch.__version__ >= "2.13":
        return None
    found = dict.fromkeys(pending := reachable(fn, FunctionType))
    while pending:
        for inner in reachable(parts_of(pending.pop()), FunctionType):
            if inner not in found:
                found[inner] = None
                pending.append(inner)
    return tuple(
        repr(x)
        for inner in found
        for x in flatten(inner.__defaults__)[0]
        if isinstance(x, int | float | complex | str | torch.dtype | None)
    )


@functools.lru_cache(maxsize=1024)
def _entry(kind: Hashable) -> Callable[..., Any]:
    """The compiler files its graphs by code object, and allows only a few for each."""

    def entry(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    entry.__code__ = entry.__code__.replace()
    return entry

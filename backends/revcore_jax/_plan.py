"""Sizing up steps by tracing them, and plans by compiling them.

The sizes of residuals come from the trace. What XLA makes of them is its own affair, so
a `Budget` compiles its plan, and plans for less until the compiled program fits.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp

from revcore._base.state import each, streams
from revcore._base.types import State, Tree
from revcore._numerics.guard import Guard
from revcore._plan import StepProfiles
from revcore._program.program import BoundRepeat, Node, Program
from revcore._program.spans import (
    Block,
    Schedule,
    Span,
    blocks_of,
    is_step,
    spans_of,
    units_of,
)
from revcore._strategies.costs import ELEMENT_COST, Profile, peak, undo_cost
from revcore._strategies.planner import best_blocks, least_budget, too_small
from revcore._strategies.strategies import Budget

from . import _private
from ._arrays import is_inexact, views, with_views
from ._lower.lower import SpanTracer
from ._lower.repeat import rolled
from ._replay.step import inputs_of, run
from ._trace.variables import Env, TraceScope

# Unrolled steps are traced anew for each replay, so their programs grow with this.
_MOST_REPETITIONS = 4
_CHOSEN: OrderedDict[Any, Sequence[Block]] = OrderedDict()


def spans_for(program: Program, state: State) -> list[Span]:
    """The program's nodes, cut into spans by its strategy."""
    nodes, memory = program.nodes(rolled), program.memory
    if isinstance(memory, Budget) and nodes:
        types = jax.tree.map(jax.typeof, state)
        return spans_of(
            nodes, _choose(program, nodes, _profiles(program, nodes, types), types)
        )
    return cast(Schedule, memory).spans(nodes) if nodes else []


def profile_steps(program: Program, state: State) -> StepProfiles:
    spans, types = spans_for(program, state), jax.tree.map(jax.typeof, state)
    nodes = [node for span in spans for node in span.nodes]
    profiles, blocks = _profiles(program, nodes, types), blocks_of(spans)
    labels = [node.label for node in nodes if is_step(node)]
    return StepProfiles(
        labels,
        profiles,
        blocks,
        _compiled_peak(program, spans, types) or peak(profiles, blocks),
    )


def _choose(
    program: Program, nodes: Sequence[Node], profiles: tuple[Profile, ...], state: State
) -> Sequence[Block]:
    budget = cast(Budget, program.memory).nbytes
    key = profiles, program.memory
    if key in _CHOSEN:
        return _CHOSEN[key]
    least = least_budget(profiles, _MOST_REPETITIONS)
    everything = peak(profiles, [Block("keep", 0, len(profiles))])
    # The trace overstates what fusion leaves, so keeping everything is worth a try.
    target = everything if everything <= 2 * budget else max(budget, least)
    while True:
        blocks = best_blocks(profiles, target, _MOST_REPETITIONS)
        assert blocks is not None
        predicted = peak(profiles, blocks)
        measured = _compiled_peak(program, spans_of(nodes, blocks), state) or predicted
        if measured <= budget:
            break
        if target == least:
            raise too_small(budget, measured)
        target = max(least, int(predicted * min(budget / measured, 0.97)))
    _CHOSEN[key] = blocks
    if len(_CHOSEN) > 256:
        _CHOSEN.popitem(last=False)
    return blocks


def _compiled_peak(program: Program, spans: Sequence[Span], state: State) -> int | None:
    """The temporaries of a gradient, or `None` under a named axis, which it would lack."""
    if _private.under_named_axes():
        return None
    scope = TraceScope(trial=True)
    tracer = SpanTracer(
        replace(program, guard=replace(program.guard, observer=None)), scope, state
    )
    nodes = [node for span in spans for node in tracer.span(span)]

    def loss(weights: Env, state: State, others: Env) -> Any:
        last = run(nodes, weights | others, state)
        return sum(jnp.sum(jnp.sin(x)) for x in streams(last))

    weights, others = _types_by_kind(list(scope.given))
    arguments = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (weights, state, others)
    )
    analysis = (
        jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile().memory_analysis()
    )
    # The state's cotangent is a result here, but a temporary in a larger program.
    return (
        None if analysis is None else int(analysis.temp_size_in_bytes) + _bytes(state)
    )


def _types_by_kind(vars_: Sequence[Any]) -> tuple[Env, Env]:
    """The types of the vars that have derivatives, and of the rest."""
    weights = {var: var.aval for var in vars_ if is_inexact(var.aval)}
    return weights, {var: var.aval for var in vars_ if var not in weights}


def _profiles(
    program: Program, nodes: Sequence[Node], state: State
) -> tuple[Profile, ...]:
    tracer = SpanTracer(
        replace(program, guard=Guard("ignore")), TraceScope(trial=True), state
    )
    return tuple(_profile(tracer, unit) for unit in units_of(nodes))


def _profile(tracer: SpanTracer, unit: Sequence[Node]) -> Profile:
    (step,) = filter(is_step, unit)
    before, traced = tracer.state, []
    for node in unit:
        traced += tracer.span(Span("keep", [node]))
        if node is step:
            end = _bytes(_kept(tracer.state))

    def residuals(weights: Env, others: Env, state: State) -> Any:
        def function(weights: Env, streams: State) -> State:
            return views(run(traced, weights | others, with_views(state, streams)))

        return jax.vjp(function, weights, views(state))

    given = _types_by_kind(inputs_of(traced))
    closed, (output, _) = jax.make_jaxpr(residuals, return_shape=True)(*given, before)
    passes = step.length if isinstance(step, BoundRepeat) else None
    saved = _private.new_results(
        closed, skip=len(streams(output)), given=sum(map(len, given))
    )
    cost, largest = _private.effort(closed, ELEMENT_COST)
    saved_bytes, cost = _bytes(saved) // (passes or 1), cost / (passes or 1) + 1
    offloaded = tracer.program.memory.destination and jax.default_backend() != "cpu"
    return Profile(
        state=0 if offloaded else _bytes(_kept(before)),
        end=0 if offloaded else end,
        saved=saved_bytes,
        work=saved_bytes + 2 * largest + _bytes(views(before)) + end,
        cost=cost,
        undo=undo_cost(step.kind, cost),
        passes=passes,
    )


def _kept(state: State) -> Tree:
    return each(lambda stream: getattr(stream, "planes", stream), state)


def _bytes(types: Tree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(types))

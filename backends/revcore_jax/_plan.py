"""Sizing up steps by tracing them, and plans by compiling them.

The sizes of residuals come from the trace. What XLA makes of them is its own affair, so
a `Budget` compiles its plan, and plans for less until the compiled program fits.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp

from revcore._base.state import Streams
from revcore._engine import StepProfiles
from revcore._numerics.grid import is_exact
from revcore._numerics.guard import Guard
from revcore._program.program import Program
from revcore._program.spans import Schedule, Span
from revcore._program.steps import Node
from revcore._strategies.costs import ELEMENT_COST, Profile, peak, undo_cost
from revcore._strategies.cuts import MOST_REPETITIONS
from revcore._strategies.loops import nested, sized, stopping_slots, stopping_span
from revcore._strategies.planner import best_spans, least_budget, too_small
from revcore._strategies.repair import loops_apart
from revcore._strategies.strategies import Budget

from . import _private
from ._arrays import is_inexact
from ._lower.lower import SpanTracer
from ._lower.repeat import rolled
from ._lower.residuals import kept, linearized, nbytes, types_by_kind
from ._replay.step import run
from ._trace import analysis
from ._trace.variables import Env, TraceScope
from ._views import views

_CHOSEN: OrderedDict[Any, Sequence[Span]] = OrderedDict()


def spans_for(
    program: Program, nodes: Sequence[Node], state: Streams
) -> Sequence[Span]:
    """The program's nodes, cut into spans by its strategy."""
    memory, outlines = program.memory, [node.outline for node in nodes]
    if not nodes:
        return []
    if isinstance(memory, Budget):
        choose = _choose_slots if program.loop.stops else _choose
        return choose(program, nodes, jax.tree.map(jax.typeof, state))
    if program.loop.stops:
        return [stopping_span(most := outlines[0].size, stopping_slots(memory, most))]
    return nested(
        loops_apart(cast(Schedule, memory).spans(outlines), outlines), outlines
    )


def profile_steps(program: Program, state: Streams) -> StepProfiles:
    nodes, types = program.nodes(rolled), jax.tree.map(jax.typeof, state)
    spans, profiles = spans_for(program, nodes, state), _profiles(program, nodes, types)
    if not program.loop.stops:
        spans = [_as_lowered(program, span, profiles[span.start]) for span in spans]
    most = _compiled_peak(program, nodes, spans, types) or peak(profiles, spans)
    return StepProfiles([node.label for node in nodes], profiles, spans, most)


def _as_lowered(program: Program, span: Span, loop: Profile) -> Span:
    if span.passes is None or loop.passes is None:
        return span
    sizes = loop.state, loop.saved
    return span._replace(
        passes=sized(program.memory, span.passes, loop.passes, lambda: sizes)
    )


def _choose_slots(
    program: Program, nodes: Sequence[Node], state: Streams
) -> Sequence[Span]:
    """For a loop that stops: as many as fit."""
    budget, most = cast(Budget, program.memory).nbytes, nodes[0].outline.size
    profiles = _profiles(program, nodes, state)
    each = max(profiles[0].state, 1)
    slots = min(max((budget - profiles[0].work) // each, 1), most)
    while True:
        spans = [stopping_span(most, slots)]
        measured = _compiled_peak(program, nodes, spans, state) or peak(profiles, spans)
        if measured <= budget:
            return spans
        if slots == 1:
            raise too_small(budget, measured)
        slots = max(min(slots - 1, slots * budget // measured), 1)


def _choose(program: Program, nodes: Sequence[Node], state: Streams) -> Sequence[Span]:
    profiles, within = _profiles(program, nodes, state), None
    budget = cast(Budget, program.memory).nbytes
    if least_budget(profiles, MOST_REPETITIONS) > budget and any(
        n.outline.inner > 1 for n in nodes
    ):
        profiles = _profiles(program, nodes, state, within := 0)
    key = profiles, program.memory, within
    if key in _CHOSEN:
        return _CHOSEN[key]
    least = least_budget(profiles, MOST_REPETITIONS)
    everything = peak(profiles, [Span("keep", 0, len(profiles))])
    # The trace overstates what fusion leaves, so keeping everything is worth a try.
    target = everything if everything <= 2 * budget else max(budget, least)
    while True:
        spans = best_spans(profiles, target, MOST_REPETITIONS)
        assert spans is not None
        predicted = peak(profiles, spans)
        spans = tuple(loops_apart(spans, [node.outline for node in nodes]))
        spans = tuple(span._replace(within=within) for span in spans)
        measured = _compiled_peak(program, nodes, spans, state) or predicted
        if measured <= budget:
            break
        if target == least:
            raise too_small(budget, measured)
        target = max(least, int(predicted * min(budget / measured, 0.97)))
    _CHOSEN[key] = spans
    if len(_CHOSEN) > 256:
        _CHOSEN.popitem(last=False)
    return spans


def _compiled_peak(
    program: Program, nodes: Sequence[Node], spans: Sequence[Span], state: Streams
) -> int | None:
    """The temporaries of a gradient, or `None` under a named axis, which it would lack."""
    if _private.under_named_axes():
        return None
    scope = TraceScope(trial=True)
    tracer = SpanTracer(
        replace(program, guard=replace(program.guard, observer=None, on_repair=None)),
        scope,
        state,
    )
    traced = tracer.spans(nodes, spans)

    def loss(weights: Env, state: Streams, others: Env) -> Any:
        last = run(traced, weights | others, state)
        return sum(
            jnp.sum(jnp.sin(x)).real.astype(float) for x in filter(is_inexact, last)
        )

    weights, others = types_by_kind(list(scope.given))
    arguments = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (weights, state, others)
    )
    memory = (
        jax.jit(jax.grad(loss, (0, 1), allow_int=True))
        .lower(*arguments)
        .compile()
        .memory_analysis()
    )
    # The state's cotangent is a result here, but a temporary in a larger program.
    return None if memory is None else int(memory.temp_size_in_bytes) + nbytes(state)


def _profiles(
    program: Program, nodes: Sequence[Node], state: Streams, within: int | None = None
) -> tuple[Profile, ...]:
    tracer = SpanTracer(
        replace(program, guard=Guard("ignore")), TraceScope(trial=True), state
    )
    return tuple(_profile(tracer, node, within) for node in nodes)


def _profile(tracer: SpanTracer, node: Node, within: int | None) -> Profile:
    before, (kind, _, passes, *_) = tracer.state, node.outline
    traced = tracer.spans(
        [replace(node, leaves=False)], [Span("keep", 0, 1, within=within)]
    )
    end, drifts = nbytes(kept(tracer.state)), not is_exact(tracer.state)
    traced += tracer.leave(node)

    closed, saved = linearized(traced, before)
    cost, largest = analysis.effort(closed.jaxpr.eqns, ELEMENT_COST)
    saved_bytes, cost = saved // (passes or 1), cost / (passes or 1) + 1
    offloaded = tracer.program.memory.destination and jax.default_backend() != "cpu"
    return Profile(
        state=0 if offloaded else nbytes(kept(before)),
        end=0 if offloaded else end,
        saved=saved_bytes,
        work=saved_bytes + 2 * largest + nbytes(views(before)) + end,
        cost=cost,
        undo=undo_cost(kind, cost),
        passes=passes,
        drifts=drifts,
    )

"""The forward: trace each span, run it, and hand its side effects back."""

import contextlib
from dataclasses import replace
from functools import partial

import jax

from revcore._base.types import State
from revcore._program.program import Outcome, Program
from revcore._program.spans import Span
from revcore._program.steps import BoundStep

from ._lower.lower import SpanTracer
from ._lower.repeat import initializing, unrolled
from ._offload import check
from ._plan import spans_for
from ._replay.guard import report_checks
from ._replay.step import run
from ._trace.variables import TraceScope, look_up


def execute(program: Program, state: State) -> Outcome:
    check(program.memory.destination)
    outcome = Outcome(state)
    if initializing():
        with contextlib.ExitStack() as stack:
            _run(
                program, Span("keep", program.nodes(partial(unrolled, stack))), outcome
            )
    else:
        for span in spans_for(program, state):
            _run(program, span, outcome)
    may_call_back = program.guard.on_drift == "raise"
    report_checks(outcome.checks, may_call_back=may_call_back)
    return outcome


def _run(program: Program, span: Span, outcome: Outcome) -> None:
    if span.mode != "keep":
        _trace_and_run(program, span, outcome)
        return
    for node in span.nodes:
        if isinstance(node, BoundStep):
            update, _, aux = node.apply(outcome.state)
            outcome.take(node, update, aux)
        else:
            _trace_and_run(program, replace(span, nodes=[node]), outcome)


def _trace_and_run(program: Program, span: Span, outcome: Outcome) -> None:
    scope = TraceScope()
    tracer = SpanTracer(program, scope, jax.tree.map(jax.typeof, outcome.state))
    nodes = tracer.span(span)
    env = dict(scope.given)
    outcome.state = run(nodes, env, outcome.state)
    scope.commit(env)
    sides = tracer.sides
    for label, aux in sides.aux:
        outcome.add_aux(label, look_up(aux, env))
    for var in sides.log_dets:
        outcome.add_log_det(env[var])
    outcome.has_log_det &= sides.has_log_det
    outcome.checks += look_up(sides.checks, env)

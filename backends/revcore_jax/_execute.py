"""The forward: trace each span, run it, and hand its side effects back."""

import contextlib
from dataclasses import replace
from functools import partial

import jax

from revcore._base.types import State
from revcore._program.program import Outcome, Program
from revcore._program.spans import Span
from revcore._program.steps import Move

from ._lower.lower import Tracer
from ._lower.repeat import initializing, unrolled
from ._offload import check
from ._plan import spans_for
from ._replay.guard import report_readings
from ._replay.step import run
from ._trace.variables import Ledger, look_up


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
    report_readings(outcome.readings, may_call_back=may_call_back)
    return outcome


def _run(program: Program, span: Span, outcome: Outcome) -> None:
    if span.mode != "keep":
        _trace_and_run(program, span, outcome)
        return
    for node in span.nodes:
        if isinstance(node, Move):
            update, _, aux = node.apply(outcome.state)
            outcome.take(node, update, aux)
        else:
            _trace_and_run(program, replace(span, nodes=[node]), outcome)


def _trace_and_run(program: Program, span: Span, outcome: Outcome) -> None:
    ledger = Ledger()
    tracer = Tracer(program, ledger, jax.tree.map(jax.typeof, outcome.state))
    nodes = tracer.span(span)
    env = dict(ledger.given)
    outcome.state = run(nodes, env, outcome.state)
    ledger.commit(env)
    sides = tracer.sides
    for label, aux in sides.aux:
        outcome.add_aux(label, look_up(aux, env))
    for ref in sides.log_dets:
        outcome.add_log_det(env[ref])
    outcome.has_log_det &= sides.has_log_det
    outcome.readings += look_up(sides.readings, env)

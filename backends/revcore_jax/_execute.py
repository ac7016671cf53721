"""The forward: trace each span, run it, and hand its side effects back."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import cast

import jax

from revcore._base.state import Streams
from revcore._program.program import Outcome, Program
from revcore._program.spans import Span
from revcore._program.steps import BoundStep, Node
from revcore._steps.steps import Repeat

from . import _private
from ._axes import anywhere
from ._eager import run_cached
from ._loops import is_stepwise
from ._lower.lower import SpanTracer
from ._lower.repeat import initializing, rolled, unrolled
from ._offload import check_destination
from ._plan import spans_for
from ._replay.guard import report_checks
from ._replay.step import outputs_of, run
from ._trace.variables import Env, TraceScope, look_up


def execute(program: Program, state: Streams) -> Outcome:
    check_destination(program.memory.destination)
    outcome = Outcome(state)
    if program.loop.stops and is_stepwise():
        _step_through(program, outcome)
    elif initializing() or (program.loop.is_call and is_stepwise()):
        with contextlib.ExitStack() as stack:
            for node in program.nodes(partial(unrolled, stack)):
                _run_directly(cast(BoundStep, node), outcome)
    else:
        nodes = program.nodes(rolled)
        for span in spans_for(program, nodes, state):
            if span.mode != "keep":
                _trace_and_run(program, nodes, span, outcome)
                continue
            for i in range(span.start, span.stop):
                if isinstance(node := nodes[i], BoundStep):
                    _run_directly(node, outcome)
                else:
                    _trace_and_run(
                        program, nodes, span._replace(start=i, stop=i + 1), outcome
                    )
    may_call_back = program.guard.on_drift == "raise"
    outcome.state, outcome.log_det, outcome.aux = report_checks(
        outcome.checks,
        (outcome.state, outcome.log_det, outcome.aux),
        may_call_back=may_call_back,
    )
    return outcome


def may_have_backward() -> bool:
    """Any trace may be differentiated later."""
    return True


def _step_through(program: Program, outcome: Outcome) -> None:
    """A loop that stops, in Python."""
    repeat = cast(Repeat, program.steps)
    (step,) = program.parse(repeat.body(None), rolled)
    for _ in range(cast(int, repeat.length)):
        if not anywhere([outcome.state[-1]]):
            break
        _run_directly(cast(BoundStep, step), outcome)


def _run_directly(step: BoundStep, outcome: Outcome) -> None:
    outcome.enter(step)
    update, _, aux = step.apply(outcome.state)
    outcome.take(step, update, aux)
    outcome.leave(step)


def _trace_and_run(
    program: Program, nodes: Sequence[Node], span: Span, outcome: Outcome
) -> None:
    scope = TraceScope()
    tracer = SpanTracer(program, scope, jax.tree.map(jax.typeof, outcome.state))
    traced = tracer.spans(nodes, [span])
    env = dict(scope.given)

    def forward(given: Env, state: Streams) -> tuple[Streams, Env]:
        own = dict(given)
        return run(traced, own, state), {var: own[var] for var in outputs_of(traced)}

    if program.loop.is_call and not tracer.sides.witnesses:
        options = program.memory, program.loop.unroll
        forward = partial(run_cached, scope.jaxprs, options, forward)
    outcome.state, written = forward(env, outcome.state)
    env |= {var: _private.as_weak_as(var.aval, x) for var, x in written.items()}
    scope.commit(env)
    sides = tracer.sides
    for label, aux in sides.aux:
        outcome.add_aux(label, look_up(aux, env))
    for var in sides.log_dets:
        outcome.add_log_det(env[var])
    outcome.has_log_det &= sides.has_log_det
    outcome.checks += look_up(sides.checks, env)

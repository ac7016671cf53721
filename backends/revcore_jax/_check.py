"""One compiled forward and backward, for `revcore.check`."""

import jax

from revcore._base.state import each
from revcore._base.types import State
from revcore._check import cotangent
from revcore._engine import Measurement
from revcore._program.program import Program

from . import _arrays
from ._arrays import is_inexact
from ._lower.lower import SpanTracer
from ._lower.repeat import rolled
from ._plan import spans_for
from ._replay.step import run
from ._trace.variables import Env, TraceScope


def measure_gradients(program: Program, state: State) -> Measurement:
    scope = TraceScope(trial=True)
    tracer = SpanTracer(program, scope, jax.tree.map(jax.typeof, state))
    bound = program.nodes(rolled)
    nodes = tracer.spans(bound, spans_for(program, bound, state))
    weights = {var: x for var, x in scope.given.items() if is_inexact(x)}
    others = {var: x for var, x in scope.given.items() if var not in weights}

    def gradients(weights: Env, others: Env, state: State) -> tuple[Env, State]:
        output, pull = jax.vjp(lambda w, s: run(nodes, w | others, s), weights, state)
        return pull(each(lambda x: cotangent(_arrays, x), output))  # type: ignore[no-any-return]

    compiled = jax.jit(gradients).lower(weights, others, state).compile()
    found = jax.tree.leaves(compiled(weights, others, state))
    jax.block_until_ready(found)
    jax.effects_barrier()
    analysis = compiled.memory_analysis()
    assert analysis is not None
    return Measurement(found, analysis.temp_size_in_bytes)

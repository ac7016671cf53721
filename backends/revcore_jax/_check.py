"""One compiled forward and backward, for `revcore.check`."""

import jax
import jax.numpy as jnp

from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._check import cotangent
from revcore._engine import Measurement
from revcore._program.program import Program

from . import _arrays
from ._arrays import is_inexact
from ._lower.lower import SpanTracer
from ._lower.repeat import rolled
from ._plan import spans_for
from ._replay.step import run
from ._trace.variables import Env, TraceScope, look_up
from ._views import views, with_views


def measure_gradients(program: Program, state: Streams) -> Measurement:
    scope = TraceScope(trial=True)
    bound = program.nodes(rolled)
    tracer = SpanTracer(program, scope, jax.tree.map(jax.typeof, state))
    nodes = tracer.spans(bound, spans_for(program, bound, state))
    weights = {var: x for var, x in scope.given.items() if is_inexact(x)}
    others = {var: x for var, x in scope.given.items() if var not in weights}

    def differentiate(weights: Env, others: Env, state: Streams) -> Tree:
        def outputs(weights: Env, moving: Streams) -> list[Array]:
            last = run(nodes, env := weights | others, with_views(state, moving))
            sides = look_up([aux for _, aux in tracer.sides.aux], env)
            return list(filter(is_inexact, [*last, *jax.tree.leaves(sides)]))

        last, pull = jax.vjp(outputs, weights, views(state))
        sharded_alike = [jnp.zeros_like(x) + cotangent(_arrays, x) for x in last]
        return jax.tree.leaves(pull(sharded_alike)), last

    compiled = jax.jit(differentiate).lower(weights, others, state).compile()
    gradients, last = jax.block_until_ready(compiled(weights, others, state))
    jax.effects_barrier()
    analysis = compiled.memory_analysis()
    assert analysis is not None
    peak = analysis.temp_size_in_bytes + sum(x.nbytes for x in last)
    is_exact = any(node.enters for node in bound)
    return Measurement(gradients, peak, last, has_exact_sums=is_exact)

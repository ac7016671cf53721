"""One compiled forward and backward, for `revcore.check`."""

import jax

from revcore._base.state import each
from revcore._base.types import State
from revcore._check import Trial, cotangent
from revcore._program.program import Program

from ._arrays import is_inexact
from ._lower.lower import Tracer
from ._plan import spans_for
from ._replay.step import run
from ._trace.variables import Env, Ledger


def try_out(program: Program, state: State) -> Trial:
    ledger = Ledger(trial=True)
    tracer = Tracer(program, ledger, jax.tree.map(jax.typeof, state))
    spans = spans_for(program, state)
    nodes = [node for span in spans for node in tracer.span(span)]
    weights = {ref: x for ref, x in ledger.given.items() if is_inexact(x)}
    others = {ref: x for ref, x in ledger.given.items() if ref not in weights}

    def gradients(weights: Env, others: Env, state: State) -> tuple[Env, State]:
        output, pull = jax.vjp(lambda w, s: run(nodes, w | others, s), weights, state)
        return pull(each(lambda x: cotangent("jax", x), output))  # type: ignore[no-any-return]

    compiled = jax.jit(gradients).lower(weights, others, state).compile()
    found = jax.tree.leaves(compiled(weights, others, state))
    jax.block_until_ready(found)
    jax.effects_barrier()
    analysis = compiled.memory_analysis()
    assert analysis is not None
    return Trial(found, analysis.temp_size_in_bytes)

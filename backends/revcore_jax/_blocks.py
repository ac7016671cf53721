"""The part of the `Engine` that serves the residual block."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from revcore._base.callables import name_of
from revcore._base.errors import Label
from revcore._base.types import Array, Function
from revcore._engine import Solver
from revcore._numerics.checks import DeferredCheck

from ._lower.repeat import initializing
from ._replay.guard import report_checks
from ._trace.jaxpr import trace
from ._trace.variables import TraceScope

while_loop = lax.while_loop


def report(check: DeferredCheck, x: Array) -> Array:
    return report_checks([check], x, may_call_back=True)


def freeze(f: Function, x: Array) -> tuple[Array, Function]:
    if initializing():
        f(x)  # Linen makes its variables in this call, which must not be traced.
    scope = TraceScope()
    label = Label((), f"residual({name_of(f)})")
    call, made = trace(scope, label, lambda f, x: (f(x), None), jax.typeof(x), holder=f)
    made()
    given = dict(scope.given)
    value, written = call(given, x)
    scope.commit(given | written)
    return value, lambda x: call(given, x)[0]


def root(f: Function, y: Array, solve: Solver) -> Array:
    def solve_linear(operator: Callable[[Array], Array], b: Array) -> Array:
        return solve(lambda u: operator(u) - u, b)

    return lax.custom_root(
        lambda x: (x + f(x) - y).astype(y.dtype),
        y,
        # `custom_root` never differentiates the solver, though it closes over tracers.
        lambda _, y: solve(f, y),
        partial(
            lax.custom_linear_solve, solve=solve_linear, transpose_solve=solve_linear
        ),
    )


def jacobian(f: Function, x: Array) -> Array:
    value, pull = jax.vjp(f, x)

    def row(direction: Array) -> Array:
        return pull(jnp.zeros_like(value) + direction)[0]

    return jax.vmap(row, out_axes=1)(jnp.eye(x.shape[1], dtype=value.dtype))

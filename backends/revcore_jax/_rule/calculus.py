"""What `revcore._rule.second` asks of JAX: a forward's derivatives and data flow."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp

from revcore._rule.call import RuleCall
from revcore._rule.flow import Flow, Kind, Operation
from revcore._rule.second import Arrays, Code, Results

from .. import _private
from .._arrays import adjoint, is_inexact
from .._trace import analysis

_ROUNDINGS = {"round", "floor", "ceil", "sign"}
_MOVES = {"reshape", "squeeze", "broadcast_in_dim", "transpose", "slice", "copy"}
_MOVES |= {"convert_element_type", "pvary"}


@final
class Calculus:
    """It meets the protocol of that name."""

    def __init__(self, call: RuleCall) -> None:
        self._call = call

    def precision(self, full: bool) -> Any:
        if full:
            return jax.default_matmul_precision("highest")
        return contextlib.nullcontext()

    def forward(self, arguments: Arrays) -> Results:
        return self._call.forward(arguments)

    def writable(self, x: jax.Array, others: Arrays) -> jax.Array:
        return x

    def flow(self, code: Callable[[Arrays], tuple[Arrays, Arrays]], at: Arrays) -> Flow:
        try:
            closed, (outputs, _) = jax.make_jaxpr(code, return_shape=True)(at)
        except jax.errors.JAXTypeError:  # Python reads a value, as eager code may.
            outputs, kept = code(at)
            whole = frozenset([0])
            return Flow(
                [Operation("stepped", frozenset())],
                [whole] * len(outputs),
                [whole] * len(kept),
                _epsilon([*outputs, *kept]),
                escapes=True,
            )
        jaxpr, constants = _private.without_constants(closed)
        operations: list[Operation] = []
        given = [*[None] * len(constants), *[frozenset[int]()] * len(at)]
        ends = [made or frozenset() for made in _follow(jaxpr, given, operations)]
        types = [v.aval for e in analysis.equations(jaxpr) for v in e.outvars]
        count = len(outputs)
        return Flow(operations, ends[:count], ends[count:], _epsilon(types), False)

    def pull(self, code: Code, at: Arrays, cotangents: Arrays) -> Arrays | None:
        try:
            (found,) = jax.vjp(code, at)[1](list(map(adjoint, cotangents)))
        except ValueError:  # As for a `while_loop`.
            return None
        return list(map(adjoint, found))

    def push(self, code: Code, at: Arrays, tangents: Arrays) -> Arrays | None:
        try:
            return list(jax.jvp(code, (at,), (tangents,))[1])
        except TypeError:  # As for a `custom_vjp`.
            return None


def _follow(
    jaxpr: Any, given: Sequence[frozenset[int] | None], operations: list[Operation]
) -> list[frozenset[int] | None]:
    """The operations that made each result, or `None` if no argument reaches it."""
    makers = dict(zip(map(id, _private.parameters(jaxpr)), given, strict=True))
    for equation in jaxpr.eqns:
        sources = [makers.get(id(v)) for v in equation.invars]
        if all(source is None for source in sources):
            continue
        if inner := analysis.inlinable(equation):
            made = _follow(inner[0], [*[None] * len(inner[1]), *sources], operations)
        else:
            reads = frozenset[int]().union(*filter(None, sources))
            kind = _kind(equation)
            if kind != "smooth" or equation.primitive.name not in _MOVES:
                operations.append(Operation(kind, reads))
                reads = frozenset([len(operations) - 1])
            made = [reads] * len(equation.outvars)
        makers.update(zip(map(id, equation.outvars), made, strict=True))
    return [makers.get(id(v)) for v in jaxpr.outvars]


def _kind(equation: Any) -> Kind:
    """A loop or a call is one operation, of the roughest kind in it."""
    kinds = {_kind(e) for inner in analysis.called(equation) for e in inner.eqns}
    takes, gives = (
        any(_is_floating(v.aval) for v in side)
        for side in (equation.invars, equation.outvars)
    )
    name = equation.primitive.name
    if "stepped" in kinds or name in _ROUNDINGS or (takes and not gives):
        return "stepped"
    return "stopped" if "stopped" in kinds or name == "stop_gradient" else "smooth"


def _is_floating(aval: Any) -> bool:
    return hasattr(aval, "dtype") and is_inexact(aval)


def _epsilon(types: Sequence[Any]) -> float:
    found = [float(jnp.finfo(x.dtype).eps) for x in types if _is_floating(x)]
    return max(found, default=0.0)

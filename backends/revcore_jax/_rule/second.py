"""Second derivatives that follow a rule's backward.

JAX differentiates a `custom_vjp` again by differentiating the code of its forward, which
for a rounding or a root found by bisection has no derivative at all. What only that
code can give is vetted by `revcore._rule.second`, when JAX asks for it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from revcore._numerics.checks import DeferredCheck
from revcore._rule import errors
from revcore._rule.call import ForwardRecord, RuleCall, Signature
from revcore._rule.second import is_unsound

from .. import _private
from .._arrays import adjoint, dense, is_inexact
from .._replay.guard import report_checks
from .calculus import Calculus


def through_backward(
    call: RuleCall,
    record: ForwardRecord,
    arguments: list[Array],
    outputs: list[Array],
    as_returned: list[Array],
    kept: list[Array],
) -> list[Array]:
    """`outputs`, whose tangents are given by the transpose of the rule's backward.

    Args:
        as_returned: The forward's own outputs, some of which may be among the `kept`.
    """
    count, positions = len(arguments), {id(y): i for i, y in enumerate(as_returned)}
    given_ids = set(map(id, arguments))
    sources = [None if id(x) in given_ids else positions.get(id(x)) for x in kept]

    def tangents(
        outputs: list[Array], operands: list[Array], own: Any, given: dict[int, Array]
    ) -> Any:
        moving = {i: t for i, t in given.items() if i < count and is_inexact(t)}
        pairs = zip(sources, operands[count:], strict=True)
        residuals = [x if i is None else outputs[i] for i, x in pairs]
        like = {i: jax.typeof(y) for i, y in enumerate(outputs) if is_inexact(y)}
        types = {i: jax.typeof(t) for i, t in moving.items()}

        def pull(
            residuals: list[Array], of_outputs: dict[int, Any]
        ) -> dict[int, Array]:
            cotangents = [
                adjoint(dense(of_outputs[i])) if i in like else None
                for i in range(len(record.like))
            ]
            needs = [i in types for i in range(count)]
            found = call.backward(
                record, list(map(jnp.asarray, residuals)), cotangents, needs
            )
            return {
                i: _private.zeros(aval) if (g := found[i]) is None else adjoint(g)
                for i, aval in types.items()
            }

        def push(residuals: list[Array], moving: dict[int, Array]) -> Any:
            zeros = {i: _private.zeros(aval) for i, aval in like.items()}
            return jax.vjp(lambda g: pull(residuals, g), zeros)[1](moving)[0]

        if not moving:
            return {}
        try:
            jax.eval_shape(push, residuals, moving)
        except ValueError:  # As for a `while_loop`.
            at = _constants(operands[:count])
            fault = is_unsound(
                call, Calculus(call), at, list(moving), outputs=list(like)
            )
            return _vetted(call, errors.unsound_output, fault, outputs, own, moving)
        return _private.linear_map(push, residuals, pull, residuals, moving, like)

    return _private.derived(outputs, [*arguments, *kept], tangents)


def vetting(
    call: RuleCall, arguments: list[Array], outputs: list[Array], kept: list[Array]
) -> list[Array]:
    """`kept`, where what the forward computed has its code's derivative, if sound."""
    known = set(map(id, [*arguments, *outputs]))
    positions = [i for i, x in enumerate(kept) if id(x) not in known and is_inexact(x)]
    if not positions:
        return kept

    def tangents(
        computed: list[Array], arguments: list[Array], own: Any, given: dict[int, Array]
    ) -> Any:
        moving = {i: t for i, t in given.items() if is_inexact(t)}
        if not moving:
            return own
        fault = is_unsound(
            call,
            Calculus(call),
            _constants(arguments),
            list(moving),
            residuals=positions,
        )
        return _vetted(call, errors.unsound_residual, fault, computed, own, moving)

    computed = _private.derived([kept[i] for i in positions], arguments, tangents)
    found = dict(zip(positions, computed, strict=True))
    return [found.get(i, x) for i, x in enumerate(kept)]


def _constants(values: list[Array]) -> list[Array]:
    """JAX hands some over as Python values."""
    return [jnp.asarray(jax.lax.stop_gradient(x)) for x in values]


def _vetted(
    call: RuleCall,
    error: Callable[[Signature], Exception],
    fault: Array | None,
    results: list[Array],
    own: dict[int, Array],
    moving: dict[int, Array],
) -> dict[int, Array]:
    """The tangents that the code gave to `results`, unless there is a `fault`."""
    if fault is None:
        return own

    def refuse(_: float) -> None:
        raise error(call.signature)

    poison = report_checks(
        [DeferredCheck(fault, refuse)],
        jnp.where(fault, jnp.nan, 1.0),
        may_call_back=True,
    )
    if not _private.is_traced(fault):
        return own
    # A symbolic zero would let JAX drop the check, so this one is linear in the tangents.
    zero = sum(jnp.where(False, t, 0).sum().real for t in moving.values())
    return {
        i: (own[i] if i in own else jnp.zeros_like(y) + jnp.asarray(zero, y.dtype))
        * poison.astype(y.dtype)
        for i, y in enumerate(results)
        if is_inexact(y)
    }

"""Second derivatives that follow a rule's backward.

JAX differentiates a `custom_vjp` again by differentiating the code of its forward, which
for a rounding or a root found by bisection has no derivative at all.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from revcore._base.errors import warn
from revcore._rule.call import ForwardRecord, RuleCall

from .. import _private
from .._arrays import adjoint, dense, is_inexact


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
        except ValueError as error:  # As for a `while_loop`.
            warn(
                f"{call.signature}: JAX cannot transpose its backward ({error}), so this "
                "second derivative differentiates the code of its forward. If that has "
                "another derivative, write the backward with `lax.scan`."
            )
            return own
        return _private.linear_map(push, residuals, pull, residuals, moving, like)

    return _private.derived(outputs, [*arguments, *kept], tangents)

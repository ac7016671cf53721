"""A linear primitive, with one function for `jvp` and another for its transpose."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero

from revcore._base.types import Array, Function, Tree

from .define import define
from .names import (
    ad,
    batching,
    core,
    partial_eval,
)
from .primitives import over_axis


class _Linear(NamedTuple):
    """`linear_map`'s functions, over flat lists, and the sizes of its first two groups.

    `resume` is `push`, given the residuals in place of the primals.
    """

    push: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    resume: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    pull: Callable[[Sequence[Array], Sequence[Any]], list[Array | None]]
    primals: int
    residuals: int
    avals: tuple[Any, ...]

    def groups(self, operands: Sequence[Any]) -> tuple[Any, Any, Any]:
        middle = self.primals + self.residuals
        return (
            operands[: self.primals],
            operands[self.primals : middle],
            operands[middle:],
        )


def linear_map(
    push: Function,
    primals: Tree,
    pull: Function,
    residuals: Tree,
    tangents: Tree,
    like: Tree,
    recover: Function = lambda residuals: residuals,
) -> Tree:
    """`push(primals, tangents)`, whose transpose is `pull(residuals, cotangents)`.

    The result is a tangent of arrays `like` these. `pull` is given symbolic zeros, and
    may return `None`. Under `grad`, the primals are dropped and only the residuals kept.
    `jax.linearize` does the same, and then has to `recover` the primals from those.
    `jax.custom_derivatives.linear_call` has no rule for `vmap`, and would keep both.
    """
    flat, trees = zip(
        *map(jax.tree.flatten, (primals, residuals, tangents, like)), strict=True
    )

    def flat_push(primals: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        return jax.tree.leaves(
            push(trees[0].unflatten(primals), trees[2].unflatten(tangents))
        )

    def resume(residuals: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        own = recover(trees[1].unflatten(residuals))
        return jax.tree.leaves(push(own, trees[2].unflatten(tangents)))

    def flat_pull(residuals: Sequence[Array], cotangents: Sequence[Any]) -> list[Any]:
        found = pull(trees[1].unflatten(residuals), trees[3].unflatten(cotangents))
        return list(trees[2].flatten_up_to(found))

    avals = tuple(aval.to_tangent_aval() for aval in flat[3])
    how = _Linear(flat_push, resume, flat_pull, len(flat[0]), len(flat[1]), avals)
    return trees[3].unflatten(_LINEAR.bind(*flat[0], *flat[1], *flat[2], how=how))


def _push(*operands: Array, how: _Linear) -> list[Array]:
    primals, _, tangents = how.groups(operands)
    return how.push(primals, tangents)


def _push_jvp(operands: Any, tangents: Any, *, how: _Linear) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}

    def push(own: dict[int, Array]) -> list[Array]:
        return _push(*(own.get(i, x) for i, x in enumerate(operands)), how=how)

    return jax.jvp(push, ({i: operands[i] for i in moving},), (moving,))


def unsplit(fn: Function, *primals: Tree) -> Tree:
    """`fn(*primals)` in a `custom_jvp` rule, hidden from the tracing of its tangents.

    That would move all that is constant out of each scan, and hold it in memory.
    """
    known = partial_eval.JaxprTracer not in map(type, jax.tree.leaves(primals))
    with core.take_current_trace() as trace:
        kind = type(trace).__name__  # Neither class is exported.
        splits = known and kind == "JaxprTrace"
        with core.set_current_trace(trace.parent_trace if splits else trace):
            return _sealed(fn, primals) if kind == "DynamicJaxprTrace" else fn(*primals)


def _sealed(fn: Function, primals: Tree) -> Tree:
    """For a rule that is traced now and split later. Nothing splits a `custom_jvp`."""
    leaves, structure = jax.tree.flatten(primals)
    layouts: list[Any] = []

    def made(leaves: list[Array]) -> list[Array]:
        """Less its own arguments, of which a scan would otherwise stack copies."""
        results, layout = jax.tree.flatten(fn(*jax.tree.unflatten(structure, leaves)))
        places = {id(x): i for i, x in enumerate(leaves)}
        layouts.append((layout, [places.get(id(x)) for x in results]))
        return [x for x in results if id(x) not in places]

    def jvp(primals: Any, tangents: Any) -> Any:
        moving = {
            i: t for i, t in enumerate(tangents[0]) if type(t) is not SymbolicZero
        }

        def varied(own: dict[int, Array]) -> Tree:
            return made([own.get(i, x) for i, x in enumerate(primals[0])])

        results, found = jax.jvp(
            varied, ({i: primals[0][i] for i in moving},), (moving,)
        )
        return results, list(map(_beside, results, found))

    sealed = jax.custom_jvp(made)
    sealed.defjvp(jvp, symbolic_zeros=True)
    new = iter(sealed(leaves))
    layout, sources = layouts[0]
    return jax.tree.unflatten(
        layout, (next(new) if i is None else leaves[i] for i in sources)
    )


def _beside(x: Array, tangent: Array) -> Any:
    """`jax.jvp` makes a zero tangent on the device, wherever `x` is."""
    like = jax.typeof(x).to_tangent_aval()
    is_apart = like.memory_space != jax.typeof(tangent).memory_space
    return SymbolicZero(like) if is_apart else tangent


def _drop_primals(trace: Any, *operands: Any, how: _Linear) -> Any:
    """Once the tangents are split off to be transposed, the residuals serve for both."""
    primals, residuals, tangents = how.groups(
        [trace.to_jaxpr_tracer(x) for x in operands]
    )
    if all(x.is_known() for x in (*primals, *residuals)) and not all(
        x.is_known() for x in tangents
    ):
        operands = *residuals, *residuals, *tangents
        how = how._replace(push=how.resume, primals=len(residuals))
    return trace.default_process_primitive(_LINEAR, operands, {"how": how})


def _transpose(cotangents: Sequence[Any], *operands: Any, how: _Linear) -> list[Any]:
    _, residuals, tangents = how.groups(operands)
    found = how.pull(
        residuals,
        [SymbolicZero(x.aval) if type(x) is ad.Zero else x for x in cotangents],
    )
    found = [
        x if ad.is_undefined_primal(t) else None
        for x, t in zip(found, tangents, strict=True)
    ]
    return [None] * (how.primals + how.residuals) + found


def _batch_linear(axis: Any, operands: Any, axes: Any, *, how: _Linear) -> Any:
    mapped = over_axis(axis)
    (primals, residuals, tangents), along = how.groups(operands), how.groups(list(axes))
    # JAX sums the cotangent of a broadcast tangent itself.
    tangents = [
        batching.bdim_at_front(x, at, axis.size, axis.explicit_mesh_axis)
        for x, at in zip(tangents, along[2], strict=True)
    ]

    def over(fn: Function, axes: Any, given: Sequence[Array], tangents: Any) -> Any:
        return mapped(fn, (axes, 0))(list(given), list(tangents))

    def pull(residuals: Sequence[Array], cotangents: Sequence[Any]) -> Any:
        zeros = {i: SymbolicZero(aval) for i, aval in enumerate(how.avals)}
        given = {i: x for i, x in enumerate(cotangents) if type(x) is not SymbolicZero}
        return mapped(
            lambda r, g: how.pull(r, list((zeros | g).values())), (along[1], 0)
        )(list(residuals), given)

    avals = tuple(
        core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
        for aval in how.avals
    )
    batched = how._replace(
        push=partial(over, how.push, along[0]),
        resume=partial(over, how.resume, along[1]),
        pull=pull,
        avals=avals,
    )
    return _LINEAR.bind(*primals, *residuals, *tangents, how=batched), [0] * len(avals)


_LINEAR = define(
    "linear_map",
    _push,
    lambda *_, how: how.avals,
    multiple_results=True,
    jvp=_push_jvp,
    transpose=_transpose,
    batch=_batch_linear,
    split=_drop_primals,
)

"""A user's function, traced once and then replayed as a pure one.

Replaying the trace repeats the same randomness, and no Python side effect.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp

from revcore._base.errors import Label
from revcore._base.types import Array, Function, Tree
from revcore_jax import _private
from revcore_jax._arrays import is_array, is_inexact

from .lift import Lift, policing
from .variables import Env, Ledger, Ref, look_up, pick, refs_in


@final
@dataclass(frozen=True, eq=False)
class Call:
    """A jaxpr that reads and writes refs, besides its arguments and its result.

    Attributes:
        result: The types of what it returns.
        side: The refs of its side outputs, in the structure that they had.
        outputs: Those, and then the refs of the state that it writes.
        evaluate: How to run the jaxpr.
    """

    jaxpr: Any
    constants: list[Ref | None]
    variables: list[Ref | None]
    result: Tree
    side: Tree
    outputs: list[Ref]
    evaluate: Callable[..., Any] = _private.evaluate

    @property
    def inputs(self) -> list[Ref]:
        return [ref for ref in (*self.constants, *self.variables) if ref is not None]

    def __call__(self, env: Env, *args: Tree) -> tuple[Tree, Env]:
        constants, variables = (
            [None if ref is None else env[ref] for ref in refs]
            for refs in (self.constants, self.variables)
        )
        flat = self.evaluate(self.jaxpr, constants, variables + jax.tree.leaves(args))
        count = len(flat) - len(self.outputs)
        result = jax.tree.unflatten(jax.tree.structure(self.result), flat[:count])
        return result, dict(zip(self.outputs, flat[count:], strict=True))

    def spread(self, active: set[Ref]) -> None:
        """Add to `active` the outputs that depend on it, or on the arguments."""
        if not self.outputs:
            return
        refs = [*self.constants, *self.variables]
        sources = _private.dependencies(self.jaxpr)[-len(self.outputs) :]
        active.update(
            output
            for output, own in zip(self.outputs, sources, strict=True)
            if is_inexact(output.aval)
            and any(i >= len(refs) or refs[i] in active for i in own)
        )

    def vjp(
        self,
        env: Env,
        active: set[Ref],
        cotangents: Env,
        adapt: Callable[..., Tree],
        *primals: Tree,
    ) -> tuple[Tree, Callable[..., tuple[Tree, ...]]]:
        """Differentiate `adapt(call, *primals)`, where `call` takes our arguments.

        Returns:
            Its result, and a pullback. That takes the result's cotangent and a factor
            for the side outputs' ones, adds to `cotangents`, and returns the primals'.
        """
        own = pick(env, self.inputs)
        wanted = [ref for ref in self.outputs if ref in cotangents]

        def function(moving: Env, *primals: Tree) -> tuple[Tree, Env]:
            written: Env = {}

            def call(*args: Tree) -> Tree:
                result, outputs = self(own | moving, *args)
                written.update(pick(outputs, wanted))
                return result

            return adapt(call, *primals), written

        moving = pick(own, active & own.keys())
        (result, _), pull = jax.vjp(function, moving, *primals)

        def pullback(cotangent: Tree, factor: Array | None = None) -> tuple[Tree, ...]:
            side = scaled({ref: cotangents.pop(ref) for ref in wanted}, factor)
            moved, *rest = pull((cotangent, side))
            accumulate(cotangents, moved.items())
            return tuple(rest)

        return result, pullback


def scaled(cotangent: Tree, factor: Array | None) -> Tree:
    """`cotangent * factor`, wherever that leaves a leaf's type as it is."""

    if factor is None:
        return cotangent

    def scale(x: Array) -> Array:
        if not is_inexact(x) or _private.varying_axes(factor) - _private.varying_axes(
            x
        ):
            return x
        return x * jnp.astype(factor, x.dtype)

    return jax.tree.map(scale, cotangent)


def accumulate(cotangents: Env, terms: Iterable[tuple[Ref, Array]]) -> None:
    for ref, term in terms:
        cotangents[ref] = cotangents[ref] + term if ref in cotangents else term


def trace(
    ledger: Ledger, label: Label, fn: Function, *avals: Tree, holder: Any = None
) -> tuple[Call, Callable[[], None]]:
    """Trace `fn(holder, *args) -> (result, side)`, with the modules in `holder` lifted.

    Returns:
        The call, and what records that it has been made: until then, other calls see
        the modules as this one did.
    """
    lift = Lift(label, holder)
    before = lift.gather(ledger)
    variables = list(dict.fromkeys([*refs_in(before), *ledger.passes]))
    after: list[Any] = []

    def pure(values: list[Array], *args: Tree) -> tuple[Tree, Tree, list[Array]]:
        env = dict(zip(variables, values, strict=True))
        given = look_up(before, env)
        with policing(label):
            copies = lift.copy(look_up(before, env), look_up(ledger.passes, env))
            try:
                result, side = fn(copies.modules, *args)
            except jax.errors.JAXTypeError as error:
                error.add_note(
                    f"{label} is traced, even outside `jit`, so Python cannot look at "
                    "its values. Use `jax.numpy.where` or `jax.lax.cond`."
                )
                raise
        refs, written = _changes(before, given, copies.collect())
        after[:] = refs, list(written), copies.advance
        return result, side, list(written.values())

    # `make_jaxpr` caches on the function's identity, and `pure` is always a new one.
    closed, shapes = jax.make_jaxpr(pure, return_shape=True)(
        [r.aval for r in variables], *avals
    )
    refs, written, advance = after
    after.clear()
    result, side, _ = jax.tree.unflatten(jax.tree.structure(shapes), closed.out_avals)
    side = jax.tree.map(Ref, side)
    call = assemble(ledger, label, closed, variables, result, side, written)

    def made() -> None:
        lift.scatter(ledger, refs)
        if not ledger.trial:
            advance()

    return call, made


def assemble(
    ledger: Ledger,
    label: Label,
    closed: Any,
    variables: list[Ref],
    result: Tree,
    side: Tree,
    written: list[Ref],
) -> Call:
    """The call of a traced function, its constants hoisted."""
    jaxpr, constants = _private.without_constants(closed)
    if any(isinstance(x, jax.Ref) for x in constants):
        raise TypeError(
            f"{label}: it uses a `jax.Ref`, which a replay would read or write a second "
            "time. Close over `ref[...]` instead, and return updates with `has_aux=True`."
        )
    used = iter(_private.used(jaxpr))
    return Call(
        jaxpr,
        [ledger.hoist(x) if next(used) else None for x in constants],
        [ref if next(used) else None for ref in variables],
        result,
        side,
        [*refs_in(side), *written],
    )


def _changes(refs: Tree, given: Tree, now: Tree) -> tuple[Tree, Env]:
    """`now` as refs, which are new where it is not what was `given`, and their values."""
    kept = {
        path: (ref, x)
        for (path, ref), x in zip(
            jax.tree.leaves_with_path(refs), jax.tree.leaves(given), strict=True
        )
    }
    written: Env = {}

    def name(path: Any, x: Any) -> Any:
        if path in kept and kept[path][1] is x:
            return kept[path][0]
        if not is_array(x):
            return x
        written[ref := Ref(jax.typeof(x))] = x
        return ref

    return jax.tree.map_with_path(name, now), written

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

from .. import _private
from .._arrays import is_array, is_inexact
from . import analysis
from .lift import Lift, refusing_hidden_state
from .variables import Env, TraceScope, Var, look_up, pick, vars_in


@final
@dataclass(frozen=True, eq=False)
class TracedFunction:
    """A jaxpr that reads and writes vars, besides its arguments and its result.

    Attributes:
        inputs: The vars that the jaxpr takes before its arguments.
        result: The types of what it returns.
        side: The vars of its side outputs, in the structure that they had.
        outputs: Those, and then the vars of the state that it writes.
        evaluate: How to run the jaxpr.
    """

    jaxpr: Any
    inputs: list[Var]
    result: Tree
    side: Tree
    outputs: list[Var]
    evaluate: Callable[..., Any] = _private.evaluate

    def __call__(self, env: Env, *args: Tree) -> tuple[Tree, Env]:
        given = [env[var] for var in self.inputs]
        flat = self.evaluate(self.jaxpr, given, jax.tree.leaves(args))
        count = len(flat) - len(self.outputs)
        result = jax.tree.unflatten(jax.tree.structure(self.result), flat[:count])
        return result, dict(zip(self.outputs, flat[count:], strict=True))

    def mark_active(self, active: set[Var]) -> None:
        """Add to `active` the outputs that depend on it, or on the arguments."""
        if not self.outputs:
            return
        vars_ = self.inputs
        sources = analysis.dependencies(self.jaxpr)[-len(self.outputs) :]
        active.update(
            output
            for output, own in zip(self.outputs, sources, strict=True)
            if is_inexact(output.aval)
            and any(i >= len(vars_) or vars_[i] in active for i in own)
        )

    def vjp(
        self,
        env: Env,
        active: set[Var],
        cotangents: Env,
        adapt: Callable[..., Tree],
        *primals: Tree,
    ) -> tuple[Tree, Env, Callable[..., tuple[Tree, ...]]]:
        """Differentiate `adapt(call, *primals)`, where `call` takes our arguments.

        Returns:
            Its result, all that it wrote, and a pullback. That takes the result's
            cotangent and a factor for the side outputs' ones, adds to `cotangents`, and
            returns the primals'.
        """
        own = pick(env, self.inputs)
        wanted = [var for var in self.outputs if var in cotangents]

        def function(moving: Env, *primals: Tree) -> Tree:
            written: Env = {}

            def call(*args: Tree) -> Tree:
                result, outputs = self(own | moving, *args)
                written.update(outputs)
                return result

            return (adapt(call, *primals), pick(written, wanted)), written

        moving = pick(own, active & own.keys())
        (result, _), pull, written = jax.vjp(function, moving, *primals, has_aux=True)

        def pullback(cotangent: Tree, factor: Array | None = None) -> tuple[Tree, ...]:
            side = scaled({var: cotangents.pop(var) for var in wanted}, factor)
            moved, *rest = pull((cotangent, side))
            add_cotangents(cotangents, moved.items())
            return tuple(rest)

        return result, written, pullback


def scaled(cotangent: Tree, factor: Array | None) -> Tree:
    """`cotangent * factor`, wherever that leaves a leaf's type as it is."""

    if factor is None:
        return cotangent

    def scale(x: Array) -> Array:
        fits = is_inexact(x) and _private.varying_axes(factor) <= _private.varying_axes(
            x
        )
        return x * jnp.astype(factor, x.dtype) if fits else x

    return jax.tree.map(scale, cotangent)


def add_cotangents(cotangents: Env, terms: Iterable[tuple[Var, Array]]) -> None:
    for var, term in terms:
        cotangents[var] = cotangents[var] + term if var in cotangents else term


def trace(
    scope: TraceScope, label: Label, fn: Function, *avals: Tree, holder: Any = None
) -> tuple[TracedFunction, Callable[[], None]]:
    """Trace `fn(holder, *args) -> (result, side)`, with the modules in `holder` lifted.

    Returns:
        The call, and what records that it has been made: until then, other calls see
        the modules as this one did.
    """
    lift = Lift(label, holder)
    before = lift.gather(scope)
    variables = list(dict.fromkeys([*vars_in(before), *scope.passes]))
    after: list[Any] = []

    def pure(values: list[Array], *args: Tree) -> tuple[Tree, Tree, list[Array]]:
        env = dict(zip(variables, values, strict=True))
        given = look_up(before, env)
        with refusing_hidden_state(label):
            copies = lift.copy(look_up(before, env), look_up(scope.passes, env))
            try:
                result, side = fn(copies.modules, *args)
            except jax.errors.JAXTypeError as error:
                error.add_note(
                    f"{label} is traced, even outside `jit`, so Python cannot look at "
                    "its values. Use `jax.numpy.where` or `jax.lax.cond`."
                )
                raise
        vars_, written = _changes(before, given, copies.collect())
        after[:] = vars_, list(written), copies.advance
        return result, side, list(written.values())

    # `make_jaxpr` caches on the function's identity, and `pure` is always a new one.
    closed, shapes = jax.make_jaxpr(pure, return_shape=True)(
        [r.aval for r in variables], *avals
    )
    vars_, written, advance = after
    after.clear()
    result, side, _ = jax.tree.unflatten(jax.tree.structure(shapes), closed.out_avals)
    side = jax.tree.map(Var, side)
    call = assemble(scope, label, closed, variables, result, side, written)

    def made() -> None:
        lift.scatter(scope, vars_)
        if not scope.trial:
            advance()

    return call, made


def assemble(
    scope: TraceScope,
    label: Label,
    closed: Any,
    variables: list[Var],
    result: Tree,
    side: Tree,
    written: list[Var],
) -> TracedFunction:
    """The call of a traced function, its constants hoisted."""
    jaxpr, constants = _private.without_constants(closed)
    if any(isinstance(x, jax.Ref) for x in constants):
        raise TypeError(
            f"{label}: it uses a `jax.Ref`, which a replay would read or write a second "
            "time. Close over `ref[...]` instead, and return updates with `has_aux=True`."
        )
    scope.jaxprs.append(jaxpr)
    used = analysis.used(jaxpr)
    count = len(constants) + len(variables)
    places = [i for i, is_used in enumerate(used) if is_used or i >= count]
    given = [*constants, *variables]
    return TracedFunction(
        _private.rewired(jaxpr, places),
        [
            scope.hoist(given[i]) if i < len(constants) else given[i]
            for i in places
            if i < count
        ],
        result,
        side,
        [*vars_in(side), *written],
    )


def _changes(vars_: Tree, given: Tree, now: Tree) -> tuple[Tree, Env]:
    """`now` as vars, which are new where it is not what was `given`, and their values."""
    kept = {
        path: (var, x)
        for (path, var), x in zip(
            jax.tree.leaves_with_path(vars_), jax.tree.leaves(given), strict=True
        )
    }
    written: Env = {}

    def name(path: Any, x: Any) -> Any:
        if path in kept and kept[path][1] is x:
            return kept[path][0]
        if not is_array(x):
            return x
        written[var := Var(jax.typeof(x))] = x
        return var

    return jax.tree.map_with_path(name, now), written

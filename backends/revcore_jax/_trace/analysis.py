"""Questions about a jaxpr: what it holds, what it needs and what it costs."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from revcore._base.types import Array, Function

from .. import _private


def value_of(atom: Any, values: dict[Any, Array]) -> Array:
    return atom.val if _private.is_literal(atom) else values[atom]


def called(equation: Any) -> list[Any]:
    """The jaxprs that an equation holds."""
    return _private.jaxprs_in(equation.params)


def inlinable(equation: Any) -> tuple[Any, list[Array]] | None:
    """The code and constants of a call of `jit` that does no more than call them."""
    if equation.primitive.name != "jit":
        return None
    shardings = *equation.params["in_shardings"], *equation.params["out_shardings"]
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return None
    return _private.without_constants(equation.params["jaxpr"])


def has(equation: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether such an equation is inside it."""
    return any(is_wanted(e) for inner in called(equation) for e in equations(inner))


def with_inner(equation: Any, run: Function, operands: list[Array]) -> Any:
    """A call, a `scan` or a `cond`, with `run` in place of `evaluate` for the code inside.

    That gives its results and a tree on the side, and so does this, with the sum of a
    scan's trees. Any other equation gives `None`.
    """
    name, params = equation.primitive.name, equation.params
    if inner := inlinable(equation):
        return run(*inner, operands)
    if name == "remat2":
        code = partial(run, params["jaxpr"], [])
        return jax.checkpoint(code, policy=params["policy"])(operands)
    if name == "cond" and not params.get("branches_platforms"):
        branches = [
            partial(run, *_private.without_constants(b)) for b in params["branches"]
        ]
        return jax.lax.switch(operands[0], branches, operands[1:])
    if name != "scan":
        return None
    shared, count = _private.scan_sizes(equation)

    def step(carry: list[Array], x: list[Array]) -> Any:
        given = [*operands[:shared], *carry, *x]
        results, side = run(*_private.without_constants(params["jaxpr"]), given)
        return results[:count], (results[count:], side)

    first, xs = operands[shared:][:count], operands[shared + count :]
    how = params["length"], params["reverse"], params["unroll"]
    last, (ys, sides) = jax.lax.scan(step, first, xs, *how)
    return [*last, *ys], jax.tree.map(lambda x: x.sum(0), sides)


def dependencies(jaxpr: Any) -> list[set[int]]:
    """For each output, the positions that it depends on: constants, then arguments."""
    sources = {v: {i} for i, v in enumerate(_private.parameters(jaxpr))}

    def of(atoms: Sequence[Any]) -> set[int]:
        return set().union(*(sources[v] for v in _private.variables(atoms)))

    for equation in jaxpr.eqns:
        sources.update(dict.fromkeys(equation.outvars, of(equation.invars)))
    return [of([v]) for v in jaxpr.outvars]


def used(jaxpr: Any) -> list[bool]:
    """Whether anything reads each constant, and then each argument."""
    atoms = [v for equation in jaxpr.eqns for v in equation.invars] + list(
        jaxpr.outvars
    )
    read = set(map(id, atoms))
    return [id(v) in read for v in _private.parameters(jaxpr)]


def equations(jaxpr: Any) -> Iterator[Any]:
    """All that it has, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in called(equation):
            yield from equations(inner)


def with_tangents(closed: Any, moving: Sequence[bool]) -> list[bool]:
    """Which results have a tangent, if these arguments do. It follows a scan's carry."""
    found = [False] * len(closed.out_avals)
    probe = jax.custom_jvp(lambda results: results)

    def note(primals: Any, tangents: Any) -> Any:
        found[:] = [type(t) is not SymbolicZero for t in tangents[0]]
        return primals[0], tangents[0]

    def pushed(arguments: list[Array]) -> None:
        def run(own: dict[int, Array]) -> Any:
            given = [own.get(i, x) for i, x in enumerate(arguments)]
            return probe(_private.evaluate(*_private.without_constants(closed), given))

        at = {i: x for i, x in enumerate(arguments) if moving[i]}
        jax.jvp(run, (at,), (at,))

    probe.defjvp(note, symbolic_zeros=True)
    jax.make_jaxpr(pushed)(closed.in_avals)
    return found


def needed_by_backward(closed: Any) -> list[bool]:
    """Which arguments' values its pullback needs. All of them, if it has none."""

    def pulled(arguments: list[Array], cotangents: list[Array]) -> Any:
        run = partial(_private.evaluate, *_private.without_constants(closed))
        return jax.vjp(run, arguments)[1](cotangents)

    types = [_private.cotangent_type(aval) for aval in closed.out_avals]
    try:
        traced = jax.make_jaxpr(pulled)(closed.in_avals, types)
    except (ValueError, TypeError, NotImplementedError):
        return [True] * len(closed.in_avals)
    found = _private.needed(traced, [True] * len(traced.out_avals))
    return found[len(traced.consts) :][: len(closed.in_avals)]


def new_results(closed: Any, *, skip: int, given: int) -> list[Any]:
    """The types of the results from `skip` on, each once, less the `given` arguments."""
    jaxpr = closed.jaxpr
    old = {*jaxpr.constvars, *jaxpr.invars[:given]}
    return [
        v.aval
        for v in dict.fromkeys(_private.variables(jaxpr.outvars[skip:]))
        if v not in old
    ]


def effort(code: Sequence[Any], element_cost: int) -> tuple[float, int]:
    """About how many operations some equations take, and their largest array's bytes."""
    cost, largest = 0.0, 0
    pending = [(code, 1)]
    while pending:
        code, times = pending.pop()
        for equation in code:
            if inner := called(equation):
                pending += [
                    (one.eqns, times * equation.params.get("length", 1))
                    for one in inner
                ]
                continue
            for v in equation.outvars:
                if size := getattr(v.aval, "size", 0):
                    cost += times * size * (element_cost + 2 * _terms(equation))
                    largest = max(largest, size * v.aval.dtype.itemsize)
    return cost, largest


def _terms(equation: Any) -> int:
    """How many products are summed into each element of an equation's result."""
    if equation.primitive.name == "dot_general":
        (axes, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
    if equation.primitive.name == "conv_general_dilated":
        kernel, (outputs, *_) = (
            equation.invars[1].aval,
            equation.params["dimension_numbers"].rhs_spec,
        )
        return int(kernel.size // kernel.shape[outputs])
    return 0

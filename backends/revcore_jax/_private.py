"""Every use of JAX's and Flax's internals. `tests/jax/test_private.py` pins each."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from revcore._base.types import Array


def current_trace() -> Any:
    """An opaque token for the innermost transformation."""
    return core.get_opaque_trace_state(convention="flax")


def is_traced(x: Array) -> bool:
    return isinstance(x, jax.core.Tracer)


def without_constants(closed: Any) -> tuple[Any, list[Array]]:
    """What `make_jaxpr` gave, as code that holds no array, and those arrays."""
    # From JAX 0.11 on a jaxpr holds its constants, so they become its first arguments.
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=[], invars=parameters(jaxpr)), list(closed.consts)


def evaluate(jaxpr: Any, constants: Sequence[Array], arguments: Sequence[Array]) -> Any:
    """Run the code from `without_constants`. An unused argument may be `None`."""
    return jax.core.eval_jaxpr(jaxpr, [], *constants, *arguments)


def parameters(jaxpr: Any) -> list[Any]:
    """The variables of a jaxpr's constants, and then of its arguments."""
    return [*jaxpr.constvars, *jaxpr.invars]


def value_of(atom: Any, values: dict[Any, Array]) -> Array:
    return atom.val if isinstance(atom, core.Literal) else values[atom]


def called(equation: Any) -> list[Any]:
    """The jaxprs that an equation holds."""
    return list(core.jaxprs_in_params(equation.params))


def inlinable(equation: Any) -> tuple[Any, list[Array]] | None:
    """The code and constants of a call of `jit` that does no more than call them."""
    if equation.primitive.name != "jit":
        return None
    shardings = *equation.params["in_shardings"], *equation.params["out_shardings"]
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return None
    return without_constants(equation.params["jaxpr"])


def cut(jaxpr: Any, groups: Sequence[Sequence[Any]]) -> list[Any]:
    """A jaxpr for each group of `jaxpr`'s equations, which gives what later ones read."""
    parts, wanted = [], set(_variables(jaxpr.outvars))
    for group in reversed(groups):
        made = dict.fromkeys(v for equation in group for v in equation.outvars)
        read = dict.fromkeys(
            v for e in group for v in _variables(e.invars) if v not in made
        )
        outputs = [v for v in made if v in wanted]
        effects = frozenset().union(*(equation.effects for equation in group))
        debug = jaxpr.debug_info.with_unknown_names()
        parts.append(core.Jaxpr([], list(read), outputs, list(group), effects, debug))
        wanted.update(read)
    return parts[::-1]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def dependencies(jaxpr: Any) -> list[set[int]]:
    """For each output, the positions that it depends on: constants, then arguments."""
    sources = {v: {i} for i, v in enumerate(parameters(jaxpr))}

    def of(atoms: Sequence[Any]) -> set[int]:
        return set().union(*(sources[v] for v in _variables(atoms)))

    for equation in jaxpr.eqns:
        sources.update(dict.fromkeys(equation.outvars, of(equation.invars)))
    return [of([v]) for v in jaxpr.outvars]


def used(jaxpr: Any) -> list[bool]:
    """Whether anything reads each constant, and then each argument."""
    atoms = [v for equation in jaxpr.eqns for v in equation.invars] + list(
        jaxpr.outvars
    )
    read = set(map(id, atoms))
    return [id(v) in read for v in parameters(jaxpr)]


def does_io(jaxpr: Any) -> bool:
    """Whether it has an `io_callback`. JAX exports no name for that effect."""
    return any(type(effect).__name__.endswith("IOEffect") for effect in jaxpr.effects)


def new_results(closed: Any, *, skip: int, given: int) -> list[Any]:
    """The types of the results from `skip` on, each once, less the `given` arguments."""
    jaxpr = closed.jaxpr
    old = {*jaxpr.constvars, *jaxpr.invars[:given]}
    return [
        v.aval for v in dict.fromkeys(_variables(jaxpr.outvars[skip:])) if v not in old
    ]


def effort(closed: Any, element_cost: int) -> tuple[float, int]:
    """About how many operations it takes, and the bytes of its largest array."""
    cost, largest = 0.0, 0
    pending = [(closed.jaxpr, 1)]
    while pending:
        jaxpr, times = pending.pop()
        for equation in jaxpr.eqns:
            if inner := called(equation):
                pending += [
                    (one, times * equation.params.get("length", 1)) for one in inner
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


def under_named_axes() -> bool:
    """Whether this is inside `shard_map`, or a `vmap` with an `axis_name`."""
    return bool(core.unsafe_get_axis_names_DO_NOT_USE())


def zeros(aval: Any) -> Array:
    """Zeros of a type, with its sharding and the mesh axes that it varies over."""
    return ad.instantiate_zeros(ad.Zero(aval))


def varying_axes(x: Array) -> frozenset[Any]:
    """The mesh axes over which `x` differs, inside `shard_map`."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def cotangent_type(aval: Any) -> Any:
    return aval.to_ct_aval()


def sliced(aval: Any) -> Any:
    """The type of one slice along the first axis."""
    return core.mapped_aval(aval.shape[0], 0, aval)


def stacked(length: int, aval: Any) -> Any:
    """The type of `length` such arrays along a new first axis."""
    return core.unmapped_aval(length, 0, aval)


def nnx_trace(variable: Any) -> Any:
    """The `current_trace` under which an NNX variable was made."""
    return variable._trace_state.jax_trace


def linen_variables(scope: Any) -> Any:
    """A Linen scope's own table of collections. `variables()` may give a copy."""
    return scope._variables


def linen_scope() -> Any:
    """The scope of the Linen module whose method is running, or `None`."""
    if (linen := sys.modules.get("flax.linen.module")) is None:
        return None
    return getattr(linen._context.module_stack[-1], "scope", None)


def standing_for(exact: Array, rounded: Array) -> Array:
    """`exact`, differentiated as `rounded`, whose own value XLA never computes.

    It is a primitive because a `custom_jvp` would not do: differentiating a scan inlines
    those, and the second derivative is then silently zero.
    https://github.com/jax-ml/jax/blob/jax-v0.10.2/jax/_src/interpreters/partial_eval.py#L280
    """
    return _STANDING_FOR.bind(exact, rounded)


def _batch(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    size = next(
        x.shape[axis]
        for x, axis in zip(operands, axes, strict=True)
        if axis is not None
    )
    return standing_for(
        *(
            batching.bdim_at_front(x, axis, size)
            for x, axis in zip(operands, axes, strict=True)
        )
    ), 0


_STANDING_FOR = core.Primitive("standing_for")
_STANDING_FOR.def_impl(lambda exact, rounded: exact)
_STANDING_FOR.def_abstract_eval(lambda exact, rounded: exact)
mlir.register_lowering(_STANDING_FOR, lambda context, exact, rounded: [exact])
ad.primitive_jvps[_STANDING_FOR] = lambda primals, tangents: (
    standing_for(*primals),
    tangents[1],
)
batching.primitive_batchers[_STANDING_FOR] = _batch

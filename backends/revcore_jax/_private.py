"""Every use of JAX's and Flax's internals. `tests/jax/test_private.py` pins each."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from revcore._base.types import Array, Function, Tree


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
    """Run the code from `without_constants`."""
    return jax.core.eval_jaxpr(jaxpr, [], *constants, *arguments)


def rewired(
    jaxpr: Any, arguments: Sequence[int], results: Sequence[int] | None = None
) -> Any:
    """The code from `without_constants`, with only these arguments and results."""
    return jaxpr.replace(
        invars=[jaxpr.invars[i] for i in arguments],
        outvars=jaxpr.outvars
        if results is None
        else [jaxpr.outvars[i] for i in results],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )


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
        branches = [partial(run, *without_constants(b)) for b in params["branches"]]
        return jax.lax.switch(operands[0], branches, operands[1:])
    if name != "scan":
        return None
    shared, count = params["num_consts"], params["num_carry"]

    def step(carry: list[Array], x: list[Array]) -> Any:
        given = [*operands[:shared], *carry, *x]
        results, side = run(*without_constants(params["jaxpr"]), given)
        return results[:count], (results[count:], side)

    first, xs = operands[shared:][:count], operands[shared + count :]
    how = params["length"], params["reverse"], params["unroll"]
    last, (ys, sides) = jax.lax.scan(step, first, xs, *how)
    return [*last, *ys], jax.tree.map(lambda x: x.sum(0), sides)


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
            return probe(evaluate(*without_constants(closed), given))

        at = {i: x for i, x in enumerate(arguments) if moving[i]}
        jax.jvp(run, (at,), (at,))

    probe.defjvp(note, symbolic_zeros=True)
    jax.make_jaxpr(pushed)(closed.in_avals)
    return found


def needed(closed: Any, wanted: Sequence[bool]) -> list[bool]:
    """Which arguments these results need. It follows a scan's carry."""
    return list(partial_eval.dce_jaxpr_consts(closed.jaxpr, list(wanted))[2])


def needed_by_backward(closed: Any) -> list[bool]:
    """Which arguments' values its pullback needs. All of them, if it has none."""

    def pulled(arguments: list[Array], cotangents: list[Array]) -> Any:
        run = partial(evaluate, *without_constants(closed))
        return jax.vjp(run, arguments)[1](cotangents)

    types = [cotangent_type(aval) for aval in closed.out_avals]
    try:
        traced = jax.make_jaxpr(pulled)(closed.in_avals, types)
    except (ValueError, TypeError, NotImplementedError):
        return [True] * len(closed.in_avals)
    return needed(traced, [True] * len(traced.out_avals))[len(traced.consts) :]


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
    """Zeros of a type, with its sharding, its memory and its varying mesh axes."""
    x = ad.instantiate_zeros(ad.Zero(aval))
    is_elsewhere = getattr(aval, "memory_space", None) is jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Host) if is_elsewhere else x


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


def derived(
    outputs: list[Array], operands: list[Array], tangents: Function
) -> list[Array]:
    """`outputs`, whose derivative is `tangents(outputs, operands, own, of_operands)`.

    The last two hold the tangents that are not zero, by position: `own` those that the
    outputs had. It is a primitive for the same reason as `standing_for`.
    """
    return list(_DERIVED.bind(*outputs, *operands, count=len(outputs), rule=tangents))


def _derived_jvp(arrays: Any, tangents: Any, *, count: int, rule: Function) -> Any:
    operands = list(arrays[count:])
    outputs = derived(list(arrays[:count]), operands, rule)
    own, of_operands = (
        {i: t for i, t in enumerate(some) if type(t) is not ad.Zero}
        for some in (tangents[:count], tangents[count:])
    )
    found = rule(outputs, operands, own, of_operands)
    return outputs, [
        found[i] if i in found else ad.Zero(jax.typeof(y).to_tangent_aval())
        for i, y in enumerate(outputs)
    ]


def _batch_derived(
    axis: Any, arrays: Any, axes: Any, *, count: int, rule: Function
) -> Any:
    if all(at is None for at in axes):
        return derived(list(arrays[:count]), list(arrays[count:]), rule), [None] * count
    along = list(axes[count:])
    outputs = [
        batching.bdim_at_front(y, at, axis.size, axis.explicit_mesh_axis)
        for y, at in zip(arrays[:count], axes, strict=False)
    ]

    def batched(*parts: Any) -> Any:
        return _mapped(axis)(rule, (0, along, 0, {i: along[i] for i in parts[3]}))(
            *parts
        )

    return derived(outputs, list(arrays[count:]), batched), [0] * count


def _mapped(axis: Any) -> Function:
    """`vmap`, over the axis that a batching rule is given."""
    return partial(
        jax.vmap,
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )


def _first(*arrays: Any, count: int, rule: Function) -> list[Any]:
    return list(arrays[:count])


_DERIVED = core.Primitive("derived")
_DERIVED.multiple_results = True
_DERIVED.def_impl(_first)
_DERIVED.def_abstract_eval(_first)
mlir.register_lowering(_DERIVED, lambda context, *arrays, **how: _first(*arrays, **how))
ad.primitive_jvps[_DERIVED] = _derived_jvp
batching.fancy_primitive_batchers[_DERIVED] = _batch_derived


def never(*arrays: Array) -> Array:
    """False, which `vmap` batches if it batches any of `arrays`. It depends on none."""
    return _NEVER.bind(*arrays)


def _batch_never(axis: Any, arrays: Any, axes: Any) -> tuple[Array, int | None]:
    flag = never(*arrays)
    if all(at is None for at in axes):
        return flag, None
    return batching.bdim_at_front(flag, None, axis.size, axis.explicit_mesh_axis), 0


def _split_never(trace: Any, *arrays: Any) -> Array:
    known = [
        x.pval.get_known() for x in map(trace.to_jaxpr_tracer, arrays) if x.is_known()
    ]
    with core.set_current_trace(trace.parent_trace):
        return never(*known)


_FLAG = jax.core.ShapedArray((), np.dtype(bool))
_NEVER = core.Primitive("never")
_NEVER.def_impl(lambda *_: jax.numpy.zeros((), bool))
_NEVER.def_abstract_eval(lambda *_: jax.typeof(np.False_))
mlir.register_lowering(_NEVER, lambda context, *_: [mlir.ir_constant(np.False_)])
ad.primitive_jvps[_NEVER] = lambda arrays, _: (
    never(*arrays),
    ad.Zero(_FLAG.to_tangent_aval()),
)
batching.fancy_primitive_batchers[_NEVER] = _batch_never
partial_eval.custom_partial_eval_rules[_NEVER] = _split_never


def batched_as(fn: Function, inputs: list[Array], outputs: list[Array]) -> list[Array]:
    """`outputs`, each batched by `vmap` only if it would be in `fn(inputs)`."""
    types = tuple(map(jax.typeof, inputs))
    return list(
        _BATCHED_AS.bind(*outputs, *inputs, count=len(outputs), rule=(fn, types))
    )


def _batch_as(axis: Any, arrays: Any, axes: Any, *, count: int, rule: Any) -> Any:
    (fn, types), outputs, along = rule, list(arrays[:count]), list(axes[:count])
    flags = [at is not None for at in axes[count:]]
    if axis.size and axis.explicit_mesh_axis is None and any(flags) and not all(flags):
        for i, is_batched in enumerate(_batched_results(fn, types, flags, axis)):
            if along[i] is not None and not is_batched:
                outputs[i] = jax.lax.index_in_dim(
                    outputs[i], 0, along[i], keepdims=False
                )
                along[i] = None
    return _BATCHED_AS.bind(*outputs, *arrays[count:], count=count, rule=rule), along


def _batched_results(
    fn: Function, types: Any, flags: list[bool], axis: Any
) -> list[bool]:
    found: list[bool] = []
    probe = jax.custom_batching.custom_vmap(lambda results, _: results)

    @probe.def_vmap
    def _(size: int, batched: Any, results: Any, anchor: Any) -> Any:
        found[:] = batched[0]
        return results, batched[0]

    def probed(inputs: list[Array]) -> Any:
        return probe(fn(inputs), inputs[flags.index(True)])

    given = [
        stacked(axis.size, t) if f else t for t, f in zip(types, flags, strict=True)
    ]
    jax.make_jaxpr(_mapped(axis)(probed, ([0 if f else None for f in flags],)))(given)
    return found


_BATCHED_AS = core.Primitive("batched_as")
_BATCHED_AS.multiple_results = True
_BATCHED_AS.def_impl(_first)
_BATCHED_AS.def_abstract_eval(_first)
mlir.register_lowering(
    _BATCHED_AS, lambda context, *arrays, **how: _first(*arrays, **how)
)
ad.primitive_jvps[_BATCHED_AS] = lambda arrays, tangents, **how: (
    _first(*arrays, **how),
    _first(*tangents, **how),
)
batching.fancy_primitive_batchers[_BATCHED_AS] = _batch_as
partial_eval.custom_partial_eval_rules[_BATCHED_AS] = lambda _, *arrays, **how: _first(
    *arrays, **how
)


def quietly(act: Callable[..., object], *arrays: Array) -> Array:
    """Call back with `act(*arrays)`, unknown to JAX, and give a receipt for `tied`.

    JAX dispatches a program that has effects from Python, which is several times slower.
    """
    return _QUIETLY.bind(*arrays, act=act)


def _act(*arrays: Array, act: Callable[..., object]) -> Array:
    act(*arrays)
    return jax.numpy.zeros((), bool)


_QUIETLY = core.Primitive("quietly")
_QUIETLY.def_impl(_act)
_QUIETLY.def_abstract_eval(lambda *_, act: jax.core.ShapedArray((), np.dtype(bool)))
mlir.register_lowering(
    _QUIETLY, mlir.lower_fun(_act, multiple_results=False), cacheable=False
)


def tied(x: Array, receipt: Array) -> Array:
    """`x`. While it is used, JAX does not drop what made the receipt as dead code."""
    return _TIED.bind(x, receipt)


_TIED = core.Primitive("tied")
_TIED.def_impl(lambda x, receipt: x)
_TIED.def_abstract_eval(lambda x, receipt: x)
mlir.register_lowering(_TIED, lambda context, x, receipt: [x])
ad.primitive_jvps[_TIED] = lambda primals, tangents: (
    tied(*primals),
    tied(tangents[0], primals[1]),
)
ad.primitive_transposes[_TIED] = lambda g, x, receipt: (
    g if type(g) is ad.Zero else tied(g, receipt),
    None,
)
batching.primitive_batchers[_TIED] = lambda operands, axes: (tied(*operands), axes[0])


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
        splits = (
            known and type(trace).__name__ == "JaxprTrace"
        )  # Which is not exported.
        with core.set_current_trace(trace.parent_trace if splits else trace):
            return fn(*primals)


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
    mapped = _mapped(axis)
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


_LINEAR = core.Primitive("linear_map")
_LINEAR.multiple_results = True
_LINEAR.def_impl(_push)
_LINEAR.def_abstract_eval(lambda *_, how: how.avals)
mlir.register_lowering(_LINEAR, mlir.lower_fun(_push, multiple_results=True))
ad.primitive_jvps[_LINEAR] = _push_jvp
ad.primitive_transposes[_LINEAR] = _transpose
batching.fancy_primitive_batchers[_LINEAR] = _batch_linear
partial_eval.custom_partial_eval_rules[_LINEAR] = _drop_primals

"""Primitives that compute nothing, and only change what a transformation does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from revcore._base.types import Array, Function

from .tracing import stacked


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
        return over_axis(axis)(rule, (0, along, 0, {i: along[i] for i in parts[3]}))(
            *parts
        )

    return derived(outputs, list(arrays[count:]), batched), [0] * count


def over_axis(axis: Any) -> Function:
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
    jax.make_jaxpr(over_axis(axis)(probed, ([0 if f else None for f in flags],)))(given)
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

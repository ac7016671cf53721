"""Primitives that compute nothing, and only change what a transformation does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from revcore._base.types import Array, Function

from .define import define
from .names import (
    ad,
    batching,
    core,
    jax_core,
    mlir,
)
from .tracing import stacked


def standing_for(exact: Array, rounded: Array) -> Array:
    """`exact`, differentiated as `rounded`, whose own value XLA never computes.

    It is a primitive because a `custom_jvp` would not do: differentiating a scan inlines
    those, and the second derivative is then silently zero.
    https://github.com/jax-ml/jax/blob/jax-v0.10.2/jax/_src/interpreters/partial_eval.py#L280
    """
    return _STANDING_FOR.bind(exact, rounded)


def _batch_standing(axis: Any, arrays: Any, axes: Any) -> tuple[Array, int | None]:
    if all(at is None for at in axes):
        return standing_for(*arrays), None
    fronted = (
        batching.bdim_at_front(x, at, axis.size, axis.explicit_mesh_axis)
        for x, at in zip(arrays, axes, strict=True)
    )
    return standing_for(*fronted), 0


_STANDING_FOR = define(
    "standing_for",
    lambda exact, rounded: exact,
    lambda exact, rounded: exact,
    lowering=lambda context, exact, rounded: [exact],
    jvp=lambda primals, tangents: (standing_for(*primals), tangents[1]),
    batch=_batch_standing,
)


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


_DERIVED = define(
    "derived",
    _first,
    _first,
    lowering=lambda context, *arrays, **how: _first(*arrays, **how),
    multiple_results=True,
    jvp=_derived_jvp,
    batch=_batch_derived,
)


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


def _flag_type() -> Any:
    return jax.typeof(np.False_)


_NEVER = define(
    "never",
    lambda *_: jax.numpy.zeros((), bool),
    lambda *_: _flag_type(),
    lowering=lambda context, *_: [mlir.ir_constant(np.False_)],
    jvp=lambda arrays, _: (never(*arrays), ad.Zero(_flag_type().to_tangent_aval())),
    batch=_batch_never,
    split=_split_never,
)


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


_BATCHED_AS = define(
    "batched_as",
    _first,
    _first,
    lowering=lambda context, *arrays, **how: _first(*arrays, **how),
    multiple_results=True,
    jvp=lambda arrays, tangents, **how: (
        _first(*arrays, **how),
        _first(*tangents, **how),
    ),
    batch=_batch_as,
    split=lambda _, *arrays, **how: _first(*arrays, **how),
)


def constant_with(x: Array, twin: Array) -> Array:
    """`x`, which `jax.linear_transpose` takes for a constant if its equal `twin` is one.

    From JAX 0.12 on, no result of a `custom_jvp` is a constant unless all are.
    """
    return _CONSTANT_WITH.bind(x, twin)


def _batch_with(axis: Any, arrays: Any, axes: Any) -> tuple[Array, int | None]:
    return constant_with(*arrays) if axes[0] == axes[1] else arrays[0], axes[0]


_CONSTANT_WITH = define(
    "constant_with",
    lambda x, twin: x,
    lambda x, twin: x,
    lowering=lambda context, x, twin: [x],
    jvp=lambda primals, tangents: (primals[0], tangents[0]),
    batch=_batch_with,
    split=lambda trace, x, twin: twin if trace.to_jaxpr_tracer(twin).is_known() else x,
)


def quietly(act: Callable[..., object], *arrays: Array) -> Array:
    """Call back with `act(*arrays)`, unknown to JAX, and give a receipt for `tied`.

    JAX dispatches a program that has effects from Python, which is several times slower.
    """
    return _QUIETLY.bind(*arrays, act=act)


def _act(*arrays: Array, act: Callable[..., object]) -> Array:
    act(*arrays)
    return jax.numpy.zeros((), bool)


_QUIETLY = define(
    "quietly",
    _act,
    lambda *_, act: jax_core.ShapedArray((), np.dtype(bool)),
    cacheable=False,
)


def tied(x: Array, receipt: Array) -> Array:
    """`x`. While it is used, JAX does not drop what made the receipt as dead code."""
    return _TIED.bind(x, receipt)


_TIED = define(
    "tied",
    lambda x, receipt: x,
    lambda x, receipt: x,
    lowering=lambda context, x, receipt: [x],
    jvp=lambda primals, tangents: (tied(*primals), tied(tangents[0], primals[1])),
    transpose=lambda g, x, receipt: (
        g if type(g) is ad.Zero else tied(g, receipt),
        None,
    ),
    batch=lambda axis, operands, axes: (tied(*operands), axes[0]),
)

"""The array mechanics that the core's formulas need."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as xp
import jax.scipy.linalg
import numpy as np
from jax import Array

from revcore._base.backend import Number, Opened
from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._numerics import grid
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.grid import Accumulator, Grid, Planes, read

from . import _private

name = "jax"
array_type: Any = Array

jax.tree_util.register_dataclass(
    Accumulator,
    ["planes", "view"],
    ["grid", "dtype"],
    drop_fields=["owned", "spills"],
)
jax.tree_util.register_pytree_node(
    Streams,
    lambda state: (tuple(state), state.structure),
    lambda structure, streams: Streams.of(streams, structure),
)
jax.tree_util.register_dataclass(DeferredCheck, ["violation"], ["report"])

detach = jax.lax.stop_gradient
complex = jax.lax.complex
key_data = jax.random.key_data
norm = xp.linalg.vector_norm
update_stream = grid.update_stream  # XLA fuses it.


def flatten(tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_opaque_iterable)
    return leaves, functools.partial(jax.tree.unflatten, structure)


def _is_opaque_iterable(node: object) -> bool:
    """A residual may be a set or a generator. JAX complains unless told it is a leaf."""
    return isinstance(node, Iterable) and not jax.tree_util.is_tree_node(type(node))


def open_node(node: Tree) -> Opened | None:
    pairs, structure = jax.tree.flatten_with_path(
        node, lambda x: x is not node or _is_opaque_iterable(x)
    )
    if pairs and not pairs[0][0]:
        return None
    keys = [_name_of(key) for (key,), _ in pairs]
    return Opened(
        keys, [child for _, child in pairs], _Unflatten(type(node), structure)
    )


def _name_of(key: Any) -> Any:
    """A pytree's key may be one of JAX's own classes, or any other hashable."""
    names = (name for name in ("key", "name", "idx") if hasattr(key, name))
    return next((getattr(key, name) for name in names), key)


@dataclass(frozen=True)
class _Unflatten:
    """Unlike a bound method, it is equal to another for an equal structure."""

    kind: type  # JAX takes two dataclasses with as many fields for equal.
    structure: Any

    def __call__(self, children: list[Any]) -> Tree:
        return self.structure.unflatten(children)


def attach(decode: Function, planes: Sequence[Array], terms: Sequence[Array]) -> Array:
    view = decode(detach(tuple(planes)))
    rounded = sum(terms[1:], terms[0]).astype(view.dtype)
    return cast(Array, _private.standing_for(view, rounded))


@functools.cache
def fuse(formula: Function) -> Function:
    return jax.jit(formula, static_argnums=0)


def bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def is_sharded(x: Array, axis: int) -> bool:
    return mesh_axes(x, axis) is not None


def ulp(x: Array) -> Array:
    info = xp.finfo(x.dtype)
    power = jax.lax.bitcast_convert_type(bits(x) >> info.nmant << info.nmant, x.dtype)
    return power * info.eps


def most_shards() -> int:
    return jax.device_count()


def projector(
    shape: tuple[int, ...], axis: int, dtype: Any, device: Any, probes: Function
) -> Function:
    def make(shape: tuple[int, ...], side: int) -> Any:
        # A literal compiles and runs faster, but every device holds all of it.
        count = math.prod(shape)
        made = probes(np if count <= 2**16 else xp, count, side, dtype, None)
        return made.T.reshape(*shape, len(made))

    @functools.cache
    def whole() -> Any:
        columns = make(shape[axis:], 1)
        rows = make(shape[:axis], 0) if axis else np.ones(columns.shape[-1:], dtype)
        products = rows.reshape(*shape[:axis], *[1] * (len(shape) - axis), -1) * columns
        return np.ascontiguousarray(np.moveaxis(products, -1, 0))

    def project(x: Array) -> Array:
        # On a small array each kernel costs more than its work, and this is only one.
        if 0 < x.size <= 2**14 and not any(jax.typeof(x).sharding.spec):
            return xp.tensordot(whole(), x, len(shape), precision="highest")
        products = xp.tensordot(x, make(shape[axis:], 1), len(shape) - axis)
        if not axis:
            return products
        return xp.sum(products * make(shape[:axis], 0), tuple(range(axis)))

    return project


def device_of(x: Array) -> None:
    """An array that is committed to no device follows those that it meets."""


def prefers_float64(x: Array) -> bool:
    # Tracing cannot know the device, and XLA fuses the split layout's passes into one.
    return False


def is_array(x: object) -> bool:
    return isinstance(x, Array | np.ndarray | np.generic)


def is_inexact(x: Any) -> bool:
    """Whether an array, a type or a Python scalar has derivatives."""
    return bool(xp.issubdtype(getattr(x, "dtype", type(x)), np.inexact))


def number(x: Any) -> Number:
    kinds: dict[Number, Any] = {
        "real": np.floating,
        "complex": np.complexfloating,
        "integer": np.integer,
        "bool": np.bool,
    }
    return next(
        (name for name, kind in kinds.items() if xp.issubdtype(x.dtype, kind)), "key"
    )


def views(state: Streams) -> Streams:
    """The differentiable part of `state`, with `None` for each stream that has none."""
    return state.map(lambda stream: read(stream) if is_inexact(stream) else None)


def with_views(state: Streams, new: Streams) -> Streams:
    """`state` with another differentiable part."""

    def swap(old: Any, view: Array | None) -> Any:
        if isinstance(old, Accumulator):
            return replace(old, view=view)
        return old if view is None else view

    return state.map(swap, new)


def reread(state: Streams) -> Streams:
    """Accumulators' views from their planes, so that XLA need not keep both."""
    return state.map(
        lambda s: (
            s.holding(s.planes, s.dtype, s.view) if isinstance(s, Accumulator) else s
        )
    )


def narrowed(state: Streams) -> Streams:
    """Accumulators as their views alone."""
    whole = widened(state)
    return whole.map(lambda s: replace(s, planes=()) if type(s) is Accumulator else s)


def planes_only(state: Streams) -> Streams:
    """Accumulators without their views, whose derivatives the planes then carry."""

    def strip(s: Any) -> Any:
        if type(s) is not Accumulator or s.view is None:
            return s
        planes = list(s.planes or s.grid.add((), s.view, 1))
        for i, part in (0, xp.real), (s.grid.depth, xp.imag):
            if i < len(planes):
                carrier = part(s.view).astype(planes[i].dtype)
                planes[i] = _private.standing_for(planes[i], carrier)
        return replace(s, planes=tuple(planes), view=None)

    return state.map(strip)


def widened(state: Streams) -> Streams:
    """Undo `planes_only`, or `narrowed` for streams that have just entered a segment."""

    def widen(s: Any) -> Any:
        if type(s) is not Accumulator:
            return s
        if s.view is not None:
            return replace(s, planes=s.planes or s.grid.add((), s.view, 1))
        parts = s.planes[:: s.grid.depth]
        return s.holding(s.planes, s.dtype, complex(*parts) if parts[1:] else parts[0])

    return state.map(widen)


def barrier(tree: Tree) -> Tree:
    """Keep XLA from moving or fusing work across this point."""
    leaves, rebuild = flatten(tree)
    # Under `shard_map`, a barrier would make all its operands vary if one does.
    groups: dict[Any, dict[int, Array]] = {}
    for i, x in enumerate(leaves):
        if x.dtype != jax.dtypes.float0:
            groups.setdefault(_private.varying_axes(x), {})[i] = x
    for group in groups.values():
        for i, x in jax.lax.optimization_barrier(group).items():
            leaves[i] = x
    return rebuild(leaves)


def batched_with(inputs: Tree, outputs: Tree) -> Tree:
    """`outputs`, each batched by `vmap` if any of `inputs` is. XLA folds this away.

    A batched `custom_vjp` hands an unbatched output's cotangent to every example, and
    then adds up what they return, which would count it many times.
    https://github.com/jax-ml/jax/blob/jax-v0.10.2/jax/_src/interpreters/batching.py#L301
    """
    never = _private.never(*jax.tree.leaves(inputs))
    return jax.tree.map(
        lambda x: xp.where(never, x, x) if is_inexact(x) else x, outputs
    )


def batched_as(fn: Function, inputs: tuple[Tree, ...], outputs: Tree) -> Any:
    """Undo `batched_with`, for the outputs that would not be batched in `fn(*inputs)`."""
    given, structure = jax.tree.flatten(inputs)
    if not any(map(_private.is_traced, given)):
        return outputs
    leaves, rebuilt = jax.tree.flatten(outputs)

    def flat(given: list[Array]) -> list[Array]:
        return jax.tree.leaves(fn(*structure.unflatten(given)))

    return rebuilt.unflatten(_private.batched_as(flat, given, leaves))


def anywhere(flags: Sequence[Array]) -> Array:
    """Whether any is true, in any example of a `vmap` and any shard of a `shard_map`."""
    flag = _in_any_example(functools.reduce(xp.logical_or, flags, xp.zeros((), bool)))
    if axes := tuple(_private.varying_axes(flag)):
        return cast(Array, jax.lax.pmax(flag.astype(xp.int32), axes) > 0)
    return cast(Array, flag)


@jax.custom_batching.custom_vmap
def _in_any_example(flag: Array) -> Array:
    return flag


@_in_any_example.def_vmap
def _over_examples(size: int, batched: Tree, flags: Array) -> tuple[Array, bool]:
    return _in_any_example(xp.any(flags)), False


def fenced(fn: Function, *args: Tree) -> Tree:
    """`fn(*args)`, fused with nothing that comes before or after it.

    XLA's CPU backend drops barriers before it fuses and schedules, so there it takes a
    conditional whose predicate only a barrier hides. On accelerators that would stall.
    See `OptimizationBarrierExpander` in XLA's `cpu_compiler.cc`, and
    https://github.com/openxla/xla/issues/20440
    """

    def conditionally() -> Tree:
        return jax.lax.cond(
            barrier(xp.bool(True)),
            lambda: fn(*args),
            lambda: jax.tree.map(lambda x: _private.zeros(jax.typeof(x)), fn(*args)),
        )

    return jax.lax.platform_dependent(
        cpu=conditionally, default=lambda: barrier(fn(*barrier(args)))
    )


@jax.jit
def fence(tree: Tree) -> Tree:
    """`tree`, all of it computed before anything that uses any of it."""
    return fenced(lambda tree: tree, tree)


def when(flag: Array, fn: Function, carry: Tree) -> Tree:
    """`fn(carry)` if `flag`, or else `carry`. A loop works in place; a `cond` copies."""
    if not _private.is_traced(flag):
        return fn(carry) if flag else carry
    return jax.lax.while_loop(
        lambda pair: pair[0], lambda pair: (xp.bool(False), fn(pair[1])), (flag, carry)
    )[1]


def materialize(stream: Accumulator | Array) -> Array:
    """A stream as an array of its own, made the same way wherever it is read.

    If decoding were fused into a branch's first reduction in one pass but not in the
    other, the sum would be taken in another order.
    """
    if not isinstance(stream, Accumulator):
        return cast(Array, barrier(stream))
    decode = functools.partial(_fenced_decode, stream.grid, stream.dtype)
    return attach(decode, stream.planes, [read(stream)])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fenced_decode(layout: Grid, dtype: Any, planes: Planes) -> Any:
    return fenced(functools.partial(layout.decode, dtype), planes)


def known(x: Array) -> Any:
    return None if _private.is_traced(x) else x.tolist()


matmul = functools.partial(xp.matmul, precision=jax.lax.Precision.HIGHEST)


def invert_triangle(matrix: Array, *, upper: bool) -> Array:
    identity = xp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(matrix, identity, lower=not upper)


lu = jax.scipy.linalg.lu


key_for = jax.random.fold_in


def dense(cotangent: Any) -> Array:
    """An array for a cotangent that may be a symbolic zero."""
    if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
        return cast(Array, _private.zeros(cotangent.aval))
    return xp.asarray(cotangent)


def adjoint(x: Array) -> Array:
    """Between JAX's complex cotangents and a rule's, which are their conjugates."""
    return xp.conj(x) if xp.iscomplexobj(x) else x


def varying_alike(arrays: list[Array]) -> list[Array]:
    """Each array, marked as varying over every `shard_map` axis that any of them does."""
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*axes)
    return [
        jax.lax.pcast(x, tuple(union - own), to="varying") if union - own else x
        for x, own in zip(arrays, axes, strict=True)
    ]


def mesh_axes(x: Array, axis: int) -> Any:
    """Those of an explicit mesh over which an axis of `x` is sharded, or `None`."""
    return jax.typeof(x).sharding.spec[axis]


def sharded_over(axes: Any, x: Array, axis: int) -> Array:
    """`x`, with one axis sharded over these `mesh_axes` if they divide it, or over none."""
    sharding = jax.typeof(x).sharding
    names = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
    spec = list(sharding.spec)
    divides = (
        x.shape[axis] % math.prod(sharding.mesh.shape[name] for name in names) == 0
    )
    spec[axis] = (
        axes
        if divides and axes not in spec[: axis % x.ndim] + spec[axis % x.ndim + 1 :]
        else None
    )
    if spec == list(sharding.spec):
        return x
    return cast(Array, jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec))))

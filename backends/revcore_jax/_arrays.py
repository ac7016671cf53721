"""The array mechanics that the core's formulas need."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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
from revcore._numerics.grid import Accumulator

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


def is_on_mesh(x: Array) -> bool:
    """Whether XLA may spread it over devices, as far as its type tells."""
    mesh = jax.typeof(x).sharding.mesh
    return len(mesh.manual_axes) < len(mesh.axis_names)


def sizes(reals: Array) -> Array:
    return xp.where(xp.isfinite(reals), xp.abs(reals), 0)


def reduced(summed: Sequence[Array], maxed: Sequence[Array] = ()) -> list[Array]:
    """The sums of some arrays of 32-bit integers and the maxima of others, in one loop.

    XLA's CPU backend writes out the operand of a reduction that has only one, and does
    not vectorise one that has several floats. Across devices, XLA gathers the partial
    results of such a loop, so there each array has its own.
    """
    if is_on_mesh(summed[0]):
        sums = [xp.sum(x, dtype=xp.int32) for x in summed]
        return sums + [xp.max(x, initial=0) for x in maxed]
    operations = [jax.lax.add] * len(summed) + [jax.lax.max] * len(maxed)

    def combined(these: list[Array], those: list[Array]) -> list[Array]:
        return [f(a, b) for f, a, b in zip(operations, these, those, strict=True)]

    zeros, axes = [np.int32(0)] * len(operations), range(summed[0].ndim)
    return list(jax.lax.reduce([*summed, *maxed], zeros, combined, tuple(axes)))


def count(mask: Array) -> Array:
    ones = xp.asarray(mask, xp.int32)
    total, largest = reduced([ones], [ones])
    return total * largest  # XLA would drop a second result that nothing reads.


def is_sharded(x: Array, axis: int) -> bool:
    return jax.typeof(x).sharding.spec[axis] is not None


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

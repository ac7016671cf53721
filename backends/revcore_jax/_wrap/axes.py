"""How each primitive's operands must be cut, if its result is to be made in tiles.

A primitive with no rule here is never tiled.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, final

import jax.numpy as jnp
from jax import lax

from revcore._base.types import Array, Function

from .. import _private
from .._trace.graph import Op, Value
from .._trace.primitives import ELEMENTWISE


class Axis(NamedTuple):
    """A factor of a dimension, which is seen as `outer` by `total` by `inner` elements.

    The rows of a loop are some of those `total`, from `offset` on.
    """

    dim: int
    total: int
    outer: int = 1
    inner: int = 1
    offset: int = 0

    def at(self, dim: int) -> "Axis":
        return self._replace(dim=dim)


@final
@dataclass(frozen=True)
class Tile:
    """Every `count`-th of `length` rows, from `index` on.

    So each tile has rows from every shard of a sharded axis. Where the rows run out, the
    last one is repeated.
    """

    length: int
    count: int
    size: int
    index: Any = 0

    @property
    def is_padded(self) -> bool:
        return self.count * self.size > self.length

    def at(self, index: Array) -> "Tile":
        return replace(self, index=index)

    def shape(self, whole: Sequence[int], axis: Axis) -> tuple[int, ...]:
        own = axis.outer * self.size * axis.inner
        return (*whole[: axis.dim], own, *whole[axis.dim + 1 :])

    def positions(self, axis: Axis) -> Array:
        """Where its elements lie along the whole dimension."""
        rows = jnp.minimum(self._rows(), self.length - 1) + axis.offset
        starts = jnp.arange(axis.outer, dtype="int32")[:, None] * axis.total + rows
        within = jnp.arange(axis.inner, dtype="int32")
        return jnp.ravel(starts[..., None] * axis.inner + within)

    def where_real(self, axis: Axis | None, x: Array, otherwise: Array) -> Array:
        """`x`, with its repeated rows from the other array."""
        if axis is None or not self.is_padded:
            return x
        is_real = (self._rows() < self.length)[:, None]
        flags = jnp.broadcast_to(is_real, (axis.outer, self.size, axis.inner)).ravel()
        return jnp.where(_along(flags, axis.dim, x.ndim), x, otherwise)

    def _rows(self) -> Array:
        return self.index + self.count * jnp.arange(self.size, dtype="int32")


Axes: TypeAlias = Sequence[Axis | None]


class Recipe(NamedTuple):
    """`run(tile, *operands)` gives a tile of each result, from operands that are so cut.

    An operand with no axis is whole.
    """

    axes: Axes
    run: Function


Rule: TypeAlias = Callable[[Op, Axis], Recipe | None]


def _along(x: Array, dim: int, rank: int) -> Array:
    return lax.expand_dims(x, [d for d in range(rank) if d != dim])


def _as_it_is(op: Op, axes: Axes) -> Recipe:
    return Recipe(axes, lambda _, *operands: op.run(*operands))


def _resized(op: Op, axes: Axes, name: str, axis: Axis) -> Recipe:
    """For a primitive whose parameter `name` has a size for each dimension."""

    def run(tile: Tile, *operands: Array) -> Any:
        return op.run(*operands, **{name: tile.shape(op.params[name], axis)})

    return Recipe(axes, run)


def _has(value: Value, dim: int, size: int) -> bool:
    return len(value.shape) > dim and value.shape[dim] == size


def _elementwise(op: Op, axis: Axis) -> Recipe | None:
    shape = op.outputs[0].shape
    if any(len(value.shape) not in (0, len(shape)) for value in op.inputs):
        return None
    size = shape[axis.dim]
    return _as_it_is(op, [axis if _has(v, axis.dim, size) else None for v in op.inputs])


def _apart_from(touched: Callable[[dict[str, Any]], Sequence[int]]) -> Rule:
    """For a primitive that works along some dimensions, and keeps the others in place."""

    def rule(op: Op, axis: Axis) -> Recipe | None:
        rank = len(op.outputs[0].shape)
        is_touched = axis.dim in (dim % rank for dim in touched(op.params))
        return None if is_touched else _elementwise(op, axis)

    return rule


def _dropping(dropped: Callable[[dict[str, Any]], Sequence[int]]) -> Rule:
    """For a primitive whose result lacks some of its operand's dimensions."""

    def rule(op: Op, axis: Axis) -> Recipe:
        gone = dropped(op.params)
        kept = [dim for dim in range(len(op.inputs[0].shape)) if dim not in gone]
        return _as_it_is(op, [axis.at(kept[axis.dim])])

    return rule


def _stack(op: Op, axis: Axis) -> Recipe | None:
    new = op.params["axis"]
    own = axis.at(axis.dim - (axis.dim > new))
    return None if axis.dim == new else _as_it_is(op, [own] * len(op.inputs))


def _transpose(op: Op, axis: Axis) -> Recipe:
    return _as_it_is(op, [axis.at(op.params["permutation"][axis.dim])])


def _broadcast(op: Op, axis: Axis) -> Recipe:
    dims, size = op.params["broadcast_dimensions"], op.outputs[0].shape[axis.dim]
    own = [
        i for i, d in enumerate(dims) if d == axis.dim and _has(op.inputs[0], i, size)
    ]
    return _resized(op, [axis.at(own[0]) if own else None], "shape", axis)


def _reshape(op: Op, axis: Axis) -> Recipe | None:
    if op.params["dimensions"] is not None:
        return None
    before, shape = math.prod(op.outputs[0].shape[: axis.dim]), op.inputs[0].shape
    before *= axis.outer
    for dim, size in enumerate(shape):
        outer, rest = divmod(before, math.prod(shape[:dim]))
        if outer and not rest and size % (outer * axis.total) == 0:
            own = axis._replace(
                dim=dim, outer=outer, inner=size // (outer * axis.total)
            )
            return _resized(op, [own], "new_sizes", axis)
    return None


def _slice(op: Op, axis: Axis) -> Recipe | None:
    dim, starts, strides = axis.dim, op.params["start_indices"], op.params["strides"]
    size, own = op.inputs[0].shape[dim], axis
    if size != op.outputs[0].shape[dim]:
        is_aligned = starts[dim] % axis.inner == size % axis.inner == 0
        if axis.outer > 1 or not is_aligned or (strides and strides[dim] > 1):
            return None
        offset = axis.offset + starts[dim] // axis.inner
        own = axis._replace(total=size // axis.inner, offset=offset)

    def run(tile: Tile, x: Array) -> Any:
        first = (*starts[:dim], 0, *starts[dim + 1 :])
        limits = tile.shape(op.params["limit_indices"], axis)
        return op.run(x, start_indices=first, limit_indices=limits)

    return Recipe([own], run)


def _dynamic_slice(op: Op, axis: Axis) -> Recipe | None:
    if not _has(op.inputs[0], axis.dim, op.outputs[0].shape[axis.dim]):
        return None
    return _resized(op, [axis] + [None] * len(op.inputs[1:]), "slice_sizes", axis)


def _dynamic_update_slice(op: Op, axis: Axis) -> Recipe | None:
    is_whole = _has(op.inputs[1], axis.dim, op.outputs[0].shape[axis.dim])
    return _elementwise(op, axis) if is_whole else None


def _product(op: Op, axis: Axis) -> Recipe:
    contracted, batch = op.params["dimension_numbers"]
    sources: list[Axes] = [
        [axis.at(a), axis.at(b)] for a, b in zip(*batch, strict=True)
    ]
    for side, value in enumerate(op.inputs):
        for dim in range(len(value.shape)):
            if dim not in (*contracted[side], *batch[side]):
                sources.append([None, axis.at(dim)] if side else [axis.at(dim), None])
    return _as_it_is(op, sources[axis.dim])


def _convolution(op: Op, axis: Axis) -> Recipe | None:
    numbers = op.params["dimension_numbers"]
    if axis.dim != numbers.out_spec[0] or op.params["batch_group_count"] > 1:
        return None
    return _as_it_is(op, [axis.at(numbers.lhs_spec[0]), None])


def _gather(op: Op, axis: Axis) -> Recipe | None:
    numbers, (operand, _) = op.params["dimension_numbers"], op.inputs
    if axis.dim in numbers.offset_dims:
        gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
        sliced = [dim for dim in range(len(operand.shape)) if dim not in gone]
        own = axis.at(sliced[numbers.offset_dims.index(axis.dim)])
        is_whole = _has(operand, own.dim, op.outputs[0].shape[axis.dim])
        if not is_whole or own.dim in numbers.start_index_map:
            return None
        return _resized(op, [own, None], "slice_sizes", own)
    dim = axis.dim - sum(other < axis.dim for other in numbers.offset_dims)
    pairs = zip(
        numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True
    )
    paired = dict(pairs).get(dim)
    axes = [None if paired is None else axis.at(paired), axis.at(dim)]
    return Recipe(axes, lambda _, *operands: op.run(*operands, **_NO_PROMISES))


_NO_PROMISES = {"indices_are_sorted": False, "unique_indices": False}


def _iota(op: Op, axis: Axis) -> Recipe:
    if op.params["dimension"] != axis.dim:
        return _resized(op, [], "shape", axis)

    def run(tile: Tile) -> list[Array]:
        shape = tile.shape(op.params["shape"], axis)
        own = tile.positions(axis).astype(op.params["dtype"])
        sharding = op.params["sharding"]
        return [lax.broadcast_in_dim(own, shape, [axis.dim], out_sharding=sharding)]

    return Recipe([], run)


def _random_bits(op: Op, axis: Axis) -> Recipe | None:
    (key,), (bits,) = op.inputs, op.outputs
    rank, shape = len(key.shape), op.params["shape"]
    if math.prod(shape) > 2**32 or not _private.hashes_positions(op.equation):
        return None
    if axis.dim < rank:
        return _as_it_is(op, [axis])

    def run(tile: Tile, keys: Array) -> list[Array]:
        flat = jnp.zeros((), "uint32")
        for dim, size in enumerate(shape):
            own = tile.positions(axis) if rank + dim == axis.dim else jnp.arange(size)
            flat = flat * size + _along(own.astype("uint32"), dim, len(shape))
        return [_private.bits_at(keys, flat, bits.aval.dtype)]

    return Recipe([None], run)


def _padded(params: dict[str, Any]) -> list[int]:
    return [dim for dim, own in enumerate(params["padding_config"]) if any(own)]


def _windowed(params: dict[str, Any]) -> list[int]:
    names = "window_dimensions", "window_strides", "base_dilation", "padding"
    windows = zip(*(params[name] for name in names), strict=True)
    return [dim for dim, own in enumerate(windows) if own != (1, 1, 1, (0, 0))]


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **_each("reshard sharding_constraint", _elementwise),
    **_each("concatenate sort", _apart_from(lambda p: [p["dimension"]])),
    **_each(
        "cumlogsumexp cummax cummin cumprod cumsum split top_k",
        _apart_from(lambda p: [p["axis"]]),
    ),
    **_each(
        "reduce_window_max reduce_window_min reduce_window_sum", _apart_from(_windowed)
    ),
    **_each(
        "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum",
        _dropping(lambda p: p["axes"]),
    ),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _apart_from(_padded),
    "random_bits": _random_bits,
    "reshape": _reshape,
    "rev": _apart_from(lambda p: p["dimensions"]),
    "slice": _slice,
    "squeeze": _dropping(lambda p: p["dimensions"]),
    "stack": _stack,
    "tile": _apart_from(lambda p: [d for d, n in enumerate(p["reps"]) if n > 1]),
    "transpose": _transpose,
    "unstack": _dropping(lambda p: [p["axis"]]),
}


def axes_of(shape: Sequence[int], length: int) -> Iterator[Axis]:
    """The dimensions that have `length` as their first or last factor."""
    for dim, size in enumerate(shape):
        if size % length == 0:
            yield Axis(dim, length, inner=size // length)
            if size > length:
                yield Axis(dim, length, outer=size // length)


def as_sums(op: Op, length: int) -> Iterator[Recipe]:
    """The ways in which its whole result is a sum of one term for each tile."""
    first = op.inputs[0] if op.inputs else None
    for axis in axes_of(first.shape if first else (), length):
        if op.name == "reduce_sum" and axis.dim in op.params["axes"]:
            yield Recipe([axis], partial(_term, op, [axis]))
        elif op.name == "dot_general":
            contracted = dict(zip(*op.params["dimension_numbers"][0], strict=True))
            if axis.dim in contracted:
                axes = [axis, axis.at(contracted[axis.dim])]
                yield Recipe(axes, partial(_term, op, axes))
        elif op.name == "gather" and axis.outer == axis.inner == 1:
            numbers = op.params["dimension_numbers"]
            picked = set(numbers.start_index_map) & set(numbers.collapsed_slice_dims)
            if axis.dim in picked and op.outputs[0].aval.dtype != bool:
                yield Recipe([axis, None], partial(_found_here, op, axis.dim))


def _term(op: Op, axes: Axes, tile: Tile, *operands: Array) -> Any:
    pairs = zip(axes, operands, strict=True)
    return op.run(*(tile.where_real(axis, x, jnp.zeros_like(x)) for axis, x in pairs))


def _found_here(op: Op, dim: int, tile: Tile, x: Array, indices: Array) -> list[Array]:
    """What a gather picks from the tile's rows, and zero for what lies in the others."""
    numbers = op.params["dimension_numbers"]
    place = numbers.start_index_map.index(dim)
    indices = indices.astype(jnp.promote_types(indices.dtype, "int32"))
    wanted = indices[..., place]
    row = jnp.clip(wanted, 0, tile.length - 1)
    own = row // tile.count
    if op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        own = jnp.where(row == wanted, own, tile.size)
    (found,) = op.run(x, indices.at[..., place].set(own), **_NO_PROMISES)
    is_here = lax.expand_dims(row % tile.count == tile.index, numbers.offset_dims)
    return [jnp.where(is_here, found, jnp.zeros_like(found))]

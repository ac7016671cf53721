"""Blocks that only move elements, and so keep a segment exact."""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from .._base.arguments import natural
from .._base.backend import describe
from .._base.types import Array, State
from .._steps.steps import Rearrange
from ._operands import Site, namespace_of, require_permutation

Parts = int | tuple[int, ...]


def split(
    parts: int | Sequence[int] = 2, *, axis: int = -1, stream: int | None = None
) -> Rearrange:
    """Cut one array into a tuple of streams.

    Args:
        parts: The number of equal parts, or each part's size.
        axis: The axis to cut.
        stream: The stream of a tuple to cut. Its parts take its place.

    Examples:
        >>> halves, uneven = split(), split([3, 5], axis=1)
    """
    how = Site("split", axis, stream), _parts("split", parts)
    return Rearrange(partial(_split, *how), partial(_join, *how))


def join(
    parts: int | Sequence[int] = 2, *, axis: int = -1, stream: int | None = None
) -> Rearrange:
    """Concatenate streams: the inverse of `split` with the same arguments.

    Args:
        parts: The number of equal streams, or each stream's size along `axis`.
        axis: The axis to concatenate.
        stream: The first of the streams to join, if others are to be left alone. The
            state then stays a tuple.
    """
    how = Site("join", axis, stream), _parts("join", parts)
    return Rearrange(partial(_join, *how), partial(_split, *how))


def permute(order: Any, *, axis: int = -1, stream: int | None = None) -> Rearrange:
    """Reorder channels: channel `i` of the output is channel `order[i]` of the input.

    Args:
        order: A sequence or an integer array. Unless JAX is tracing it, it is checked
            now, which waits for its device.
        axis: The axis to reorder.
        stream: The stream to reorder. By default, every one.

    Examples:
        >>> flip = permute([3, 2, 1, 0])
    """
    require_permutation("permute", order)
    site = Site("permute", axis, stream)
    return Rearrange(partial(_permute, site, order), partial(_unpermute, site, order))


def squeeze(
    dims: int = 2,
    *,
    factor: int | Sequence[int] = 2,
    axis: int = -1,
    stream: int | None = None,
) -> Rearrange:
    """Trade space for channels: each patch of `factor` positions becomes one position.

    The channels come out in the order of Torch's `pixel_unshuffle`, in either layout.

    Args:
        dims: The number of spatial axes: 1 for sequences, 2 for images, 3 for volumes.
            They stand just before a last channel axis, and just after any other.
        factor: By how much they shrink: one number, or one for each.
        axis: The channel axis.
        stream: The stream to squeeze. By default, every one.

    Examples:
        >>> frames = squeeze(3, factor=(1, 2, 2), axis=1)
    """
    how = Site("squeeze", axis, stream), _factors("squeeze", dims, factor)
    return Rearrange(partial(_squeeze, *how), partial(_unsqueeze, *how))


def unsqueeze(
    dims: int = 2,
    *,
    factor: int | Sequence[int] = 2,
    axis: int = -1,
    stream: int | None = None,
) -> Rearrange:
    """Trade channels for space: the inverse of `squeeze` with the same arguments."""
    how = Site("unsqueeze", axis, stream), _factors("unsqueeze", dims, factor)
    return Rearrange(partial(_unsqueeze, *how), partial(_squeeze, *how))


def _parts(block: str, parts: int | Sequence[int]) -> Parts:
    if not isinstance(parts, Iterable):
        return natural(block, "parts", parts, least=1)
    if not (sizes := tuple(natural(block, "parts", size) for size in parts)):
        raise ValueError(f"{block}: `parts` is empty. Pass each part's size.")
    return sizes


def _sizes(parts: Parts, total: int) -> tuple[int, ...]:
    return parts if isinstance(parts, tuple) else (total // parts,) * parts


def _split(site: Site, parts: Parts, state: State) -> State:
    x = site.pick(state)
    axis = site.axis_in(x)
    sizes = _sizes(parts, x.shape[axis])
    if sum(sizes) != x.shape[axis]:
        raise ValueError(
            f"{site.block}: axis {site.axis} of shape {tuple(x.shape)} does not divide "
            f"into parts={parts}. Pass sizes that add up to {x.shape[axis]}."
        )
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    pieces = tuple(x[(slice(None),) * axis + (slice(*edge),)] for edge in edges)
    if site.stream is None:
        return pieces
    return (*state[: site.stream], *pieces, *state[site.stream + 1 :])


def _join(site: Site, parts: Parts, state: State) -> State:
    start = site.stream or 0
    stop = start + (len(parts) if isinstance(parts, tuple) else parts)
    spare = len(state) - stop if isinstance(state, tuple | list) else -1
    if spare < 0 or (spare and site.stream is None):
        raise ValueError(
            f"{site.block}: parts={parts} takes streams {start} to {stop - 1}, but the "
            f"state is {describe(state)}. Pass the number of streams, and `stream=` to "
            "join only some."
        )
    pieces = state[start:stop]
    axis = site.axis_in(pieces[0])
    shapes = [tuple(x.shape) for x in pieces]
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    sizes = _sizes(parts, shapes[0][axis] * len(pieces))
    if shapes != [(*before, size, *after) for size in sizes]:
        raise ValueError(
            f"{site.block}: streams of shapes {shapes} are not parts={parts} along axis "
            f"{site.axis}. Pass each stream's size there; other axes must agree."
        )
    joined = namespace_of(pieces[0]).concat(pieces, axis=axis)
    return joined if site.stream is None else (*state[:start], joined, *state[stop:])


def _permute(site: Site, order: Any, state: State, *, undo: bool = False) -> State:
    def take(x: Array) -> Array:
        xp, indices = namespace_of(x), site.per_channel("order", order, x)
        return xp.take(
            x, xp.argsort(indices) if undo else indices, axis=site.axis_in(x)
        )

    return site.map(take, state)


def _unpermute(site: Site, order: Any, state: State) -> State:
    return _permute(site, order, state, undo=True)


def _factors(block: str, dims: int, factor: int | Sequence[int]) -> tuple[int, ...]:
    dims = natural(block, "dims", dims, least=1)
    factors = tuple(factor) if isinstance(factor, Iterable) else (factor,) * dims
    if len(factors) != dims:
        raise ValueError(
            f"{block}: `factor` has {len(factors)} entries for {dims} spatial axes. "
            "Pass one for each, or a single number."
        )
    return tuple(natural(block, "factor", f, least=1) for f in factors)


def _axes(site: Site, dims: int, x: Array) -> tuple[int, range]:
    """The channel axis of `x`, and its spatial axes."""
    channel = site.axis_in(x)
    first = channel - dims if channel == x.ndim - 1 else channel + 1
    if first < 0 or first + dims > x.ndim:
        raise ValueError(
            f"{site.block}: shape {tuple(x.shape)} has no {dims} spatial axes beside "
            f"axis {site.axis}. Pass their number as `dims`, and the channel axis as "
            "`axis=`."
        )
    return channel, range(first, first + dims)


def _patch_axes(channel: int, space: range) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where the axes within a patch stand: among the spatial axes, and in the channel."""
    return (
        tuple(axis + k + 1 for k, axis in enumerate(space)),
        tuple(channel + k + 1 for k in range(len(space))),
    )


def _squeeze(site: Site, factors: tuple[int, ...], state: State) -> State:
    def fold(x: Array) -> Array:
        xp, (channel, space) = namespace_of(x), _axes(site, len(factors), x)
        patched, shape = [[size] for size in x.shape], list(x.shape)
        for axis, factor in zip(space, factors, strict=True):
            if x.shape[axis] % factor:
                raise ValueError(
                    f"{site.block}: axis {axis} of shape {tuple(x.shape)} is not a "
                    f"multiple of {factor}. Pad it, or check `axis=` and `factor=`."
                )
            shape[axis] //= factor
            shape[channel] *= factor
            patched[axis] = [shape[axis], factor]
        x = xp.reshape(x, tuple(itertools.chain(*patched)))
        return xp.reshape(xp.moveaxis(x, *_patch_axes(channel, space)), tuple(shape))

    return site.map(fold, state)


def _unsqueeze(site: Site, factors: tuple[int, ...], state: State) -> State:
    def unfold(x: Array) -> Array:
        xp, (channel, space) = namespace_of(x), _axes(site, len(factors), x)
        shape = list(x.shape)
        shape[channel], left_over = divmod(shape[channel], math.prod(factors))
        if left_over:
            raise ValueError(
                f"{site.block}: axis {site.axis} of shape {tuple(x.shape)} is not a "
                f"multiple of {math.prod(factors)}. Check `axis=` and `factor=`."
            )
        x = xp.reshape(x, (*shape[: channel + 1], *factors, *shape[channel + 1 :]))
        for axis, factor in zip(space, factors, strict=True):
            shape[axis] *= factor
        x = xp.moveaxis(x, *_patch_axes(channel, space)[::-1])
        return xp.reshape(x, tuple(shape))

    return site.map(unfold, state)

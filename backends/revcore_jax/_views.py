"""The forms in which a state's accumulators are differentiated and kept."""

from dataclasses import replace
from typing import Any

import jax.numpy as xp
from jax import Array

from revcore._base.state import Streams
from revcore._numerics.grid import Accumulator, read

from . import _private
from ._arrays import complex, is_inexact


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

"""Which rows are computed together.

A kernel's last bits depend on the shape that it is given. So the rows of a product are cut
into tiles once, and every row that is derived from one of them stays in the same tile.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
import torch
from torch import Tensor

from .layout import Indices

Picks: TypeAlias = slice | Indices

ABSENT = -1
"""In place of a row's number, where an argument has no row for the result's."""


class Grid:
    """The tiles of one product.

    Attributes:
        period: The rows of each matrix in a batch. A tile is part of one, or whole ones.
        size: The most rows in a tile. The first read sets it.
        wasted: How many rows have been computed only because they share a tile.
        backwards: How many reads of it have a gradient, and `reads` are those, weakly.
        is_spent: Whether a backward has passed the product, and freed its graph.
    """

    is_spent = False

    def __init__(self, height: int, period: int = 1) -> None:
        self.height = height
        self.period = period
        self.size = self.wasted = self.backwards = 0
        self.reads = weakref.WeakSet[Any]()

    def tiles_of(self, rows: Indices) -> Indices:
        period = self.period
        if self.size >= period:
            return rows // (self.size - self.size % period)
        return rows * -(-period // self.size) // period


@final
class JoinedGrid(Grid):
    """The tiles of several matrices, in turn. Row `r` of the `i`-th of `n` is `r * n + i`.

    Args:
        parts: The tiling of each, or `None` for one that is real.
    """

    def __init__(self, parts: Sequence["Tiling | None"]) -> None:
        super().__init__(max(part.grid.height for part in parts if part))
        self._parts = parts

    def tiles_of(self, rows: Indices) -> Indices:
        rows, which = np.divmod(rows, len(self._parts))
        tiles = rows // self.size
        for i, part in enumerate(self._parts):
            if part is not None:
                tiles[which == i] = part.grid.tiles_of(part.origins[rows[which == i]])
        return tiles * len(self._parts) + which


class Place(NamedTuple):
    """Where some rows are: at `picks`, once `tiles` have been put end to end."""

    tiles: list[int]
    picks: Picks


class _Sorted(NamedTuple):
    """All rows by tile; where each tile starts among those; and each row's place there."""

    rows: Indices
    starts: Indices
    ranks: Indices


@final
class Tiling:
    """The tiles of a matrix whose rows are derived from the `origins` of a grid."""

    def __init__(self, grid: Grid, origins: Indices) -> None:
        self.grid = grid
        self.origins = origins

    def of(self, rows: Indices | None) -> "Tiling":
        """The tiling of a matrix that takes these rows of ours, or all."""
        return self if rows is None else Tiling(self.grid, self.origins[rows])

    @functools.cached_property
    def _sorted(self) -> _Sorted:
        tiles = self.grid.tiles_of(self.origins)
        rows = np.argsort(tiles, kind="stable")
        starts = np.cumsum([0, *np.bincount(tiles, minlength=1)])
        return _Sorted(rows, starts, np.argsort(rows))

    def tiles(self) -> list[int]:
        """The tiles that have rows. A matrix with no rows has one, which is empty."""
        return np.flatnonzero(np.diff(self._sorted.starts)).tolist() or [0]

    def rows(self, tile: int) -> Indices:
        start, stop = self._sorted.starts[tile : tile + 2]
        return self._sorted.rows[start:stop]

    def place(self, rows: Indices) -> Place:
        if not len(rows):
            return Place(self.tiles()[:1], slice(0))
        _, starts, ranks = self._sorted
        tiles, which = np.unique(
            self.grid.tiles_of(self.origins[rows]), return_inverse=True
        )
        sizes = starts[tiles + 1] - starts[tiles]
        shifts = np.cumsum(sizes) - sizes - starts[tiles]
        return Place(tiles.tolist(), compact(ranks[rows] + shifts[which]))


def compact(rows: Indices) -> Picks:
    """A slice, if there is one that picks these rows. It needs no copy."""
    if not len(rows):
        return slice(0)
    step = int(rows[1] - rows[0]) if len(rows) > 1 else 1
    if step > 0 and np.all(np.diff(rows) == step):
        return slice(int(rows[0]), int(rows[-1]) + 1, step)
    return rows


def index_for(x: Tensor, picks: Picks) -> slice | Tensor:
    if isinstance(picks, slice):
        return picks
    return torch.from_numpy(picks).to(x.device, non_blocking=True)

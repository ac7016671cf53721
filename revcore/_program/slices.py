"""One call of a `chunked` function, taken apart into its slices."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

from .._base.backend import Backend, describe, framework_of
from .._base.callables import Transparent, substitute
from .._base.trees import Place, merge
from .._base.types import Array, Function, Tree


@final
@dataclass(frozen=True)
class Piece(Transparent):
    """`fn` with all but its sliced arrays bound."""

    fn: Function
    name: str
    keys: tuple[int | str, ...]
    backend: Backend
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def title(self) -> str:
        """What an error calls it."""
        return f"a slice of {self.name}"

    def __call__(self, index: Any, slices: Sequence[Array]) -> Tree:
        args = list(substitute(self.args, Place, lambda place: slices[place.index]))
        kwargs = dict(self.kwargs)
        for key in self.keys:
            holder: Any = kwargs if isinstance(key, str) else args
            holder[key] = self.backend.key_for(holder[key], index)
        return self.fn(*args, **kwargs)


@final
@dataclass(frozen=True)
class SlicedCall:
    """One call of a chunked function: the arrays to slice, and the slices' lengths."""

    piece: Piece
    arrays: list[Array]
    sizes: list[int]
    axis: int

    def join(self, results: Sequence[Tree]) -> Tree:
        """The slices' results as one."""
        backend = self.piece.backend
        for x in backend.flatten(results[0])[0]:
            if x is not None and not self._can_join(x):
                raise TypeError(
                    f"{self.piece.name} returned {describe(x)}, which cannot "
                    f"be joined along axis {self.axis}. Return arrays that have that "
                    "axis, or scalars. If they have fewer axes than the arguments, count "
                    "`axis` from the front."
                )

        def joined(column: Sequence[Array]) -> Array:
            if column[0] is None:
                return None
            if column[0].ndim:
                return backend.xp.concat(column, axis=self.axis)
            return backend.xp.stack(column)

        return merge(backend, joined, results)

    def _can_join(self, x: Any) -> bool:
        if framework_of(x) != self.piece.backend.name:
            return False
        if self.axis < 0:
            return x.ndim == 0 or any(x.ndim == given.ndim for given in self.arrays)
        return bool(x.ndim == 0 or self.axis < x.ndim)


class SliceRun(NamedTuple):
    """`number` slices of one `size`. The `first` of them starts at `offset`."""

    first: int
    offset: int
    size: int
    number: int


def runs_of(sizes: Sequence[int]) -> list[SliceRun]:
    """The slices, grouped by size."""
    runs, index, offset = [], 0, 0
    for size, group in itertools.groupby(sizes):
        count = len(list(group))
        runs.append(SliceRun(index, offset, size, count))
        index, offset = index + count, offset + size * count
    return runs

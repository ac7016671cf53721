"""`chunked`: a function over slices, with one slice's intermediates alive at a time."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, cast, final

import numpy as np

from ._base.arguments import natural, require_callable
from ._base.backend import describe, framework_of, load, load_part
from ._base.callables import Transparent, name_of, substitute
from ._base.types import Array, Function, Tree


def chunked(
    fn: Function,
    chunks: int,
    *,
    axis: int = 0,
    whole: Iterable[int] = (),
    keys: Iterable[int | str] = (),
) -> Function:
    """`fn` over slices of its positional arrays, with the results concatenated.

    The backward evaluates each slice once more. As the branch of an additive coupling,
    alone or in a `functools.partial`, that is the coupling's own replay, and the segment
    stays exact. Deeper inside a branch it is a third evaluation.

    It changes rounding and random draws, as slicing by hand would.

    Args:
        fn: Must treat the slices independently. It may return a pytree. Scalars, such
            as each slice's summed loss, are stacked into a vector.
        chunks: How many slices. Their lengths differ by at most one, the longer first.
        axis: Along which arguments are sliced and results joined.
        whole: The positions of arguments to pass unsliced. Keyword arguments and
            modules always are.
        keys: The positions or names of JAX keys. Each slice gets its own, with the
            slice's index folded in.

    Examples:
        >>> chunked(abs, 4, axis=1).chunks
        4
    """
    require_callable("chunked", fn=fn)
    if isinstance(axis, bool) or not isinstance(axis, int):
        raise TypeError(f"chunked: `axis` must be an integer, but got {axis!r}.")
    for name, places in {"whole": whole, "keys": keys}.items():
        if isinstance(places, str) or not isinstance(places, Iterable):
            raise TypeError(
                f"chunked: `{name}` must be a list. Write `{name}=[{places!r}]`."
            )
    whole = tuple(natural("chunked", "whole", position) for position in whole)
    return Chunked(
        fn, natural("chunked", "chunks", chunks, least=1), axis, whole, tuple(keys)
    )


class Chunker(Protocol):
    """The module `_chunked` of a backend."""

    def over_slices(self, call: "SlicedCall") -> Tree:
        """The joined results, differentiable, with nothing kept but the arguments."""

    def key_for(self, key: Any, index: Any) -> Any:
        """One slice's key."""


@final
@dataclass(frozen=True)
class Chunked(Transparent):
    """What `chunked` returns."""

    fn: Function
    chunks: int
    axis: int
    whole: tuple[int, ...]
    keys: tuple[int | str, ...]

    @property
    def __name__(self) -> str:
        return f"chunked {name_of(self.fn)}"

    def __call__(self, *args: Any, **kwargs: Any) -> Tree:
        call = SlicedCall.of(self, args, kwargs)
        return _chunker(call.framework).over_slices(call)


def _chunker(framework: str) -> Chunker:
    return cast(Chunker, load_part(framework, "chunked"))


class _IsArray(type):
    def __instancecheck__(cls, x: object) -> bool:
        is_array = framework_of(x) is not None or isinstance(x, np.ndarray)
        return is_array and cast(Array, x).ndim > 0


class _Sliceable(metaclass=_IsArray):
    """Any array that has an axis."""


@final
@dataclass(frozen=True)
class _Place:
    """Stands in the arguments for a sliced array."""

    index: int


@final
@dataclass(frozen=True)
class Piece(Transparent):
    """`fn` with all but its sliced arrays bound."""

    chunked: Chunked
    framework: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def title(self) -> str:
        """What an error calls it."""
        return f"a slice of {self.chunked.__name__}"

    def __call__(self, index: Any, slices: Sequence[Array]) -> Tree:
        args = list(substitute(self.args, _Place, lambda place: slices[place.index]))
        kwargs = dict(self.kwargs)
        for key in self.chunked.keys:
            holder: Any = kwargs if isinstance(key, str) else args
            holder[key] = _chunker(self.framework).key_for(holder[key], index)
        return self.chunked.fn(*args, **kwargs)


@final
@dataclass(frozen=True)
class SlicedCall:
    """One call of a chunked function: the arrays to slice, and the slices' lengths."""

    piece: Piece
    arrays: list[Array]
    sizes: list[int]

    @classmethod
    def of(
        cls, fn: Chunked, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "SlicedCall":
        for place in (*fn.whole, *fn.keys):
            if place not in (*range(len(args)), *kwargs):
                raise TypeError(
                    f"{fn.__name__}: `whole` or `keys` names the argument {place!r}, but "
                    f"the call has {len(args)} positional ones and the keywords "
                    f"{list(kwargs)}."
                )
        arrays: list[Array] = []

        def place_of(x: Array) -> _Place:
            arrays.append(x)
            return _Place(len(arrays) - 1)

        args = tuple(
            x if i in fn.whole or i in fn.keys else substitute(x, _Sliceable, place_of)
            for i, x in enumerate(args)
        )
        lengths = {
            x.shape[fn.axis] if -x.ndim <= fn.axis < x.ndim else None for x in arrays
        }
        if "jax" in map(framework_of, arrays):  # There, NumPy arrays count as arrays.
            arrays = [
                load("jax").xp.asarray(x) if isinstance(x, np.ndarray) else x
                for x in arrays
            ]
        frameworks = set(map(framework_of, arrays))
        if (
            len(lengths) != 1
            or None in lengths
            or len(frameworks) != 1
            or None in frameworks
        ):
            raise ValueError(
                f"{fn.__name__} slices its positional arrays along axis {fn.axis}, so it "
                "needs some, of one framework and one length there, but got "
                f"{'; '.join(map(describe, arrays)) or 'none'}. List those to pass "
                "unsliced in `whole=`, or pass them by keyword."
            )
        piece = Piece(fn, cast(str, frameworks.pop()), args, kwargs)
        return cls(piece, arrays, slice_sizes(lengths.pop() or 0, fn.chunks))

    @property
    def framework(self) -> str:
        return self.piece.framework

    @property
    def axis(self) -> int:
        return self.piece.chunked.axis

    def join(self, results: Sequence[Tree]) -> Tree:
        """The slices' results as one."""
        backend = load(self.framework)
        rows = [backend.flatten(result) for result in results]
        for x in rows[0][0]:
            if x is not None and not self._can_join(x):
                raise TypeError(
                    f"{self.piece.chunked.__name__} returned {describe(x)}, which cannot "
                    f"be joined along axis {self.axis}. Return arrays that have that "
                    "axis, or scalars. If they have fewer axes than the arguments, count "
                    "`axis` from the front."
                )

        def joined(column: Sequence[Array]) -> Array:
            if column[0].ndim:
                return backend.xp.concat(column, axis=self.axis)
            return backend.xp.stack(column)

        columns = zip(*(leaves for leaves, _ in rows), strict=True)
        return rows[0][1]([None if c[0] is None else joined(c) for c in columns])

    def _can_join(self, x: Any) -> bool:
        if framework_of(x) != self.framework:
            return False
        if self.axis < 0:
            return x.ndim == 0 or any(x.ndim == given.ndim for given in self.arrays)
        return bool(x.ndim == 0 or self.axis < x.ndim)


def slice_sizes(length: int, chunks: int) -> list[int]:
    """No slice is empty, unless the whole is."""
    chunks = max(min(chunks, length), 1)
    return [length // chunks + (i < length % chunks) for i in range(chunks)]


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


def call_of(branch: Function, inputs: Sequence[Array]) -> SlicedCall | None:
    """`branch(*inputs)`, if the branch is chunked and slices all its inputs last."""
    args: tuple[Any, ...] = tuple(inputs)
    kwargs: dict[str, Any] = {}
    while isinstance(branch, partial):
        args, kwargs = (*branch.args, *args), branch.keywords | kwargs
        branch = branch.func
    if not isinstance(branch, Chunked) or not inputs:
        return None
    call = SlicedCall.of(branch, args, kwargs)
    unsliced = {*branch.whole, *branch.keys}.intersection(
        range(len(args) - len(inputs), len(args))
    )
    return None if unsliced else call

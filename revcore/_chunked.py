"""`chunked`: a function over slices, with one slice's intermediates alive at a time."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeGuard, final

import numpy as np

from ._base import parts
from ._base.arguments import natural, require_callable
from ._base.backend import array_types, backend_of, describe, framework_of, load
from ._base.callables import Transparent, name_of, substitute
from ._base.state import ONE_ARRAY, Streams
from ._base.trees import Place
from ._base.types import Array, Function, Tree
from ._engine import engine_of
from ._program.coupling import BoundCoupling
from ._program.slices import Piece, SlicedCall
from ._program.spans import Kind
from ._program.steps import Node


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

    It changes rounding and random draws, as slicing by hand would. Given a Torch module it
    returns one, with the same weights and keys: `self.mlp = chunked(self.mlp, 8)`.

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
    chunks = natural("chunked", "chunks", chunks, least=1)
    sliced = Chunked(fn, chunks, axis, whole, tuple(keys))
    if not isinstance(fn, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return sliced
    module: Function = parts.torch_engine.as_module(sliced)
    return module


def plain(fn: Function) -> Function:
    """The `Chunked` that a module from `chunked` stands for, or else `fn`."""
    return fn._sliced() if hasattr(type(fn), "_sliced") else fn  # type: ignore[attr-defined]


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
        call = self.bind(args, kwargs)
        return engine_of(call.piece.backend).over_slices(call)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SlicedCall:
        for place in (*self.whole, *self.keys):
            if place not in (*range(len(args)), *kwargs):
                raise TypeError(
                    f"{self.__name__}: `whole` or `keys` names the argument {place!r}, but "
                    f"the call has {len(args)} positional ones and the keywords "
                    f"{list(kwargs)}."
                )
        arrays: list[Array] = []

        def place_of(x: Array) -> Any:
            if not x.ndim:
                return x
            arrays.append(x)
            return Place(len(arrays) - 1)

        args = tuple(
            x
            if i in self.whole or i in self.keys
            else substitute(x, (np.ndarray, *array_types()), place_of)
            for i, x in enumerate(args)
        )
        lengths = {
            x.shape[self.axis] if -x.ndim <= self.axis < x.ndim else None
            for x in arrays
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
                f"{self.__name__} slices its positional arrays along axis {self.axis}, "
                "so it needs some, of one framework and one length there, but got "
                f"{'; '.join(map(describe, arrays)) or 'none'}. List those to pass "
                "unsliced in `whole=`, or pass them by keyword."
            )
        piece = Piece(
            self.fn, self.__name__, self.keys, backend_of(arrays[0]), args, kwargs
        )
        sizes = slice_sizes(lengths.pop() or 0, self.chunks)
        return SlicedCall(piece, arrays, sizes, self.axis)


def slice_sizes(length: int, chunks: int) -> list[int]:
    """No slice is empty, unless the whole is."""
    chunks = max(min(chunks, length), 1)
    return [length // chunks + (i < length % chunks) for i in range(chunks)]


def has_chunked_branch(step: Node) -> TypeGuard[BoundCoupling]:
    """Whether it adds the value of a chunked function, perhaps inside partials."""
    if (
        not isinstance(step, BoundCoupling)
        or step.kind is not Kind.ADDS
        or step.has_aux
    ):
        return False
    branch = step.step.branch
    while isinstance(branch, partial):
        branch = branch.func
    return isinstance(branch, Chunked) or hasattr(type(branch), "_sliced")


def sliced_call(
    step: BoundCoupling, state: Streams, inputs: Sequence[Array]
) -> SlicedCall | None:
    """The branch's call on `inputs`, if the step can be undone slice by slice."""
    wiring = step.wiring(state.structure)
    if wiring.arguments or wiring.target.rebuild or not all(x.ndim for x in inputs):
        return None
    branch: Any = step.step.branch
    args, kwargs = tuple(inputs), dict[str, Any]()
    while isinstance(branch, partial):
        args, kwargs = (*branch.args, *args), branch.keywords | kwargs
        branch = branch.func
    branch = plain(branch)
    own = range(len(args) - len(inputs), len(args))
    if not inputs or {*branch.whole, *branch.keys}.intersection(own):
        return None
    call: SlicedCall = branch.bind(args, kwargs)
    shape = state[wiring.targets[0]].shape
    fits = -len(shape) <= call.axis < len(shape) and shape[call.axis] == sum(call.sizes)
    return call if fits else None


def checked_slice(
    step: BoundCoupling, value: Tree, shape: Sequence[int], axis: int, length: int
) -> Array:
    """`value`, if it is so long a slice of a stream of this shape."""
    want = list(shape)
    want[axis] = length
    (term,) = step.terms(value, ONE_ARRAY)
    step.check_shape("a slice of the branch returned", term, want)
    return term

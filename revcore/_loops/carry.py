"""A loop's carry: the user's pytree outside, and a flat tuple of arrays inside."""

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast, final

import numpy as np

from .._base.backend import (
    FRAMEWORKS,
    Backend,
    describe,
    framework_of,
    frameworks_in,
    load,
)
from .._base.callables import reachable
from .._base.state import Streams, Structure, streams_of
from .._base.types import Array, Function, Tree
from .._engine import engine_of

_NUMBERS = bool, int, float, complex
form_of = operator.attrgetter("shape", "dtype", "__class__")

MOST_STEPS = 2**29
"""Steps are counted in 32 bits, with room for the arithmetic of a schedule."""


class Loops(Protocol):
    """What the loops ask of a backend. Each backend package is an instance."""

    def as_carry(
        self, leaves: Sequence[Any], beside: Sequence[Any], step: Function
    ) -> list[Array]:
        """`leaves` as arrays. A number's dtype suits `beside`, or what `step` gives."""

    def as_outputs(self, leaves: Sequence[Any], state: Sequence[Array]) -> list[Array]:
        """The leaves of a step's `y`, as arrays that hold only their own elements."""

    def is_stepwise(self) -> bool:
        """Whether Python runs each step, so that a number's dtype is not known ahead."""

    def try_out(self, fn: Function, state: Streams) -> Any:
        """`fn(state)`, leaving no trace. `None` if it is traced, or has no backward."""

    def without_effects(self, fn: Function, state: Streams) -> Any:
        """`fn()`, which only shows shapes. `None` if it fails on its made-up values."""

    def zero_after(self, act: Function) -> Any:
        """The integer 0, which a running program has only after calling `act`."""

    def unless_stopped(self, going: Array, step: Function, state: Tree) -> Tree:
        """`step(state)`, or `state` for an example that is not `going`."""

    def announce(self, tell: Function, index: Array, state: Tree) -> Tree:
        """`state`. Calls `tell(index, False)`, and with `True` when a backward passes."""


def loops_of(backend: Backend) -> Loops:
    return cast(Loops, engine_of(backend))


def backend_for(owner: str, arrays: Tree, functions: Tree) -> Backend:
    """The backend of `arrays`, else of what `functions` close over, else the one in use."""
    if framework := next(frameworks_in(arrays), None):
        return load(framework)
    in_use = [load(name) for name in reversed(FRAMEWORKS) if sys.modules.get(name)]
    if not in_use:
        raise TypeError(
            f"{owner} found no torch.Tensor or jax.Array, and neither framework is "
            "imported. Pass arrays in `init`."
        )
    return next((b for b in in_use if reachable(functions, b.array_type)), in_use[0])


def checked_leaves(owner: str, what: str, backend: Backend, tree: Tree) -> Streams:
    """The leaves of `tree`, if each is a number or an array that the backend can take."""
    leaves = streams_of(backend, tree)
    for i, x in enumerate(leaves):
        if not isinstance(x, (backend.array_type, np.ndarray, np.generic, *_NUMBERS)):
            raise TypeError(
                f"{owner}: {_name(what, leaves.structure, i)} is {describe(x)}, but must "
                f"be a {backend.name} array or a number. Close over anything else."
            )
    return leaves


@final
@dataclass(frozen=True)
class Carry:
    """The form that every step must give back.

    Attributes:
        owner: What an error calls the loop.
        loose: The leaves that began as Python numbers, whose dtype the body may widen.
    """

    owner: str
    backend: Backend
    structure: Structure
    loose: frozenset[int]

    @classmethod
    def of(cls, owner: str, backend: Backend, init: Streams) -> "Carry":
        loose = frozenset(i for i, x in enumerate(init) if type(x) in _NUMBERS)
        return cls(owner, backend, init.structure, loose)

    def tree(self, state: Sequence[Array]) -> Tree:
        """The carry, from a state's first streams. Any others are the loop's own."""
        return self.structure.build(iter(state))

    def streams(
        self, origin: str, tree: Tree, before: Sequence[Array], *, strict: bool = True
    ) -> tuple[Array, ...]:
        """The streams that `origin` returned, which must be like those that it took."""
        given = checked_leaves(
            self.owner, f"the carry from {origin}", self.backend, tree
        )
        if (new := given.arranged_as(self.structure)) is None:
            took, gave = (
                s.build(iter(["*"] * len(s.paths)))
                for s in (self.structure, given.structure)
            )
            raise TypeError(
                f"{self.owner}: the carry must keep its structure, but {origin} took "
                f"{took} and returned {gave}. Return the structure of `init`."
            )
        streams = tuple(map(self._as_array, new, before))
        for i, (x, old) in enumerate(zip(streams, before, strict=False)):
            may_widen = not strict or (
                i in self.loose and loops_of(self.backend).is_stepwise()
            )
            if x.shape != old.shape or not (x.dtype == old.dtype or may_widen):
                raise TypeError(
                    f"{self.owner}: the carry must keep its shapes and dtypes, but "
                    f"{_name('carry', self.structure, i)} went into {origin} as "
                    f"{describe(old)}, and came out as {describe(x)}. Give `init` the "
                    "latter form, or cast or reshape the result."
                )
        return streams

    def checker(self, origin: str) -> Function:
        """`streams`, in a few calls for as long as all is as it was the last time."""
        take = self.structure.take
        forms = list[Any]()

        def check(tree: Tree, before: Sequence[Array]) -> Sequence[Array]:
            new: list[Array] = []
            try:
                if take(tree, new) and forms and list(map(form_of, new)) == forms:
                    return new
            except AttributeError:  # It has a number in it.
                pass
            new = list(self.streams(origin, tree, before))
            forms[:] = map(form_of, new)
            return new

        return check

    def _as_array(self, x: Any, like: Array) -> Array:
        if framework_of(x):
            return x
        backend = self.backend
        fits = type(x) in _NUMBERS and (isinstance(x, int) or backend.is_inexact(like))
        dtype = like.dtype if fits else None
        return backend.xp.asarray(x, dtype=dtype, device=backend.device_of(like))


def _name(what: str, structure: Structure, index: int) -> str:
    return (
        what
        if structure.rebuild is None
        else f"entry {structure.name(index)} of {what}"
    )

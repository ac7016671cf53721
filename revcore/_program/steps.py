"""Steps made ready to run: checked, labelled and facing the right way.

Every step has the same three parts, which is all that a backend needs to know:

    value, aux = step.evaluate(*inputs)        # the branch, if it has one
    after = step.update(before, value).state
    before = step.revert(after, value, like)

The streams that `evaluate` reads are the same before and after. That is why one replay
of a branch serves both to undo the step and to differentiate it.
"""

import abc
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, final

from .._base.backend import Backend, describe, framework_of, wide
from .._base.callables import Transparent
from .._base.errors import Label, ReconstructionError
from .._base.state import Spec, as_state, checked, each, put, spec_of, streams
from .._base.types import Array, Function, State, Tree
from .._numerics.checks import (
    DeferredCheck,
    arithmetic_in,
    range_checks,
    refuse_arithmetic,
)
from .._numerics.grid import Accumulator, Grid, read
from .._numerics.guard import Rebuilt
from .._steps.combine import add, affine
from .._steps.steps import Bijection, Coupling, Layer, Rearrange, Repeat
from .spans import Kind, Outline


class Update(NamedTuple):
    """What a step gives: the next state, its own log-determinant, and checks to make."""

    state: State
    log_det: Array | None = None
    checks: tuple[DeferredCheck, ...] = ()


@dataclass(frozen=True)
class Node(abc.ABC):
    """One item of a program: a step, or a loop that stays rolled.

    Attributes:
        label: Its place in the user's list.
        backend: Whose arrays it will meet.
        enters: The `exact=` of the exact segment that starts with it, if one does.
        leaves: Whether one ends with it.
    """

    label: Label
    backend: Backend
    _: KW_ONLY
    enters: bool | float = False
    leaves: bool = False

    @property
    @abc.abstractmethod
    def outline(self) -> Outline:
        """What a schedule needs to know of it."""

    def enter(self, state: State) -> Update:
        """Round `state` onto the grid."""
        grid = Grid.fit(self.backend, state, self.enters)
        new = each(lambda x: Accumulator.of(grid, grid.add(None, x), x.dtype, x), state)
        return Update(new, None, range_checks(self.label, grid, state))

    def leave(self, state: State) -> Update:
        """Take `state` off the grid."""
        new = each(read, state)
        return Update(new, None, range_checks(self.label, streams(state)[0].grid, new))


@final
@dataclass(frozen=True)
class BoundRepeat(Node):
    """A `Repeat` of `length` passes, for a backend that scans, and one pass's steps."""

    repeat: Repeat
    length: int
    body: Sequence[Outline]

    @property
    def outline(self) -> Outline:
        size = self.length * sum(step.size for step in self.body)
        return Outline(max(step.kind for step in self.body), size, self.length)


@dataclass(frozen=True, kw_only=True)
class BoundStep(Node, Transparent):
    """One step, in the direction in which it is to run.

    Attributes:
        backwards: Whether the user's step is run as its inverse.
        batch_dims: The leading axes of the log-determinant; `None` if it is not wanted.
    """

    backwards: bool = False
    batch_dims: int | None = None

    @property
    @abc.abstractmethod
    def kind(self) -> Kind:
        """How well it can be undone."""

    @property
    def outline(self) -> Outline:
        return Outline(self.kind)

    @property
    def has_aux(self) -> bool:
        return False

    @property
    def has_log_det(self) -> bool:
        """Whether its log-determinant is known. If it is zero, `update` gives none."""
        return True

    def inputs(self, state: State) -> tuple[int, ...]:
        """The indices of the streams that `evaluate` takes."""
        return ()

    def targets(self, state: State) -> tuple[int, ...]:
        """The indices of the streams that `update` takes."""
        return tuple(range(len(streams(state))))

    def guarded_streams(self, rebuilt: Rebuilt, state: State) -> tuple[int, ...]:
        """The streams that the guard checks, besides a branch's value.

        The state is the step's output if it is recomputed, and otherwise its input.
        """
        return self.targets(state)

    def evaluate(self, *inputs: Array) -> tuple[Tree, Tree]:
        """The branch's value and its side output."""
        return None, None

    @abc.abstractmethod
    def update(self, state: State, value: Tree) -> Update:
        """Compute the next state, given the branch's value."""

    def revert(self, state: State, value: Tree, like: State) -> State:
        """The state before the step, whose shapes and dtypes `like` gives."""
        raise AssertionError(f"{self.label} has no inverse")

    def apply(self, state: State) -> tuple[Update, Tree, Tree]:
        """The update, the branch's value and its side output."""
        value, aux = self.evaluate(*(read(state[i]) for i in self.inputs(state)))
        return self.update(state, value), value, aux

    def _returned(self, result: object) -> State:
        return checked(
            result, f"{self.label}: the state it returned", self.backend.name
        )

    def _rebuilt(self, result: object, like: State) -> State:
        """What an inverse returned, in the dtypes that the forward took."""
        state = self._returned(result)
        got, want = (each(lambda x: tuple(x.shape), s) for s in (state, like))
        if got != want:
            raise ReconstructionError(
                f"{self.label}: the inverse returned shapes {got}, but the forward "
                f"took {want}. Make the inverse undo the forward."
            )
        astype = self.backend.xp.astype
        return each(lambda x, spec: astype(x, spec.dtype, copy=False), state, like)

    def _summed(self, terms: Array, state: State) -> Array:
        """A user's log-determinant, reduced to the batch axes and given its sign."""
        assert self.batch_dims is not None
        xp, first = self.backend.xp, streams(state)[0]
        batch = tuple(first.shape[: self.batch_dims])
        dtype = wide(xp, first.dtype)
        if isinstance(terms, int | float):
            terms = constant_log_det(self.backend, state, self.batch_dims, terms)
        if framework_of(terms) != self.backend.name or (
            terms.ndim and tuple(terms.shape[: self.batch_dims]) != batch
        ):
            raise ValueError(
                f"{self.label}: `log_det` returned {describe(terms)}, but it must be a "
                f"scalar or start with the batch shape {batch}. Broadcast it, or pass "
                "another `batch_dims`."
            )
        terms = xp.astype(terms, dtype, copy=False)
        if axes := tuple(range(self.batch_dims, terms.ndim)):
            terms = xp.sum(terms, axis=axes)
        return xp.broadcast_to(-terms if self.backwards else terms, batch)


def constant_log_det(
    backend: Backend, state: State, batch_dims: int, value: float
) -> Array:
    """`value` for each example of `state`."""
    first = streams(state)[0]
    dtype = wide(backend.xp, first.dtype)
    shape = tuple(first.shape[:batch_dims])
    return backend.xp.full(shape, value, dtype=dtype, device=backend.device_of(first))


@final
@dataclass(frozen=True)
class BoundCoupling(BoundStep):
    """A `Coupling`."""

    step: Coupling

    @property
    def has_aux(self) -> bool:
        return self.step.has_aux

    @property
    def has_log_det(self) -> bool:
        return self.step.combine.log_det is not None

    @property
    def kind(self) -> Kind:
        return Kind.ADDS if self.step.combine == add else Kind.ROUNDS

    def inputs(self, state: State) -> tuple[int, ...]:
        if type(state) is not tuple:
            raise ValueError(
                f"{self.label}: a coupling needs a tuple of streams, but the state is "
                "a single array. Pass `(x, x)`, or split it with a `Rearrange` first."
            )
        reads = self.step.reads
        if reads is None:
            reads = tuple(i for i in range(len(state)) if i != self.step.update)
        if (last := max(self.step.update, 0, *reads)) >= len(state):
            raise ValueError(
                f"{self.label}: it names stream {last}, but the state has only "
                f"{len(state)}. Use indices from 0 to {len(state) - 1}, or pass more "
                "streams."
            )
        return tuple(reads)

    def targets(self, state: State) -> tuple[int, ...]:
        return (self.step.update,)

    def guarded_streams(self, rebuilt: Rebuilt, state: State) -> tuple[int, ...]:
        # The stream follows from the value, unless rounding comes in between.
        return (self.step.update,) if rebuilt == "by inversion" else ()

    def evaluate(self, *inputs: Array) -> tuple[Tree, Tree]:
        result = self.step.branch(*inputs)
        if not self.has_aux:
            result = result, None
        elif not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{self.label}: the branch returned {describe(result)}, but "
                "`has_aux=True` needs a pair. Return `(value, aux)`."
            )
        self._check_value(result[0])
        return result[0], result[1]

    def update(self, state: State, value: Tree) -> Update:
        old = state[self.step.update]
        if self.kind is Kind.ADDS:
            self._check_shape("the branch returned", value, old)
        if isinstance(old, Accumulator):
            dtype = self._promoted(old, value)
            new = old.plus(value, -1 if self.backwards else 1, dtype)
            return Update(put(state, self.step.update, new))
        combine, log_det = self.step.combine, None
        new = (combine.inverse if self.backwards else combine.forward)(old, value)
        if self.kind is not Kind.ADDS:
            self._check_shape("`combine` returned", self._returned(new), old)
            if self.batch_dims is not None and combine.log_det is not None:
                terms = combine.log_det(new if self.backwards else old, value)
                log_det = self._summed(terms, state)
        return Update(put(state, self.step.update, new), log_det)

    def revert(self, state: State, value: Tree, like: State) -> State:
        new, spec = state[self.step.update], like[self.step.update]
        if isinstance(new, Accumulator):
            old = new.plus(value, 1 if self.backwards else -1, spec.dtype)
        else:
            undo = (
                self.step.combine.forward
                if self.backwards
                else self.step.combine.inverse
            )
            old = self._rebuilt(undo(new, value), spec)
        return put(state, self.step.update, old)

    def check_slice(
        self, value: Tree, shape: tuple[int, ...], axis: int, length: int
    ) -> None:
        """Refuse a value that is not so long a slice of a stream of this shape."""
        want = list(shape)
        want[axis] = length
        self._check_value(value)
        self._check_shape(
            "a slice of the branch returned", value, Spec(tuple(want), None)
        )

    def _check_value(self, value: Tree) -> None:
        if self.kind is Kind.ADDS:
            if framework_of(value) != self.backend.name:
                raise TypeError(
                    f"{self.label}: the branch returned {describe(value)}, but `add` "
                    f"needs one {self.backend.name} array. Return only the value, or "
                    "return `(value, aux)` and pass `has_aux=True`."
                )
            if self.backend.xp.isdtype(value.dtype, "complex floating"):
                raise TypeError(
                    f"{self.label}: the branch returned {describe(value)}, but streams "
                    "are real. Return its real part."
                )
        elif self.step.combine == affine and not (
            isinstance(value, tuple | list)
            and [framework_of(part) for part in value] == [self.backend.name] * 2
        ):
            raise TypeError(
                f"{self.label}: the branch returned {describe(value)}, but `affine` "
                f"needs two {self.backend.name} arrays. Return `(log_scale, shift)`."
            )

    def _check_shape(self, origin: str, array: Array, stream: Any) -> None:
        got, want = tuple(array.shape), tuple(stream.shape)
        if got != want:
            raise ValueError(
                f"{self.label}: {origin} shape {got}, but the stream it updates has "
                f"shape {want}. End the branch with a projection or a broadcast to "
                f"{want}."
            )

    def _promoted(self, stream: Accumulator, value: Array) -> Any:
        """The dtype of `stream + value` in the plain loop."""
        if value.dtype == stream.dtype:
            return stream.dtype
        xp = self.backend.xp
        weak = getattr(value, "weak_type", False)
        dtype = stream.dtype if weak else xp.result_type(stream.dtype, value.dtype)
        if dtype == xp.float64 and not stream.grid.double:
            raise TypeError(
                f"{self.label}: the branch returned float64, but the streams and their "
                "grid are narrower. Cast the value down, or the state up to float64."
            )
        return dtype


@final
@dataclass(frozen=True)
class BoundBijection(BoundStep):
    """A `Bijection`."""

    step: Bijection
    kind = Kind.ROUNDS

    @property
    def has_log_det(self) -> bool:
        return self.step.log_det is not None

    def update(self, state: State, value: Tree) -> Update:
        new = self._returned(
            (self.step.inverse if self.backwards else self.step.forward)(state)
        )
        if self.batch_dims is None or self.step.log_det is None:
            return Update(new)
        terms = self.step.log_det(new if self.backwards else state)
        return Update(new, self._summed(terms, state))

    def revert(self, state: State, value: Tree, like: State) -> State:
        undo = self.step.forward if self.backwards else self.step.inverse
        return self._rebuilt(undo(state), like)


@final
@dataclass(frozen=True)
class BoundRearrange(BoundStep):
    """A `Rearrange`."""

    step: Rearrange
    kind = Kind.MOVES

    def update(self, state: State, value: Tree) -> Update:
        do = self.step.inverse if self.backwards else self.step.forward
        moved = self._returned(do(each(read, state)))
        if _elements(moved) != _elements(state):
            refuse_arithmetic(self.label)
        first = streams(state)[0]
        if not isinstance(first, Accumulator):
            return Update(moved)
        new = self._accumulators(do, state, spec_of(moved), moved)
        checks = tuple(
            arithmetic_in(self.label, first.grid, stream.view, x)
            for stream, x in zip(streams(new), streams(moved), strict=True)
        )
        return Update(new, None, checks)

    def revert(self, state: State, value: Tree, like: State) -> State:
        undo = self.step.forward if self.backwards else self.step.inverse
        moved = self._rebuilt(undo(each(read, state)), like)
        first = streams(state)[0]
        if not isinstance(first, Accumulator):
            return moved
        if first.view is None:
            return self._accumulators(undo, state, like)
        return self._accumulators(undo, state, like, moved)

    def _accumulators(
        self, fn: Function, state: State, like: State, *terms: State
    ) -> State:
        """`fn` applied to each plane of `state`."""
        first = streams(state)[0]
        planes = []
        for k, plane in enumerate(first.planes):
            planes.append(as_state(fn(each(lambda s, k=k: s.planes[k], state))))
            if any(x.dtype != plane.dtype for x in streams(planes[-1])):
                refuse_arithmetic(self.label)

        def build(spec: Any, *parts: Array) -> Accumulator:
            own, rest = parts[: len(planes)], parts[len(planes) :]
            return Accumulator.of(first.grid, own, spec.dtype, *rest)

        return each(build, like, *planes, *terms)


def _elements(state: State) -> int:
    return sum(math.prod(stream.shape) for stream in streams(state))


@final
@dataclass(frozen=True)
class BoundLayer(BoundStep):
    """A `Layer`."""

    step: Layer
    kind = Kind.OPAQUE

    @property
    def has_log_det(self) -> bool:
        return False

    def update(self, state: State, value: Tree) -> Update:
        return Update(self._returned(self.step.fn(state)))

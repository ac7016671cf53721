"""Steps made ready to run: checked, labelled and facing the right way.

Every step has the same three parts, which is all that a backend needs to know:

    value, aux = step.evaluate(*inputs)        # the branch, if it has one
    after = step.update(before, value).state
    before = step.revert(after, value, like)

The streams that `evaluate` reads are the same before and after. That is why one replay
of a branch serves both to undo the step and to differentiate it.
"""

import abc
import enum
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, final

from revcore._base.backend import Backend, describe, framework_of, load
from revcore._base.callables import Transparent
from revcore._base.errors import Label, ReconstructionError
from revcore._base.state import Spec, as_state, checked, each, put, spec_of, streams
from revcore._base.types import Array, Function, State, Tree
from revcore._numerics.checks import (
    DeferredCheck,
    arithmetic_in,
    range_of,
    refuse_arithmetic,
)
from revcore._numerics.grid import Accumulator, Grid, read
from revcore._numerics.guard import Rebuilt
from revcore._steps.combine import Combine, add, affine


class Kind(enum.IntEnum):
    """How well a step can be undone. A run of steps is as bad as its worst."""

    MOVES = enum.auto()
    ADDS = enum.auto()
    ROUNDS = enum.auto()
    OPAQUE = enum.auto()


class Update(NamedTuple):
    """What a step gives: the next state, its own log-determinant, and checks to make."""

    state: State
    log_det: Array | None = None
    checks: tuple[DeferredCheck, ...] = ()


@dataclass(frozen=True)
class BoundStep(Transparent, abc.ABC):
    """One step, in the direction in which it is to run.

    Attributes:
        label: Its place in the user's list.
        framework: Whose arrays it will meet.
        backwards: Whether the user's step is run as its inverse.
        batch_dims: The leading axes of the log-determinant; `None` if it is not wanted.
    """

    label: Label
    framework: str
    _: KW_ONLY
    backwards: bool = False
    batch_dims: int | None = None

    size = 1

    @property
    @abc.abstractmethod
    def kind(self) -> Kind:
        """How well it can be undone."""

    @property
    def backend(self) -> Backend:
        return load(self.framework)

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
        return checked(result, f"{self.label}: the state it returned", self.framework)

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
        dtype = xp.result_type(first.dtype, xp.float32)
        if isinstance(terms, int | float):
            terms = constant_log_det(self.framework, state, self.batch_dims, terms)
        if framework_of(terms) != self.framework or (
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
    framework: str, state: State, batch_dims: int, value: float
) -> Array:
    """`value` for each example of `state`."""
    backend, first = load(framework), streams(state)[0]
    dtype = backend.xp.result_type(first.dtype, backend.xp.float32)
    shape = tuple(first.shape[:batch_dims])
    return backend.xp.full(shape, value, dtype=dtype, device=backend.device_of(first))


@final
@dataclass(frozen=True)
class BoundCoupling(BoundStep):
    """A `Coupling`."""

    branch: Function
    combine: Combine
    target: int
    reads: tuple[int, ...] | None
    has_aux: bool

    @property
    def has_log_det(self) -> bool:
        return self.combine.log_det is not None

    @property
    def kind(self) -> Kind:
        return Kind.ADDS if self.combine is add or self.combine == add else Kind.ROUNDS

    def inputs(self, state: State) -> tuple[int, ...]:
        if type(state) is not tuple:
            raise ValueError(
                f"{self.label}: a coupling needs a tuple of streams, but the state is "
                "a single array. Pass `(x, x)`, or split it with a `Rearrange` first."
            )
        reads = self.reads
        if reads is None:
            reads = tuple(i for i in range(len(state)) if i != self.target)
        if (last := max(self.target, 0, *reads)) >= len(state):
            raise ValueError(
                f"{self.label}: it names stream {last}, but the state has only "
                f"{len(state)}. Use indices from 0 to {len(state) - 1}, or pass more "
                "streams."
            )
        return reads

    def targets(self, state: State) -> tuple[int, ...]:
        return (self.target,)

    def guarded_streams(self, rebuilt: Rebuilt, state: State) -> tuple[int, ...]:
        # The stream follows from the value, unless rounding comes in between.
        return (self.target,) if rebuilt == "by inversion" else ()

    def evaluate(self, *inputs: Array) -> tuple[Tree, Tree]:
        result = self.branch(*inputs)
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
        old = state[self.target]
        if self.kind is Kind.ADDS:
            self._check_shape("the branch returned", value, old)
        if isinstance(old, Accumulator):
            dtype = self._promoted(old, value)
            new = old.plus(value, -1 if self.backwards else 1, dtype)
            return Update(put(state, self.target, new))
        combine, log_det = self.combine, None
        new = (combine.inverse if self.backwards else combine.forward)(old, value)
        if self.kind is not Kind.ADDS:
            self._check_shape("`combine` returned", self._returned(new), old)
            if self.batch_dims is not None and combine.log_det is not None:
                terms = combine.log_det(new if self.backwards else old, value)
                log_det = self._summed(terms, state)
        return Update(put(state, self.target, new), log_det)

    def revert(self, state: State, value: Tree, like: State) -> State:
        new, spec = state[self.target], like[self.target]
        if isinstance(new, Accumulator):
            old = new.plus(value, 1 if self.backwards else -1, spec.dtype)
        else:
            undo = self.combine.forward if self.backwards else self.combine.inverse
            old = self._rebuilt(undo(new, value), spec)
        return put(state, self.target, old)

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
            if framework_of(value) != self.framework:
                raise TypeError(
                    f"{self.label}: the branch returned {describe(value)}, but `add` "
                    f"needs one {self.framework} array. Return only the value, or "
                    "return `(value, aux)` and pass `has_aux=True`."
                )
            if self.backend.xp.isdtype(value.dtype, "complex floating"):
                raise TypeError(
                    f"{self.label}: the branch returned {describe(value)}, but streams "
                    "are real. Return its real part."
                )
        elif self.combine == affine and not (
            isinstance(value, tuple | list)
            and [framework_of(part) for part in value] == [self.framework] * 2
        ):
            raise TypeError(
                f"{self.label}: the branch returned {describe(value)}, but `affine` "
                f"needs two {self.framework} arrays. Return `(log_scale, shift)`."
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

    forward: Function
    inverse: Function
    log_det: Function | None

    kind = Kind.ROUNDS

    @property
    def has_log_det(self) -> bool:
        return self.log_det is not None

    def update(self, state: State, value: Tree) -> Update:
        new = self._returned((self.inverse if self.backwards else self.forward)(state))
        if self.batch_dims is None or self.log_det is None:
            return Update(new)
        terms = self.log_det(new if self.backwards else state)
        return Update(new, self._summed(terms, state))

    def revert(self, state: State, value: Tree, like: State) -> State:
        undo = self.forward if self.backwards else self.inverse
        return self._rebuilt(undo(state), like)


@final
@dataclass(frozen=True)
class BoundRearrange(BoundStep):
    """A `Rearrange`."""

    forward: Function
    inverse: Function

    kind = Kind.MOVES

    def update(self, state: State, value: Tree) -> Update:
        do = self.inverse if self.backwards else self.forward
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
        undo = self.forward if self.backwards else self.inverse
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

    fn: Function

    kind = Kind.OPAQUE

    @property
    def has_log_det(self) -> bool:
        return False

    def update(self, state: State, value: Tree) -> Update:
        return Update(self._returned(self.fn(state)))


@final
@dataclass(frozen=True)
class Enter(BoundStep):
    """Rounds the state onto the grid, where an exact segment starts."""

    exact: bool | float

    kind = Kind.OPAQUE

    def update(self, state: State, value: Tree) -> Update:
        grid = Grid.fit(self.framework, state, self.exact)
        new = each(lambda x: Accumulator.of(grid, grid.add(None, x), x.dtype, x), state)
        return Update(new, None, _ranges(self.label, grid, state))


@final
@dataclass(frozen=True)
class Leave(BoundStep):
    """Takes the state off the grid, where an exact segment ends."""

    kind = Kind.OPAQUE

    def update(self, state: State, value: Tree) -> Update:
        new = each(read, state)
        return Update(new, None, _ranges(self.label, streams(state)[0].grid, new))


def _ranges(label: Label, grid: Grid, state: State) -> tuple[DeferredCheck, ...]:
    return tuple(range_of(label, grid, i, x) for i, x in enumerate(streams(state)))

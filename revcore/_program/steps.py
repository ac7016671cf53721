"""Steps made ready to run: checked, labelled and facing the right way.

Every step has the same three parts, which is all that a backend needs to know:

    value, aux = step.evaluate(structure, inputs)  # the branch, if it has one
    after = step.update(before, value).state
    before = step.revert(after, value, like).state

The streams that `evaluate` reads are the same before and after. That is why one replay
of a branch serves both to undo the step and to differentiate it.
"""

import abc
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, final

from .._base.backend import Backend, describe, framework_of, wide
from .._base.callables import Transparent
from .._base.errors import Label, MisshapenError
from .._base.state import Streams, Structure, checked
from .._base.types import Array, Function, Tree
from .._numerics.checks import DeferredCheck, range_checks
from .._numerics.grid import onto_grid, read
from .._steps.loop import Transition
from .._steps.steps import Bijection, Layer, Repeat
from .spans import Kind, Outline

_OUTLINES = {kind: Outline(kind) for kind in Kind}


class Update(NamedTuple):
    """What a step gives.

    Attributes:
        log_det: Its own log-determinant, unless that is zero.
        aux: The side output of a step that has no branch.
        sketches: Of the value, if they were asked for and came with its addition.
    """

    state: Streams
    log_det: Array | None = None
    checks: tuple[DeferredCheck, ...] = ()
    aux: Tree = None
    sketches: Sequence[Any] = ()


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

    def enter(self, state: Streams) -> Update:
        """Put `state` into accumulators."""
        new = onto_grid(self.backend, state, self.enters)
        return Update(new, None, range_checks(self.label, new))

    def leave(self, state: Streams) -> Update:
        """Take `state` out of them."""
        return Update(state.map(read), None, range_checks(self.label, state))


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
        kind = max(s.kind for s in self.body)
        inner = max(s.inner * (s.passes or 1) for s in self.body)
        return Outline(kind, size, self.length, inner)


@dataclass(frozen=True, kw_only=True)
class BoundStep(Node, Transparent):
    """One step, in the direction in which it is to run.

    Attributes:
        backwards: Whether the user's step is run as its inverse.
        batch_dims: The leading axes of the log-determinant; `None` if it is not wanted.
        kind: How well it can be undone.
        has_log_det: Whether its log-determinant is known. If zero, `update` gives none.
        recalls_aux: Whether `revert` takes the forward's side output for its value.
        holder: What holds the user's code that it runs.
    """

    backwards: bool = False
    batch_dims: int | None = None

    kind: ClassVar[Kind]
    holder: ClassVar[object] = None
    has_aux: ClassVar[bool] = False
    has_log_det: ClassVar[bool] = True
    recalls_aux: ClassVar[bool] = False

    @property
    def outline(self) -> Outline:
        return _OUTLINES[self.kind]

    def inputs(self, state: Streams) -> tuple[int, ...]:
        """The indices of the streams that `evaluate` takes."""
        return ()

    def targets(self, state: Streams) -> tuple[int, ...]:
        """The indices of the streams that `update` takes."""
        return tuple(range(len(state)))

    def guarded_streams(self, state: Streams) -> tuple[int, ...]:
        """The streams of its output that the guard checks, besides a branch's value."""
        return self.targets(state)

    def to_keep(self, state: Streams) -> Streams:
        """Its input, less any values that its replay does not need."""
        return state

    def evaluate(
        self, structure: Structure, inputs: Sequence[Array]
    ) -> tuple[Tree, Tree]:
        """The branch's value and its side output."""
        return None, None

    @abc.abstractmethod
    def update(
        self, state: Streams, value: Tree, sketch: Function | None = None
    ) -> Update:
        """Compute the next state, given the branch's value."""

    def revert(
        self, state: Streams, value: Tree, like: Streams, sketch: Function | None = None
    ) -> Update:
        """The state before the step, whose shapes and dtypes `like` gives."""
        raise AssertionError(f"{self.label} has no inverse")

    def apply(
        self, state: Streams, sketch: Function | None = None
    ) -> tuple[Update, Tree, Tree]:
        """The update, the branch's value and the side output."""
        update = self.update(state, None)
        return update, None, update.aux

    def _decide(self, **attributes: object) -> None:
        """Set what each pass reads several times, and so should not be a property."""
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def _returned(self, result: object, given: Structure) -> Streams:
        """The state that a function returned, which took one of the structure `given`."""
        if type(result) is list and given.rebuild is not list:
            result = tuple(result)  # As `jnp.split` returns.
        return checked(
            self.backend, result, lambda: f"{self.label}: the state it returned"
        )

    def _without_aux(self, result: Any, origin: str, what: str) -> tuple[Any, Tree]:
        """What a function returned, and its side output if the step has one."""
        if not self.has_aux:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{self.label}: {origin} returned {describe(result)}, but "
                f"`has_aux=True` needs a pair. Return `({what}, aux)`."
            )
        return result[0], result[1]

    def _rebuilt(self, result: object, like: Streams) -> Streams:
        """What an inverse returned, in the structure and dtypes that the forward took."""
        given = self._returned(result, like.structure)
        state = given.arranged_as(like.structure)
        if state is None or [x.shape for x in state] != [x.shape for x in like]:
            got, want = (s.map(lambda x: tuple(x.shape)).tree() for s in (given, like))
            raise MisshapenError(
                f"{self.label}: the inverse returned shapes {got}, but the forward "
                f"took {want}. Make the inverse undo the forward."
            )
        return state.map(self._cast, like)

    def _cast(self, x: Array, like: Any) -> Array:
        return x if x.dtype == like.dtype else self.backend.xp.astype(x, like.dtype)

    def _summed(self, terms: Array, state: Streams) -> Array:
        """A user's log-determinant, reduced to the batch axes and given its sign."""
        assert self.batch_dims is not None
        xp, first = (
            self.backend.xp,
            batched_stream(self.backend, state, self.batch_dims),
        )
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


def batched_stream(backend: Backend, state: Streams, batch_dims: int) -> Array:
    """The stream whose leading axes count the examples: the first floating one that can."""
    able = [x for x in state if len(x.shape) >= batch_dims]
    return next(filter(backend.is_inexact, able), (able or state)[0])


def constant_log_det(
    backend: Backend, state: Streams, batch_dims: int, value: float
) -> Array:
    """`value` for each example of `state`."""
    first = batched_stream(backend, state, batch_dims)
    dtype = wide(backend.xp, first.dtype)
    shape = tuple(first.shape[:batch_dims])
    return backend.xp.full(shape, value, dtype=dtype, device=backend.device_of(first))


@final
@dataclass(frozen=True)
class BoundBijection(BoundStep):
    """A `Bijection`."""

    step: Bijection
    kind = Kind.ROUNDS

    def __post_init__(self) -> None:
        step = self.step
        self._decide(
            holder=step, has_aux=step.has_aux, has_log_det=step.log_det is not None
        )

    def update(
        self, state: Streams, value: Tree, sketch: Function | None = None
    ) -> Update:
        result, aux = (
            (self.step.inverse(state.tree()), None)
            if self.backwards
            else self._forward(state)
        )
        new, log_det = self._returned(result, state.structure), None
        if self.batch_dims is not None:
            if self.backwards and self.has_aux:
                aux = self._forward(new)[1]
            if self.step.log_det is not None:
                terms = self.step.log_det((new if self.backwards else state).tree())
                log_det = self._summed(terms, state)
        return Update(new, log_det, aux=aux)

    def revert(
        self, state: Streams, value: Tree, like: Streams, sketch: Function | None = None
    ) -> Update:
        result = (
            self._forward(state)[0]
            if self.backwards
            else self.step.inverse(state.tree())
        )
        return Update(self._rebuilt(result, like))

    def _forward(self, state: Streams) -> tuple[Any, Tree]:
        return self._without_aux(self.step.forward(state.tree()), "`forward`", "state")


@final
@dataclass(frozen=True)
class BoundTransition(BoundStep):
    """A `Transition`."""

    step: Transition
    kind = Kind.ROUNDS
    has_aux, has_log_det, recalls_aux = True, False, True

    def __post_init__(self) -> None:
        self._decide(holder=self.step)

    def update(
        self, state: Streams, value: Tree, sketch: Function | None = None
    ) -> Update:
        new, aux = self.step.forward(state.tree())
        return Update(Streams.of(new, state.structure), aux=aux)

    def revert(
        self, state: Streams, value: Tree, like: Streams, sketch: Function | None = None
    ) -> Update:
        return Update(self._rebuilt(self.step.inverse(state.tree(), value), like))


@final
@dataclass(frozen=True)
class BoundLayer(BoundStep):
    """A `Layer`."""

    step: Layer
    kind = Kind.OPAQUE

    def __post_init__(self) -> None:
        self._decide(holder=self.step.fn, has_aux=self.step.has_aux, has_log_det=False)

    def update(
        self, state: Streams, value: Tree, sketch: Function | None = None
    ) -> Update:
        result, aux = self._without_aux(self.step.fn(state.tree()), "it", "state")
        return Update(self._returned(result, state.structure), aux=aux)

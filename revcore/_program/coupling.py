"""A coupling, bound: which streams it reads and updates, and how its value enters."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

from .._base.backend import describe, framework_of, wide
from .._base.state import Streams, Structure, streams_of
from .._base.types import Array, Function, Tree
from .._numerics.grid import Accumulator, read
from .._steps.combine import add, affine
from .._steps.steps import Coupling
from .spans import Kind
from .steps import BoundStep, Update


class Wiring(NamedTuple):
    """A coupling's entries in one structure.

    Attributes:
        reads: The streams that the branch takes.
        arguments: What makes its arguments of them; `None` if they are the arguments.
        targets: The streams that it updates.
        target: Their structure.
    """

    reads: tuple[int, ...]
    arguments: Structure | None
    targets: tuple[int, ...]
    target: Structure


@final
@dataclass(frozen=True)
class BoundCoupling(BoundStep):
    """A `Coupling`. Under `add`, its value is a tuple with an array for each target."""

    step: Coupling

    def __post_init__(self) -> None:
        step = self.step
        adds = step.combine is add or step.combine == add
        self._decide(
            kind=Kind.ADDS if adds else Kind.ROUNDS,
            holder=step.branch if adds else step,
            has_aux=step.has_aux,
            has_log_det=step.combine.log_det is not None,
        )

    def wiring(self, structure: Structure) -> Wiring:
        key, cache = (self.step.update, self.step.reads), structure.cache
        wiring: Wiring = cache.get(key) or cache.setdefault(key, self._wire(structure))
        return wiring

    def inputs(self, state: Streams) -> tuple[int, ...]:
        return self.wiring(state.structure).reads

    def targets(self, state: Streams) -> tuple[int, ...]:
        return self.wiring(state.structure).targets

    def guarded_streams(self, state: Streams) -> tuple[int, ...]:
        return () if self.kind is Kind.ADDS else self.targets(state)

    def apply(
        self,
        state: Streams,
        sketch: Function | None = None,
        call: Function | None = None,
    ) -> tuple[Update, Tree, Tree]:
        """With a `call`, the branch runs as `call(branch, *inputs)`."""
        wiring = self.wiring(state.structure)
        value, aux = self._evaluate(
            wiring, map(read, map(state.__getitem__, wiring.reads)), call
        )
        if self.kind is Kind.ADDS:
            return self._add(state, wiring.targets, value, None, sketch), value, aux
        return self.update(state, value), value, aux

    def evaluate(
        self, structure: Structure, inputs: Sequence[Array]
    ) -> tuple[Tree, Tree]:
        return self._evaluate(self.wiring(structure), inputs)

    def _evaluate(
        self, wiring: Wiring, inputs: Iterable[Array], call: Function | None = None
    ) -> tuple[Tree, Tree]:
        aux = None
        if wiring.arguments is not None:
            inputs = wiring.arguments.build(iter(inputs))
        branch = self.step.branch
        value = branch(*inputs) if call is None else call(branch, *inputs)
        if self.has_aux:
            value, aux = self._without_aux(value, "the branch", "value")
        if self.kind is Kind.ADDS:
            if wiring.target.rebuild is None and isinstance(
                value, self.backend.array_type
            ):
                return (value,), aux
            return self.terms(value, wiring.target), aux
        if self.step.combine == affine and not (
            isinstance(value, tuple | list)
            and [framework_of(part) for part in value] == [self.backend.name] * 2
        ):
            raise TypeError(
                f"{self.label}: the branch returned {describe(value)}, but `affine` "
                f"needs two {self.backend.name} arrays. Return `(log_scale, shift)`."
            )
        return value, aux

    def terms(self, value: Tree, target: Structure) -> tuple[Array, ...]:
        """The arrays that `add` takes from a value, in the order of the target's."""
        if target.rebuild is None:
            if isinstance(value, self.backend.array_type):
                return (value,)
            wanted = f"one {self.backend.name} array"
        else:
            terms = streams_of(self.backend, value).arranged_as(target)
            if terms is not None and all(
                framework_of(x) == self.backend.name for x in terms
            ):
                return tuple(terms)
            wanted = (
                f"{self.backend.name} arrays, nested as the entry that it updates is"
            )
        raise TypeError(
            f"{self.label}: the branch returned {describe(value)}, but `add` needs "
            f"{wanted}. Return only the value, or return `(value, aux)` and pass "
            "`has_aux=True`."
        )

    def update(
        self, state: Streams, value: Tree, sketch: Function | None = None
    ) -> Update:
        wiring = self.wiring(state.structure)
        if self.kind is Kind.ADDS:
            return self._add(state, wiring.targets, value, None, sketch)
        combine, log_det = self.step.combine, None
        old = Streams.of([state[i] for i in wiring.targets], wiring.target)
        result = (combine.inverse if self.backwards else combine.forward)(
            old.tree(), value
        )
        new = self._returned(result, wiring.target).arranged_as(wiring.target)
        if new is None:
            raise TypeError(
                f"{self.label}: `combine` returned {describe(result)}, but the entry it "
                f"updates is {describe(old.tree())}. Return that structure."
            )
        for x, stream in zip(new, old, strict=True):
            self.check_shape("`combine` returned", x, stream.shape)
        if self.batch_dims is not None and combine.log_det is not None:
            terms = combine.log_det((new if self.backwards else old).tree(), value)
            log_det = self._summed(terms, state)
        return Update(state.put(wiring.targets, new), log_det)

    def revert(
        self, state: Streams, value: Tree, like: Streams, sketch: Function | None = None
    ) -> Update:
        wiring, combine = self.wiring(state.structure), self.step.combine
        if self.kind is Kind.ADDS:
            return self._add(state, wiring.targets, value, like, sketch)
        new, specs = (
            Streams.of([s[i] for i in wiring.targets], wiring.target)
            for s in (state, like)
        )
        old = (combine.forward if self.backwards else combine.inverse)(
            new.tree(), value
        )
        return Update(state.put(wiring.targets, self._rebuilt(old, specs)))

    def check_shape(self, origin: str, array: Array, want: Sequence[int]) -> None:
        if (got := tuple(array.shape)) != (want := tuple(want)):
            raise ValueError(
                f"{self.label}: {origin} shape {got}, but the stream it updates has "
                f"shape {want}. End the branch with a projection or a broadcast to "
                f"{want}."
            )

    def _add(
        self,
        state: Streams,
        targets: Sequence[int],
        terms: Sequence[Array],
        like: Streams | None,
        sketch: Function | None,
    ) -> Update:
        """Add or subtract the terms. With `like`, that undoes the step."""
        new, sketches, plus = list(state), [], (like is None) != self.backwards
        for i, term in zip(targets, terms, strict=True):
            old = state[i]
            if like is not None:
                dtype = like[i].dtype
            else:
                shape = old.planes[0].shape if type(old) is Accumulator else old.shape
                if term.shape != shape:
                    self.check_shape("the branch returned", term, shape)
                dtype = old.dtype
                if term.dtype != dtype or type(old) is not Accumulator:
                    dtype = self._dtype_of_sum(old, term)
            if type(old) is Accumulator:
                new[i], own = self.backend.update_stream(
                    old, term, 1 if plus else -1, dtype, sketch
                )
            else:
                new[i] = old + term if plus else old - term
                own = sketch and sketch(self.backend.detach(term))
                if like is not None:
                    new[i] = self._cast(new[i], like[i])
            sketches.append(own)
        return Update(
            Streams.of(new, state.structure), None, (), None, sketches if sketch else ()
        )

    def _dtype_of_sum(self, stream: Any, value: Array) -> Any:
        """The dtype of `stream + value` in the plain loop, if subtraction can undo it."""
        backend, xp = self.backend, self.backend.xp
        kinds = backend.number(stream), backend.number(value)
        if kinds[1] not in _ADDABLE.get(kinds[0], ()):
            raise TypeError(
                f"{self.label}: the branch returned {describe(value)}, but the stream it "
                f"updates holds {_name(stream)}. {_ADVICE[kinds[0]]}"
            )
        if (
            type(stream) is not Accumulator
            or kinds[1] in ("integer", "bool")
            or getattr(value, "weak_type", False)
        ):
            return stream.dtype
        dtype = xp.result_type(stream.dtype, value.dtype)
        if wide(xp, dtype) == xp.float64 and not stream.grid.double:
            raise TypeError(
                f"{self.label}: the branch returned {_name(value)}, but the streams and "
                "their grid are narrower. Cast the value down, or the state up."
            )
        return dtype

    def _wire(self, structure: Structure) -> Wiring:
        if structure.rebuild is None:
            raise ValueError(
                f"{self.label}: a coupling needs a tuple of streams, but the state is "
                "a single array. Pass `(x, x)`, or split it with a `Rearrange` first."
            )
        target = self._position(structure, self.step.update)
        if self.step.reads is not None:
            reads = [self._position(structure, key) for key in self.step.reads]
        else:
            reads = [i for i in range(len(structure.keys)) if i != target]
            if len(reads) > 1 and not structure.ordered:
                raise ValueError(
                    f"{self.label}: the state is a dict, so the order of the branch's "
                    f"arguments is not clear. Name them, as in `reads="
                    f"{[structure.keys[i] for i in reads]}`."
                )
        if target in reads:
            raise ValueError(
                f"{self.label} reads stream {self.step.update!r}, which it also updates, "
                "so it could not be undone. Take it out of `reads`, or use a `Layer`."
            )
        parts = tuple(structure.children[i] for i in reads)
        nested = any(part.rebuild is not None for part in parts)
        return Wiring(
            tuple(index for i in reads for index in structure.indices(i)),
            Structure(tuple, parts, tuple(reads)) if nested else None,
            structure.indices(target),
            structure.children[target],
        )

    def _position(self, structure: Structure, key: int | str) -> int:
        if (position := structure.position(key)) is not None:
            return position
        count = len(structure.keys)
        if structure.ordered and isinstance(key, int):
            found = (
                f"only {count}. Use indices from 0 to {count - 1}, or pass more streams"
            )
        else:
            found = f"{list(structure.keys)}. Name one of those"
        raise ValueError(
            f"{self.label}: it names stream {key!r}, but the state has {found}."
        )


def _name(x: Array) -> str:
    return str(x.dtype).removeprefix("torch.")


_ADDABLE = {
    "complex": ("complex", "real", "integer", "bool"),
    "real": ("real", "integer", "bool"),
    "integer": ("integer",),
}
_ADVICE = {
    "complex": "Return numbers.",
    "real": "Return its real part, or cast the state to complex.",
    "integer": "Return integers, or cast the state to floating point.",
    "bool": "Adding to it cannot be undone: pass `Combine(operator.xor, operator.xor)`.",
    "key": "Advance a key in a `Layer`, or keep it fixed and fold a counter into it.",
}

"""Traced steps, and how each is run forwards and undone."""

import abc
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, cast, final

import jax
import jax.numpy as jnp

from revcore._base.errors import Label
from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._numerics.fingerprint import (
    absorption,
    fingerprint,
    is_outgrown,
    largest_root,
    misfit,
    mismatch,
)
from revcore._numerics.grid import Accumulator, is_exact, read
from revcore._numerics.guard import Guard
from revcore._numerics.kinks import crossings, level_tallies

from .. import _arrays, _private
from .._arrays import is_inexact
from .._fences import barrier, fence, materialize
from .._trace.jaxpr import TracedFunction, add_cotangents, scaled
from .._trace.kinks import tallies_of
from .._trace.survey import is_fragile, may_differ
from .._trace.variables import Env, Var, pick, vars_in
from .._views import narrowed, views, with_views
from .guard import (
    Drift,
    drift_of,
    nan_factor,
    packed,
    record_of,
    report_drifts,
    unpacked,
)


class RunningSum(NamedTuple):
    """`after = before + term`."""

    before: Var
    term: Var
    after: Var


class _Saved(NamedTuple):
    """What a step's forward leaves for the guard.

    Attributes:
        largest: In an exact segment, the `largest_root` of each stream that it reads.
    """

    fingerprints: list[Array]
    witness: Array | None
    tally: Array | None
    largest: dict[int, Array]


class Backward(NamedTuple):
    """What the nodes of one backward share. They add to `cotangents` and `drifts`.

    Attributes:
        env: The arrays that the forward read.
        active: The vars whose cotangents are wanted.
        guard: What to do about drift.
        tolerance: The relative error that counts as drift.
        slots: How many states a run of steps that is recomputed may keep.
        cotangents: Of the vars, so far.
        drifts: In the order found.
        masks: Whether a stream whose cotangent is `None` is not to be differentiated.
        may_differ: Whether a step may not repeat itself, so that `redo` gets a wrong input.
        largest: The `largest_roots` of the span.
        passes: Of the loops around the node.
    """

    env: Env
    active: set[Var]
    guard: Guard
    tolerance: float
    slots: int
    cotangents: Env
    drifts: list[Drift]
    masks: bool = False
    may_differ: bool = False
    largest: Mapping[int, Array] = MappingProxyType({})
    passes: tuple[Array, ...] = ()


class TracedNode(abc.ABC):
    """Traced steps. They close over no array."""

    @property
    @abc.abstractmethod
    def inputs(self) -> list[Var]:
        """The vars that it reads and does not write."""

    @property
    @abc.abstractmethod
    def outputs(self) -> list[Var]:
        """The vars that it writes."""

    @abc.abstractmethod
    def forward(self, env: Env, state: Streams) -> Streams:
        """Run it, and add its outputs to `env`."""


class ReversibleNode(TracedNode):
    """Traced steps that can be undone."""

    @abc.abstractmethod
    def record(self, env: Env, state: Streams, guard: Guard) -> tuple[Streams, Tree]:
        """`forward`, and the little that `undo` needs besides `env`."""

    @abc.abstractmethod
    def mark_active(self, active: set[Var]) -> None:
        """Add to `active` the outputs that can have a derivative."""

    @property
    @abc.abstractmethod
    def result(self) -> Streams:
        """The types of the state that it gives."""

    @abc.abstractmethod
    def needed(self, state: Streams) -> Streams:
        """What `redo` needs of its input. `widened` makes a state of it again."""

    @abc.abstractmethod
    def redo(
        self, backward: Backward, state: Streams, cotangent: Streams, saved: Tree
    ) -> Streams:
        """From the true input and the output's cotangent, the input's cotangent."""

    @abc.abstractmethod
    def undo(
        self, backward: Backward, state: Streams, cotangent: Streams, saved: Tree
    ) -> tuple[Streams, Streams]:
        """From the output and its cotangent, the input and its cotangent.

        They are right if no drift that it notes is above its tolerance.
        """


def masked(streams: Streams, like: Streams | None) -> Streams:
    """`streams`, with `None` where `like` has."""
    return (
        streams
        if like is None
        else streams.map(lambda x, y: None if y is None else x, like)
    )


def inputs_of(parts: Sequence[TracedNode | TracedFunction]) -> list[Var]:
    """What `parts` read that none of them writes."""
    written = set(outputs_of(parts))
    return sorted({var for part in parts for var in part.inputs} - written)


def outputs_of(parts: Sequence[TracedNode | TracedFunction]) -> list[Var]:
    return [var for part in parts for var in part.outputs]


def run(nodes: Sequence[TracedNode], env: Env, state: Streams) -> Streams:
    for node in nodes:
        state = node.forward(env, state)
    return state


def record(
    nodes: Sequence[ReversibleNode], env: Env, state: Streams, guard: Guard
) -> tuple[Streams, list[Tree]]:
    saved = []
    for node in nodes:
        state, own = node.record(env, state, guard)
        saved.append(own)
    return state, saved


def undo(
    nodes: Sequence[ReversibleNode],
    backward: Backward,
    state: Streams,
    cotangent: Streams,
    saved: Sequence[Tree],
) -> tuple[Streams, Streams]:
    for node, own in zip(reversed(nodes), reversed(saved), strict=True):
        state, cotangent = node.undo(backward, state, cotangent, own)
    return state, cotangent


@final
@dataclass(frozen=True, eq=False)
class TracedStep(ReversibleNode):
    """One step, in the three parts that `revcore._program.steps` describes.

    Attributes:
        reads: The streams that `branch` takes.
        used: The streams of its input on which its derivatives depend.
        eps: Of the coarsest precision that it computes in.
        revert: `None` unless it is to be undone.
        fence: Whether to keep XLA from fusing it with its neighbours. Outside a scan,
            it would chain their elementwise work, and keep every link's operands.
        running_sum: How to add its log-determinant to the span's, if it does so itself.
        witness: For sketches of all that it gives, if it may not repeat itself.
        recalled: The vars of the side output, if `revert` takes that, and the types of
            those that it does not read.
    """

    label: Label
    update: TracedFunction
    branch: TracedFunction | None = None
    revert: TracedFunction | None = None
    reads: tuple[int, ...] = ()
    used: tuple[int, ...] = ()
    backwards: bool = False
    fence: bool = False
    running_sum: RunningSum | None = None
    witness: Var | None = None
    recalled: tuple[Any, ...] | None = None
    eps: float = 0.0

    @property
    def _calls(self) -> list[TracedFunction]:
        return [call for call in (self.branch, self.update) if call is not None]

    @property
    def result(self) -> Streams:
        return cast(Streams, self.update.result)

    @property
    def inputs(self) -> list[Var]:
        read = inputs_of([*self._calls, *filter(None, [self.revert])])
        return read + vars_in(self.recalled)

    @property
    def outputs(self) -> list[Var]:
        return [
            *outputs_of(self._calls),
            *([self.running_sum.after] if self.running_sum else []),
            *filter(None, [self.witness]),
        ]

    def forward(self, env: Env, state: Streams) -> Streams:
        return self._apply(env, state, replayed=False)[0]

    def record(self, env: Env, state: Streams, guard: Guard) -> tuple[Streams, Tree]:
        after, value = self._apply(env, state, replayed=True)
        saved = None
        if guard.on_drift != "ignore":
            prints = [_fingerprint(read(state[i]), self.eps) for i in self.used]
            witness = env[self.witness] if self.witness else None
            saved = _Saved(
                prints,
                witness,
                self._tally(env, state, value),
                _largest_in(state, self.used),
            )
        # Tying them to the state keeps XLA from putting them off.
        total = pick(env, [self.running_sum.after] if self.running_sum else [])
        after, saved, total = self._fenced_off(after, saved, total)
        env.update(total)
        return after, saved

    def mark_active(self, active: set[Var]) -> None:
        for call in self._calls:
            call.mark_active(active)

    def needed(self, state: Streams) -> Streams:
        return narrowed(state)

    def undo(
        self, backward: Backward, state: Streams, cotangent: Streams, saved: Tree
    ) -> tuple[Streams, Streams]:
        return self._back(backward, state, cotangent, saved, self.revert)

    def redo(
        self, backward: Backward, state: Streams, cotangent: Streams, saved: Tree
    ) -> Streams:
        return self._back(backward, state, cotangent, saved, None)[1]

    def _back(
        self,
        backward: Backward,
        state: Streams,
        cotangent: Streams,
        saved: Tree,
        revert: TracedFunction | None,
    ) -> tuple[Streams, Streams]:
        """With no `revert`, the state is the input."""
        env, active, cotangents = backward.env, backward.active, backward.cotangents
        value, written = None, Env()
        if self.branch is not None:
            inputs = [materialize(state[i]) for i in self.reads]
            value, written, pull_branch = self.branch.vjp(
                env, active, cotangents, lambda call, inputs: call(*inputs), inputs
            )
            value = barrier(value)
        given = before = state
        error = jnp.float32(0)
        if revert is not None:
            recalled = self.recalled and tuple(
                env[x] if isinstance(x, Var) else _private.zeros(x)
                for x in self.recalled
            )
            given = before = revert(env, state, recalled or value)[0]
        if revert is not None and saved:
            error = self._error_of(backward, before, state, saved)
            if is_fragile(self.update) and before.specs() == state.specs():
                # The result will be dropped, so any state that the step can take will do.
                is_off = error > backward.tolerance
                given = jax.tree.map(partial(jnp.where, is_off), state, before)
            if saved.tally is not None:
                crossed = crossings(
                    _arrays, saved.tally, self._tally(env, given, value)
                )
                error = jnp.maximum(error, jnp.nan_to_num(crossed, nan=jnp.inf))
        like = cotangent if backward.masks else None

        def update(call: Any, streams: Streams, value: Tree) -> Streams:
            return masked(views(call(with_views(given, streams), value)), like)

        after, sides, pull = self.update.vjp(
            env, active, cotangents, update, masked(views(given), like), value
        )
        if revert is not None and saved and self.used != self.reads:
            earlier = before if len(before) == len(state) else state
            rows = zip(earlier.map(read), state.map(read), after, strict=True)
            moved = [row for row in rows if row[2] is not None and row[2] is not row[1]]
            error = jnp.maximum(error, _mismatch(moved, self.eps))
        drifts, factor = [], None
        if saved and self.witness:
            again = self.testify(value, after, written | sides)
            drifts.append(drift_of(self.witness, saved.witness, again, backward.passes))
        if revert is None:
            faults = list(drifts)
            if backward.may_differ and backward.guard.on_drift == "nan":
                used = [read(before[i]) for i in self.used]
                off = _misfit(used, saved.fingerprints, self.eps)
                faults.append(Drift(off, (), self.label, 30 * backward.tolerance, True))
            factor = nan_factor(backward.guard, faults)
        if saved and (revert is not None or backward.guard.observer):
            where = self.label, backward.tolerance, self.backwards
            drifts.append(Drift(error, backward.passes, *where))
        if self.branch is None:
            cotangent, _ = pull(scaled(cotangent, factor), factor)
        else:
            cotangent, of_value = pull(cotangent, factor)
            (of_inputs,) = pull_branch(scaled(of_value, factor), factor)
            for i, term in zip(self.reads, of_inputs, strict=True):
                if cotangent[i] is not None:
                    cotangent = cotangent.put([i], [cotangent[i] + term])
        own = pick(cotangents, self.inputs)
        if revert is None:
            before = state.map(lambda _: None)
            if backward.guard.on_drift == "raise":
                cotangent, own = report_drifts(backward.guard, drifts, (cotangent, own))
            drifts = []
        # Finish this step's gradients before the next step's replay starts.
        before, cotangent, own, drifts = self._fenced_off(
            before, cotangent, own, drifts
        )
        cotangents.update(own)
        backward.drifts.extend(drifts)
        return before, cotangent

    def _error_of(
        self, backward: Backward, before: Streams, after: Streams, saved: _Saved
    ) -> Array:
        """That of the input which its inverse has made."""
        used = [read(before[i]) for i in self.used]
        errors = [_misfit(used, saved.fingerprints, self.eps)]
        for i in saved.largest:
            kept = unpacked(saved.fingerprints[self.used.index(i)])
            bits = 106 if before[i].grid.double else 48
            is_lost = is_outgrown(_arrays, kept, backward.largest[i], bits)
            errors.append(jnp.where(is_lost, jnp.float32(jnp.inf), 0))
        for i in () if is_exact(before) else range(min(len(before), len(after))):
            if before[i] is not after[i]:
                errors += absorption(_arrays, before[i], after[i], self.eps)
        return jnp.nan_to_num(functools.reduce(jnp.maximum, errors), nan=jnp.inf)

    def _fenced_off(self, *parts: Tree) -> Any:
        return fence(parts) if self.fence else barrier(parts)

    def _apply(
        self, env: Env, state: Streams, *, replayed: bool
    ) -> tuple[Streams, Tree]:
        value, written = None, Env()
        if self.branch is not None:
            inputs = map(
                materialize if replayed else read, (state[i] for i in self.reads)
            )
            value, written = self.branch(env, *inputs)
            value = barrier(value) if replayed else value
            env.update(written)
        state, sides = self.update(env, state, value)
        env.update(sides)
        if self.witness:
            env[self.witness] = self.testify(value, views(state), written | sides)
        if (sums := self.running_sum) and sums.before in env:
            env[sums.after] = env[sums.before] + env[sums.term]
        return state, value

    def _tally(self, env: Env, before: Streams, value: Tree) -> Array | None:
        """Of its kinks, unless its state is exact, and so comes back on the same side."""
        if is_exact(before):
            return None
        tallies = tallies_of(self.update, env, before, value)
        if self.branch is not None:
            tallies += tallies_of(self.branch, env, *(before[i] for i in self.reads))
        tallies += level_tallies(_arrays, [before[i] for i in self.used])
        return sum(tallies[1:], tallies[0]) if tallies else None

    def testify(self, value: Tree, after: Streams, written: Env) -> Array:
        """The witness: of the value, perhaps the streams, and floating side outputs."""
        is_foreign = self.branch is None or may_differ(self.update)
        given = jax.tree.leaves((value, after if is_foreign else None))
        given += filter(is_inexact, written.values())
        return jnp.stack([record_of(x).astype(jnp.float32) for x in given])


@partial(jax.jit, static_argnums=1)
def _fingerprint(x: Array, eps: float) -> Array:
    return packed(fingerprint(_arrays, x, eps))


@partial(jax.jit, static_argnums=2)
def _misfit(arrays: list[Array], kept: list[Array], eps: float) -> Array:
    """The worst of those of some arrays, and infinite in place of NaN."""
    worst = jnp.float32(0)
    for x, own in zip(arrays, kept, strict=True):
        error = misfit(_arrays, x, unpacked(own), eps)
        worst = jnp.maximum(worst, error.astype(jnp.float32))
    return jnp.where(jnp.isnan(worst), jnp.inf, worst)


@partial(jax.jit, static_argnums=1)
def _mismatch(streams: list[tuple[Array, ...]], eps: float) -> Array:
    error = mismatch(_arrays, streams, eps).astype(jnp.float32)
    return jnp.where(jnp.isnan(error), jnp.inf, error)


def share_sums(nodes: Sequence[TracedNode], cotangents: Env) -> None:
    """Hand the cotangent of a running sum to its terms."""
    for node in reversed(nodes):
        sums = node.running_sum if isinstance(node, TracedStep) else None
        if sums and sums.after in cotangents:
            of_sum = cotangents.pop(sums.after)
            add_cotangents(cotangents, [(sums.before, of_sum), (sums.term, of_sum)])


def _largest_in(state: Streams, indices: Iterable[int]) -> dict[int, Array]:
    sums = [i for i in indices if type(state[i]) is Accumulator]
    return {i: largest_root(_arrays, read(state[i])) for i in sums}


def largest_roots(saved: Tree, last: Streams) -> dict[int, Array]:
    """Of each accumulator of a span, at any time at which that bears on a step."""
    found = _largest_in(last, range(len(last)))
    for own in jax.tree.leaves(saved, is_leaf=lambda x: isinstance(x, _Saved)):
        for i, roots in own.largest.items() if isinstance(own, _Saved) else ():
            top = jnp.max(roots)
            found[i] = (
                jnp.maximum(found[i].astype(top.dtype), top) if i in found else top
            )
    return found

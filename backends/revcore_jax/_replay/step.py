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
    Precision,
    absorption,
    dilutes,
    is_outgrown,
    strictness,
)
from revcore._numerics.grid import Accumulator, is_exact, read
from revcore._numerics.guard import Allowance, Guard
from revcore._numerics.kinks import crossings, level_tallies
from revcore._numerics.sketch import as_reals

from .. import _arrays, _private
from .._arrays import is_inexact
from .._fences import barrier, fence, materialize
from .._trace.jaxpr import TracedFunction, add_cotangents, scaled
from .._trace.kinks import tallies_of
from .._trace.survey import is_fragile, may_differ
from .._trace.variables import Env, Var, pick, vars_in
from .._views import narrowed, views, with_views
from .fingerprints import (
    ExactFingerprint,
    Fingerprint,
    fingerprint,
    largest_root,
    misfit,
    mismatch,
)
from .guard import Drift, drift_of, nan_factor, record_of, report_drifts

_LARGE = 2**14  # From so many elements on, a kernel costs less than its work.


class RunningSum(NamedTuple):
    """`after = before + term`."""

    before: Var
    term: Var
    after: Var


class _Saved(NamedTuple):
    """What a step's forward leaves for the guard. Its fingerprints are by stream."""

    fingerprints: dict[int, Fingerprint]
    witness: Array | None
    tally: Array | None


class Backward(NamedTuple):
    """What the nodes of one backward share. They add to `cotangents` and `drifts`.

    Attributes:
        env: The arrays that the forward read.
        active: The vars whose cotangents are wanted.
        guard: What to do about drift.
        allowance: The relative error that counts as drift.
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
    allowance: Allowance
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
        """`forward`, and the little that `undo` needs besides `env`.

        A `guard` that does not ignore drift has the tolerance of that backward.
        """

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
        eps: Of the precision that its inverse is held to.
        revert: `None` unless it is to be undone.
        fence: Whether to keep XLA from fusing it with its neighbours. Outside a scan,
            it would chain their elementwise work, and keep every link's operands.
        in_loop: Whether it is in the body of a scan.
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
    in_loop: bool = False
    running_sum: RunningSum | None = None
    witness: Var | None = None
    recalled: tuple[Any, ...] | None = None
    eps: float = 0.0

    @property
    def _calls(self) -> list[TracedFunction]:
        return [call for call in (self.branch, self.update) if call is not None]

    @property
    def _has_own_inverse(self) -> bool:
        """Whether it is more than an addition, whose slopes depend on what it reads."""
        return self.used != self.reads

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
            tolerance = cast(float, guard.tolerance)
            prints = {
                i: fingerprint(state[i], self.eps, tolerance, self.in_loop)
                for i in self.used
            }
            witness = env[self.witness] if self.witness else None
            saved = _Saved(prints, witness, self._tally(env, state, value))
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
                is_off = error > backward.allowance.limit
                given = jax.tree.map(partial(jnp.where, is_off), state, before)
            if saved.tally is not None:
                crossed = crossings(
                    _arrays, saved.tally, self._tally(env, given, value)
                )
                error = _worst([error, crossed / backward.allowance.for_kinks])
        like = cotangent if backward.masks else None

        def update(call: Any, streams: Streams, value: Tree) -> Streams:
            return masked(views(call(with_views(given, streams), value)), like)

        after, sides, pull = self.update.vjp(
            env, active, cotangents, update, masked(views(given), like), value
        )
        if revert is not None and saved and self._has_own_inverse:
            earlier = before if len(before) == len(state) else state
            rows = zip(earlier.map(read), state.map(read), after, strict=True)
            moved = [row for row in rows if row[2] is not None and row[2] is not row[1]]
            error = _worst([error, mismatch(moved, self.eps, backward.allowance)])
        drifts, factor = [], None
        if saved and self.witness:
            again = self.testify(value, after, written | sides)
            drifts.append(drift_of(self.witness, saved.witness, again, backward.passes))
        if revert is None:
            faults = list(drifts)
            if backward.may_differ and backward.guard.on_drift == "nan":
                off = _worst(self._misfits(backward, before, saved).values())
                faults.append(
                    Drift(off, (), self.label, 30 * backward.allowance.limit, True)
                )
            factor = nan_factor(backward.guard, faults)
        if saved and (revert is not None or backward.guard.observer):
            where = self.label, backward.allowance.limit, self.backwards
            drifts.append(Drift(error, backward.passes, *where))
        if self.branch is None:
            cotangent, _ = pull(scaled(cotangent, factor), factor)
        else:
            cotangent, of_value = pull(cotangent, factor)
            of_value = scaled(scaled(of_value, factor), _one_after(value))
            (of_inputs,) = pull_branch(of_value, factor)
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
        misfits, errors = self._misfits(backward, before, saved), []
        allowance = backward.allowance
        for i, kept in saved.fingerprints.items():
            if isinstance(kept, ExactFingerprint):
                bits = 106 if before[i].grid.double else 48
                is_lost = is_outgrown(jnp, kept.usual, backward.largest[i], bits)
                errors.append(jnp.where(is_lost, jnp.float32(jnp.inf), 0))
        for i, (old, new) in enumerate(zip(before, after, strict=False)):
            if is_exact(before) or old is new or not is_inexact(old):
                continue
            if old.shape == new.shape and old.size:
                precision = Precision.of(_arrays, old, self.eps)
                pair = as_reals(_arrays, old), as_reals(_arrays, new)
                if dilutes(old.shape, precision):
                    errors.append(absorption(_arrays, *pair, precision))
                is_strict = precision.is_strict(allowance)
                if is_strict and self._has_own_inverse and i in misfits:
                    usual = saved.fingerprints[i].usual
                    misfits[i] *= strictness(
                        _arrays, *pair, usual, precision.own, allowance
                    )
        return _worst([*misfits.values(), *errors])

    def _misfits(
        self, backward: Backward, state: Streams, saved: _Saved
    ) -> dict[int, Array]:
        return {
            i: misfit(state[i], kept, self.eps, backward.allowance.limit, self.in_loop)
            for i, kept in saved.fingerprints.items()
        }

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


def _one_after(value: Tree) -> Array | None:
    """A factor of 1 that XLA cannot know before it has made a large `value`.

    It holds a branch's backward until its replay has ended. XLA's CPU backend would
    interleave the two, whatever barriers say, and so hold the temporaries of both.
    """
    for x in filter(is_inexact, jax.tree.leaves(value)):
        if x.size >= _LARGE and not _arrays.is_on_mesh(x):
            first = jax.lax.stop_gradient(x)[(0,) * x.ndim]
            return jnp.where(jnp.isnan(first) & jnp.isfinite(first), 0.0, 1.0)
    return None


def _worst(errors: Iterable[Array]) -> Array:
    """The largest, and infinite in place of NaN."""
    worst = functools.reduce(jnp.maximum, errors, jnp.float32(0)).astype(jnp.float32)
    return jnp.where(jnp.isnan(worst), jnp.inf, worst)


def share_sums(nodes: Sequence[TracedNode], cotangents: Env) -> None:
    """Hand the cotangent of a running sum to its terms."""
    for node in reversed(nodes):
        sums = node.running_sum if isinstance(node, TracedStep) else None
        if sums and sums.after in cotangents:
            of_sum = cotangents.pop(sums.after)
            add_cotangents(cotangents, [(sums.before, of_sum), (sums.term, of_sum)])


def largest_roots(saved: Tree, last: Streams) -> dict[int, Array]:
    """Of each accumulator of a span, at any time at which that bears on a step."""
    found = {
        i: [largest_root(read(stream))]
        for i, stream in enumerate(last)
        if type(stream) is Accumulator
    }
    for own in jax.tree.leaves(saved, is_leaf=lambda x: isinstance(x, _Saved)):
        for i, kept in own.fingerprints.items() if isinstance(own, _Saved) else ():
            if isinstance(kept, ExactFingerprint):
                found.setdefault(i, []).append(jnp.max(kept.largest))
    return {i: functools.reduce(jnp.maximum, roots) for i, roots in found.items()}

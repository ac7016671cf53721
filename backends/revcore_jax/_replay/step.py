"""Traced steps, and how each is run forwards and undone."""

import abc
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp

from revcore._base.errors import Label
from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._numerics.drift import Scale, drift
from revcore._numerics.grid import read
from revcore._numerics.guard import Guard, Rebuilt, how_rebuilt
from revcore._numerics.sketch import Sketch, forward_sketch, projections, unmasked
from revcore._strategies.repair import quantities

from .. import _arrays, _private
from .._arrays import barrier, fence, is_inexact, materialize, views, with_views
from .._trace.jaxpr import TracedFunction, add_cotangents, scaled
from .._trace.survey import is_fragile, may_differ
from .._trace.variables import Env, Var, pick, vars_in


@jax.tree_util.register_dataclass
@final
@dataclass(frozen=True)
class Drift:
    """How far one step's replay was from its forward, in each pass of its loops."""

    error: Array
    label: Label = field(metadata={"static": True})
    rebuilt: Rebuilt = field(metadata={"static": True})
    tolerance: float = field(metadata={"static": True})
    backwards: bool = field(metadata={"static": True})


class RunningSum(NamedTuple):
    """`after = before + term`."""

    before: Var
    term: Var
    after: Var


class Backward(NamedTuple):
    """What the nodes of one backward share. They add to `cotangents` and `drifts`.

    Attributes:
        env: The arrays that the forward read.
        active: The vars whose cotangents are wanted.
        guard: What to do about drift.
        tolerance: The relative error that counts as drift.
        scale: The span's, or `None` if a step that drifts will be recomputed.
        floors: The least that guarded arrays count for, by their roles.
        cotangents: Of the vars, so far.
        drifts: In the order found.
        masks: Whether a stream whose cotangent is `None` is not to be differentiated.
    """

    env: Env
    active: set[Var]
    guard: Guard
    tolerance: float
    scale: Scale | None
    floors: dict[Hashable, Array]
    cotangents: Env
    drifts: list[Drift]
    masks: bool = False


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

    @abc.abstractmethod
    def sketches(self, saved: Tree) -> Iterator[tuple[Hashable, Array]]:
        """Those that `record` saved, each with its role. A stream's role is its index."""

    @abc.abstractmethod
    def undo(
        self, backward: Backward, state: Streams, cotangent: Streams, saved: Tree
    ) -> tuple[Streams, Streams]:
        """From the output and its cotangent, the input and its cotangent."""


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
        guarded_streams: The streams of its input that the guard checks.
        revert: `None` unless it is to be undone.
        fence: Whether to keep XLA from fusing it with its neighbours. Outside a scan,
            it would chain their elementwise work, and keep every link's operands.
        running_sum: How to add its log-determinant to the span's, if it does so itself.
        witness: For sketches of all that it gives, if it may not repeat itself.
        recalled: The vars of the side output, if `revert` takes that, and the types of
            those that it does not read.
        repairs: Whether its inverse gives only a guess.
    """

    label: Label
    update: TracedFunction
    branch: TracedFunction | None = None
    revert: TracedFunction | None = None
    reads: tuple[int, ...] = ()
    guarded_streams: tuple[int, ...] = ()
    backwards: bool = False
    fence: bool = False
    running_sum: RunningSum | None = None
    witness: Var | None = None
    recalled: tuple[Any, ...] | None = None
    repairs: bool = False

    @property
    def _calls(self) -> list[TracedFunction]:
        return [call for call in (self.branch, self.update) if call is not None]

    @property
    def _hurries(self) -> bool:
        """Whether sketches try without a mask first. Around a branch that costs memory."""
        return self.branch is None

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
        sketches = []
        if guard.on_drift != "ignore":
            # Tying the sketches to the state keeps XLA from putting them off.
            sketches = [
                record_of(x, self._hurries) for x in self._guarded(value, state)
            ]
            sketches += [env[self.witness]] if self.witness else []
        total = {}
        if sums := self.running_sum:
            total[sums.after] = env[sums.before] + env[sums.term]
        after, sketches, total = self._fenced_off(after, sketches, total)
        env.update(total)
        return after, sketches

    def sketches(self, saved: Tree) -> Iterator[tuple[Hashable, Array]]:
        return zip(self._roles(len(saved)), saved, strict=True)

    def mark_active(self, active: set[Var]) -> None:
        for call in self._calls:
            call.mark_active(active)

    def undo(
        self, backward: Backward, state: Streams, cotangent: Streams, saved: Tree
    ) -> tuple[Streams, Streams]:
        assert self.revert is not None
        env, active, cotangents = backward.env, backward.active, backward.cotangents
        if (sums := self.running_sum) and sums.after in cotangents:
            of_sum = cotangents.pop(sums.after)
            add_cotangents(cotangents, [(sums.before, of_sum), (sums.term, of_sum)])
        value, written = None, Env()
        if self.branch is not None:
            inputs = [materialize(state[i]) for i in self.reads]
            value, written, pull_branch = self.branch.vjp(
                env, active, cotangents, lambda call, inputs: call(*inputs), inputs
            )
            value = barrier(value)
        recalled = self.recalled and tuple(
            env[x] if isinstance(x, Var) else _private.zeros(x) for x in self.recalled
        )
        before, _ = self.revert(env, state, recalled or value)

        seen = (
            [projections_of(x, self._hurries) for x in self._guarded(value, before)]
            if saved
            else []
        )
        given = before
        if self.repairs and is_fragile(self.update) and before.specs() == state.specs():
            # The result will be dropped, so any state that the step can take will do.
            error = worst_drift(saved[: len(seen)], seen, None, [None] * len(seen))
            given = jax.tree.map(
                partial(jnp.where, error > backward.tolerance), state, before
            )
        like = cotangent if backward.masks else None

        def update(call: Any, streams: Streams, value: Tree) -> Streams:
            return masked(views(call(with_views(given, streams), value)), like)

        after, sides, pull = self.update.vjp(
            env, active, cotangents, update, masked(views(given), like), value
        )
        if self.witness and saved:
            seen.append(self.testify(value, after, written | sides)[:, :-1])
        nan_factor = self._check(backward, how_rebuilt(before), seen, saved)
        if self.branch is None:
            cotangent, _ = pull(scaled(cotangent, nan_factor), nan_factor)
        else:
            cotangent, of_value = pull(cotangent, nan_factor)
            (of_inputs,) = pull_branch(scaled(of_value, nan_factor), nan_factor)
            for i, term in zip(self.reads, of_inputs, strict=True):
                if cotangent[i] is not None:
                    cotangent = cotangent.put([i], [cotangent[i] + term])
        # Finish this step's gradients before the next step's replay starts.
        before, cotangent, own = self._fenced_off(
            before, cotangent, pick(cotangents, self.inputs)
        )
        cotangents.update(own)
        return before, cotangent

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
        return state, value

    def testify(self, value: Tree, after: Streams, written: Env) -> Array:
        """The witness: of the value, perhaps the streams, and floating side outputs."""
        is_foreign = self.branch is None or may_differ(self.update)
        given = jax.tree.leaves((value, after if is_foreign else None))
        given += filter(is_inexact, written.values())
        return jnp.stack([record_of(x).astype(jnp.float32) for x in given])

    def _guarded(self, value: Tree, before: Streams) -> list[Array]:
        streams = [read(before[i]) for i in self.guarded_streams]
        parts = [
            part for x in streams if self.repairs for part in quantities(_arrays, x)
        ]
        return [*streams, *jax.tree.leaves(value), *parts]

    def _roles(self, count: int) -> list[Hashable]:
        streams = self.guarded_streams
        return [*streams, *((streams, i) for i in range(count - len(streams)))]

    def _check(
        self, backward: Backward, rebuilt: Rebuilt, seen: list[Array], saved: Tree
    ) -> Array | None:
        """Note the replay's drift, and give NaN if it is too large, else 1."""
        if not saved:
            return None
        floors = list(map(backward.floors.get, self._roles(len(saved))))
        error, tolerance = (
            worst_drift(saved, seen, backward.scale, floors),
            backward.tolerance,
        )
        backward.drifts.append(
            Drift(error, self.label, rebuilt, tolerance, self.backwards)
        )
        if backward.guard.observer is not None or backward.scale is None:
            return None
        return jnp.where(error > tolerance, jnp.nan, 1.0)


def unpacked(record: Array) -> Sketch:
    return Sketch(record[..., :-1], record[..., -1])


def _packed(sketch: Sketch) -> Array:
    return jnp.concat([sketch.projections, sketch.norm[None]])


@partial(jax.jit, static_argnums=1)
def projections_of(x: Array, hurry: bool) -> Array:
    careful = partial(projections, _arrays, x)
    if hurry:
        return _arrays.if_not_finite(unmasked(_arrays, x).projections, careful)
    return careful()


@partial(jax.jit, static_argnums=1)
def record_of(x: Array, hurry: bool = False) -> Array:
    """The forward's sketch as one array, which a scan stacks in one operation."""

    def careful() -> Array:
        return _packed(forward_sketch(_arrays, x))

    if hurry:
        return _arrays.if_not_finite(_packed(unmasked(_arrays, x)), careful)
    return careful()


@jax.jit
def worst_drift(
    kept: list[Array],
    seen: list[Array],
    scale: Scale | None,
    floors: list[Array | None],
) -> Array:
    """Over some records, and a replay's projections of the same arrays."""
    errors = []
    for record, replayed, floor in zip(kept, seen, floors, strict=True):
        own = scale if scale is None or floor is None else scale._replace(least=floor)
        errors.append(drift(_arrays, unpacked(record), replayed, own).max())
    return jnp.max(jnp.stack([error.astype(jnp.float32) for error in errors]))

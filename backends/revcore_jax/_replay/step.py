"""Traced steps, and how each is run forwards and undone."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp

from revcore._base.errors import Label
from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._numerics.grid import read
from revcore._numerics.guard import Guard, Rebuilt, guarded_arrays, how_rebuilt
from revcore._numerics.sketch import Sketch, drift, forward_sketch, projections

from .. import _arrays
from .._arrays import barrier, fence, materialize, views, with_views
from .._trace.jaxpr import TracedFunction, add_cotangents, scaled
from .._trace.variables import Env, Var, pick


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
        scale: The span's `scale_of`, for guarded arrays that are faint or all zero.
        cotangents: Of the vars, so far.
        drifts: In the order found.
    """

    env: Env
    active: set[Var]
    guard: Guard
    tolerance: float
    scale: Array | None
    cotangents: Env
    drifts: list[Drift]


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
    def undo(
        self, backward: Backward, state: Streams, cotangent: Streams, saved: Tree
    ) -> tuple[Streams, Streams]:
        """From the output and its cotangent, the input and its cotangent."""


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

    @property
    def _calls(self) -> list[TracedFunction]:
        return [call for call in (self.branch, self.update) if call is not None]

    @property
    def inputs(self) -> list[Var]:
        return inputs_of([*self._calls, *filter(None, [self.revert])])

    @property
    def outputs(self) -> list[Var]:
        return [
            *outputs_of(self._calls),
            *([self.running_sum.after] if self.running_sum else []),
        ]

    def forward(self, env: Env, state: Streams) -> Streams:
        return self._apply(env, state, replayed=False)[0]

    def record(self, env: Env, state: Streams, guard: Guard) -> tuple[Streams, Tree]:
        after, value = self._apply(env, state, replayed=True)
        seen = []
        if guard.on_drift != "ignore":
            seen = guarded_arrays(_arrays, value, state, self.guarded_streams)
        # Tying the sketches to the state keeps XLA from putting them off.
        sketches = list(map(_record_of, seen))
        total = {}
        if sums := self.running_sum:
            total[sums.after] = env[sums.before] + env[sums.term]
        after, sketches, total = self._fenced_off(after, sketches, total)
        env.update(total)
        return after, sketches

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
        value = None
        if self.branch is not None:
            inputs = [materialize(state[i]) for i in self.reads]
            value, pull_branch = self.branch.vjp(
                env, active, cotangents, lambda call, inputs: call(*inputs), inputs
            )
            value = barrier(value)
        before, _ = self.revert(env, state, value)
        nan_factor = self._check(backward, before, value, saved)

        def update(call: Any, streams: Streams, value: Tree) -> Streams:
            return views(call(with_views(before, streams), value))

        _, pull = self.update.vjp(env, active, cotangents, update, views(before), value)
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
        value = None
        if self.branch is not None:
            inputs = map(
                materialize if replayed else read, (state[i] for i in self.reads)
            )
            value, written = self.branch(env, *inputs)
            value = barrier(value) if replayed else value
            env.update(written)
        state, written = self.update(env, state, value)
        env.update(written)
        return state, value

    def _check(
        self, backward: Backward, before: Streams, value: Tree, saved: Tree
    ) -> Array | None:
        """Note the replay's drift, and give NaN if it is too large, else 1."""
        if not saved:
            return None
        seen = guarded_arrays(_arrays, value, before, self.guarded_streams)
        rebuilt = how_rebuilt(before)
        tolerance = backward.tolerance
        error = _worst_drift(saved, seen, backward.scale)
        backward.drifts.append(
            Drift(error, self.label, rebuilt, tolerance, self.backwards)
        )
        if backward.guard.observer is not None:
            return None
        return jnp.where(error > tolerance, jnp.nan, 1.0)


@jax.jit
def _record_of(x: Array) -> Array:
    """The forward's sketch as one array, which a scan stacks in one operation."""
    sketch = forward_sketch(_arrays, x)
    return jnp.concat([sketch.projections, sketch.norm[None]])


@jax.jit
def _worst_drift(kept: list[Array], seen: list[Array], scale: Array) -> Array:
    errors = [
        drift(_arrays, Sketch(row[:-1], row[-1]), projections(_arrays, x), scale)
        for row, x in zip(kept, seen, strict=True)
    ]
    return jnp.max(jnp.stack([error.astype(jnp.float32) for error in errors]))

"""Traced steps, and how each is run forwards and undone."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp

from revcore._base.errors import Label
from revcore._base.types import Array, State, Tree
from revcore._numerics.grid import read
from revcore._numerics.guard import (
    Guard,
    Rebuilt,
    drift,
    how_rebuilt,
    reference,
    sketch,
    witnesses,
)
from revcore_jax._arrays import afresh, barrier, fence, fuse, views, with_views
from revcore_jax._trace.jaxpr import Call, accumulate, scaled
from revcore_jax._trace.variables import Env, Ref, pick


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


class Backward(NamedTuple):
    """What the nodes of one backward share. They add to the last two.

    Attributes:
        env: The arrays that the forward read.
        active: The refs whose cotangents are wanted.
        guard: What to do about drift.
        tolerance: From what relative error on.
        scale: The guard's yardstick.
        cotangents: Of the refs, so far.
        drifts: In the order found.
    """

    env: Env
    active: set[Ref]
    guard: Guard
    tolerance: float
    scale: Array | None
    cotangents: Env
    drifts: list[Drift]


class Node(abc.ABC):
    """Traced steps. They close over no array."""

    @property
    @abc.abstractmethod
    def inputs(self) -> list[Ref]:
        """The refs that it reads and does not write."""

    @property
    @abc.abstractmethod
    def outputs(self) -> list[Ref]:
        """The refs that it writes."""

    @abc.abstractmethod
    def forward(self, env: Env, state: State) -> State:
        """Run it, and add its outputs to `env`."""


class Reversible(Node):
    """Traced steps that can be undone."""

    @abc.abstractmethod
    def record(self, env: Env, state: State, guard: Guard) -> tuple[State, Tree]:
        """`forward`, and the little that `undo` needs besides `env`."""

    @abc.abstractmethod
    def spread(self, active: set[Ref]) -> None:
        """Add to `active` the outputs that can have a derivative."""

    @abc.abstractmethod
    def undo(
        self, backward: Backward, state: State, cotangent: State, saved: Tree
    ) -> tuple[State, State]:
        """From the output and its cotangent, the input and its cotangent."""


def inputs_of(parts: Sequence[Node | Call]) -> list[Ref]:
    """What `parts` read that none of them writes."""
    written = set(outputs_of(parts))
    return sorted({ref for part in parts for ref in part.inputs} - written)


def outputs_of(parts: Sequence[Node | Call]) -> list[Ref]:
    return [ref for part in parts for ref in part.outputs]


def run(nodes: Sequence[Node], env: Env, state: State) -> State:
    for node in nodes:
        state = node.forward(env, state)
    return state


def record(
    nodes: Sequence[Reversible], env: Env, state: State, guard: Guard
) -> tuple[State, list[Tree]]:
    saved = []
    for node in nodes:
        state, own = node.record(env, state, guard)
        saved.append(own)
    return state, saved


def undo(
    nodes: Sequence[Reversible],
    backward: Backward,
    state: State,
    cotangent: State,
    saved: Sequence[Tree],
) -> tuple[State, State]:
    for node, own in zip(reversed(nodes), reversed(saved), strict=True):
        state, cotangent = node.undo(backward, state, cotangent, own)
    return state, cotangent


@final
@dataclass(frozen=True, eq=False)
class Step(Reversible):
    """One move, in the three parts that `revcore._program.steps` describes.

    Attributes:
        reads: The streams that `branch` takes.
        watched: The streams of its input that the guard checks.
        revert: `None` unless it is to be undone.
        fence: Whether to keep XLA from fusing it with its neighbours. Outside a scan,
            it would chain their elementwise work, and keep every link's operands.
        running: The log-determinant so far, this step's and their sum, if it is to add
            them as it goes.
    """

    label: Label
    backwards: bool
    reads: tuple[int, ...]
    watched: tuple[int, ...]
    branch: Call | None
    update: Call
    revert: Call | None
    fence: bool
    running: tuple[Ref, Ref, Ref] | None

    @property
    def _calls(self) -> list[Call]:
        return [call for call in (self.branch, self.update) if call is not None]

    @property
    def inputs(self) -> list[Ref]:
        return inputs_of([*self._calls, *filter(None, [self.revert])])

    @property
    def outputs(self) -> list[Ref]:
        return [*outputs_of(self._calls), *(self.running or ())[2:]]

    def forward(self, env: Env, state: State) -> State:
        return self._apply(env, state, replayed=False)[0]

    def record(self, env: Env, state: State, guard: Guard) -> tuple[State, Tree]:
        after, value = self._apply(env, state, replayed=True)
        seen = []
        if guard.on_drift != "ignore":
            seen = witnesses("jax", value, state, self.watched)
        # Tying the references to the state keeps XLA from putting them off.
        references = [fuse(reference)("jax", x) for x in seen]
        total = {}
        if self.running is not None:
            so_far, own, both = self.running
            total[both] = env[so_far] + env[own]
        after, references, total = self._sealed(after, references, total)
        env.update(total)
        return after, references

    def spread(self, active: set[Ref]) -> None:
        for call in self._calls:
            call.spread(active)

    def undo(
        self, backward: Backward, state: State, cotangent: State, saved: Tree
    ) -> tuple[State, State]:
        assert self.revert is not None
        env, active, cotangents = backward.env, backward.active, backward.cotangents
        if self.running is not None and self.running[2] in cotangents:
            of_sum = cotangents.pop(self.running[2])
            accumulate(cotangents, ((ref, of_sum) for ref in self.running[:2]))
        value = None
        if self.branch is not None:
            inputs = [afresh(state[i]) for i in self.reads]
            value, pull_branch = self.branch.vjp(
                env, active, cotangents, lambda call, inputs: call(*inputs), inputs
            )
            value = barrier(value)
        before, _ = self.revert(env, state, value)
        poison = self._check(backward, before, value, saved)

        def update(call: Any, streams: State, value: Tree) -> State:
            return views(call(with_views(before, streams), value))

        _, pull = self.update.vjp(env, active, cotangents, update, views(before), value)
        if self.branch is None:
            cotangent, _ = pull(scaled(cotangent, poison), poison)
        else:
            cotangent, of_value = pull(cotangent, poison)
            (of_inputs,) = pull_branch(scaled(of_value, poison), poison)
            cotangent = list(cotangent)
            for i, term in zip(self.reads, of_inputs, strict=True):
                cotangent[i] += term
            cotangent = tuple(cotangent)
        # Finish this step's gradients before the next step's replay starts.
        before, cotangent, own = self._sealed(
            before, cotangent, pick(cotangents, self.inputs)
        )
        cotangents.update(own)
        return before, cotangent

    def _sealed(self, *parts: Tree) -> Any:
        return fence(parts) if self.fence else barrier(parts)

    def _apply(self, env: Env, state: State, *, replayed: bool) -> tuple[State, Tree]:
        value = None
        if self.branch is not None:
            inputs = map(afresh if replayed else read, (state[i] for i in self.reads))
            value, written = self.branch(env, *inputs)
            value = barrier(value) if replayed else value
            env.update(written)
        state, written = self.update(env, state, value)
        env.update(written)
        return state, value

    def _check(
        self, backward: Backward, before: State, value: Tree, saved: Tree
    ) -> Array | None:
        """Note the replay's drift, and give NaN if it is too large, else 1."""
        if not saved:
            return None
        seen = witnesses("jax", value, before, self.watched)
        rebuilt = how_rebuilt(before)
        tolerance = backward.tolerance
        error = fuse(_worst_drift)("jax", saved, seen, backward.scale)
        backward.drifts.append(
            Drift(error, self.label, rebuilt, tolerance, self.backwards)
        )
        if backward.guard.observer is not None:
            return None
        return jnp.where(error > tolerance, jnp.nan, 1.0)


def _worst_drift(
    framework: str, kept: list[Array], seen: list[Array], scale: Array
) -> Array:
    errors = [
        drift(framework, reference, sketch(framework, x), scale)
        for reference, x in zip(kept, seen, strict=True)
    ]
    return jnp.max(jnp.stack(errors)).astype(jnp.float32)

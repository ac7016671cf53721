"""Spans: traced steps under a `custom_vjp` that keeps states, and no activations."""

import abc
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, cast, final

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from revcore._base.state import Streams
from revcore._base.types import Array, Function, Tree
from revcore._numerics.grid import read
from revcore._numerics.guard import Allowance, Guard
from revcore._offload.destination import Destination
from revcore._strategies.binomial import Snapshots

from .. import _private
from .._arrays import dense, is_inexact
from .._axes import batched_as, batched_with
from .._fences import barrier, fence
from .._offload import between, bring_back, put_away
from .._trace.jaxpr import add_cotangents, scaled
from .._trace.variables import Env, Var, pick
from .._views import reread, views, with_views
from .guard import drift_of, nan_factor, report_drifts
from .step import (
    Backward,
    ReversibleNode,
    TracedNode,
    inputs_of,
    masked,
    outputs_of,
    record,
    run,
    share_sums,
    undo,
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Active:
    """The vars and streams that are being differentiated, as a residual with no array."""

    vars: frozenset[Var]
    streams: frozenset[int] | None


@dataclass(frozen=True, eq=False)
class SpanRunner(TracedNode):
    """Nodes whose residuals are what they close over, and what `_sweep` keeps."""

    nodes: Sequence[ReversibleNode]
    destination: Destination | None
    guard: Guard

    has_reverse_mode: ClassVar[bool] = (
        True  # Whether JAX can differentiate its forward.
    )

    @property
    def inputs(self) -> list[Var]:
        return inputs_of(self.nodes)

    @property
    def outputs(self) -> list[Var]:
        return outputs_of(self.nodes)

    def forward(self, env: Env, state: Streams) -> Streams:
        shell = jax.tree.map(lambda _: None, state)
        given = pick(env, self.inputs)
        primal: Function = self._primal
        if not self.has_reverse_mode:
            # Some transforms drop a `custom_jvp`'s rule, and differentiate its function.
            primal = rule = jax.custom_vjp(self._primal)
            rule.defvjp(
                self._vjp_forward, partial(self._backward, shell), symbolic_zeros=True
            )
        both = jax.custom_jvp(lambda given, state: primal(given, state))
        both.defjvp(partial(self._jvp, shell), symbolic_zeros=True)
        state, written = batched_as(self._plain, (given, state), both(given, state))
        env.update(written)
        return cast(Streams, state)

    def hold(self, state: Streams) -> Streams:
        return cast(Streams, put_away(self.destination, state))

    def load(self, held: Streams, of_state: Streams) -> tuple[Streams, Streams]:
        """The state that was held, once the backward has come to `of_state`."""
        held, of_state = between(self.destination, held, of_state)
        return reread(bring_back(self.destination, held)), of_state

    @abc.abstractmethod
    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        """The forward, and if asked what `_reverse` needs."""

    @abc.abstractmethod
    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        """The cotangent of the first state. It adds to those of the vars."""

    def _moving(
        self, given: Collection[Var], streams: Collection[int]
    ) -> set[int] | None:
        """For a loop: all streams that come to depend on these. `None` stands for all."""
        return None

    def _needed(
        self, written: Collection[Var], streams: Collection[int]
    ) -> set[int] | None:
        """For a loop: all streams on which these come to depend."""
        return None

    def _first(self, kept: Tree) -> Streams:
        """The state that it took."""
        raise TypeError(
            '`jax.linearize` needs the steps\' input, which `on_drift="ignore"` does not '
            "keep. Leave that out, or use `jax.jvp`."
        )

    def _has_tangent(self, var: Var, moving: Collection[Var]) -> bool:
        """Whether one of its outputs may have, if these of its inputs do."""
        return is_inexact(var.aval)

    def _plain(self, given: Env, state: Streams) -> Any:
        env = dict(given)
        last, _ = self._sweep(env, _as_arrays(state), keep=False)
        return last, pick(env, self.outputs)

    def _primal(self, given: Env, state: Streams) -> Any:
        return batched_with((given, state), self._plain(given, state))

    def _vjp_forward(self, given: Any, state: Any) -> tuple[Tree, Tree]:
        moving = [var for var, x in given.items() if x.perturbed]
        return self._record(
            moving, None, *custom_vjp_primal_tree_values((given, state))
        )

    def _record(
        self,
        moving: Iterable[Var],
        streams: set[int] | None,
        given: Env,
        state: Streams,
    ) -> tuple[Tree, Tree]:
        """The outputs, and the residuals for a backward to the vars that are `moving`."""
        active = _Active(
            frozenset(var for var in moving if is_inexact(var.aval)),
            None if streams is None else frozenset(streams),
        )
        env = dict(given)
        last, kept = self._sweep(env, _as_arrays(state), keep=True)
        _, last = between(self.destination, jax.lax.stop_gradient(kept), last)
        read = pick(env, (var for node in self.nodes for var in node.inputs))
        read |= pick(env, witnesses(self.nodes))
        outputs = batched_with((given, state), (last, pick(env, self.outputs)))
        return outputs, (active, read, kept)

    def _jvp(self, shell: Streams, primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        """The tangents as a linear map: forward mode runs it, and `grad` transposes it."""
        given = _nonzero(tangents[0])
        streams = _nonzero(dict(enumerate(views(tangents[1]))))
        moving_streams = self._moving(given, streams)
        outputs, residuals = _private.unsplit(
            partial(self._record, given, moving_streams), *primals
        )

        def differentiable(outputs: tuple[Streams, Env]) -> tuple[Streams, Env]:
            state, written = outputs
            floats = {
                var: x for var, x in written.items() if self._has_tangent(var, wanted)
            }
            return _only(moving_streams, views(state)), floats

        def push(primals: Tree, tangents: Tree) -> Tree:
            env, state = primals

            def run_plainly(moving: Env, streams: dict[int, Array]) -> Tree:
                new = views(state).put(list(streams), streams.values())
                return differentiable(
                    self._primal(env | moving, with_views(state, new))
                )

            at = pick(env, tangents[0]), {i: read(state[i]) for i in tangents[1]}
            return jax.jvp(run_plainly, at, tangents)[1]

        def pull(residuals: Tree, cotangent: Tree) -> Tree:
            of_given, of_state = self._backward(shell, residuals, cotangent)
            return {var: of_given[var] for var in wanted}, {
                i: read(of_state[i]) for i in indices
            }

        def recover(residuals: Tree) -> Tree:
            return pick(residuals[1], self.inputs), self._first(residuals[2])

        wanted, indices = list(given), list(streams)
        like = jax.tree.map(jax.typeof, differentiable(outputs))
        of_views, of_written = _private.linear_map(
            push, primals, pull, residuals, (given, streams), like, recover
        )
        zeros = jax.tree.map(
            lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), outputs
        )
        return outputs, (with_views(zeros[0], of_views), zeros[1] | of_written)

    def _backward(
        self, shell: Streams, residuals: Tree, cotangent: Tree
    ) -> tuple[Env, Streams]:
        given, env, kept = residuals
        of_state, of_written = cotangent
        cotangents = {
            var: dense(x)
            for var, x in of_written.items()
            if is_inexact(var.aval) and not isinstance(x, SymbolicZero)
        }
        active = set(given.vars)
        of_state = of_state.map(lambda x: x if x is None or is_inexact(x) else None)
        reached = _nonzero(dict(enumerate(of_state.map(read))))
        of_state = _only(
            given.streams, _only(self._needed(cotangents, reached), of_state.map(read))
        )
        for node in self.nodes:
            node.mark_active(active)
        of_state = self._reverse(
            env, active, kept, jax.tree.map(dense, of_state), cotangents
        )
        of_given = {
            var: cotangents.get(var) if var in given.vars else None
            for var in self.inputs
        }
        return of_given, with_views(shell, of_state)


def _as_arrays(state: Streams) -> Streams:
    """Outside `jit`, JAX hands a rule its Python scalars as they came."""
    return cast(
        Streams,
        jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), state
        ),
    )


def _nonzero(tangents: dict[Any, Any]) -> dict[Any, Array]:
    return {
        key: x
        for key, x in tangents.items()
        if x is not None and not isinstance(x, SymbolicZero) and is_inexact(x)
    }


def _only(indices: Collection[int] | None, streams: Streams) -> Streams:
    """`streams`, with `None` for the others."""
    if indices is None:
        return streams
    return streams.map(lambda x, i: x if i in indices else None, range(len(streams)))


@final
@dataclass(frozen=True, eq=False)
class Inverted(SpanRunner):
    """Keeps its last state, and undoes its steps one by one, with no guard."""

    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        state, saved = record(self.nodes, env, state, self.guard)
        return state, (self.hold(state), saved) if keep else None

    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        # No replay may start before the backward has reached this span.
        state, of_state = barrier(self.load(kept[0], of_state))
        share_sums(self.nodes, cotangents)
        backward = Backward(env, active, self.guard, Allowance(0.0), 1, cotangents, [])
        return undo(self.nodes, backward, state, of_state, kept[1])[1]


@final
@dataclass(frozen=True, eq=False)
class Recomputed(SpanRunner):
    """Keeps its first state, and replays its steps from there.

    Attributes:
        units: The nodes, in the groups that are replayed at once.
        slots: How many states may be kept, each at the start of a group.
    """

    units: Sequence[Sequence[TracedNode]]
    slots: int

    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        return run(self.nodes, env, state), self.hold(state) if keep else None

    def _first(self, kept: Tree) -> Streams:
        return reread(bring_back(self.destination, kept))

    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        def load(held: Streams) -> Streams:
            # Or XLA would find that the forward has done the same, and keep its results.
            nonlocal of_state
            state: Streams
            state, of_state = fence(self.load(held, of_state))
            return state

        def advance(index: int, state: Streams) -> Streams:
            return run(self.units[index], dict(env), state)

        def hold(state: Streams) -> Streams:
            nonlocal of_state
            held, of_state = between(self.destination, self.hold(state), of_state)
            return cast(Streams, held)

        snapshots = Snapshots(len(self.units), self.slots, kept)
        for index, unit in reversed(list(enumerate(self.units))):
            state = snapshots.reach(index, advance, hold, load)
            of_state = replay(
                unit, self.guard, env, active, state, of_state, cotangents
            )
            # Finish these steps' gradients before the next replay starts.
            of_state, own = fence((of_state, pick(cotangents, inputs_of(unit))))
            cotangents.update(own)
        return of_state


def witnesses(nodes: Sequence[TracedNode]) -> list[Var]:
    return [var for var in outputs_of(nodes) if var.witness]


def replay(
    nodes: Sequence[TracedNode],
    guard: Guard,
    env: Env,
    active: set[Var],
    state: Streams,
    of_state: Streams,
    cotangents: Env,
    *,
    masks: bool = False,
) -> Streams:
    """Run `nodes` again from `state`, and pull the cotangents back through them.

    Args:
        masks: As for `Backward`. The nodes must keep the state's structure.
    """
    like = of_state if masks else None
    of_written = {
        var: cotangents.pop(var) for var in outputs_of(nodes) if var in cotangents
    }

    def function(moving: Env, streams: Streams) -> Tree:
        inner = env | moving
        last = run(nodes, inner, with_views(state, streams))
        return (masked(views(last), like), pick(inner, of_written)), pick(
            inner, witnesses(nodes)
        )

    moving = pick(env, active.intersection(inputs_of(nodes)))
    _, pull, again = jax.vjp(function, moving, masked(views(state), like), has_aux=True)
    drifts = [drift_of(var, env[var], x, ()) for var, x in again.items()]
    moved, of_state = pull(scaled((of_state, of_written), nan_factor(guard, drifts)))
    if guard.on_drift == "raise":
        moved, of_state = report_drifts(guard, drifts, (moved, of_state))
    add_cotangents(cotangents, moved.items())
    return cast(Streams, of_state)

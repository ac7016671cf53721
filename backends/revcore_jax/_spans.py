"""Spans: traced steps under one rule for the backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from revcore import _guard
from revcore._grid import Accumulator
from revcore._state import each
from revcore._types import State, Tree

from . import _private
from ._arrays import barrier, batched_with, is_inexact, views
from ._host import report_drifts
from ._ledger import Env, Ref, pick
from ._nodes import Backward, Node, Reversible, inputs_of, outputs_of, record, run, undo


@jax.tree_util.register_static
class _Active(frozenset[Ref]):
    """The refs that are being differentiated, as a residual that holds no array."""


@final
@dataclass(frozen=True, eq=False)
class Inverted(Node):
    """A `custom_vjp` whose residuals are the last state and what the steps close over."""

    nodes: Sequence[Reversible]
    guard: _guard.Guard
    tolerance: float

    @property
    def inputs(self) -> list[Ref]:
        return inputs_of(self.nodes)

    @property
    def outputs(self) -> list[Ref]:
        return outputs_of(self.nodes)

    def forward(self, env: Env, state: State) -> State:
        lowered = jax.custom_vjp(self._primal)
        lowered.defvjp(self._record, self._undo, symbolic_zeros=True)
        state, written = lowered(pick(env, self.inputs), state)
        env.update(written)
        return state

    def _primal(self, given: Env, state: State) -> tuple[State, Env]:
        env = dict(given)
        last, _ = record(self.nodes, env, state, _guard.Guard("ignore"))
        return batched_with((given, state), (last, pick(env, self.outputs)))  # type: ignore[no-any-return]

    def _record(self, given: Any, state: Any) -> tuple[tuple[State, Env], Tree]:
        active = _Active(
            ref for ref, x in given.items() if x.perturbed and is_inexact(ref.aval)
        )
        given, state = custom_vjp_primal_tree_values((given, state))
        env = dict(given)
        last, saved = record(self.nodes, env, state, self.guard)
        read = pick(env, (ref for node in self.nodes for ref in node.inputs))
        outputs = batched_with((given, state), (last, pick(env, self.outputs)))
        return outputs, (active, read, last, saved)

    def _undo(self, residuals: Tree, cotangent: Tree) -> tuple[Env, State]:
        given, env, state, saved = residuals
        of_state, of_written = cotangent
        of_state = each(_dense, views(of_state))
        cotangents = {
            ref: x
            for ref, x in of_written.items()
            if is_inexact(ref.aval) and not isinstance(x, SymbolicZero)
        }
        # No replay may start before the backward has reached this span.
        state, of_state = barrier((each(_reread, state), of_state))
        active = set(given)
        for node in self.nodes:
            node.spread(active)
        scale = (
            None if self.guard.on_drift == "ignore" else _guard.yardstick("jax", state)
        )
        backward = Backward(
            env, active, self.guard, self.tolerance, scale, cotangents, []
        )
        state, of_state = undo(self.nodes, backward, state, of_state, saved)
        if self.guard.on_drift == "raise":
            report_drifts(self.guard, backward.drifts)
        of_given = {
            ref: cotangents.get(ref) if ref in given else None for ref in self.inputs
        }
        return of_given, each(_as_cotangent, state, of_state)


def _dense(cotangent: Any) -> Any:
    return (
        _private.zeros(cotangent.aval)
        if isinstance(cotangent, SymbolicZero)
        else cotangent
    )


def _reread(stream: Any) -> Any:
    """An accumulator's view from its planes, so that XLA need not keep both."""
    if not isinstance(stream, Accumulator):
        return stream
    return Accumulator.of(stream.grid, stream.planes, stream.dtype, stream.view)


def _as_cotangent(stream: Any, of_view: Any) -> Any:
    if not isinstance(stream, Accumulator):
        return of_view
    return Accumulator((None,) * len(stream.planes), of_view, stream.grid, stream.dtype)


@final
@dataclass(frozen=True, eq=False)
class Recomputed(Node):
    """Keeps its first state, and replays its steps from there."""

    nodes: Sequence[Node]

    @property
    def inputs(self) -> list[Ref]:
        return inputs_of(self.nodes)

    @property
    def outputs(self) -> list[Ref]:
        return outputs_of(self.nodes)

    def forward(self, env: Env, state: State) -> State:
        def primal(given: Env, state: State) -> tuple[State, Env]:
            env = dict(given)
            return run(self.nodes, env, state), pick(env, self.outputs)

        state, written = jax.checkpoint(primal)(pick(env, self.inputs), state)
        env.update(written)
        return state

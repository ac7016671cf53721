"""From the core's spans to traced nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast, final

import jax
import jax.numpy as jnp

from revcore._base.errors import Label, ReconstructionError
from revcore._base.state import spec_of, streams
from revcore._base.types import Array, State, Tree
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.grid import read
from revcore._numerics.guard import how_rebuilt
from revcore._program.program import BoundRepeat, Program, invertible
from revcore._program.spans import Span, units_of
from revcore._program.steps import BoundCoupling, BoundStep
from revcore_jax import _private
from revcore_jax._arrays import is_inexact
from revcore_jax._replay.binomial_scan import schedule
from revcore_jax._replay.modes import Inverted, Recomputed
from revcore_jax._replay.scan import Carry, Scan
from revcore_jax._replay.step import ReversibleNode, RunningSum, TracedNode, TracedStep
from revcore_jax._trace import rounding
from revcore_jax._trace.jaxpr import TracedFunction, assemble, trace
from revcore_jax._trace.lift import Lift
from revcore_jax._trace.variables import (
    TraceScope,
    Var,
    VariableState,
    differ,
    look_up,
    vars_in,
)

from .repeat import Stack, parse_pass
from .slices import as_loops


@final
@dataclass
class SideOutputs:
    """What steps give besides the state, as vars."""

    aux: list[tuple[Label, Tree]] = field(default_factory=list)
    log_dets: list[Var] = field(default_factory=list)
    has_log_det: bool = True
    dtypes: set[Any] = field(default_factory=set)  # Of what the guard will check.
    checks: list[DeferredCheck] = field(default_factory=list)


@final
class SpanTracer:
    """Traces nodes in turn, and follows the type of the state through them."""

    def __init__(self, program: Program, scope: TraceScope, state: State) -> None:
        self.program, self.scope, self.state = program, scope, state
        self.sides = SideOutputs()
        self._total: Var | None = None  # The log-determinant of the span so far.

    def span(self, span: Span) -> list[TracedNode]:
        self._total = None
        nodes = self._each(span.nodes, span)
        guard, to = self.program.guard, self.program.memory.destination
        if span.mode == "invert":
            tolerance = guard.limit("jax", how_rebuilt(self.state), self.sides.dtypes)
            self.sides.dtypes.clear()
            return [Inverted(nodes, to, guard, tolerance)]
        if span.mode == "keep":
            return list(nodes)
        if span.passes is not None:
            return schedule(cast(Scan, nodes[0]), span.passes, to)
        rest = iter(nodes)
        units = [[next(rest) for _ in unit] for unit in units_of(span.nodes)]
        return [
            Recomputed(nodes, to, units if span.slots else [nodes], span.slots or 1)
        ]

    def _step(self, step: BoundStep, span: Span) -> TracedStep:
        scope, label, before = self.scope, step.label, self.state
        reads = step.inputs(before)
        branch = value = revert = None
        holder = step
        if isinstance(step, BoundCoupling):
            inputs = [read(before[i]) for i in reads]
            branch, made = trace(
                scope, label, BoundCoupling.evaluate, *inputs, holder=step
            )
            made()
            if span.mode == "invert" and how_rebuilt(before) == "exactly":
                branch = replace(branch, evaluate=rounding.evaluate)
            value = branch.result
            if step.has_aux:
                self.sides.aux.append((label, branch.side))
            holder = replace(step, branch=_already_traced)
        update, made = trace(scope, label, _update, before, value, holder=holder)
        self.state, (log_det, checks) = update.result, update.side
        if span.mode == "invert":
            like = spec_of(before)

            def undo(step: BoundStep, state: State, value: Tree) -> tuple[State, None]:
                return step.revert(state, value, like), None

            revert, _ = trace(scope, label, undo, self.state, value, holder=holder)
        made()
        running = self._add_log_det(log_det, span)
        if span.mode == "recompute":
            _refuse_effects(label, branch, update)
        self.sides.has_log_det &= step.has_log_det
        self.sides.checks += checks
        rebuilt = how_rebuilt(before)
        guarded_streams = step.guarded_streams(rebuilt, before)
        if span.mode == "invert":
            seen = [
                *jax.tree.leaves(value),
                *(streams(before)[i] for i in guarded_streams),
            ]
            self.sides.dtypes.update(x.dtype for x in seen if is_inexact(x))
        fence = rebuilt == "by inversion" and not scope.passes
        return TracedStep(
            label,
            step.backwards,
            reads,
            guarded_streams,
            branch,
            update,
            revert,
            fence,
            running,
        )

    def _add_log_det(self, term: Var | None, span: Span) -> RunningSum | None:
        """Note a step's term. Inverted steps outside a scan keep a running sum."""
        if term is None:
            return None
        total, running = self._total, None
        if (
            total
            and total.aval == term.aval
            and span.mode == "invert"
            and not self.scope.passes
        ):
            running = RunningSum(total, term, Var(term.aval))
            self.sides.log_dets.remove(total)
        self._total = running.after if running else term
        self.sides.log_dets.append(self._total)
        return running

    def _loop(self, loop: BoundRepeat, span: Span) -> Scan:
        scope, label = self.scope, loop.label
        stack = Stack(scope, label, loop.repeat)
        counter = Var(jax.typeof(jnp.int32(0)))
        entering = {key: entry.current for key, entry in scope.states.items()}
        traced: list[Any] = []

        def prelude(slices: list[Array]) -> list[Array]:
            """Build and trace one pass, and give out all that its steps close over."""
            inner = SpanTracer(self.program, TraceScope(scope, counter), self.state)
            x, copies = stack.one_pass(slices)
            own = Lift(label, copies.modules)
            first = own.gather(inner.scope)
            body = inner._pass(loop, span, x)
            _check_carry(label, self.state, inner.state)
            changes = first, own.gather(inner.scope)
            traced[:] = body, inner.sides, changes, list(inner.scope.given)
            if not scope.trial:
                copies.advance()
            for key in [k for k, e in scope.states.items() if e.owner is inner.scope]:
                del scope.states[key]
            given = list(inner.scope.given.values())
            inner.scope.given.clear()
            return given

        closed = jax.make_jaxpr(prelude)([var.aval for var in stack.sliced])
        body, sides, (first, last), given = traced
        carried: dict[Var, Carry] = {}
        for key, entry in scope.states.items():
            carried |= _carry(label, entry, entering.get(key, entry.initial))
        unchanged = dict(zip(vars_in(first), vars_in(stack.state), strict=True))
        collected = vars_in([last, [aux for _, aux in sides.aux], sides.checks])
        stacked = {
            var: Var(_private.stacked(loop.length, var.aval))
            for var in collected
            if var not in unchanged
        }
        if differ(first, last):
            stack.lift.scatter(scope, look_up(last, stacked | unchanged))
        summed = {var: Var(var.aval) for var in sides.log_dets}
        self.sides.aux += [(name, look_up(aux, stacked)) for name, aux in sides.aux]
        self.sides.checks += look_up(sides.checks, stacked)
        self.sides.log_dets += summed.values()
        self.sides.dtypes |= sides.dtypes
        self.sides.has_log_det &= sides.has_log_det
        return Scan(
            length=loop.length,
            backwards=self.program.backwards,
            prelude=assemble(
                scope, label, closed, list(stack.sliced), None, None, given
            ),
            body=body,
            counter=counter,
            sliced=stack.sliced,
            stacked=stacked,
            summed=summed,
            carried=carried,
            stride=span.stride,
            total=loop.length,
        )

    def _pass(self, loop: BoundRepeat, span: Span, x: Tree) -> Sequence[TracedNode]:
        nodes = parse_pass(self.program, loop.label, loop.repeat, x)
        if not invertible(loop):
            nodes = self.program.mark_segments(nodes)
        if span.inner is not None:
            return [
                node for inner in span.inner.spans(nodes) for node in self.span(inner)
            ]
        return self._each(nodes, replace(span, stride=None))

    def _each(
        self, nodes: Sequence[BoundStep | BoundRepeat], span: Span
    ) -> list[ReversibleNode]:
        traced: list[ReversibleNode] = []
        for node in nodes:
            if isinstance(node, BoundRepeat):
                traced.append(self._loop(node, span))
            elif span.mode == "invert" and (loops := as_loops(node, self.state)):
                traced += (self._loop(loop, span) for loop in loops)
            else:
                traced.append(self._step(node, span))
        return traced


def _refuse_effects(label: Label, *calls: TracedFunction | None) -> None:
    if any(call and _private.does_io(call.jaxpr) for call in calls):
        raise ReconstructionError(
            f"{label} calls `io_callback`, and would call it again when it is "
            "recomputed, perhaps with another result. Call it outside the steps, or "
            "pass `memory=Store()`."
        )


def _update(step: BoundStep, state: State, value: Tree) -> tuple[State, Tree]:
    update = step.update(state, value)
    return update.state, (update.log_det, list(update.checks))


def _already_traced(*_: Array) -> Tree:
    raise AssertionError("Only `evaluate` calls the branch")


def _check_carry(label: Label, before: State, after: State) -> None:
    if spec_of(before) != spec_of(after):
        raise ValueError(
            f"{label}: a pass of this Repeat takes {spec_of(before)} but gives "
            f"{spec_of(after)}. On JAX each pass must keep the streams' shapes and "
            "dtypes. Cast the state first, or move the step that changes it outside."
        )


def _carry(label: Label, entry: VariableState, before: Tree) -> dict[Var, Carry]:
    """Hand what a pass wrote to a variable on to the next pass, and out of the loop."""
    if not differ(before, entry.current):
        return {}

    def types(tree: Tree) -> Tree:
        return look_up(
            tree, {r: str((r.aval.shape, r.aval.dtype)) for r in vars_in(tree)}
        )

    if differ(types(before), types(entry.current)):
        raise TypeError(
            f"{label}: a module that all passes of this Repeat share added a variable, "
            "or changed one's shape or dtype, as `sow` does. Return such values with "
            "`has_aux=True`, which stacks them."
        )
    pairs = zip(vars_in(before), vars_in(entry.current), strict=True)
    carried = {old: Carry(new, Var(new.aval)) for old, new in pairs if old != new}
    entry.current = look_up(entry.current, dict(carried.values()))
    return carried

"""From the core's spans to traced nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast, final

import jax
import jax.numpy as jnp

from revcore._base.errors import Label, ReconstructionError
from revcore._base.state import Spec, Streams, Structure
from revcore._base.types import Array, Tree
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.grid import read
from revcore._numerics.guard import how_rebuilt
from revcore._program.coupling import BoundCoupling
from revcore._program.program import Program
from revcore._program.spans import Span
from revcore._program.steps import BoundRepeat, BoundStep, Node, Update

from .. import _arrays, _private
from .._replay.binomial_scan import schedule
from .._replay.modes import Inverted, Recomputed
from .._replay.scan import Carry, Scan
from .._replay.step import ReversibleNode, RunningSum, TracedNode, TracedStep
from .._trace import rounding
from .._trace.jaxpr import TracedFunction, assemble, trace
from .._trace.lift import Lift
from .._trace.variables import TraceScope, Var, VariableState, differ, look_up, vars_in
from .repeat import Stack, parse_pass
from .slices import as_loops


@final
@dataclass
class SideOutputs:
    """What steps give besides the state, as vars."""

    aux: list[tuple[Label, Tree]] = field(default_factory=list)
    log_dets: list[Var] = field(default_factory=list)
    has_log_det: bool = True
    guarded: set[Spec] = field(default_factory=set)  # What the guard will check.
    checks: list[DeferredCheck] = field(default_factory=list)


@final
class SpanTracer:
    """Traces nodes in turn, and follows the type of the state through them."""

    def __init__(self, program: Program, scope: TraceScope, state: Streams) -> None:
        self.program, self.scope, self.state = program, scope, state
        self.sides = SideOutputs()
        self._total: Var | None = None  # The log-determinant of the span so far.

    def spans(self, nodes: Sequence[Node], spans: Sequence[Span]) -> list[TracedNode]:
        return [
            traced
            for span in spans
            for traced in self._span(nodes[span.start : span.stop], span)
        ]

    def _span(self, nodes: Sequence[Node], span: Span) -> list[TracedNode]:
        self._total = None
        guard, to = self.program.guard, self.program.memory.destination
        if span.mode == "invert" or span.passes is not None:
            # Entering and leaving the grid save nothing, and cannot be undone.
            entry, traced = self.enter(nodes[0]), self._each(nodes, span)
            if span.passes is not None:
                body = schedule(cast(Scan, traced[0]), span.passes, to)
            else:
                tolerance = guard.limit(
                    _arrays, how_rebuilt(self.state), self.sides.guarded
                )
                self.sides.guarded.clear()
                body = [Inverted(traced, to, guard, tolerance)]
            return [*entry, *body, *self.leave(nodes[-1])]
        units = [self._with_ends(node, span) for node in nodes]
        traced = [part for unit in units for part in unit]
        if span.mode == "keep":
            return list(traced)
        return [
            Recomputed(traced, to, units if span.slots else [traced], span.slots or 1)
        ]

    def _with_ends(self, node: Node, span: Span) -> list[ReversibleNode]:
        return [*self.enter(node), *self._each([node], span), *self.leave(node)]

    def enter(self, node: Node) -> list[TracedStep]:
        return [self._cross(node.label, node.enter)] if node.enters else []

    def leave(self, node: Node) -> list[TracedStep]:
        return [self._cross(node.label, node.leave)] if node.leaves else []

    def _cross(self, label: Label, end: Callable[[Streams], Update]) -> TracedStep:
        """Trace one end of an exact segment."""

        def cross(_: None, state: Streams, value: None) -> tuple[Streams, Tree]:
            update = end(state)
            return update.state, update.checks

        update, _ = trace(self.scope, label, cross, self.state, None)
        self.state = update.result
        self.sides.checks += update.side
        return TracedStep(label, update)

    def rejoin(self, label: Label, first: Streams) -> list[TracedStep]:
        """End a pass with the state that it began with, in structure too."""
        state = self.state.arranged_as(first.structure)
        if state is None or state.specs() != first.specs():
            took, gave = (s.specs().tree() for s in (first, self.state))
            raise ValueError(
                f"{label}: a pass of this Repeat takes {took} but gives {gave}. On JAX "
                "each pass must keep the state's structure, shapes and dtypes. Cast the "
                "state first, or move the step that changes it outside."
            )
        if self.state.structure == first.structure:
            return []
        last = self.state.structure

        def arrange(structure: Structure, _: None, state: Streams, value: None) -> Tree:
            return state.arranged_as(structure), None

        update, _ = trace(
            self.scope, label, partial(arrange, first.structure), self.state, None
        )
        revert, _ = trace(self.scope, label, partial(arrange, last), state, None)
        return [TracedStep(label, update, revert=revert)]

    def _step(self, step: BoundStep, span: Span) -> TracedStep:
        scope, label, before = self.scope, step.label, self.state
        reads = step.inputs(before)
        branch = value = revert = None
        holder = step
        if isinstance(step, BoundCoupling):
            inputs = [read(before[i]) for i in reads]

            def evaluate(step: BoundCoupling, *inputs: Array) -> tuple[Tree, Tree]:
                return step.evaluate(before.structure, inputs)

            branch, made = trace(scope, label, evaluate, *inputs, holder=step)
            made()
            if span.mode == "invert" and how_rebuilt(before) == "exactly":
                branch = replace(branch, evaluate=rounding.evaluate)
            value = branch.result

            holder = replace(step, step=replace(step.step, branch=_already_traced))
        update, made = trace(scope, label, _update, before, value, holder=holder)
        self.state, (log_det, checks, aux) = update.result, update.side
        if step.has_aux:
            self.sides.aux.append((label, aux if branch is None else branch.side))
        if span.mode == "invert":
            like = before.specs()

            def undo(
                step: BoundStep, state: Streams, value: Tree
            ) -> tuple[Streams, None]:
                return step.revert(state, value, like).state, None

            revert, _ = trace(scope, label, undo, self.state, value, holder=holder)
        made()
        running = self._add_log_det(log_det, span)
        if span.mode == "recompute":
            _refuse_effects(label, branch, update)
        self.sides.has_log_det &= step.has_log_det
        self.sides.checks += checks
        rebuilt = how_rebuilt(before)
        guarded = step.guarded_streams(rebuilt, before)
        if span.mode == "invert":
            seen = [*jax.tree.leaves(value), *(before[i] for i in guarded)]
            self.sides.guarded.update(Spec((), x.dtype) for x in seen)
        fence = rebuilt == "by inversion" and not scope.passes
        parts = update, branch, revert, reads, guarded
        return TracedStep(label, *parts, step.backwards, fence, running)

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
            body = [*body, *inner.rejoin(label, self.state)]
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
        self.sides.guarded |= sides.guarded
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
        if not loop.outline.invertible:
            nodes = self.program.mark_segments(nodes)
        if span.inner is not None:
            return self.spans(nodes, span.inner.spans([node.outline for node in nodes]))
        span = span._replace(stride=None)
        return [part for node in nodes for part in self._with_ends(node, span)]

    def _each(self, nodes: Sequence[Node], span: Span) -> list[ReversibleNode]:
        traced: list[ReversibleNode] = []
        for node in nodes:
            if isinstance(node, BoundRepeat):
                traced.append(self._loop(node, span))
            elif span.mode == "invert" and (loops := as_loops(node, self.state)):
                traced += (self._loop(loop, span) for loop in loops)
            else:
                traced.append(self._step(cast(BoundStep, node), span))
        return traced


def _refuse_effects(label: Label, *calls: TracedFunction | None) -> None:
    if any(call and _private.does_io(call.jaxpr) for call in calls):
        raise ReconstructionError(
            f"{label} calls `io_callback`, and would call it again when it is "
            "recomputed, perhaps with another result. Call it outside the steps, or "
            "pass `memory=Store()`."
        )


def _update(step: BoundStep, state: Streams, value: Tree) -> tuple[Streams, Tree]:
    update = step.update(state, value)
    return update.state, (update.log_det, list(update.checks), update.aux)


def _already_traced(*_: Array) -> Tree:
    raise AssertionError("Only `evaluate` calls the branch")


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

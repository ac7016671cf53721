"""From the core's spans to traced nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast, final

import jax
import jax.numpy as jnp

from revcore._base.errors import Label, ReconstructionError
from revcore._base.state import Streams, Structure
from revcore._base.types import Array, Tree
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.grid import is_exact, read
from revcore._numerics.guard import Noise, coarsest
from revcore._program.coupling import BoundCoupling
from revcore._program.program import Program
from revcore._program.spans import Kind, Span
from revcore._program.steps import BoundRepeat, BoundStep, Node, Update
from revcore._strategies.loops import inner_span, sized
from revcore._strategies.repair import RESERVED_SLOTS, loops_apart

from .. import _arrays, _private
from .._replay.guard import guessing
from .._replay.loops.binomial_scan import Nested, schedule
from .._replay.loops.repair import RepairedLoop, RepairedSteps
from .._replay.loops.scan import Carry, Scan
from .._replay.loops.stopping import Stopping
from .._replay.modes import Inverted, Recomputed
from .._replay.step import (
    ReversibleNode,
    RunningSum,
    TracedNode,
    TracedStep,
    outputs_of,
)
from .._trace import analysis, rounding
from .._trace.jaxpr import TracedFunction, assemble, trace
from .._trace.lift import Lift
from .._trace.survey import may_differ, noise_of
from .._trace.variables import TraceScope, Var, VariableState, differ, look_up, vars_in
from .._views import views
from .constants import without_constants
from .repeat import Stack, parse_pass
from .residuals import pass_bytes
from .slices import as_loops


@final
@dataclass
class SideOutputs:
    """What steps give besides the state, as vars."""

    aux: list[tuple[Label, Tree]] = field(default_factory=list)
    log_dets: list[Var] = field(default_factory=list)
    has_log_det: bool = True
    witnesses: list[Var] = field(default_factory=list)
    checks: list[DeferredCheck] = field(default_factory=list)


@final
class SpanTracer:
    """Traces nodes in turn, and follows the type of the state through them."""

    def __init__(self, program: Program, scope: TraceScope, state: Streams) -> None:
        self.program, self.scope, self.state = program, scope, state
        self.sides = SideOutputs()
        self._noises: list[Noise] = []  # Of the steps traced so far.
        self._total: Var | None = None  # The log-determinant of the span so far.

    def spans(self, nodes: Sequence[Node], spans: Sequence[Span]) -> list[TracedNode]:
        return [
            traced
            for span in spans
            for traced in self._span(nodes[span.start : span.stop], span)
        ]

    def _span(self, nodes: Sequence[Node], span: Span) -> list[TracedNode]:
        self._total, memory = None, self.program.memory
        guard, to = self.program.guard, memory.destination
        if span.mode == "invert" or span.passes is not None:
            # Entering and leaving the grid save nothing, and cannot be undone.
            start = len(self._noises)
            entry, traced = self.enter(nodes[0]), self._each(nodes, span)
            before: list[TracedNode] = []
            after: list[TracedNode] = []
            if len(traced) == 1 and isinstance(traced[0], Scan):
                before, traced[0], after = without_constants(traced[0])
            if span.passes is not None and self.program.loop.stops:
                loop = cast(Scan, traced[0])
                body: list[TracedNode] = [
                    Stopping(traced, to, guard, loop, 1, span.passes.slots)
                ]
            elif span.passes is not None:
                loop = cast(Scan, traced[0])
                passes = sized(
                    memory, span.passes, loop.length, partial(pass_bytes, loop)
                )
                body = schedule(loop, passes, to, guard)
            else:
                noise = Noise(depth=sum(node.outline.size for node in nodes))
                for own in self._noises[start:]:
                    noise.include(own.eps, own.finest)
                body = [self._inverted(traced, span, noise, bool(entry))]
            return [*entry, *before, *body, *after, *self.leave(nodes[-1])]
        units = [self._with_ends(node, span) for node in nodes]
        traced = [part for unit in units for part in unit]
        if span.mode == "keep":
            return list(traced)
        units = units if span.slots else [traced]
        return [Recomputed(traced, to, guard, units, span.slots or 1)]

    def _inverted(
        self, traced: list[ReversibleNode], span: Span, noise: Noise, enters: bool
    ) -> TracedNode:
        guard, to = self.program.guard, self.program.memory.destination
        if guard.on_drift == "ignore":
            return Inverted(traced, to, guard)
        slots = span.slots or RESERVED_SLOTS
        how: dict[str, Any] = {"allowance": guard.allowance(noise), "enters": enters}
        if len(traced) == 1 and isinstance(loop := traced[0], Scan):
            within = span.within or RESERVED_SLOTS
            return RepairedLoop(traced, to, guard, loop, 1, slots, within, **how)
        return RepairedSteps(traced, to, guard, slots, **how)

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
        branch = value = revert = recalled = None
        holder = step
        if isinstance(step, BoundCoupling):
            inputs = [read(before[i]) for i in reads]

            def evaluate(step: BoundCoupling, *inputs: Array) -> tuple[Tree, Tree]:
                return step.evaluate(before.structure, inputs)

            branch, made = trace(scope, label, evaluate, *inputs, holder=step)
            made()
            if span.mode == "invert" and is_exact(before):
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

            given = tuple(var.aval for var in aux) if step.recalls_aux else value
            with guessing(self.program.guard.on_drift != "ignore"):
                revert, _ = trace(scope, label, undo, self.state, given, holder=holder)
            if step.recalls_aux and aux:
                used = zip(aux, analysis.used(revert.jaxpr)[-len(aux) :], strict=True)
                recalled = tuple(var if is_read else var.aval for var, is_read in used)
        made()
        running = self._add_log_det(log_det, span)
        is_guarded = self.program.guard.on_drift != "ignore"
        if span.mode == "recompute":
            _refuse_effects(label, branch, update)
        self.sides.has_log_det &= step.has_log_det
        self.sides.checks += checks
        adds = step.kind is Kind.ADDS
        traced = TracedStep(
            label,
            update,
            branch,
            revert,
            reads,
            used=reads if adds else reads + step.targets(before),
            backwards=step.backwards,
            fence=not (is_exact(before) or scope.passes),
            in_loop=bool(scope.passes),
            running_sum=running,
            recalled=recalled,
        )
        if span.mode == "keep" or not is_guarded:
            self._noises.append(Noise())
            return traced
        # The grid's own arithmetic is exact.
        noise = noise_of(branch, None if adds else update)
        noise.eps = max(noise.eps, coarsest(_arrays, [before[i] for i in traced.used]))
        sides = vars_in(aux if branch is None else branch.side) if step.has_aux else []
        noise.finest = self.program.guard.finest(
            _arrays, noise.eps, before, [var.aval for var in sides]
        )
        self._noises.append(noise)
        traced = replace(traced, eps=noise.held_to)
        return self._witnessed(traced, noise) if may_differ(branch, update) else traced

    def _witnessed(self, step: TracedStep, noise: Noise) -> TracedStep:
        calls = [call for call in (step.branch, step.update) if call is not None]
        given = step.branch and step.branch.result, views(self.state)
        written = {var: var.aval for var in outputs_of(calls)}
        (aval,) = jax.make_jaxpr(step.testify)(*given, written).out_avals
        witness = Var(aval, (step.label, self.program.guard.limit(noise)))
        self.sides.witnesses.append(witness)
        return replace(step, witness=witness)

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
            inner._noises = self._noises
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
        collected += sides.witnesses
        stacked = {
            var: Var(_private.stacked(loop.length, var.aval), var.witness)
            for var in collected
            if var not in unchanged
        }
        if differ(first, last):
            stack.write(scope, look_up(last, stacked | unchanged))
        summed = {var: Var(var.aval) for var in sides.log_dets}
        self.sides.aux += [(name, look_up(aux, stacked)) for name, aux in sides.aux]
        self.sides.checks += look_up(sides.checks, stacked)
        self.sides.log_dets += summed.values()
        self.sides.witnesses += look_up(sides.witnesses, stacked)
        self.sides.has_log_det &= sides.has_log_det
        return Scan(
            length=loop.length,
            backwards=self.program.backwards != self.program.loop.reverse,
            prelude=assemble(
                scope, label, closed, list(stack.sliced), None, None, given
            ),
            body=body,
            counter=counter,
            sliced=stack.sliced,
            stacked=stacked,
            summed=summed,
            carried=carried,
            total=loop.length,
            state=self.state,
            unroll=self.program.loop.unroll,
        )

    def _inner_loop(self, loop: BoundRepeat, span: Span, slots: int) -> Nested:
        own, program = inner_span(loop.outline, slots), self.program
        scan = self._loop(loop, span._replace(within=own.within))
        assert own.passes is not None
        return Nested(
            scan, schedule(scan, own.passes, program.memory.destination, program.guard)
        )

    def _pass(self, loop: BoundRepeat, span: Span, x: Tree) -> Sequence[TracedNode]:
        nodes = parse_pass(self.program, loop.label, loop.repeat, x)
        if not loop.outline.invertible:
            nodes = self.program.mark_segments(nodes)
        if span.inner is not None:
            outlines = [node.outline for node in nodes]
            return self.spans(nodes, loops_apart(span.inner.spans(outlines), outlines))
        return [part for node in nodes for part in self._with_ends(node, span)]

    def _each(self, nodes: Sequence[Node], span: Span) -> list[ReversibleNode]:
        traced: list[Any] = []
        for node in nodes:
            if (
                isinstance(node, BoundRepeat)
                and span.within is not None
                and span.mode != "invert"
                and self.scope.passes
            ):
                traced.append(self._inner_loop(node, span, span.within))
            elif isinstance(node, BoundRepeat):
                traced.append(self._loop(node, span))
            elif span.mode == "invert" and (loops := as_loops(node, self.state)):
                traced += (replace(self._loop(x, span), is_flat=True) for x in loops)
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

"""From the core's spans to traced nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast, final

import jax
import jax.numpy as jnp

from revcore._base.errors import Label, ReconstructionError
from revcore._base.state import spec_of, streams
from revcore._base.types import Array, State, Tree
from revcore._numerics.checks import Reading
from revcore._numerics.grid import read
from revcore._numerics.guard import how_rebuilt
from revcore._program.program import Loop, Program, invertible
from revcore._program.spans import Span, units_of
from revcore._program.steps import Couple, Move
from revcore_jax import _private
from revcore_jax._arrays import is_inexact
from revcore_jax._replay.binomial_scan import schedule
from revcore_jax._replay.modes import Inverted, Recomputed
from revcore_jax._replay.scan import Scan
from revcore_jax._replay.step import Node, Reversible, Step
from revcore_jax._trace import rounding
from revcore_jax._trace.jaxpr import Call, assemble, trace
from revcore_jax._trace.lift import Lift
from revcore_jax._trace.variables import Entry, Ledger, Ref, differ, look_up, refs_in

from .repeat import Stack, parse_pass
from .slices import as_loops


@final
@dataclass
class Sides:
    """What steps give besides the state, as refs."""

    aux: list[tuple[Label, Tree]] = field(default_factory=list)
    log_dets: list[Ref] = field(default_factory=list)
    has_log_det: bool = True
    dtypes: set[Any] = field(default_factory=set)  # Of what the guard will check.
    readings: list[Reading] = field(default_factory=list)


@final
class Tracer:
    """Traces nodes in turn, and follows the type of the state through them."""

    def __init__(self, program: Program, ledger: Ledger, state: State) -> None:
        self.program, self.ledger, self.state = program, ledger, state
        self.sides = Sides()
        self._total: Ref | None = None  # The log-determinant of the span so far.

    def span(self, span: Span) -> list[Node]:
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

    def _move(self, move: Move, span: Span) -> Step:
        ledger, label, before = self.ledger, move.label, self.state
        reads = move.inputs(before)
        branch = value = revert = None
        holder = move
        if isinstance(move, Couple):
            inputs = [read(before[i]) for i in reads]
            branch, made = trace(ledger, label, Couple.evaluate, *inputs, holder=move)
            made()
            if span.mode == "invert" and how_rebuilt(before) == "exactly":
                branch = replace(branch, evaluate=rounding.evaluate)
            value = branch.result
            if move.has_aux:
                self.sides.aux.append((label, branch.side))
            holder = replace(move, branch=_already_traced)
        update, made = trace(ledger, label, _update, before, value, holder=holder)
        self.state, (log_det, readings) = update.result, update.side
        if span.mode == "invert":
            like = spec_of(before)

            def undo(move: Move, state: State, value: Tree) -> tuple[State, None]:
                return move.revert(state, value, like), None

            revert, _ = trace(ledger, label, undo, self.state, value, holder=holder)
        made()
        running = self._add_log_det(log_det, span)
        if span.mode == "recompute":
            _refuse_effects(label, branch, update)
        self.sides.has_log_det &= move.has_log_det
        self.sides.readings += readings
        rebuilt = how_rebuilt(before)
        watched = move.watched(rebuilt, before)
        if span.mode == "invert":
            seen = [*jax.tree.leaves(value), *(streams(before)[i] for i in watched)]
            self.sides.dtypes.update(x.dtype for x in seen if is_inexact(x))
        fence = rebuilt == "by inversion" and not ledger.passes
        return Step(
            label,
            move.backwards,
            reads,
            watched,
            branch,
            update,
            revert,
            fence,
            running,
        )

    def _add_log_det(self, term: Ref | None, span: Span) -> tuple[Ref, Ref, Ref] | None:
        """Note a step's term. Inverted steps outside a scan keep a running sum."""
        if term is None:
            return None
        total, running = self._total, None
        if (
            total
            and total.aval == term.aval
            and span.mode == "invert"
            and not self.ledger.passes
        ):
            running = total, term, Ref(term.aval)
            self.sides.log_dets.remove(total)
        self._total = running[2] if running else term
        self.sides.log_dets.append(self._total)
        return running

    def _loop(self, loop: Loop, span: Span) -> Scan:
        ledger, label = self.ledger, loop.label
        stack = Stack(ledger, label, loop.repeat)
        counter = Ref(jax.typeof(jnp.int32(0)))
        entering = {key: entry.current for key, entry in ledger.entries.items()}
        traced: list[Any] = []

        def prelude(slices: list[Array]) -> list[Array]:
            """Build and trace one pass, and give out all that its steps close over."""
            inner = Tracer(self.program, Ledger(ledger, counter), self.state)
            x, copies = stack.one_pass(slices)
            own = Lift(label, copies.modules)
            first = own.gather(inner.ledger)
            body = inner._pass(loop, span, x)
            _check_carry(label, self.state, inner.state)
            changes = first, own.gather(inner.ledger)
            traced[:] = body, inner.sides, changes, list(inner.ledger.given)
            if not ledger.trial:
                copies.advance()
            for key in [
                k for k, e in ledger.entries.items() if e.owner is inner.ledger
            ]:
                del ledger.entries[key]
            given = list(inner.ledger.given.values())
            inner.ledger.given.clear()
            return given

        closed = jax.make_jaxpr(prelude)([ref.aval for ref in stack.sliced])
        body, sides, (first, last), given = traced
        carried: dict[Ref, tuple[Ref, Ref]] = {}
        for key, entry in ledger.entries.items():
            carried |= _carry(label, entry, entering.get(key, entry.initial))
        unchanged = dict(zip(refs_in(first), refs_in(stack.state), strict=True))
        collected = refs_in([last, [aux for _, aux in sides.aux], sides.readings])
        stacked = {
            ref: Ref(_private.stacked(loop.length, ref.aval))
            for ref in collected
            if ref not in unchanged
        }
        if differ(first, last):
            stack.lift.scatter(ledger, look_up(last, stacked | unchanged))
        summed = {ref: Ref(ref.aval) for ref in sides.log_dets}
        self.sides.aux += [(name, look_up(aux, stacked)) for name, aux in sides.aux]
        self.sides.readings += look_up(sides.readings, stacked)
        self.sides.log_dets += summed.values()
        self.sides.dtypes |= sides.dtypes
        self.sides.has_log_det &= sides.has_log_det
        return Scan(
            length=loop.length,
            backwards=self.program.backwards,
            prelude=assemble(
                ledger, label, closed, list(stack.sliced), None, None, given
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

    def _pass(self, loop: Loop, span: Span, x: Tree) -> Sequence[Node]:
        nodes = parse_pass(self.program, loop.label, loop.repeat, x)
        if not invertible(loop):
            nodes = self.program.mark_segments(nodes)
        if span.inner is not None:
            return [
                node for inner in span.inner.spans(nodes) for node in self.span(inner)
            ]
        return self._each(nodes, replace(span, stride=None))

    def _each(self, nodes: Sequence[Move | Loop], span: Span) -> list[Reversible]:
        traced: list[Reversible] = []
        for node in nodes:
            if isinstance(node, Loop):
                traced.append(self._loop(node, span))
            elif span.mode == "invert" and (loops := as_loops(node, self.state)):
                traced += (self._loop(loop, span) for loop in loops)
            else:
                traced.append(self._move(node, span))
        return traced


def _refuse_effects(label: Label, *calls: Call | None) -> None:
    if any(call and _private.does_io(call.jaxpr) for call in calls):
        raise ReconstructionError(
            f"{label} calls `io_callback`, and would call it again when it is "
            "recomputed, perhaps with another result. Call it outside the steps, or "
            "pass `memory=Store()`."
        )


def _update(move: Move, state: State, value: Tree) -> tuple[State, Tree]:
    update = move.update(state, value)
    return update.state, (update.log_det, list(update.readings))


def _already_traced(*_: Array) -> Tree:
    raise AssertionError("Only `evaluate` calls the branch")


def _check_carry(label: Label, before: State, after: State) -> None:
    if spec_of(before) != spec_of(after):
        raise ValueError(
            f"{label}: a pass of this Repeat takes {spec_of(before)} but gives "
            f"{spec_of(after)}. On JAX each pass must keep the streams' shapes and "
            "dtypes. Cast the state first, or move the step that changes it outside."
        )


def _carry(label: Label, entry: Entry, before: Tree) -> dict[Ref, tuple[Ref, Ref]]:
    """Hand what a pass wrote to a cell on to the next pass, and out of the loop."""
    if not differ(before, entry.current):
        return {}

    def types(tree: Tree) -> Tree:
        return look_up(
            tree, {r: str((r.aval.shape, r.aval.dtype)) for r in refs_in(tree)}
        )

    if differ(types(before), types(entry.current)):
        raise TypeError(
            f"{label}: a module that all passes of this Repeat share added a variable, "
            "or changed one's shape or dtype, as `sow` does. Return such values with "
            "`has_aux=True`, which stacks them."
        )
    pairs = zip(refs_in(before), refs_in(entry.current), strict=True)
    carried = {old: (new, Ref(new.aval)) for old, new in pairs if old != new}
    entry.current = look_up(entry.current, dict(carried.values()))
    return carried

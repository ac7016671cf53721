"""`plan`: what will a strategy keep, and what will that cost?

Start here. `report.py` has the result. For a wrapped Torch model, `peak.py` finds what is
alive at the peak of a measured step, and `advice.py` what would lower that. `text.py` and
`plot.py` show both.
"""

from collections.abc import Sequence
from typing import Any

from .._base.state import Streams
from .._base.types import Exact, State
from .._engine import Ledger, WrappedModel, engine_of
from .._program.program import Program
from .._program.spans import Span, Strategy
from .._strategies.costs import Profile, footprint, forward_cost, timeline
from .._subjects import examine
from .peak import breakdown_of
from .report import Plan, Row

__all__ = ["Plan", "Row", "plan"]


def plan(
    steps: Any,
    state: State,
    *,
    memory: Strategy | None = None,
    exact: Exact | None = None,
) -> Plan:
    """What each step keeps under `memory`, the predicted peak and the extra compute.

    It takes the arguments of `forward`. On Torch it runs the steps once, keeping
    nothing, and leaves buffers and generators as they were. On JAX it only compiles.

    Like `check`, it takes a container, a loop or a wrapped model too. A model runs one
    whole step under its strategy, so its peak is measured. On Torch the plan then says
    where that peak falls, what is alive there, and what would lower it. Beside those it
    gives the weights, their gradients, and the state that Adam would keep for them.
    """
    return examine(_plan_steps, _plan_model, steps, state, memory, exact)


def _plan_model(model: WrappedModel) -> Plan:
    layers, extra, memory = model.try_step()
    rows = tuple(Row(str(label), how, kept) for label, how, kept in layers)
    breakdown = None
    if isinstance(memory, Ledger):
        breakdown, memory = breakdown_of(memory, model.memory)
    return Plan(rows, max(size for _, size in memory), extra, tuple(memory), breakdown)


def _plan_steps(program: Program, state: Streams) -> Plan:
    labels, profiles, spans, peak = engine_of(program.backend).profile_steps(
        program, state
    )
    total = forward_cost(profiles) or 1.0
    rows = [
        Row(str(labels[i]), _treatment(span, i), _kept(profiles, span, i))
        for span in spans
        for i in range(span.start, span.stop)
    ]
    extra = sum(footprint(profiles, span).extra for span in spans)
    curve = tuple((time / total, size) for time, size in timeline(profiles, spans))
    return Plan(tuple(rows), peak, extra / total, curve)


def _treatment(span: Span, index: int) -> str:
    if span.passes is not None:
        group, slots, tail = span.passes
        return f"recomputed in groups of {group} from {slots} slots, the last {tail} stored"
    if span.mode == "invert" and span.slots:
        return f"inverted, with {span.slots} slots for repairs"
    if span.mode != "recompute":
        return "stored" if span.mode == "keep" else "inverted"
    source = "its input" if index == span.start else f"{index - span.start} back"
    return f"recomputed from {source}" + (
        f", with {span.slots} slots" if span.slots else ""
    )


def _kept(profiles: Sequence[Profile], span: Span, index: int) -> int:
    if span.mode == "keep":
        return footprint(profiles, Span("keep", index, index + 1)).held
    keeper = span.stop - 1 if span.mode == "invert" else span.start
    return footprint(profiles, span).held if index == keeper else 0

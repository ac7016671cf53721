"""`plan`: what will a strategy keep, and what will that cost?"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, final

from ._base.backend import require
from ._base.sizes import format_size
from ._base.state import Streams
from ._base.types import Exact, State
from ._engine import WrappedModel, engine_of
from ._program.program import Program
from ._program.spans import Span, Strategy
from ._strategies.costs import Profile, footprint, forward_cost, timeline
from ._subjects import examine


class Row(NamedTuple):
    """What one step does about its activations, and the bytes that it keeps."""

    step: str
    treatment: str
    kept: int


@final
@dataclass(frozen=True, repr=False)
class Plan:
    """What `plan` found. Print it, or `plot` it.

    Attributes:
        steps: One row for each step. A `Repeat` that is scanned has one.
        peak: The predicted bytes of activations alive at once.
        extra_compute: The work beyond ordinary autodiff, in forwards.
        timeline: Bytes against time in forwards, through the forward and backward.
    """

    steps: tuple[Row, ...]
    peak: int
    extra_compute: float
    timeline: tuple[tuple[float, int], ...]

    def __repr__(self) -> str:
        name = max((len(row.step) for row in self.steps), default=0)
        how = max((len(row.treatment) for row in self.steps), default=0)
        lines = [
            f"{step:{name}}  {treatment:{how}}  keeps {format_size(kept)}"
            for step, treatment, kept in self.steps
        ]
        lines.append(f"Predicted peak: {format_size(self.peak)}")
        lines.append(f"Extra compute: {self.extra_compute:.2f} forwards")
        return "\n".join(lines)

    def plot(self, axes: Any = None) -> Any:
        """Draw memory against time on matplotlib `axes`, or on new ones. Returns them."""
        if axes is None:
            need = partial(require, extra="plot", by="Plan.plot")
            need("matplotlib")
            axes = need("matplotlib.pyplot").subplots()[1]
        times, sizes = zip(*self.timeline, strict=True)
        axes.plot(times, [size / 2**20 for size in sizes])
        axes.set(xlabel="time, in forwards", ylabel="activations, MiB")
        return axes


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
    whole step under its strategy, so its peak is measured.
    """
    return examine(_plan_steps, _plan_model, steps, state, memory, exact)


def _plan_model(model: WrappedModel) -> Plan:
    layers, extra, curve = model.try_step()
    rows = tuple(Row(str(label), how, kept) for label, how, kept in layers)
    return Plan(rows, max(size for _, size in curve), extra, tuple(curve))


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

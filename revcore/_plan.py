"""`plan`: what will a strategy keep, and what will that cost?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast, final

from ._base.backend import load_part, require
from ._base.errors import Label
from ._base.sizes import format_size
from ._base.types import State
from ._program.program import Program, Strategy
from ._program.spans import Block
from ._run import REVERSE, prepare
from ._steps.steps import Steps
from ._strategies.costs import Profile, footprint, forward_cost, timeline


class StepProfiles(NamedTuple):
    """A label and a profile for each step, the blocks chosen, and the peak in bytes."""

    labels: Sequence[Label]
    profiles: Sequence[Profile]
    blocks: Sequence[Block]
    peak: int


class Profiler(Protocol):
    """The module `_survey` of a backend."""

    def profile_steps(self, program: Program, state: State) -> StepProfiles:
        """Size up the steps, and leave no trace of it."""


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
            require("matplotlib", extra="plot", by="Plan.plot")
            axes = require(
                "matplotlib.pyplot", extra="plot", by="Plan.plot"
            ).subplots()[1]
        times, sizes = zip(*self.timeline, strict=True)
        axes.plot(times, [size / 2**20 for size in sizes])
        axes.set(xlabel="time, in forwards", ylabel="activations, MiB")
        return axes


def plan(
    steps: Steps,
    state: State,
    *,
    memory: Strategy = REVERSE,
    exact: bool | float = True,
) -> Plan:
    """What each step keeps under `memory`, the predicted peak and the extra compute.

    It takes the arguments of `forward`. On Torch it runs the steps once, keeping
    nothing, and leaves buffers and generators as they were. On JAX it only compiles.
    """
    program, state = prepare(steps, state, memory, exact)
    profiler = cast(Profiler, load_part(program.framework, "plan"))
    labels, profiles, blocks, peak = profiler.profile_steps(program, state)
    total = forward_cost(profiles) or 1.0
    rows = [
        Row(str(labels[i]), _treatment(block, i), _kept(profiles, block, i))
        for block in blocks
        for i in range(block.start, block.stop)
    ]
    extra = sum(footprint(profiles, block).extra for block in blocks)
    curve = tuple((time / total, size) for time, size in timeline(profiles, blocks))
    return Plan(tuple(rows), peak, extra / total, curve)


def _treatment(block: Block, index: int) -> str:
    if block.passes is not None:
        group, slots, tail = block.passes
        return f"recomputed in groups of {group} from {slots} slots, the last {tail} stored"
    if block.mode != "recompute":
        return "stored" if block.mode == "keep" else "inverted"
    source = "its input" if index == block.start else f"{index - block.start} back"
    return f"recomputed from {source}" + (
        f", with {block.slots} slots" if block.slots else ""
    )


def _kept(profiles: Sequence[Profile], block: Block, index: int) -> int:
    if block.mode == "keep":
        return footprint(profiles, Block("keep", index, index + 1)).held
    keeper = block.stop - 1 if block.mode == "invert" else block.start
    return footprint(profiles, block).held if index == keeper else 0

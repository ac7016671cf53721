"""What `plan` returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple, final

from .._base.pickles import stored_as
from . import plot, text
from .peak import Breakdown


@stored_as("revcore._plan")
class Row(NamedTuple):
    """What one step does about its activations, and the bytes that it keeps."""

    step: str
    treatment: str
    kept: int


@stored_as("revcore._plan")
@final
@dataclass(frozen=True, repr=False)
class Plan:
    """What `plan` found. Print it, or `plot` it.

    Attributes:
        steps: One row for each step. A `Repeat` that is scanned has one.
        peak: The predicted bytes of activations alive at once. For a wrapped Torch model
            it is measured, and is all that a step allocates if each `.grad` exists already.
        extra_compute: The work beyond ordinary autodiff, in forwards.
        timeline: Bytes against time in forwards, through the forward and backward.
    """

    steps: tuple[Row, ...]
    peak: int
    extra_compute: float
    timeline: tuple[tuple[float, int], ...]
    _breakdown: Breakdown | None = None

    def __repr__(self) -> str:
        if self._breakdown is None:
            lines = text.of_steps(self.steps, self.peak)
        else:
            lines = text.of_model(
                self._breakdown, [row.treatment for row in self.steps]
            )
        return "\n".join([*lines, f"Extra compute: {self.extra_compute:.2f} forwards"])

    def plot(self, axes: Any = None) -> Any:
        """Draw memory against time on matplotlib `axes`, or on new ones. Returns them.

        For a wrapped Torch model, each thing that the plan lists at the peak is a band.
        """
        if self._breakdown is None:
            return plot.of_steps(axes, self.timeline)
        return plot.of_model(axes, self._breakdown, self.timeline)

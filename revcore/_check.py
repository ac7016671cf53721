"""`check`: are the gradients right, and what memory do they take?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

from ._base.backend import Backend, widened
from ._base.errors import Label
from ._base.sizes import format_size
from ._base.state import streams
from ._base.types import Array, State
from ._engine import engine_of
from ._numerics.guard import Guard
from ._program.program import flatten_steps
from ._program.spans import Strategy
from ._run import REVERSE, prepare
from ._steps.steps import Steps
from ._strategies.strategies import Store


def cotangent(backend: Backend, like: Array) -> Array:
    """Fixed numbers with no pattern that a layer could cancel."""
    xp = backend.xp
    count = xp.arange(math.prod(like.shape), device=backend.device_of(like))
    waves = xp.sin(xp.astype(count % 10007, xp.float32) ** 2)
    return xp.astype(xp.reshape(waves, like.shape), like.dtype)


class StepError(NamedTuple):
    """How far a step's replay was from its forward, at worst over its passes."""

    step: str
    error: float
    tolerance: float


@final
@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. Print it.

    Attributes:
        steps: The relative reconstruction error of each step that was replayed.
        gradient_error: The worst gradient's relative error against `Store()`.
        gradient_tolerance: What rounding can explain of that.
        peak: The bytes of activations alive at once under the strategy.
        stored_peak: The same under `Store()`.
    """

    steps: tuple[StepError, ...]
    gradient_error: float
    gradient_tolerance: float
    peak: int
    stored_peak: int

    @property
    def ok(self) -> bool:
        """Whether every step and the gradients are within their tolerances."""
        return self.gradient_error <= self.gradient_tolerance and all(
            step.error <= step.tolerance for step in self.steps
        )

    def __repr__(self) -> str:
        rows = [
            *self.steps,
            ("Gradients against Store()", self.gradient_error, self.gradient_tolerance),
        ]
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{'':{width}}  relative error"]
        for name, error, tolerance in rows:
            verdict = (
                "" if error <= tolerance else f"  WRONG (tolerance {tolerance:.0e})"
            )
            lines.append(f"{name:{width}}  {error:.1e}{verdict}")
        peaks = f"{format_size(self.peak)}, against {format_size(self.stored_peak)}"
        return "\n".join([*lines, f"Peak activation memory: {peaks} under Store()"])


def check(
    steps: Steps,
    state: State,
    *,
    memory: Strategy = REVERSE,
    exact: bool | float = True,
) -> Report:
    """Try the steps under `memory` and under `Store()`, and compare.

    It takes the arguments of `forward`. Weights, gradients, buffers and the default
    random generators are left as they were. `Store()` keeps everything, so give it a
    batch small enough for that.

    Returns:
        A report to print. Its `ok` says whether all is well.
    """
    program, state = prepare(list(flatten_steps(steps)), state, memory, exact)  # type: ignore[arg-type]
    measure = engine_of(program.backend).measure_gradients
    worst: dict[tuple[int, ...], StepError] = {}

    def observe(label: Label, error: float, tolerance: float) -> None:
        if label.path not in worst or error > worst[label.path].error:
            worst[label.path] = StepError(
                str(replace(label, passes=())), error, tolerance
            )

    guard = Guard("raise", memory.guard.tolerance, observe)
    stored = measure(replace(program, memory=Store(), guard=Store().guard), state)
    tried = measure(replace(program, guard=guard), state)
    return Report(
        tuple(worst[path] for path in sorted(worst)),
        _gradient_error(program.backend.xp, tried.gradients, stored.gradients),
        Guard().limit(
            program.backend, "by inversion", (x.dtype for x in streams(state))
        ),
        tried.peak,
        stored.peak,
    )


def _gradient_error(xp: Any, got: Sequence[Array], want: Sequence[Array]) -> float:
    def norm(x: Array) -> float:
        return float(xp.linalg.vector_norm(widened(xp, xp.abs(x))))

    sizes = list(map(norm, want))
    # A gradient that is zero in theory, such as a bias's before a norm, is all rounding.
    floor = 1e-3 * max(sizes) or 1.0
    errors = [
        norm(a - b) / max(size, floor)
        for a, b, size in zip(got, want, sizes, strict=True)
    ]
    return math.nan if any(map(math.isnan, errors)) else max(errors)

"""`check`: are the gradients right, and what memory do they take?"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, final

import numpy as np

from ._base.backend import Backend
from ._base.errors import Label
from ._base.sizes import format_size
from ._base.state import Streams
from ._base.types import Array, Exact, State
from ._engine import Measurement, WrappedModel, engine_of
from ._numerics.guard import Guard, coarsest
from ._numerics.sketch import size_of
from ._program.program import Program
from ._program.spans import Strategy
from ._strategies.strategies import Store
from ._subjects import examine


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
        plain_error: The worst relative error of an output or a gradient against the
            plain loop, which has no accumulators; `None` if the steps have none either.
        plain_tolerance: What the plain loop's own rounding can explain of that.
        repairs: How many steps `Reverse(slots=k)` recomputed, because an inverse drifted.
            On JAX, a pass of a `Repeat` counts as one.
    """

    steps: tuple[StepError, ...]
    gradient_error: float
    gradient_tolerance: float
    peak: int
    stored_peak: int
    plain_error: float | None = None
    plain_tolerance: float = 0.0
    repairs: int = 0

    @property
    def ok(self) -> bool:
        """Whether every step and the gradients are within their tolerances."""
        return all(row.error <= row.tolerance for row in self._rows())

    def _rows(self) -> list[StepError]:
        errors = self.gradient_error, self.gradient_tolerance
        rows = [*self.steps, StepError("Gradients against Store()", *errors)]
        if self.plain_error is not None:
            rows.append(
                StepError(
                    "Against the plain loop", self.plain_error, self.plain_tolerance
                )
            )
        return rows

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{'':{width}}  relative error"]
        for name, error, tolerance in rows:
            verdict = (
                "" if error <= tolerance else f"  WRONG (tolerance {tolerance:.0e})"
            )
            lines.append(f"{name:{width}}  {error:.1e}{verdict}")
        if self.repairs:
            lines.append(f"Repaired by recomputing: {self.repairs} steps")
        peaks = f"{format_size(self.peak)}, against {format_size(self.stored_peak)}"
        return "\n".join([*lines, f"Peak activation memory: {peaks} under Store()"])


def check(
    steps: Any,
    state: State,
    *,
    memory: Strategy | None = None,
    exact: Exact | None = None,
) -> Report:
    """Try the steps under `memory`, under `Store()` and as a plain loop, and compare.

    It takes the arguments of `forward`. Weights, gradients, buffers and the default
    random generators are left as they were. `Store()` keeps everything, so give it a
    batch small enough for that.

    In place of steps it takes a container, or a wrapped model, whose own strategy is then
    the default. A model's `state` is its input, a tuple of arguments or a dict of keywords.
    It also takes `partial(scan, f, ...)` or `partial(while_loop, cond, body, ...)`, with
    `init` for the state.

    Returns:
        A report to print. Its `ok` says whether all is well.
    """
    return examine(_check_steps, _check_model, steps, state, memory, exact)


@final
class _Errors(dict[tuple[Any, ...], StepError]):
    """The worst error of each step."""

    def observe(self, label: Label, error: float, tolerance: float) -> None:
        if (key := (label.path, label.name)) not in self or error > self[key].error:
            self[key] = StepError(
                str(replace(label, passes=(), through=None)), error, tolerance
            )

    def in_order(self) -> tuple[StepError, ...]:
        return tuple(self[key] for key in sorted(self))


def _tolerance(eps: float) -> float:
    return 1e-6 if 0 < eps < 1e-9 else 1e-3 if eps < 1e-6 else 5e-2


def _check_model(model: WrappedModel) -> Report:
    backend, memory, worst = model.backend, model.memory, _Errors()
    plain = model.measure_gradients(Store(), Store().guard)
    guard = Guard("raise", memory.guard.tolerance, worst.observe)
    tried = model.measure_gradients(memory, guard)
    tolerance = _tolerance(max(plain.eps, coarsest(backend, plain.gradients)))
    return Report(
        worst.in_order(),
        _gradient_error(backend, tried.gradients, plain.gradients),
        tolerance,
        tried.peak,
        plain.peak,
        _distance(backend, tried, plain),
        tolerance,
    )


def _check_steps(program: Program, streams: Streams) -> Report:
    memory = program.memory
    backend, measure = program.backend, engine_of(program.backend).measure_gradients
    worst = _Errors()
    storing = replace(program, memory=Store(), guard=Store().guard)
    stored = measure(storing, streams)
    repairs: list[int] = []
    guard = Guard("raise", memory.guard.tolerance, worst.observe, repairs.append)
    tried = measure(replace(program, guard=guard), streams)
    tolerance = plain_tolerance = _tolerance(coarsest(backend, streams))
    # With no accumulators, `Store()` is the plain loop, and there is nothing to compare.
    rounding = replace(storing, exact=False)
    plain = measure(rounding, streams) if stored.has_exact_sums else None
    plain_error = plain and _distance(backend, stored, plain)
    if plain and plain_error and plain_error > tolerance:
        # Chaos, or 16 bits, can make the plain loop itself that uncertain.
        nudged = measure(rounding, streams.map(partial(_nudged, backend)))
        plain_tolerance = max(tolerance, _MARGIN * _distance(backend, nudged, plain))
    return Report(
        worst.in_order(),
        _gradient_error(backend, tried.gradients, stored.gradients),
        tolerance,
        tried.peak,
        stored.peak,
        plain_error,
        plain_tolerance,
        sum(repairs),
    )


# A loop rounds at every step, where `_nudged` does so once.
_MARGIN = 30


def cotangent(backend: Backend, like: Array) -> Array:
    """Fixed numbers with no pattern that a layer could cancel."""
    xp = backend.xp
    count = xp.arange(math.prod(like.shape), device=backend.device_of(like))
    angles = xp.reshape(xp.astype(count % 10007 + 1, xp.float32) ** 2, like.shape)
    if backend.number(like) == "complex":
        return xp.astype(backend.complex(xp.sin(angles), xp.cos(angles)), like.dtype)
    return xp.astype(xp.sin(angles), like.dtype)


def _nudged(backend: Backend, x: Array) -> Array:
    """`x`, changed in its last bits."""
    if not backend.is_inexact(x):
        return x
    return x + x * (2 * float(backend.xp.finfo(x.dtype).eps) * cotangent(backend, x))


def _distance(backend: Backend, got: Measurement, want: Measurement) -> float:
    """The worst relative error of an output or a gradient."""
    pairs = zip(got.outputs, want.outputs, strict=True)
    errors = [_gradient_error(backend, [a], [b]) for a, b in pairs]
    return _worst([*errors, _gradient_error(backend, got.gradients, want.gradients)])


def _gradient_error(
    backend: Backend, got: Sequence[Array], want: Sequence[Array]
) -> float:
    xp = backend.xp
    sizes = [float(size_of(backend, xp.where(xp.isfinite(x), x, 0))) for x in want]
    # A gradient that is zero in theory, such as a bias's before a norm, is all rounding.
    floor = 1e-3 * max(sizes, default=0) or 1.0
    return _worst(
        float(size_of(backend, xp.where(a == b, 0, a - b))) / max(size, floor)
        for a, b, size in zip(got, want, sizes, strict=True)
    )


def _worst(errors: Iterable[float]) -> float:
    return float(np.max([0.0, *errors]))  # Unlike `max`, this keeps a NaN.

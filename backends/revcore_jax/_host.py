"""Telling the host that something is wrong, and only then."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from revcore import _guard
from revcore._readings import Reading
from revcore._types import Array

from . import _private
from ._arrays import flatten
from ._nodes import Drift


def report_drifts(drifts: Sequence[Drift]) -> None:
    """Raise for the first step, in the backward's order, that drifted too far."""
    if drifts:
        faults = [jnp.any(drift.error > drift.tolerance) for drift in drifts]
        _if_any(faults, _raise_first, drifts)


def report_readings(readings: Sequence[Reading], *, may_call_back: bool) -> None:
    """Complain of the readings that are off."""
    if not may_call_back:
        readings = [r for r in readings if not _private.is_traced(r.excess)]
    if readings:
        _if_any(
            [jnp.any(reading.excess > 0) for reading in readings], _complain, readings
        )


def _if_any(faults: list[Array], act: Callable[[Any], None], evidence: Any) -> None:
    fault = jnp.any(jnp.stack(faults))
    if not _private.is_traced(fault):
        if fault:
            act(evidence)
        return
    leaves, rebuild = flatten(evidence)

    def call_back() -> None:
        jax.debug.callback(lambda *leaves: act(rebuild(leaves)), *leaves)

    # Under `vmap` both sides run, so `act` looks at the evidence itself.
    jax.lax.cond(fault, call_back, lambda: None)


def _raise_first(drifts: Sequence[Drift]) -> None:
    faults = []
    for order, drift in enumerate(drifts):
        errors = np.asarray(drift.error)
        if not len(found := np.argwhere(errors > drift.tolerance)):
            continue
        passes = tuple(map(int, found[0 if drift.backwards else -1]))
        label = replace(drift.label, passes=drift.label.passes + passes)
        # Each level's position and pass, which together order the steps as they ran.
        place = [
            n
            for pair in zip(label.path, (*label.passes, 0), strict=False)
            for n in pair
        ]
        when = [-n for n in place] if drift.backwards else place
        faults.append((when, -order, label, drift, float(errors[passes])))
    if faults:
        _, _, label, drift, error = max(faults, key=lambda fault: fault[:2])
        raise _guard.drifted(label, drift.rebuilt, error, drift.tolerance)


def _complain(readings: Sequence[Reading]) -> None:
    for reading in readings:
        if (excess := float(np.max(np.asarray(reading.excess)))) > 0:
            reading.complain(excess)

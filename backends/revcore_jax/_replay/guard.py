"""Calling back to the host, but only when a check has failed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from revcore._base.types import Array, Tree
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.guard import Guard

from .. import _private
from .._arrays import flatten
from .step import Drift


def report_drifts(guard: Guard, drifts: Sequence[Drift], results: Tree) -> Tree:
    """`results`, once the guard has judged the drifts, if any is of interest to it."""
    least = [-1.0 if guard.observer else drift.tolerance for drift in drifts]
    faults = [jnp.any(d.error > bar) for d, bar in zip(drifts, least, strict=True)]
    return _if_any(faults, partial(_judge, guard), drifts, results)


def report_checks(
    checks: Sequence[DeferredCheck], results: Tree, *, may_call_back: bool
) -> Tree:
    """`results`, once the checks that have failed are reported."""
    if not may_call_back:
        checks = [r for r in checks if not _private.is_traced(r.violation)]
    faults = [jnp.any(check.violation > 0) for check in checks]
    return _if_any(faults, _report, checks, results)


def _if_any(
    faults: list[Array], act: Callable[[Any], None], evidence: Any, results: Tree
) -> Tree:
    if not faults:
        return results
    fault = jnp.any(jnp.stack(faults))
    if not _private.is_traced(fault):
        if fault:
            act(evidence)
        return results
    leaves, rebuild = flatten(evidence)

    def call_back(*leaves: Array) -> None:
        jax.debug.callback(lambda *leaves: act(rebuild(leaves)), *leaves)

    def if_at_fault(fault: Array, *leaves: Array) -> None:
        jax.lax.cond(fault, call_back, lambda *_: None, *leaves)

    @jax.custom_batching.custom_vmap
    def maybe(fault: Array, leaves: list[Array]) -> Array:
        return _private.quietly(if_at_fault, fault, *leaves)

    @maybe.def_vmap
    def _(size: int, batched: Any, fault: Array, leaves: list[Array]) -> Any:
        """For the first example at fault. JAX would call back once for every example.

        https://github.com/jax-ml/jax/blob/jax-v0.10.2/jax/_src/debugging.py#L114
        """
        if not size:
            return jnp.zeros((), bool), False
        first = jnp.argmax(fault)
        one = jax.tree.map(lambda x, b: x[first] if b else x, [fault, leaves], batched)
        return maybe(*one), False

    receipt = maybe(fault, jax.lax.stop_gradient(leaves))
    found, again = flatten(results)
    return again(
        [_private.tied(x, receipt) if isinstance(x, jax.Array) else x for x in found]
    )


def _judge(guard: Guard, drifts: Sequence[Drift]) -> None:
    """Go through the steps in the backward's order: the first fault causes the rest."""
    cases = []
    for drift in drifts:
        errors = np.asarray(drift.error)
        faulty = np.argwhere(errors > (np.inf if guard.observer else drift.tolerance))
        if len(faulty):
            passes = tuple(map(int, faulty[0 if drift.backwards else -1]))
        else:
            passes = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        label = replace(drift.label, passes=passes)
        place = [
            n for pair in zip(label.path, (*passes, 0), strict=False) for n in pair
        ]
        turn = place if drift.backwards else [-n for n in place]
        cases.append((turn, label, drift, float(errors[passes])))
    for _, label, drift, error in sorted(cases, key=lambda case: case[0]):
        guard.judge(label, drift.rebuilt, error, drift.tolerance)


def _report(checks: Sequence[DeferredCheck]) -> None:
    for check in checks:
        if (violation := float(np.max(np.asarray(check.violation)))) > 0:
            check.report(violation)

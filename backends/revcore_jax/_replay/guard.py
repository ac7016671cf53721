"""Comparing replays, and calling back to the host only when a check has failed."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast, final

import jax
import jax.numpy as jnp
import numpy as np

from revcore._base.errors import Label, ReconstructionError
from revcore._base.types import Array, Tree
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.drift import drift as relative_error
from revcore._numerics.guard import Guard
from revcore._numerics.sketch import Sketch, forward_sketch, size_in

from .. import _arrays, _private
from .._arrays import flatten
from .._trace.variables import Var


@jax.tree_util.register_dataclass
@final
@dataclass(frozen=True)
class Drift:
    """How far one step's replay was from its forward, in each pass of its loops.

    Attributes:
        passes: Those in which it stands, if it is of one replay.
    """

    error: Array
    passes: tuple[Array, ...]
    label: Label = field(metadata={"static": True})
    tolerance: float = field(metadata={"static": True})
    backwards: bool = field(metadata={"static": True})


def unpacked(record: Array) -> Sketch:
    return Sketch(record[..., :-1], record[..., -1])


def packed(sketch: Sketch) -> Array:
    """As one array, which a scan stacks in one operation."""
    return jnp.concat([sketch.projections, sketch.norm[None]])


@jax.jit
def record_of(x: Array) -> Array:
    return packed(forward_sketch(_arrays, x))


def drift_of(
    witness: Var, kept: Array, again: Array, passes: tuple[Array, ...]
) -> Drift:
    label, tolerance = cast(Any, witness.witness)
    largest = jnp.max(size_in(_arrays, unpacked(kept)))
    error = relative_error(_arrays, unpacked(kept), again[..., :-1], largest).max()
    return Drift(error, passes, label, tolerance, backwards=True)


def nan_factor(guard: Guard, drifts: Sequence[Drift]) -> Array | None:
    """NaN if a replay from the true input has drifted, and else 1."""
    if guard.observer is not None or not drifts:
        return None
    faults = jnp.stack([one.error > one.tolerance for one in drifts])
    return jnp.where(faults.any(), jnp.nan, 1.0)


def report_drifts(guard: Guard, drifts: Sequence[Drift], results: Tree) -> Tree:
    """`results`, once the guard has judged the drifts, if any is of interest to it."""
    least = [-1.0 if guard.observer else drift.tolerance for drift in drifts]
    faults = [jnp.any(d.error > bar) for d, bar in zip(drifts, least, strict=True)]
    return _if_any(faults, partial(_judge, guard), drifts, results)


_IS_GUESS = contextvars.ContextVar("is_guess", default=False)


@contextlib.contextmanager
def guessing(is_guess: bool) -> Iterator[None]:
    """A block that may trace an inverse whose failures are repaired, and not reported."""
    token = _IS_GUESS.set(is_guess)
    try:
        yield
    finally:
        _IS_GUESS.reset(token)


def report_checks(
    checks: Sequence[DeferredCheck], results: Tree, *, may_call_back: bool
) -> Tree:
    """`results`, once the checks that have failed are reported."""
    if _IS_GUESS.get() or not may_call_back:
        checks = [r for r in checks if not _private.is_traced(r.violation)]
    faults = [jnp.any(check.violation > 0) for check in checks]
    return _if_any(faults, _report, checks, results)


def raising_plainly(fn: Callable[[], Tree]) -> Tree:
    """`fn()`. Outside `jit`, the error of a callback in one of its loops is our own."""
    try:
        return jax.block_until_ready(fn())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        _, found, message = str(error).rpartition("ReconstructionError: ")
        if found:
            raise ReconstructionError(message.strip()) from None
        raise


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
        error = float(errors[passes])
        passes = passes or tuple(map(int, drift.passes))
        label = replace(drift.label, passes=passes)
        place = [
            n for pair in zip(label.path, (*passes, 0), strict=False) for n in pair
        ]
        turn = place if drift.backwards else [-n for n in place]
        cases.append((turn, label, drift, error))
    for _, label, drift, error in sorted(cases, key=lambda case: case[0]):
        guard.judge(label, error, drift.tolerance)


def _report(checks: Sequence[DeferredCheck]) -> None:
    for check in checks:
        if (violation := float(np.max(np.asarray(check.violation)))) > 0:
            check.report(violation)

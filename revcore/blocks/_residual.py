"""The invertible residual block, and the fixed-point iteration that undoes it."""

import math
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Literal, NamedTuple, final

from .._base.arguments import natural, require_callable
from .._base.backend import backend_of, describe, framework_of, wide, widened
from .._base.callables import name_of
from .._base.errors import ReconstructionError
from .._base.types import Array, Function, State
from .._engine import engine_of
from .._numerics.checks import DeferredCheck
from .._steps.steps import Bijection
from ._operands import Site, detach, device_of, namespace_of

# How far two calls of a branch may differ and still count as one function. One more
# power iteration of a spectral norm stays below this, and a new dropout mask does not.
_REPEATABLE = 1e-2
# An example is given up once its moves have not shrunk for this many iterations, plus a
# quarter of all so far, since a slow contraction may turn for long before it gains.
_PATIENCE = 8


def residual(
    branch: Function,
    *,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    on_failure: Literal["raise", "nan"] = "raise",
    log_det: bool | Function = False,
    stream: int | None = None,
) -> Bijection:
    """`x + branch(x)` for a contractive branch, inverted by iterating `x = y - branch(x)`.

    Undoing it takes about `log(tolerance) / log(L)` calls of the branch, where `L < 1`
    is its Lipschitz constant. All of them see one dropout mask and one state of its
    modules. `revcore.inverse` differentiates it implicitly, so memory does not grow with
    the iterations; on Torch, that is to first order and not under `torch.func`.

    Args:
        branch: Maps the stream to an array of its shape.
        tolerance: The iteration ends when no element moves, or has yet to move, by
            more than this fraction of the largest in its example, which is its index
            along the first axis. By default it goes on until rounding stalls it, and
            must reach the dtype's epsilon to the power 3/4.
        max_iterations: After how many it has failed, unless it is within `tolerance`
            of the largest element of the whole array.
        on_failure: Whether to `"raise"` a `ReconstructionError` then, or to return
            `"nan"`, which needs no host callback under `jit`.
        log_det: `True` computes it from each example's dense Jacobian, at the cost of
            one backward pass of the branch per element of an example. The first axis
            must count independent examples, which two more passes check. For large
            ones, pass an estimator, which takes the stream and returns what a
            `Bijection`'s `log_det` does.
        stream: The stream to act on, if the state is a tuple.

    Examples:
        >>> step = residual(lambda x: 0.5 * abs(x), tolerance=1e-6)
    """
    require_callable("residual", branch=branch)
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance > 0):
        raise ValueError(
            "residual: `tolerance` must be a relative error such as 1e-6, but got "
            f"{tolerance!r}."
        )
    if on_failure not in ("raise", "nan"):
        raise ValueError(
            f"residual: `on_failure` must be 'raise' or 'nan', but got {on_failure!r}."
        )
    limit = natural("residual", "max_iterations", max_iterations, least=1)
    site = Site(f"residual({name_of(branch)})", -1, stream)
    iteration = _Iteration(
        site.block, limit, on_failure == "raise", tolerance, tolerance
    )
    measure = None
    if log_det is True:
        measure = partial(_dense_log_det, site, iteration.raises, branch)
    elif log_det is not False:
        require_callable("residual", log_det=log_det)
        measure = partial(_estimated_log_det, site, log_det)
    return Bijection(
        partial(_residual, site, branch),
        partial(_undo_residual, site, iteration, branch),
        log_det=measure,
    )


class _Whole(NamedTuple):
    """The last two moves of the whole array, over its size. They decide on failure."""

    change: Array
    earlier_change: Array


class _Examples(NamedTuple):
    """How far each index of the first axis has come, since the whole was solved.

    Attributes:
        x: Each example as it was after its smallest move.
        least: That move.
        idle: The iterations since. It is infinite for an example that was given up.
        pursued: Whether any example is worth another iteration.
    """

    x: Array
    least: Array
    idle: Array
    pursued: Array


class _Iterate(NamedTuple):
    calls: Array
    x: Array
    whole: _Whole
    examples: _Examples


@final
@dataclass(frozen=True)
class _Iteration:
    """A `Solver`. What it cannot solve comes out as NaN, whether or not it raises.

    It first solves the array as a whole, and then goes on for the examples that are
    short of their own scale. That cannot fail, because the rounding of a bias or of
    larger examples may keep one from ever getting there.

    Attributes:
        block: The name for its error.
        limit: The most iterations to make.
        raises: Whether to raise when they do not suffice.
        tolerance: The change from one iterate to the next that counts as solved.
        goal: A smaller one, pursued for as long as the changes shrink.
    """

    block: str
    limit: int
    raises: bool
    tolerance: float | None
    goal: float | None

    def __call__(self, g: Function, b: Array) -> Array:
        xp, engine = namespace_of(b), engine_of(backend_of(b))
        scale = _sizes(b)
        rounding = float(xp.finfo(b.dtype).eps) * scale

        def step(last: _Iterate) -> _Iterate:
            x = xp.astype(b - g(last.x), b.dtype, copy=False)
            move, size = _sizes(x - last.x), _sizes(x)
            unsolved = self._is_unfinished(last.whole)
            whole = _Whole(
                xp.where(unsolved, _relative(move, size, scale), last.whole.change),
                xp.where(unsolved, last.whole.change, last.whole.earlier_change),
            )
            before = last.examples
            gained = move < before.least
            idle = xp.where(gained, 0.0, before.idle + 1)
            given_up = (before.idle == math.inf) | (idle > _PATIENCE + last.calls / 4)
            idle = xp.where(given_up & ~unsolved, math.inf, idle)
            idle = xp.where(unsolved, xp.where(gained, 0.0, xp.ones_like(idle)), idle)
            far = move > xp.maximum(self.tolerance * size, rounding)
            goal = xp.maximum(self.goal * size, rounding)
            short = _is_short(move, move / before.least, goal)
            best = gained | unsolved
            examples = _Examples(
                xp.where(best, x, before.x),
                # An example that stands still may yet be moved by the others.
                xp.where(best & (move > 0), move, before.least),
                idle,
                xp.any((far & (idle < math.inf)) | (short & (idle == 0))),
            )
            return _Iterate(last.calls + 1, x, whole, examples)

        def go_on(last: _Iterate) -> Array:
            refining = (last.whole.change <= self.tolerance) & last.examples.pursued
            return (self._is_unfinished(last.whole) | refining) & (
                last.calls < self.limit
            )

        unknown = xp.full_like(_relative(scale, scale), math.inf)
        start = _Examples(
            b, xp.full_like(scale, math.inf), xp.zeros_like(scale), unknown > 0
        )
        last = engine.while_loop(
            go_on, step, _Iterate(0, b, _Whole(unknown, unknown), start)
        )
        change = last.whole.change
        solved = change <= self.tolerance
        x = xp.where(solved, last.examples.x, math.nan)
        if self.raises:
            # What was not finite from the start is no failure: loss scaling needs it.
            quiet = solved | (xp.isnan(change) & (last.calls == 1))
            change = xp.where(xp.isnan(change), math.inf, change)
            x = engine.report(
                DeferredCheck(xp.where(quiet, 0.0, change), self._complain), x
            )
        return x

    def _is_unfinished(self, whole: _Whole) -> Array:
        ratio = whole.change / whole.earlier_change
        gaining = _is_short(whole.change, ratio, self.goal) & (ratio < 1)
        return (whole.change > self.tolerance) | gaining

    def _complain(self, change: float) -> None:
        outcome = (
            "it overflowed"
            if math.isinf(change)
            else f"after {self.limit} iterations it still moved by {change:.1e} "
            f"(tolerance {self.tolerance:.0e})"
        )
        raise ReconstructionError(
            f"{self.block}: the fixed-point iteration did not converge: {outcome}. The "
            "branch must be a contraction. Scale it down or normalise its weights, or "
            "pass a larger `max_iterations=` or `tolerance=`."
        )


def _is_short(move: Array, ratio: Array, goal: Array) -> Array:
    """Moves that shrink by the ratio r have r / (1 - r) of this one to come."""
    return (move > goal) | (move * ratio > goal * (1 - ratio))


def _sizes(x: Array) -> Array:
    """The largest magnitude at each index of the first axis. It broadcasts with `x`."""
    xp, axes = namespace_of(x), tuple(range(1, x.ndim))
    sizes = xp.abs(x)
    if axes:
        reduce = xp.sum if 0 in x.shape else xp.max
        sizes = reduce(sizes, axis=axes, keepdims=True)
    return xp.astype(sizes, wide(xp, x.dtype), copy=False)


def _relative(difference: Array, *scales: Array) -> Array:
    """The largest difference over the largest scale. NaN if any is not finite."""
    xp = namespace_of(difference)
    dtype = wide(xp, difference.dtype)
    if 0 in difference.shape:
        return xp.astype(xp.sum(difference), dtype)
    sizes = xp.stack(
        [xp.astype(xp.max(xp.abs(x)), dtype) for x in (difference, *scales)]
    )
    ratio = xp.where(sizes[0] == 0, 0.0, sizes[0] / xp.max(sizes[1:]))
    return xp.where(xp.all(xp.isfinite(sizes)), ratio, math.nan)


def _checked(site: Site, value: Array, x: Array) -> Array:
    if framework_of(value) != framework_of(x) or value.shape != x.shape:
        raise ValueError(
            f"{site.block}: the branch returned {describe(value)}, but the stream is "
            f"{describe(x)}. Return one array of that shape."
        )
    return value


def _residual(site: Site, branch: Function, state: State) -> State:
    x = site.pick(state)
    return site.replace(state, x + _checked(site, branch(x), x))


def _undo_residual(
    site: Site, iteration: _Iteration, branch: Function, state: State
) -> State:
    y = site.pick(state)
    xp, engine = namespace_of(y), engine_of(backend_of(y))
    value, frozen = engine.freeze(branch, y)
    _checked(site, value, y)
    if iteration.tolerance is None:
        # Under autocast the branch is coarser than the stream.
        own, other = (float(xp.finfo(x.dtype).eps) for x in (y, value))
        iteration = replace(iteration, tolerance=max(own, other) ** 0.75, goal=own)
    del value
    return site.replace(state, engine.root(frozen, y, iteration))


def _estimated_log_det(site: Site, estimate: Function, state: State) -> Array:
    return estimate(site.pick(state))


def _dense_log_det(site: Site, raises: bool, branch: Function, state: State) -> Array:
    x = site.pick(state)
    if x.ndim < 2:
        raise ValueError(
            f"{site.block}: `log_det=True` takes the first axis for the batch, but the "
            f"stream is {describe(x)}. Give it a batch axis and a feature axis."
        )
    xp, engine = namespace_of(x), engine_of(backend_of(x))
    earlier = branch(x)
    value, frozen = engine.freeze(branch, x)
    change = _relative(detach(value - earlier), detach(value), detach(x))
    mixing = _mixing(frozen, detach(x))
    count, size = x.shape[0], math.prod(x.shape[1:])

    def on_rows(rows: Array) -> Array:
        return xp.reshape(frozen(xp.reshape(rows, x.shape)), rows.shape)

    jacobians = widened(xp, engine.jacobian(on_rows, xp.reshape(x, (count, size))))
    identity = xp.eye(size, dtype=jacobians.dtype, device=device_of(x))
    log_det = xp.linalg.slogdet(identity + jacobians)[1]
    if raises:
        # Tied to the result, since a compiler drops a check that nothing waits for.
        violation = xp.where(change > _REPEATABLE, change, 0.0)
        for found, refuse in (violation, _refuse_randomness), (mixing, _refuse_mixing):
            check = DeferredCheck(found, partial(refuse, site))
            log_det = engine.report(check, log_det)
    return xp.where((change > _REPEATABLE) | (mixing > 0), math.nan, log_det)


def _mixing(f: Function, x: Array) -> Array:
    """How much even examples depend on odd ones, and odd on even. Zero if not at all."""
    xp, count, size = namespace_of(x), x.shape[0], math.prod(x.shape[1:])
    index = partial(xp.arange, device=device_of(x))

    def crossed(t: Array) -> Array:
        """Column 0 of `t` moves the odd examples, and is read from the even ones."""
        odd = index(count)[:, None] % 2 == 1
        # Uneven weights, so that a branch that normalises its rows does not cancel them.
        weights = xp.astype(xp.cos(xp.astype(index(size), xp.float32)), x.dtype)
        move = xp.where(odd, t[:, :1], t[:, 1:]) * weights
        rows = xp.reshape(f(x + xp.reshape(move, x.shape)), move.shape)
        read = xp.sum(rows * weights, axis=1, keepdims=True)
        return xp.concat([xp.where(odd, 0.0, read), xp.where(odd, read, 0.0)], axis=1)

    zeros = xp.zeros((count, 2), dtype=x.dtype, device=device_of(x))
    slopes = widened(xp, detach(engine_of(backend_of(x)).jacobian(crossed, zeros)))
    total = xp.sum(xp.abs(xp.linalg.diagonal(slopes)))
    # A shift that cancels, such as a softmax's by the overall maximum, leaves rounding.
    rounding = count * size * float(xp.finfo(total.dtype).eps)
    return xp.where(xp.isfinite(total) & (total > rounding), total, 0.0)


def _refuse_mixing(site: Site, _: float) -> None:
    raise ValueError(
        f"{site.block}: `log_det=True` takes the first axis for independent examples, "
        "but the branch mixes them, as a batch norm in training does. Keep them apart, "
        "or give a single example a first axis of length 1."
    )


def _refuse_randomness(site: Site, change: float) -> None:
    raise ValueError(
        f"{site.block}: `log_det=True` calls the branch again, and it then gave a value "
        f"that differs by {change:.1e}. Turn off its dropout, or hand it a fixed mask."
    )

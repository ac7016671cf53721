"""Whether a second derivative may follow the code of a rule's forward.

It has to for a residual that is neither an argument nor an output, and for an output
whose backward cannot be transposed. Two things count against that code:

1. The derivative of an output's code is not the rule's, and the residual shares that
   code. So it is for a bisection, a rounding or an iteration that was cut short.
2. The derivative of a residual's code is not the slope of its values, as after a detach.

Each element is judged by its own size, and must be off in every one of several probes.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Protocol, TypeAlias, final

import numpy as np

from .._base.types import Array
from . import errors
from .call import ForwardRecord, RuleCall, specs_of
from .flow import Flow

Arrays: TypeAlias = list[Array]
Code: TypeAlias = Callable[[Arrays], Arrays]
Results: TypeAlias = tuple[Arrays, Arrays, ForwardRecord]

_PROBES, _DIRECTIONS = 3, 2
# Two steps, as fractions of each element. Their ratio keeps their roundings unrelated.
_NEAR, _FAR = 2.0**-9, math.e * 2.0**-9
# Iterative solvers seldom go further than this, even with 64 bits.
_FINEST = 2e-5
_SLOPE_TOLERANCE = 2e-3
_NOISE_PERIOD = 4093


class Calculus(Protocol):
    """One call's forward, and the framework's own derivatives."""

    def precision(self, full: bool) -> contextlib.AbstractContextManager[object]:
        """A block with no mixed precision, or else with that of the call."""

    def forward(self, arguments: Arrays) -> Results:
        """`RuleCall.forward`, which leaves the arguments as they are."""

    def writable(self, x: Array, others: Arrays) -> Array:
        """`x`, such that writing it with what comes of `others` leaves `x` as it is."""

    def flow(self, code: Callable[[Arrays], tuple[Arrays, Arrays]], at: Arrays) -> Flow:
        """What `code` does to make its outputs and residuals."""

    def pull(self, code: Code, at: Arrays, cotangents: Arrays) -> Arrays | None:
        """The adjoint of the code's derivative, or `None` if it has no reverse mode."""

    def push(self, code: Code, at: Arrays, tangents: Arrays) -> Arrays | None:
        """The code's derivative, or `None` if it has no forward mode."""


def is_unsound(
    call: RuleCall,
    calculus: Calculus,
    arguments: Sequence[Array],
    moving: Sequence[int],
    *,
    residuals: Sequence[int] = (),
    outputs: Sequence[int] = (),
) -> Array | None:
    """Whether these residuals or outputs would get a wrong derivative from their code.

    It is a boolean array with no axes, or `None` if there was nothing to compare.
    The arguments must be detached.
    """

    def judge(given: Arrays, full: bool) -> Array | None:
        with calculus.precision(full):
            return _Trial(call, calculus, given, moving).verdict(residuals, outputs)

    # Sixteen bits hide most faults, but the user's code may accept no other dtype.
    with contextlib.suppress(Exception):
        return judge([_widened(call, x) for x in arguments], full=True)
    try:
        return judge(list(arguments), full=False)
    except Exception as error:
        raise errors.unverifiable(call.signature) from error


@final
class _Trial:
    """The comparisons at one point, as functions of the arguments that move."""

    def __init__(
        self,
        call: RuleCall,
        calculus: Calculus,
        arguments: Arrays,
        moving: Sequence[int],
    ) -> None:
        self._call, self._calculus, self._arguments = call, calculus, arguments
        self._backend, self._xp = call.signature.backend, call.signature.backend.xp
        self._moving = [i for i in moving if 0 not in arguments[i].shape]
        self._at = [arguments[i] for i in self._moving]
        self._rng = np.random.default_rng(0)
        self._flow = calculus.flow(lambda at: self._run(at)[:2], self._at)
        epsilon = max([self._flow.epsilon, *map(self._epsilon, self._at)])
        self._tolerance = (
            max(2 * epsilon**0.5, _FINEST) if epsilon < 1e-4 else 8 * epsilon
        )
        self._rounding = 16 * epsilon if epsilon < 1e-4 else epsilon

    def verdict(self, residuals: Sequence[int], outputs: Sequence[int]) -> Array | None:
        if not self._at:
            return None
        flow = self._flow
        doubted = [
            k
            for k in range(len(flow.outputs))
            if k in outputs or any(flow.entangles(r, k) for r in residuals)
        ]
        faults = []
        if doubted:
            points = [(self._at, self._run(self._at))]
            points += [self._nearby(points[0]) for _ in range(_PROBES - 1)]
            for k in doubted:
                faults += self._departs_from_backward(k, points)
        if rough := [r for r in residuals if not flow.is_smooth(r)]:
            faults += self._departs_from_values(rough)
        return reduce(self._xp.logical_or, faults) if faults else None

    def _departs_from_backward(
        self, k: int, points: list[tuple[Arrays, Results]]
    ) -> Arrays:
        """The first test, for one output. Points nearby excuse a choice at a kink."""
        xp, y = self._xp, points[0][1][0][k]
        if not self._backend.is_inexact(y) or 0 in y.shape:
            return []

        def code(at: Arrays) -> Arrays:
            return [self._run(at)[0][k]]

        probes = [self._noise(y) for _ in points]
        claims, jitters = [], []
        for (_, (outputs, kept, record)), u in zip(points, probes, strict=True):
            claim = partial(self._claim, k, outputs, record)
            claims.append(claim(kept, u))
            jitters.append(claim(list(map(self._jittered, kept)), self._jittered(u)))
        allowed = [
            self._allowance(x, y, [c[j] for c in claims], [c[j] for c in jitters])
            for j, x in enumerate(self._at)
        ]
        offs = []
        for (at, _), u, claimed in zip(points, probes, claims, strict=True):
            found = self._calculus.pull(code, at, [u])
            if found is None:
                offs.append([self._departs_in_sum(code, at, u, claimed, allowed)])
            else:
                triples = zip(found, claimed, allowed, strict=True)
                offs.append(
                    [_finite(xp, xp.abs(a - b)) > most for a, b, most in triples]
                )
        return _in_all(xp, offs)

    def _claim(
        self, k: int, outputs: Arrays, record: ForwardRecord, kept: Arrays, u: Array
    ) -> Arrays:
        """What the backward makes of a cotangent for one output."""
        cotangents = [
            u if i == k else self._xp.zeros_like(y) for i, y in enumerate(outputs)
        ]
        return self._backward(record, kept, cotangents, self._moving)

    def _backward(
        self, record: ForwardRecord, kept: Arrays, cotangents: Arrays, wanted: list[int]
    ) -> Arrays:
        given = [
            self._calculus.writable(g, kept) if self._backend.is_inexact(g) else None
            for g in cotangents
        ]
        needs = [i in wanted for i in range(len(self._arguments))]
        like = specs_of(self._arguments)
        found = self._call.backward(record, kept, given, needs, cast=True, like=like)
        return [
            self._xp.zeros_like(self._arguments[i]) if found[i] is None else found[i]
            for i in wanted
        ]

    def _allowance(self, x: Array, y: Array, claims: Arrays, jitters: Arrays) -> Array:
        """How far each element of a cotangent of `x` may be from the backward's."""
        xp = self._xp
        size = reduce(xp.maximum, map(xp.abs, claims))
        pairs = zip(claims, jitters, strict=True)
        noise = reduce(xp.maximum, [xp.abs(a - b) for a, b in pairs])
        allowed = self._tolerance * size + 8 * noise + self._saturation(x, y, size)
        allowed = allowed + float(xp.finfo(size.dtype).smallest_normal)
        # A backward that ignores an output or an argument makes no claim about it.
        return xp.where(xp.any(size != 0), allowed, math.inf)

    def _saturation(self, x: Array, y: Array, slopes: Array) -> Array:
        """The slope that a function such as `tanh` loses in the rounding of its value.

        A constant in `y` loses none. So a value beyond 1 excuses only what is negligible
        beside the steepest of the `slopes`.
        """
        xp = self._xp
        # Some kernels of `tanh` are wrong by several units.
        unit = 8 * self._rounding / xp.maximum(xp.abs(x), xp.ones_like(slopes))
        most = xp.maximum(unit, self._tolerance * xp.max(_finite(xp, slopes)))
        return xp.minimum(unit * xp.astype(_largest_beside(xp, y, x), unit.dtype), most)

    def _departs_in_sum(
        self, code: Code, at: Arrays, u: Array, claimed: Arrays, allowed: Arrays
    ) -> Array:
        """For code with no reverse mode: a sum of each error over its allowance."""
        xp, tangents = self._xp, []
        for x, most in zip(at, allowed, strict=True):
            usable = most > float(xp.finfo(most.dtype).smallest_normal) ** 0.5
            tangents.append(self._noise(x) * xp.where(usable, 1 / most, 0.0))
        pushed = self._calculus.push(code, at, tangents)
        if pushed is None:
            raise NotImplementedError("The forward's code has no derivative.")
        gap = _dot(xp, u, pushed[0]) - sum(map(partial(_dot, xp), claimed, tangents))
        return xp.abs(gap) > sum(math.prod(x.shape) for x in at) ** 0.5

    def _departs_from_values(self, residuals: list[int]) -> Arrays:
        """The second test. A detach that cancels in the backward is no fault."""
        xp, is_inexact = self._xp, self._backend.is_inexact
        outputs, kept, record = self._run(self._at)
        cotangents = [self._noise(y) if is_inexact(y) else y for y in outputs]
        # The first derivative may be for other arguments than the second.
        wanted = [i for i, x in enumerate(self._arguments) if is_inexact(x)]
        try:
            self._backward(record, kept, cotangents, wanted)
        except Exception:  # The backward may not be written for them all.
            wanted = self._moving

        def code(at: Arrays) -> Arrays:
            new = self._run(at)[1]
            mixed = [new[i] if i in residuals else x for i, x in enumerate(kept)]
            found = self._backward(record, mixed, cotangents, wanted)
            return [*(new[i] for i in residuals), *found]

        middle, offs = code(self._at), []
        for _ in range(_DIRECTIONS):
            direction = self._direction()
            tangents = self._calculus.push(code, self._at, direction)
            if tangents is None:
                return []
            try:
                steps = (-_FAR, -_NEAR, _NEAR, _FAR)
                sides = [code(self._moved(direction, step)) for step in steps]
            except Exception:  # The forward may refuse any other point.
                return []
            offs.append(list(map(self._is_off_slope, tangents, middle, *sides)))
        faults, count = _in_all(xp, offs), len(residuals)
        return [xp.any(xp.stack(faults[:count])) & xp.any(xp.stack(faults[count:]))]

    def _is_off_slope(self, tangent: Array, middle: Array, *sides: Array) -> Array:
        """Only a slope that all five points agree on is evidence."""
        xp = self._xp
        far_left, left, right, far_right = (side - middle for side in sides)
        slope = (right - left) / (2 * _NEAR)
        # What a parabola leaves unexplained: rounding, kinks and jumps.
        odd = slope - (far_right - far_left) / (2 * _FAR)
        even = (right + left - (far_right + far_left) * (_NEAR / _FAR) ** 2) / _NEAR
        # Among many elements, some have a small misfit by chance.
        margin = 8 * math.prod(middle.shape) ** 0.25
        doubt = margin * (xp.abs(odd) + xp.abs(even))
        doubt = doubt + self._rounding / _NEAR * xp.abs(middle)
        gap, size = xp.abs(tangent - slope), xp.abs(slope)
        return (doubt < size) & (gap > doubt + _SLOPE_TOLERANCE * size)

    def _run(self, at: Arrays) -> Results:
        varied = dict(zip(self._moving, at, strict=True))
        return self._calculus.forward(
            [varied.get(i, x) for i, x in enumerate(self._arguments)]
        )

    def _nearby(self, otherwise: tuple[Arrays, Results]) -> tuple[Arrays, Results]:
        at = self._moved(self._direction(), _NEAR / 8)
        try:
            return at, self._run(at)
        except Exception:  # The forward may refuse any other point.
            return otherwise

    def _direction(self) -> Arrays:
        """A move of each element by about its own size. A zero moves up."""
        xp, noises = self._xp, map(self._noise, self._at)
        return [
            xp.where(x == 0, xp.astype(xp.abs(v), v.dtype), v * x)
            for x, v in zip(self._at, noises, strict=True)
        ]

    def _moved(self, direction: Arrays, step: float) -> Arrays:
        return [x + step * v for x, v in zip(self._at, direction, strict=True)]

    def _jittered(self, x: Array) -> Array:
        """`x`, as other rounding might have left it."""
        if not self._backend.is_inexact(x):
            return x
        return x + x * self._noise(x) * self._rounding

    def _noise(self, like: Array) -> Array:
        """Numbers of either sign, between a half and one. No global generator moves."""
        xp, count = self._xp, math.prod(like.shape)
        device = self._backend.device_of(like)
        table: Any = self._rng.uniform(0.5, 1, min(count, _NOISE_PERIOD))
        if self._backend.number(like) == "complex":
            table = table * np.exp(2j * np.pi * self._rng.random(table.shape))
        else:
            table = table * self._rng.choice([-1, 1], table.shape)
        noise = xp.asarray(table, dtype=like.dtype, device=device)
        if count > _NOISE_PERIOD:
            noise = xp.tile(noise, (-(-count // _NOISE_PERIOD),))[:count]
        return xp.zeros_like(like) + xp.reshape(noise, like.shape)

    def _epsilon(self, x: Array) -> float:
        return float(self._xp.finfo(x.dtype).eps)


def _widened(call: RuleCall, x: Array) -> Array:
    backend = call.signature.backend
    if backend.number(x) != "real" or backend.xp.finfo(x.dtype).bits >= 32:
        return x
    return backend.xp.astype(x, backend.xp.float32)


def _largest_beside(xp: Any, y: Array, x: Array) -> Array:
    """The largest magnitudes of `y` along the axes past those that it shares with `x`."""
    shared = 0
    while shared < min(x.ndim, y.ndim) and x.shape[shared] == y.shape[shared]:
        shared += 1
    sizes = _finite(xp, xp.abs(y))
    if shared < y.ndim:
        sizes = xp.max(sizes, axis=tuple(range(shared, y.ndim)))
    return sizes[(..., *[None] * (x.ndim - shared))]


def _in_all(xp: Any, probes: list[Arrays]) -> Arrays:
    """For each array, whether some element of it is off in every probe."""
    return [xp.any(reduce(xp.logical_and, off)) for off in zip(*probes, strict=True)]


def _finite(xp: Any, x: Array) -> Array:
    return xp.where(xp.isfinite(x), x, 0.0)


def _dot(xp: Any, a: Array, b: Array) -> Array:
    return xp.sum(_finite(xp, xp.real(xp.conj(a) * b)))

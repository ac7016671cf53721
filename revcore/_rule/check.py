"""A rule's backward against finite differences of its forward.

For a random cotangent u and direction v, <backward(u), v> must equal the slope of
<u, forward(x + t v)> at t = 0.
"""

from collections.abc import Sequence
from typing import Any, final

import numpy as np

from .._base.trees import partition
from .._base.types import Array, Function
from .call import Signature

_DIRECTIONS = 3
# The steps to try, as fractions of the array's size, and the default tolerance. A long
# step may cross a kink and a short one drowns in rounding; a wrong rule fails at all.
_DOUBLE = (1e-6, 1e-4, 1e-8), 1e-5
_SINGLE = (1e-3, 1e-2), 1e-2


def compare(
    rule: Function, signature: Signature, arrays: list[Array], tolerance: float | None
) -> dict[str, float]:
    """Each floating array's relative error. Raises if one exceeds `tolerance`."""
    inexact = [i for i, x in enumerate(arrays) if signature.backend.is_inexact(x)]
    if not inexact:
        raise TypeError(f"{signature}: `check` needs a floating array to vary.")
    # Once as given, since a cotangent of the wrong dtype may look right in float64.
    _Probe(rule, signature, arrays).gradients(inexact)
    with signature.rules.float64():
        probe = _Probe(rule, signature, arrays, widen=inexact)
        steps, default = _DOUBLE if probe.epsilon < 1e-15 else _SINGLE
        tolerance = default if tolerance is None else tolerance
        errors = {}
        for index, jointly in zip(inexact, probe.gradients(inexact), strict=True):
            # A backward may branch on `needs`, so ask for this cotangent alone too.
            claims = [jointly, *probe.gradients([index])]
            errors[signature.array(index)] = probe.error(
                index, claims, steps, tolerance
            )
    if wrong := [f"{k} by {e:.1e}" for k, e in errors.items() if not e <= tolerance]:
        raise AssertionError(
            f"{signature}: the backward differs from finite differences of the forward "
            f"for {', and for '.join(wrong)}, where the tolerance is {tolerance:.0e}. "
            "Correct the backward, or check at a point where the forward is smooth, "
            "finite and not random."
        )
    return errors


@final
class _Probe:
    """A rule at one point, with one cotangent, seen from NumPy."""

    def __init__(
        self,
        rule: Function,
        signature: Signature,
        arrays: list[Array],
        widen: Sequence[int] = (),
    ) -> None:
        self._rule, self._signature = rule, signature
        self._host, self._xp = signature.rules, signature.backend.xp
        self._rng = np.random.default_rng(0)
        self._arrays = list(arrays)
        for index in widen:
            x = self._host.to_host(arrays[index])
            wide = x.astype(np.result_type(x, np.float64))
            self._arrays[index] = self._host.from_host(wide, arrays[index])
        outputs = self._outputs({})
        if not outputs:
            raise TypeError(f"{signature}: `check` needs a floating output.")
        self.epsilon = max(float(self._xp.finfo(y.dtype).eps) for y in outputs)
        values = [self._host.to_host(y) for y in outputs]
        self._size = float(np.sqrt(sum(np.linalg.norm(y) ** 2 for y in values)))
        self._cotangents = [
            self._xp.astype(self._host.from_host(self._noise(value), y), y.dtype)
            for y, value in zip(outputs, values, strict=True)
        ]

    def gradients(self, indices: list[int]) -> list[Any]:
        """What the backward gives when only these arrays need a cotangent."""
        found = self._host.pull_back(
            lambda *varied: self._outputs(dict(zip(indices, varied, strict=True))),
            [self._arrays[index] for index in indices],
            self._cotangents,
        )
        return [self._host.to_host(x) for x in found]

    def error(
        self, index: int, claims: list[Any], steps: Sequence[float], enough: float
    ) -> float:
        """How far the worst claim is from the slopes, at the step that suits best."""
        x = self._host.to_host(self._arrays[index])
        size = float(np.linalg.norm(x)) / max(x.size, 1) ** 0.5 or 1.0
        directions = [self._noise(x) for _ in range(_DIRECTIONS)]
        claimed = np.array([[np.vdot(c, v).real for v in directions] for c in claims])
        if not np.isfinite(claimed).all():
            return np.inf
        best = np.inf
        for step in (size * step for step in steps):
            slopes = np.array([self._slope(index, x, v, step) for v in directions])
            gap = np.abs(claimed - slopes).max()
            # A true zero is measured as rounding noise, which is no error.
            if not claimed.any() and gap <= 10 * self.epsilon * self._size / step:
                return 0.0
            scale = max(np.abs(claimed).max(), np.abs(slopes).max())
            best = min(best, float(gap / scale))
            if best <= enough:
                break
        return best

    def _slope(self, index: int, x: Any, direction: Any, step: float) -> float:
        like, to_host = self._arrays[index], self._host.to_host
        after, before = (
            self._outputs({index: self._host.from_host(x + t * direction, like)})
            for t in (step, -step)
        )
        rise = sum(
            np.vdot(to_host(u), to_host(a) - to_host(b)).real
            for u, a, b in zip(self._cotangents, after, before, strict=True)
        )
        return float(rise / (2 * step))

    def _outputs(self, replaced: dict[int, Array]) -> list[Array]:
        """The floating outputs, from copies that the rule is free to overwrite."""
        backend = self._signature.backend
        copies = [
            self._xp.astype(replaced[i], x.dtype, copy=True)
            if i in replaced
            else self._host.constant_copy(x)
            for i, x in enumerate(self._arrays)
        ]
        outputs, _ = partition(
            backend, self._rule(*self._signature.skeleton.fill(copies))
        )
        return [y for y in outputs if backend.is_inexact(y)]

    def _noise(self, like: Any) -> Any:
        noise = np.asarray(self._rng.normal(size=like.shape))
        if like.dtype.kind == "c":
            noise = noise + 1j * self._rng.normal(size=like.shape)
        return np.asarray(noise, like.dtype)

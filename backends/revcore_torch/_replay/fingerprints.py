"""Comparing a guess with the forward, by `revcore._numerics.fingerprint`.

An error is a tensor with no axes, or a number if the host has worked it out.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from revcore._base.state import Streams
from revcore._numerics import fingerprint as formulas
from revcore._numerics.counting import Counting
from revcore._numerics.fingerprint import Precision, Scale
from revcore._numerics.guard import Allowance
from revcore._numerics.kinks import crossings, level_tallies
from revcore._numerics.sketch import Sketch, as_reals, sketcher
from revcore._program.steps import BoundStep

from .. import _arrays, _private
from .host import quietly, tensor, viewed

# A larger array is fingerprinted in pieces, whose temporaries are then a part of its size.
_WHOLE, _PIECES = 2**16, 8


def pieces_of(step: BoundStep, state: Streams) -> list[Tensor]:
    """The streams that a step changes, as they are compared."""
    pieces: list[Tensor] = []
    for i in step.targets(state):
        x = _private.local(state[i].detach())
        count = min(-(-x.numel() // _WHOLE), _PIECES)
        # The first axis that is long enough leaves them contiguous.
        axes = [k for k, n in enumerate(x.shape) if n >= min(count, max(x.shape))]
        pieces += x.chunk(count, axes[0]) if count > 1 else [x]
    return pieces


@quietly
def fingerprints(pieces: list[Tensor], eps: float) -> list[Sketch]:
    """Those of the pieces and then their `_levels`, in the form that a table holds."""
    rows = []
    for x in pieces:
        backend, (reals,) = viewed([as_reals(_arrays, x)])
        precision = Precision.of(_arrays, x, eps)
        projected, (usual, small) = _projected(backend, reals, precision, None)
        xp = backend.xp
        row = xp.concat([projected, xp.zeros_like(projected[:1]) + small])
        rows.append(Sketch(tensor(row), tensor(usual)))
    return rows + [as_row(tensor(counts)) for counts in _levels(pieces)]


@quietly
def misfits(
    pieces: list[Tensor],
    later: list[Tensor],
    rows: Tensor,
    eps: float,
    allowance: Allowance,
) -> list[Any]:
    """The errors of a guess, by the `rows` of the forward's `fingerprints`.

    Args:
        later: The same pieces after the step.
    """
    errors = [crossed(rows[-1], seen) for seen in _levels(pieces)]
    for k, x in enumerate(pieces):
        precision = Precision.of(_arrays, x, eps)
        dilutes = formulas.dilutes(x.shape, precision)
        is_paired = k < len(later) and later[k].shape == x.shape and x.numel()
        is_strict = precision.is_strict(allowance)
        sides = [x]
        if is_paired and precision.own and (dilutes or is_strict):
            sides.append(later[k])
        sides = [as_reals(_arrays, side) for side in sides]
        backend, (row, reals, *after) = viewed([rows[k].to(sides[0]), *sides])
        projected, _ = _projected(backend, reals, precision, Scale(row[5], row[4]))
        error = abs(projected - row[:4]).mean() / math.sqrt(max(sides[0].numel(), 1))
        if after and is_strict:
            error = error * formulas.strictness(
                backend, reals, after[0], row[5], precision.own, allowance
            )
        if after and dilutes:
            errors.append(formulas.absorption(backend, reals, after[0], precision))
        errors.append(error * precision.weight)
    return errors


@quietly
def mismatch(
    streams: Sequence[Sequence[Tensor]], eps: float, allowance: Allowance
) -> Any:
    backend, reals = viewed([as_reals(_arrays, x) for own in streams for x in own])
    triples = [reals[i : i + 3] for i in range(0, len(reals), 3)]
    precisions = [Precision.of(_arrays, own[1], eps) for own in streams]
    return formulas.mismatch(backend, triples, precisions, allowance)


def crossed(row: Tensor, seen: Any) -> Any:
    """The error that explains a tally, by the forward's `row`."""
    backend, pair = viewed([row.to(seen := tensor(seen)), seen])
    return crossings(backend, *pair)


def worst(errors: Sequence[Any], anchor: Tensor) -> Tensor:
    """The largest, or NaN if there is one, on the device of the `anchor`."""
    if anchor.is_cpu and _arrays.can_read(anchor):
        numbers = list(map(float, errors))
        is_number = not any(map(math.isnan, numbers))
        return anchor.new_tensor(max(numbers, default=0) if is_number else math.nan)
    return torch.stack([tensor(x).to(anchor) for x in errors or [anchor.sum()]]).max()


def as_row(counts: Tensor) -> Sketch:
    """A tally, in the form that a table holds."""
    return Sketch(torch.cat([counts, counts[:2]]), counts[2])


def _projected(
    backend: Counting, reals: Any, precision: Precision, scale: Scale | None
) -> tuple[Any, Scale]:
    """The projections of the terms on that `scale`, or else on their own."""
    given = tensor(reals)

    def project(terms: Any) -> Any:
        projected = sketcher(_arrays, given)(tensor(terms).to(given.dtype))
        return projected if given is reals else projected.numpy()

    # Only the host can look at no cost.
    if given.is_cpu and given.numel() and _arrays.can_read(given):
        sizes = abs(roots := formulas.signed_roots(backend, reals))
        total = sizes.sum()
        usual = scale.usual if scale else total / given.numel()
        if formulas.is_ordinary(reals, float(sizes.min()), float(total), float(usual)):
            return project(roots) * (2 / usual), Scale(usual, 0)
        del roots, sizes
    scale = scale or formulas.scale_of(
        backend, reals, formulas.usual_root(backend, reals)
    )
    return project(formulas.terms(backend, reals, scale, precision)), scale


def _levels(pieces: list[Tensor]) -> list[Any]:
    """The sum of their `level_tallies`, if they have any."""
    backend, arrays = viewed(pieces, counts=True)
    tallies = level_tallies(backend, [x.reshape(-1) for x in arrays])
    return [functools.reduce(operator.add, tallies)] if tallies else []

"""The forward's sketches, and how far a replay is from them. All stays on the device."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, cast, final

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from revcore._base.errors import Label
from revcore._base.types import Function
from revcore._numerics.drift import drift
from revcore._numerics.guard import Guard, Noise, coarsest, diverged
from revcore._numerics.sketch import (
    Sketch,
    as_reals,
    forward_sketch,
    projections,
    size_in,
    sketch_rows,
    sketcher,
)

from .. import _arrays, _private
from .._fused import as_sketch, kernels_for
from .host import quietly, tensor, viewed

# A small tensor takes 500 bytes of the host's memory, and an operation on it is all
# overhead. So steps wait in a batch, until their samples have about this many elements.
BATCH = 768


def weight(samples: Sequence[Tensor]) -> int:
    """What a step counts for in a batch. Launches cost more, so a device waits longer."""
    count = sum(map(Tensor.numel, samples), 16)
    return count if not samples or samples[0].is_cpu else count // 32 + 1


@final
class SketchTable:
    """The forward's sketches of some steps. It takes no more once it is full, or read.

    A step has a row for each guarded array, and one for each sample. Operations on small
    tensors cost least in a batch, so the samples are sketched here, all at once.
    """

    __slots__ = ("_ends", "_loose", "_rows", "_weight")

    def __init__(self) -> None:
        self._loose: list[tuple[list[Sketch], list[Tensor]]] | None = []
        self._weight = 0

    def add(self, sketches: list[Sketch], samples: list[Tensor]) -> "Entry":
        table, loose = self, self._loose
        if loose is None or self._weight >= BATCH:
            self.gather()
            table = SketchTable()
            loose = table._loose = []
        loose.append((sketches, samples))
        table._weight += weight(samples)
        return table, len(loose) - 1

    def rows(self, index: int) -> Tensor:
        """Those of one step. Each has a sketch's projections, and then its norm."""
        if self._loose is not None:
            self.gather()
        return self._rows[self._ends[index] : self._ends[index + 1]]

    def gather(self) -> None:
        """Sketch the samples, and put all in one tensor."""
        if loose := self._loose:
            own = [sketch for sketches, _ in loose for sketch in sketches]
            self._rows, counts = _with_samples(
                loose, own and packed(stacked(own)), packed
            )
            self._ends = list(itertools.accumulate(counts, initial=0))
        self._loose = None


Entry: TypeAlias = tuple[SketchTable, int]
"""Where the forward's sketches of one step are."""


@quietly
def _with_samples(
    steps: Sequence[tuple[list[Any], list[Tensor]]], rows: Any, rows_of: Function
) -> tuple[Tensor, list[int]]:
    """Each step's own `rows` and then the `rows_of` its samples, and how many that is."""
    counts = [len(own) + len(samples) for own, samples in steps]
    if not (found := [x for _, samples in steps for x in samples]):
        return rows, counts
    widest = functools.reduce(torch.promote_types, {x.dtype for x in found})
    device = found[0].device
    backend, (matrix,) = viewed([_padded([x.to(device, widest) for x in found])])
    sampled = rows_of(Sketch(*map(tensor, sketch_rows(backend, matrix))))
    if not isinstance(rows, Tensor):
        return sampled, counts
    sources = (
        rows.split([len(own) for own, _ in steps]),
        sampled.to(rows.device).split([len(x) for _, x in steps]),
    )
    return torch.cat(list(itertools.chain(*zip(*sources, strict=True)))), counts


def packed(sketches: Sketch) -> Tensor:
    projected, norms = sketches
    return torch.cat([projected, norms[:, None].to(projected.device)], dim=1)


def stacked(sketches: Sequence[Sketch]) -> Sketch:
    projected, norms = zip(*sketches, strict=True)
    return Sketch(_as_matrix(projected), torch.stack(_together(norms)))


def _as_matrix(projected: Sequence[Tensor]) -> Tensor:
    """Those of an array that was known to be finite have no count of holes."""
    matrix = _padded(_together(projected))
    return matrix if matrix.shape[1] == 5 else pad(matrix, (0, 1))


def _padded(rows: list[Tensor]) -> Tensor:
    alike = len(set(map(Tensor.numel, rows))) == 1
    if alike:
        return torch.stack(rows)
    widest = functools.reduce(torch.promote_types, {x.dtype for x in rows})
    return pad_sequence([x.to(widest) for x in rows], batch_first=True)


def _together(tensors: Sequence[Tensor]) -> list[Tensor]:
    if len(set(map(_arrays.own_device, tensors))) > 1:
        return [x.to(tensors[0].device) for x in tensors]
    return list(tensors)


def unpacked(rows: Tensor) -> Sketch:
    return Sketch(rows[..., :-1], rows[..., -1])


@final
class SpanGuard:
    """How the replays of one span are judged. It outlives the span's runner.

    Attributes:
        ends: Gives the sketches of the span's last state.
    """

    ends: Callable[[], Sketch]

    def __init__(self, guard: Guard) -> None:
        self.guard, self.noise = guard, Noise()
        self._sketchers: dict[Any, Function] = {}
        self._all_finite = True

    def sketch(self, x: Tensor, sums: Tensor | None = None) -> Sketch:
        """Of a detached array, or from the `sums` that a kernel has made of it."""
        x = x if type(x) is Tensor else _private.local(x)
        project = self._sketchers.get(key := (x.shape, x.dtype, x.device))
        if project is None:
            project = self._sketchers[key] = self._meet(x)
        if not x.is_cpu and (kernels := kernels_for(x)):
            return as_sketch(kernels.sums(x) if sums is None else sums)
        if x.is_cpu and type(x) is Tensor:  # Looking first is free, and masking is not.
            x = x if x.dtype in _REALS else as_reals(_arrays, x)
            if math.isfinite(norm := _arrays.norm(x)):
                return Sketch(project(x), norm)
        self._all_finite = False
        return forward_sketch(_arrays, x)

    def project(self, x: Tensor, sums: Tensor | None = None) -> Tensor:
        """The projections of `sketch`."""
        x = x if type(x) is Tensor else _private.local(x)
        if not x.is_cpu and (kernels := kernels_for(x)):
            return (kernels.sums(x) if sums is None else sums)[:-1]
        if self._all_finite and (
            project := self._sketchers.get((x.shape, x.dtype, x.device))
        ):
            return cast(
                Tensor, project(x if x.dtype in _REALS else as_reals(_arrays, x))
            )
        return cast(Tensor, projections(_arrays, x))

    def _meet(self, x: Tensor) -> Function:
        self.noise.eps = max(self.noise.eps, coarsest(_arrays, [x]))
        return sketcher(_arrays, x)

    def end_with(self, entry: Entry, count: int) -> None:
        """The last state's sketches are the first few of a step's."""
        self.ends = lambda: unpacked(entry[0].rows(entry[1])[:count])

    @property
    def tolerance(self) -> float:
        return self.guard.limit(self.noise)

    @cached_property
    def largest(self) -> Tensor:
        """The size of the last state's largest stream."""
        return cast(Tensor, size_in(_arrays, self.ends()).max())


_REALS = torch.float32, torch.float64


class Comparison(NamedTuple):
    """One step: where its forward's sketches are, and what its replay has given.

    Attributes:
        constants: How many of the samples, the last ones, are of constants.
    """

    span: SpanGuard
    label: Label
    entry: Entry
    constants: int
    projected: list[Tensor]
    samples: list[Tensor]


@quietly
def errors(
    comparisons: Sequence[Comparison], *, strict: bool = False
) -> tuple[Tensor, list[int]]:
    """The relative error of each row of the steps, and how many rows each has."""
    own = [x for one in comparisons for x in one.projected]
    replayed, counts = _with_samples(
        [one[-2:] for one in comparisons],
        own and _as_matrix(own),
        operator.itemgetter(0),
    )
    rows, scales = [], []
    for (span, label, (table, index), *_), count in zip(
        comparisons, counts, strict=True
    ):
        rows.append(table.rows(index))
        if rows[-1].shape[0] != count:
            raise diverged(label, "gave another number of arrays")
        if not strict:
            scales.append(span.largest.expand(count))
    kept, each = (
        torch.cat(_together(x)).to(replayed.device) if x else None
        for x in (rows, scales)
    )
    backend, (kept, seen, each) = viewed([kept, replayed, each])
    return tensor(drift(backend, unpacked(kept), seen, each)), counts

"""On CUDA, one pass over a value adds it, decodes the sum and sketches it.

Without Triton, or on another device, the formulas of `revcore._numerics` serve. So they do
if the kernels fail to match them on this card, which is tried at first use.
"""

import importlib
import importlib.util
from typing import Any, final

import torch
from torch import Tensor

from revcore._base.backend import load
from revcore._base.errors import warn
from revcore._numerics.grid import Grid
from revcore._numerics.sketch import Sketch, forward_sketch

from . import _private
from ._spill import Spill, room, spills_of

_DTYPES = torch.float32, torch.bfloat16, torch.float16


@final
class Kernels:
    """Launches them on one device. Operands are dense, and laid out alike."""

    def __init__(self, device: torch.device) -> None:
        self._source: Any = importlib.import_module("._kernels", __package__)
        self._index = device.index if device.type == "cuda" else -1
        self._width: int = self._source.WIDTH.value
        self._tile: int = self._source.ROWS.value * self._width

    def update(
        self,
        x: Tensor,
        plane: Tensor | None = None,
        view: Tensor | None = None,
        sign: int = 1,
        spills: list[Spill] | None = None,
        *,
        sketch: bool,
    ) -> Tensor | None:
        """Write `plane` and `view`. If asked, give the `sums` of `x`, in memory's order."""
        tiles = -(-x.numel() // self._tile)
        sums = x.new_empty((tiles, 6), dtype=torch.float32) if sketch else None
        places = spilled = None
        size = room(x)
        if spills is not None and plane is not None:
            places = torch.zeros(size + 1, dtype=torch.int64, device=x.device)
            spilled = plane.as_strided((size,), (0,)).contiguous()
            order = sorted(range(x.ndim), key=x.stride, reverse=True)
            spills.append(Spill(places[:size], [spilled], places[size], order))
        with torch.cuda.device(self._index):
            self._source.update[tiles,](
                x, x.numel(), plane, view, sums, places, spilled, size, sign
            )
        return sums if sums is None else sums.sum(0) if tiles > 1 else sums[0]

    def sums(self, x: Tensor) -> Tensor:
        """The projections of `x` and its squared norm, whatever its layout."""
        sums = self.update(x.resolve_neg().contiguous(), sketch=True)
        assert sums is not None
        return sums

    def agree_with_formulas(self, x: Tensor) -> bool:
        """For a vector `x`: the same bits, and the same sketch but for rounding."""
        backend = load("torch")
        grid = Grid.fit(backend, [x], True)
        (old,) = grid.add(grid.add((), x.flip(0), 1), x * 2.0**-20, 1)
        want = grid.add((old,), x, 1)
        lost = spills_of([old], grid.add(want, x, -1))
        plane, view, spills = old.clone(), torch.empty_like(x), list[Spill]()
        sums = self.update(x, plane, view, 1, spills, sketch=True)
        assert sums is not None
        rows = torch.nn.functional.pad(x.double(), (0, -len(x) % self._width))
        sketch = forward_sketch(backend, rows.view(-1, self._width))
        gap = torch.hstack(as_sketch(sums)) - torch.hstack(sketch)
        return (
            int(spills[0].lost) == sum(int(spill.lost) for spill in lost)
            and spills[0].values[0].equal(old[spills[0].places])
            and plane.equal(want[0])
            and view.equal(grid.decode(x.dtype, want))
            and bool(gap.abs().max() <= 1e-5 * sketch.norm)
        )


def as_sketch(sums: Tensor) -> Sketch:
    return Sketch(sums[:-1], sums[-1].sqrt())


_TRIED: dict[tuple[torch.device, torch.dtype], Kernels | None] = {}


def kernels_for(x: Tensor) -> Kernels | None:
    """Those for a detached tensor, if it is on CUDA and they can take it."""
    if type(x) is not Tensor or x.dtype not in _DTYPES or _private.is_recorded():
        return None
    if not x.is_cuda or x.layout != torch.strided or x.is_nested or not x.numel():
        return None
    if (key := (x.device, x.dtype)) not in _TRIED:
        if torch.cuda.is_current_stream_capturing():
            return None
        _TRIED[key] = _tried(*key) if importlib.util.find_spec("triton") else None
    return _TRIED[key]


def _tried(device: torch.device, dtype: torch.dtype) -> Kernels | None:
    counts = torch.arange(144, dtype=torch.float32, device=device)
    x = (counts.sin() * torch.exp2(-(counts % 36))).to(dtype)
    try:
        if (kernels := Kernels(device)).agree_with_formulas(x):
            return kernels
        trouble = "gave other values than its reference"
    except Exception as error:  # Triton needs a C compiler, and a card that it knows.
        trouble = f"could not run ({type(error).__name__}: {error})"
    warn(
        f"revcore's Triton kernel for {dtype} on {device} {trouble}, so plain Torch "
        "operations take its place. The results are right, and steps are slower."
    )
    return None

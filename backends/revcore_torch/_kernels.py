"""Triton's source for `_fused.py`. Importing this needs Triton.

Each kernel repeats a formula of `revcore._numerics`, which stays its reference. Arrays are
flat, and a program takes `ROWS` rows of `WIDTH` elements.
"""

import triton
import triton.language as tl

from revcore._numerics import grid

ROWS, WIDTH = tl.constexpr(32), tl.constexpr(128)
_SHIFT = tl.constexpr(grid.SHIFT)


@triton.jit
def update(
    value: tl.tensor,
    count: tl.tensor,
    plane: tl.tensor,
    view: tl.tensor,
    sums: tl.tensor,
    places: tl.tensor,
    spilled: tl.tensor,
    room: tl.tensor,
    sign: tl.constexpr,
) -> None:
    """Add `value` to `plane`, decode that into `view`, and sketch `value` into `sums`.

    Any of the three may be `None`. `sums` gets a row for each program, with its share of
    the projections, the count of holes among them, and the squared norm. The old values
    that subtraction would not restore go to `spilled`, while there is `room`. `places`
    gets their indices, and after those their count.
    """
    tile = tl.program_id(0).to(tl.int64)
    rows, columns = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    at = rows[:, None] * WIDTH + columns[None, :]
    inside = at < count
    x = tl.load(value + at, inside, 0.0).to(tl.float32)
    if plane is not None:
        old = tl.load(plane + at, inside, 0.0)
        size = tl.abs(
            (old + 0.5 * sign * x.to(tl.float64)) * tl.full((), _SHIFT, tl.float64)
        )
        power = (size.to(tl.int64, bitcast=True) >> 52 << 52).to(
            tl.float64, bitcast=True
        )
        shift = tl.where(size < float("inf"), power, 0.0)
        term = sign * ((x.to(tl.float64) + shift) - shift)
        total = old + term
        if places is not None:
            lost = inside & (total - term != old) & (old == old)
            if tl.max(lost.to(tl.int32)) > 0:
                slot = tl.atomic_add(places + room + 0 * at, 1, lost)
                tl.store(places + slot, at, lost & (slot < room))
                tl.store(spilled + slot, old, lost & (slot < room))
        tl.store(plane + at, total, inside)
        if view is not None:
            tl.store(view + at, total.to(tl.float32).to(view.dtype.element_ty), inside)
    if sums is not None:
        finite = tl.abs(x) < float("inf")
        x = tl.where(finite, x, 0.0)
        for k in tl.static_range(4):
            down = _probes(rows + (count + (WIDTH - 1)) // WIDTH * k, 0)
            across = _probes(columns + k * WIDTH, 1)
            tl.store(sums + 6 * tile + k, tl.sum(down[:, None] * x * across[None, :]))
        tl.store(sums + 6 * tile + 4, tl.sum(tl.where(finite, 0.0, 1.0)))
        tl.store(sums + 6 * tile + 5, tl.sum(x * x))


@triton.jit
def _probes(indices: tl.tensor, side: tl.constexpr) -> tl.tensor:
    bits = indices.to(tl.int32) + (2 - side) * 0x1234567
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x2C1B3C6D
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x297A2D39
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x45D9F3B
    size = ((bits >> 12) & 0xFFFF).to(tl.float32) * 2.0**-16 + 0.5
    return tl.where(bits < 0, -size, size)

"""How a plan reads."""

from collections import Counter
from collections.abc import Iterator, Sequence

from .._base.sizes import format_size
from .advice import Remedy
from .peak import Breakdown, Holding


def of_steps(rows: Sequence[tuple[str, str, int]], peak: int) -> Iterator[str]:
    """A line for each step, and the peak."""
    table = [(step, how, f"keeps {format_size(kept)}") for step, how, kept in rows]
    yield from _aligned(table)
    yield f"Predicted peak: {format_size(peak)}"


def of_model(breakdown: Breakdown, treatments: Sequence[str]) -> Iterator[str]:
    """The lines for a measured step, which are no more for a deeper model."""
    yield from totals(breakdown)
    yield f"The peak falls in {breakdown.place}. Alive then:"
    rows = [
        (format_size(one.nbytes), one.module, one.what, _arrays(one))
        for one in breakdown.holdings
    ]
    if breakdown.rest:
        rows.append((format_size(breakdown.rest), "all else", "", ""))
    yield from _sized(rows)
    yield from advice(breakdown)
    yield from breakdown.doubts
    if treatments:
        counts = Counter(how.split()[0].rstrip(",") for how in treatments)
        calls = " and ".join(f"{count} {how}" for how, count in counts.items())
        tiled = sum(how.endswith("tiled") for how in treatments)
        yield f"Layers: {calls}" + f", {tiled} of them tiled" * bool(tiled)


def totals(breakdown: Breakdown) -> Iterator[str]:
    """What makes up the total, each with what is assumed of it."""
    gradients = "gradients"
    if 100 * breakdown.unaccumulated >= breakdown.total:
        less = format_size(breakdown.unaccumulated)
        gradients += f", if accumulated over several steps, and otherwise {less} less"
    shares = [
        (breakdown.weights, "weights and buffers"),
        (breakdown.gradients, gradients),
        (
            breakdown.optimiser,
            "optimiser state, if it is Adam's: twice the trained weights",
        ),
        (breakdown.peak, "activations and temporaries, measured at their peak"),
    ]
    yield f"Training takes {format_size(breakdown.total)}:"
    yield from _sized([(format_size(size), name) for size, name in shares])


def advice(breakdown: Breakdown) -> Iterator[str]:
    """Each remedy, after what it saves."""
    for heading, remedies in [
        ("To lower that peak, by an estimated:", breakdown.for_peak),
        ("To lower the rest:", breakdown.for_weights),
    ]:
        if remedies:
            yield heading
            yield from _sized([(_saving(one), one.action) for one in remedies])


def _saving(remedy: Remedy) -> str:
    if not remedy.least:
        return f"up to {format_size(remedy.most)}"
    if 10 * remedy.least >= 9 * remedy.most:
        return format_size(remedy.least)
    return f"{format_size(remedy.least)} to {format_size(remedy.most)}"


def _arrays(holding: Holding) -> str:
    largest = f"{holding.dtype}{list(holding.shape)}"
    count = f"{holding.arrays} x " * (holding.arrays > 1)
    return count + largest + " and smaller" * holding.has_smaller


def _sized(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """An indented table whose first column has sizes."""
    width = max(len(row[0]) for row in table)
    return _aligned([(size.rjust(width + 2), *rest) for size, *rest in table])


def _aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)

"""When a wide array is made in tiles, and how large those are."""

import math
from collections.abc import Sequence

# Below these, a tile's products are slow and its Python costs more than it saves.
_FEWEST_ROWS, LEAST_BYTES = 32, 2**20
_MOST_TILES = 8
_MOST_OPERATIONS = 64
_MOST_WASTE = 4  # Times the product itself.

# An H100, in 16 bits. Other accelerators have about the same proportions.
OPERATIONS_PER_SECOND, BYTES_PER_SECOND, LAUNCH_SECONDS = 790e12, 3e12, 5e-6


def widens(before: int, after: int) -> bool:
    """Whether rows grow by enough for a token-wise part to start."""
    return 2 * after >= 3 * before


def is_head(
    words: int, hidden: int, vocabularies: Sequence[int], nbytes: float
) -> bool:
    """Whether a product gives a score for each word, or far more numbers than it takes.

    An embedding and a head may differ by a few special words, or by padding. With no
    embedding to match, the result must take `nbytes` that are worth saving.
    """
    near = any(4 * size <= 5 * words and 4 * words <= 5 * size for size in vocabularies)
    return (near and words > hidden) or (words >= 8 * hidden and nbytes >= LEAST_BYTES)


def is_small(elements: int, scores: int) -> bool:
    """Whether so many of a head's `scores` can be real, and the rest still worth saving."""
    return 2 * elements <= scores


def may_extend(operations: int, held: int, size: int) -> bool:
    """Whether a lazy tensor of `size` bytes, whose recipe has `held` so many, is a gain.

    Each read runs all its `operations`, so their number has a bound.
    """
    return operations < _MOST_OPERATIONS and held <= size


def read_pays(rows: int, wasted: int, size: int, gradient: int, backwards: int) -> bool:
    """Whether one more read of a head in tiles costs less than making it whole.

    Args:
        wasted: How many rows have been computed, with this read, only to fill their tiles.
        size: The bytes of the head's scores, and `gradient` those of its weight's gradient.
        backwards: How many earlier reads each make such a gradient too.
    """
    return wasted <= _MOST_WASTE * rows and not (backwards and size < gradient)


def device_rows(launches: int, inner: int, weights: int, moved: int) -> int:
    """The fewest rows of a tile that keep an accelerator busy.

    A tile's products must take twice as long as moving their weights, and its kernels
    twice as long as launching them.

    Args:
        inner: The bytes of one row's intermediates.
        weights: The elements of its matrices, and `moved` their bytes of traffic.

    Examples:
        >>> device_rows(5, 2**17, 3 * 2**26, 8 * 3 * 2**26)
        2107
    """
    multiplying = 2 * weights / OPERATIONS_PER_SECOND
    row = multiplying + 2 * inner / BYTES_PER_SECOND
    launching = launches * LAUNCH_SECONDS / row
    moving = moved / BYTES_PER_SECOND / multiplying if weights else 0
    return math.ceil(2 * max(launching, moving))


def part_tiles(
    rows: int, inner: int, outer: int, gradients: int, least: int = 0
) -> int:
    """Into how many tiles to cut a token-wise part; one if more would not lower its peak.

    Args:
        inner: The bytes of one row's intermediates, and `outer` of its result.
        gradients: The bytes of the weights' gradients, which tiles hold all at once.
        least: The rows that a tile should have, unless that leaves only one.
    """
    most = _MOST_TILES * (2 if inner >= 64 * outer else 1)
    busy = max(round(rows / max(least, 1)), 2)
    tiles = max(min(inner // outer, most, busy, rows // _FEWEST_ROWS), 1)
    return tiles if tiles_pay(rows * inner, tiles, gradients) else 1


def scores_pay(before: int, after: int, nbytes: int) -> bool:
    """Whether attention's scores are far enough above its queries to make them twice."""
    return is_wide(after, before) and nbytes >= LEAST_BYTES


def query_rows(queries: int, mask: int, nbytes: int) -> int:
    """How many of the `queries`, of `nbytes`, to take at once beside a `mask` so large.

    Examples:
        >>> query_rows(8192, 2**28, 2**24), query_rows(512, 2**20, 2**20)
        (512, 512)
    """
    if not (is_wide(mask, nbytes) and mask >= LEAST_BYTES):
        return queries
    tiles = min(max(mask // max(nbytes, 1), 4), 2 * _MOST_TILES)
    return max(-(-queries // tiles), 4 * _FEWEST_ROWS)


def tiles_pay(inner: int, tiles: int, gradients: int) -> bool:
    """Whether tiles of so many `inner` bytes save more than their sums of `gradients`."""
    return inner * (tiles - 1) // tiles > max(gradients, LEAST_BYTES)


def is_large(nbytes: int) -> bool:
    """Whether an array is worth any trouble, such as making it again from integers."""
    return 16 * nbytes > LEAST_BYTES


def is_wide(widest: int, boundary: int) -> bool:
    """Whether a region's widest array is far enough above those at its edge."""
    return widest >= 2 * boundary


def tile_count(widest: int, boundary: int, weight: int) -> int:
    """Into how many tiles to cut a region, from the bytes of its largest arrays.

    Smaller tiles would save little beside its boundary, or would spend their time on
    reading the weight, or on being launched.

    Examples:
        >>> tile_count(2**30, 2**25, 0), tile_count(2**30, 0, 2**28)
        (32, 16)
    """
    launched = min(widest // 256, 32 * LEAST_BYTES)
    return max(-(-widest // max(boundary, weight // 4, launched, LEAST_BYTES)), 2)


def tile_rows(length: int, tiles: int) -> int:
    """The rows in each of at least so many tiles: a power of two, if that wastes few.

    Examples:
        >>> tile_rows(2047, 15), tile_rows(300, 2), tile_rows(3, 8)
        (128, 100, 1)
    """
    rows = 1 << max(length // tiles, 1).bit_length() - 1
    count = -(-length // rows)
    return rows if 32 * count * rows <= 33 * length else -(-length // count)


def sums_in_float32(tiles: int) -> bool:
    """Whether so many terms in 16 bits would add much to one product's rounding."""
    return tiles > 2


def copy_pays(rows: int, hidden: int) -> bool:
    """Whether a product's result is far enough above a copy of its weight to tile it."""
    return rows >= 2 * hidden


def may_tile(state: int) -> bool:
    """Whether a layer whose input has so many bytes can have a part worth tiling."""
    return state * 32 > LEAST_BYTES


def most_saved(state: int, tokens: int) -> int:
    """The bytes that an unseen layer may save: its MLP's, or its attention's scores."""
    return state * max(64, tokens // 4)


def head_rows(rows: int, hidden: int, words: int, least: int = 0) -> int:
    """How many rows of logits to make at once: four times the hidden states' size.

    It takes the `least` that a device needs, up to a quarter of them.
    """
    return min(max(4 * rows * hidden // words, 2 * _FEWEST_ROWS, least), -(-rows // 4))


def teacher_pays(length: int, nbytes: int) -> bool:
    """Whether logits with no gradient are worth being lazy. Those of decoding are not."""
    return length >= _FEWEST_ROWS and nbytes >= LEAST_BYTES


def head_pays(rows: int, hidden: int, copies: int) -> bool:
    """Whether logits outweigh the extra `copies` of their weight that tiles would take.

    A loss over whole logits holds three arrays of their size, and a tile a quarter of that.
    """
    return rows > 1 and 2 * rows > copies * hidden

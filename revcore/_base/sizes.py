"""Numbers of bytes, as people write them."""

import math
import re

_PREFIXES = "kmgt"
_SIZE = re.compile(
    r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i)?)?(b|bytes?)?\s*", re.IGNORECASE
)


def parse_size(owner: str, size: object) -> int:
    """Bytes, from a number or from text. `GiB` counts in 1024s; `GB` and `G` in 1000s."""
    count = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary, _ = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        count = round(float(number) * (1024 if binary else 1000) ** power, 0)
    if hasattr(count, "__index__") and not isinstance(count, bool):
        count = count.__index__()
    if (
        isinstance(count, bool)
        or not isinstance(count, int | float)
        or not 1 <= count < math.inf
    ):
        raise ValueError(
            f"{owner}: {size!r} is not a size. Pass a positive number of bytes, or text "
            'such as "2GiB", "500 MB" or "1.5G".'
        )
    return int(count)


def format_size(count: int) -> str:
    """`count` bytes in three or four digits.

    Examples:
        >>> format_size(3 * 2**19)
        '1.50 MiB'
    """
    power = min(max(count.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{count} B"
    number = count / 1024**power
    digits = 2 if number < 10 else 1 if number < 100 else 0
    return f"{number:.{digits}f} {_PREFIXES[power - 1].upper()}iB"

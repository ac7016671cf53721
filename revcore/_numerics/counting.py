"""What the comparisons of an inverse ask of a backend, beyond `Backend`."""

from typing import Protocol

from .._base.backend import Backend
from .._base.types import Array


class Counting(Backend, Protocol):
    """Two operations that are slow as the array API spells them."""

    def count(self, mask: Array, /) -> Array:
        """How many of its elements are true."""

    def sizes(self, reals: Array, /) -> Array:
        """Their magnitudes, with zero for each that is not finite."""

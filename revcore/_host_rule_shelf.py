"""Where pickles look for these names. See `stored_as`."""

from ._rule.host_cache import Shelf

__all__ = ["Shelf"]

"""Keeping the names that users' pickles hold. `tests/stored` loads some of each."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def stored_as(module: str) -> Callable[[T], T]:
    """Pickle a class or function as a member of `module`, which must export it.

    Exporting alone would not do: `torch.load(weights_only=True)` matches its allow-list
    by `__module__`. Field names are stored too, and loading runs no `__init__`, so a
    new field needs a default on the class.
    """

    def relocate(thing: T) -> T:
        thing.__module__ = module
        return thing

    return relocate

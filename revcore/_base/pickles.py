"""Keeping the names that users' pickles hold. `tests/stored` loads some of each."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")


def stored_as(module: str) -> Callable[[T], T]:
    """Pickle a class or function as a member of `module`, and list it there.

    `module` is a package that holds the caller, or a name that has no file. Unpickling
    finds such a name because it imports `revcore` first, which must run this decorator.

    Listing alone would not do: `torch.load(weights_only=True)` matches its allow-list
    by `__module__`. Field names are stored too, and loading runs no `__init__`, so a
    new field needs a default on the class.
    """

    def relocate(thing: Any) -> Any:
        thing.__module__ = module
        home = sys.modules.setdefault(module, ModuleType(module))
        setattr(home, thing.__name__, thing)
        return thing

    return relocate

"""The module that `chunked` makes of a module. Pickles name `as_module` here."""

import dataclasses
import functools
import weakref
from typing import Any

from revcore._base.errors import warn
from revcore._base.types import Tree
from revcore._chunked import Chunked

# The modules that have a twin, by the identity of the attributes that the two share.
_ORIGINALS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def as_module(sliced: Chunked) -> Any:
    """The twin of a module, which has the very same attributes and is called in slices.

    So the two have one set of weights, hooks and modes, and differ only in their class.
    """
    options = dataclasses.replace(sliced, fn=abs)
    original: Any = type(sliced.fn)
    _ORIGINALS[id(vars(sliced.fn))] = sliced.fn
    return _twin(sliced.fn, _class_for(original, options))


@functools.cache
def _class_for(original: Any, options: Chunked) -> Any:
    class Twin(original):  # type: ignore[misc]
        def _sliced(self) -> Chunked:
            return dataclasses.replace(options, fn=_twin(self, original))

        def __call__(self, *args: Any, **kwargs: Any) -> Tree:
            return self._sliced()(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return as_module, (self._sliced(),)

        def _load_from_state_dict(
            self, saved: dict[str, Any], prefix: str, *args: Any
        ) -> None:
            _allow_absence(self, saved, prefix)
            super()._load_from_state_dict(saved, prefix, *args)

    Twin.__name__ = Twin.__qualname__ = f"Chunked{original.__name__}"
    return Twin


def _allow_absence(twin: Any, saved: dict[str, Any], prefix: str) -> None:
    """Format 1 has no keys for a twin. Beside its original, it is loaded through that."""
    absent = prefix and not any(key.startswith(prefix) for key in saved)
    if absent and id(vars(twin)) in _ORIGINALS:
        if own := twin.state_dict(prefix=prefix, keep_vars=True):
            warn(
                f"The state dict has nothing under {prefix!r}, which is a chunked module. "
                "It shares the weights of the module that it slices, so load that one."
            )
        saved.update(own)


class _IsTwin(type):
    def __instancecheck__(cls, x: object) -> bool:
        return hasattr(type(x), "_sliced")


class ChunkedModule(metaclass=_IsTwin):
    """Any module that `as_module` has made."""


def _twin(module: object, kind: type) -> Any:
    twin: object = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin

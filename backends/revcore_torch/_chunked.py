"""`chunked` on its own: each slice is a span that is recomputed."""

import dataclasses
import functools
from typing import Any

from revcore._base.errors import Label
from revcore._base.types import Tree
from revcore._chunked import Chunked
from revcore._program.slices import SlicedCall
from revcore._run import REVERSE

from . import _private
from ._execute import can_replay
from ._replay.options import CallOptions
from ._wrap.layer_call import LayerCall
from ._wrap.run import Keeping, Run


@_private.never_compiled
def over_slices(call: SlicedCall) -> Tree:
    slices = zip(*(x.split(call.sizes, call.axis) for x in call.arrays), strict=True)
    if not can_replay(REVERSE):
        return call.join([call.piece(i, own) for i, own in enumerate(slices)])
    options, results = CallOptions(REVERSE.guard, REVERSE, call.arrays), []
    for i, own in enumerate(slices):
        one = LayerCall(
            Label((i,), call.piece.title), call.piece, call.piece, (i, own), {}
        )
        results.append(Run(options, Keeping()).extend(one))
    return call.join(results)


def as_module(sliced: Chunked) -> Any:
    """The twin of a module, which has the very same attributes and is called in slices.

    So the two have one set of weights, hooks and modes, and differ only in their class.
    """
    options = dataclasses.replace(sliced, fn=abs)
    original: Any = type(sliced.fn)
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

    Twin.__name__ = Twin.__qualname__ = f"Chunked{original.__name__}"
    return Twin


class _IsTwin(type):
    def __instancecheck__(cls, x: object) -> bool:
        return hasattr(type(x), "_sliced")


class ChunkedModule(metaclass=_IsTwin):
    """Any module that `as_module` has made."""


def _twin(module: object, kind: type) -> Any:
    twin: object = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin

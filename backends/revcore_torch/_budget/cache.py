"""Remembering the sizes of steps, by what decides them."""

import dis
import functools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from revcore._base.callables import find

from .. import _private
from .._context.discovery import named_by
from .._context.tracker import LongContainer
from .._replay.options import CallOptions

_MOST = 256
_LOCK = threading.Lock()
_KNOWN: OrderedDict[Hashable, Any] = OrderedDict()


def cache_key(options: CallOptions, *holders: object) -> Hashable:
    """The shapes and the code in `holders`, as far as they can be seen from outside."""
    seen: dict[int, tuple[int, object]] = {}
    shapes = tuple(tuple(_shapes(holder, 3, seen)) for holder in holders)
    return shapes, tuple(options.settings.autocast.dtypes.items()), options.destination


def _shapes(holder: object, depth: int, seen: dict[int, Any]) -> Iterator[Any]:
    for x in find(holder, (Tensor, nn.Module, FunctionType, int, LongContainer)):
        if id(x) in seen:  # Many steps may refer to one model.
            yield "again", seen[id(x)][0]
            continue
        if not isinstance(x, Tensor | int):
            seen[id(x)] = len(seen), x
        if isinstance(x, LongContainer):
            for item in LongContainer.items(x):
                yield from _shapes(item, depth, seen)
        elif isinstance(x, Tensor):
            yield () if nn.parameter.is_lazy(x) or x.is_nested else x.shape
            yield x.dtype, x.device, x.requires_grad
        elif isinstance(x, nn.Module):
            yield tuple((type(m), m.training, m.extra_repr()) for m in x.modules())
            yield from _shapes([*x.parameters(), *x.buffers()], depth, seen)
        elif isinstance(x, int):
            yield x
        elif depth:
            yield x.__code__
            # A list in a closure may be a log, which grows without changing any size.
            named = named_by(x)
            lists = [item for item in named if isinstance(item, list | dict)]
            varying = (list, dict, int) if _rebinds(x.__code__) else (list, dict)
            fixed = [item for item in named if not isinstance(item, varying)]
            yield from _shapes(fixed, depth - 1, seen)
            for item in lists:
                if id(item) not in seen:
                    seen[id(item)] = len(seen), item
                    yield from _shapes(_weights_in(item), depth - 1, seen)


def _weights_in(holder: object) -> list[Any]:
    found = find(holder, (nn.Module, Tensor))
    return [
        w for w in found if isinstance(w, nn.Module) or (w.is_leaf and w.requires_grad)
    ]


@functools.lru_cache(maxsize=1024)
def _rebinds(code: CodeType) -> bool:
    """Whether it assigns to outer names, whose numbers are then counts and not sizes."""
    stores = "STORE_DEREF", "STORE_GLOBAL"
    return any(step.opname in stores for step in dis.get_instructions(code))


def recall(key: Hashable) -> Any:
    # An enclosing checkpoint expects its replay to save just what its forward did, and
    # that may have been the first of its shape.
    if _private.saved_tensor_hooks() is not None:
        return None
    with _LOCK:
        if key in _KNOWN:
            _KNOWN.move_to_end(key)
        return _KNOWN.get(key)


def remember(key: Hashable, profiles: Any) -> None:
    with _LOCK:
        _KNOWN[key] = profiles
        if len(_KNOWN) > _MOST:
            _KNOWN.popitem(last=False)

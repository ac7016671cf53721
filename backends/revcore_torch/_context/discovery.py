"""Finding the modules that a step uses, even from inside a lambda.

While someone listens, two of Torch's global hooks hear of each module that is called, and
of each that is given a new buffer.
"""

import contextlib
import inspect
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeAlias, cast

import torch
from torch import nn

from revcore._base.callables import find, parts_of, reachable

from .. import _private

Listener: TypeAlias = Callable[[nn.Module, bool], None]
"""Takes a module, and whether it is being called."""

_KEY = "revcore"
_LOCK = threading.Lock()
_LISTENERS: dict[int, list[Listener]] = {}  # By thread.

# A compiled module warns that global hooks fire twice for it. Ours does not mind.
# https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_dynamo/eval_frame.py#L502
# The compiler hides its own warning of `.grad`, but not from `-W error`.
_QUIET = [
    ("ignore", re.compile(text), UserWarning, module and re.compile(module), 0)
    for text, module in [
        (r"Using `torch.compile\(module\)`", None),
        (r"The \.grad attribute", r"torch\._(dynamo|subclasses)"),
    ]
]


def listeners() -> list[Listener]:
    """This thread's listeners."""
    return _LISTENERS.get(threading.get_ident(), [])


def set_listeners(own: list[Listener]) -> None:
    """Make `own` the listeners of this thread. The hooks exist while there are any."""
    filters = cast(list[Any], warnings.filters)
    with _LOCK:
        if own:
            _LISTENERS[threading.get_ident()] = own
            _private.GLOBAL_PRE_HOOKS[_KEY] = _announce
            _private.GLOBAL_BUFFER_HOOKS[_KEY] = _before_buffer
            # `catch_warnings` would make every once-only warning appear at each step.
            if filters[:2] != _QUIET:
                filters[:0] = _QUIET
            return
        _LISTENERS.pop(threading.get_ident(), None)
        if not _LISTENERS:
            _private.GLOBAL_PRE_HOOKS.pop(_KEY, None)
            _private.GLOBAL_BUFFER_HOOKS.pop(_KEY, None)
            if filters[:2] == _QUIET:
                del filters[:2]
            elif _QUIET[0] in filters:  # The step has added one of its own.
                filters[:] = [x for x in filters if x not in _QUIET]


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell `listener` of each module that this thread uses."""
    before = listeners()
    try:
        set_listeners([*before, listener])
        yield
    finally:
        set_listeners(before)


def _announce(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _LISTENERS.get(threading.get_ident(), ()):
            listener(module, True)


def _before_buffer(module: nn.Module, name: str, _: Any) -> None:
    if not torch.compiler.is_compiling() and name in _private.buffers(module):
        for listener in listeners():
            listener(module, False)


def behind_compiled_function(fn: FunctionType) -> list[nn.Module] | None:
    """The modules that `fn` reaches through compiled code; `None` if it has no such code.

    No hook sees them called.
    """
    found: list[nn.Module] | None = None
    seen: set[int] = set()
    pending = [(fn, False)]
    while pending:
        fn, compiled = pending.pop()
        if id(fn) in seen:
            continue
        seen.add(id(fn))
        if (source := _private.compiled_source(fn)) is not None:
            named = [source]
            compiled = True
        else:
            named = [x for x in named_by(fn) if compiled or callable(x)]
        if compiled:
            modules = reachable(named, nn.Module, opaque=inspect.isfunction)
            found = [*(found or ()), *modules]
        pending += [
            (inner, compiled)
            for inner in find(named, FunctionType)
            if _private.compiled_source(inner)
            or inner.__module__ == fn.__module__
            or source
        ]
    return found


def named_by(fn: FunctionType) -> list[Any]:
    """What `fn` closes over, takes by default, or reads from its globals."""
    named = [*map(fn.__globals__.get, fn.__code__.co_names), *parts_of(fn)]
    return [x for x in named if not inspect.isclass(x)]

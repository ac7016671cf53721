"""Finding the modules that a step uses, even from inside a lambda."""

import contextlib
import inspect
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, cast

import torch
from torch import nn

from revcore._base.callables import find, parts_of

from .. import _private

_KEY = "revcore"
_LOCK = threading.Lock()
_LISTENERS: dict[int, list[Callable[[nn.Module], None]]] = {}  # By thread.

# A compiled module warns that global hooks fire twice for it. Ours does not mind.
# https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_dynamo/eval_frame.py#L502
_QUIET = (
    "ignore",
    re.compile(r"Using `torch.compile\(module\)`"),
    UserWarning,
    None,
    0,
)


@contextlib.contextmanager
def listening(listener: Callable[[nn.Module], None]) -> Iterator[None]:
    """Tell `listener` of each module that this thread is about to call."""
    thread = threading.get_ident()
    with _LOCK:
        if not _LISTENERS:
            _install()
        _LISTENERS.setdefault(thread, []).append(listener)
    try:
        yield
    finally:
        with _LOCK:
            _LISTENERS[thread].pop()
            if not _LISTENERS[thread]:
                del _LISTENERS[thread]
            if not _LISTENERS:
                _uninstall()


def _announce(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _LISTENERS.get(threading.get_ident(), ()):
            listener(module)


def _install() -> None:
    _private.global_pre_hooks()[_KEY] = _announce
    # `catch_warnings` would make every other once-only warning appear at each step.
    cast(list[Any], warnings.filters).insert(0, _QUIET)


def _uninstall() -> None:
    del _private.global_pre_hooks()[_KEY]
    with contextlib.suppress(ValueError):
        cast(list[Any], warnings.filters).remove(_QUIET)


def behind_compiled_function(fn: FunctionType) -> list[nn.Module]:
    """The modules that `fn` reaches through compiled code. No hook sees them called."""
    found: list[nn.Module] = []
    seen: set[int] = set()
    pending = [(fn, False)]
    while pending:
        fn, compiled = pending.pop()
        if id(fn) in seen:
            continue
        seen.add(id(fn))
        if (source := _private.compiled_source(fn)) is not None:
            named, compiled = [source], True
        else:
            named = [x for x in named_by(fn) if callable(x)]
        if compiled:
            found += find(named, nn.Module)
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

"""Finding the modules that a step uses, even from inside a lambda.

While someone listens, a global hook hears of each module that is called. Two events have
no hook, so for that time we stand in front of Torch's own functions: a method that reads
its module's buffer, and `fork_rng`, which hides that a step has drawn random numbers.
"""

import contextlib
import inspect
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

from revcore._base.callables import find, parts_of, reachable

from .. import _private

_KEY = "revcore"
_LOCK = threading.Lock()
_LISTENERS: dict[int, list[Callable[[nn.Module, bool], None]]] = {}  # By thread.
_TORCHS = SimpleNamespace()

rewinds = SimpleNamespace(count=0)
"""How often the default generator has been set while someone listened."""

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
def listening(listener: Callable[[nn.Module, bool], None]) -> Iterator[None]:
    """Tell `listener` of each module that this thread uses, and whether by a call."""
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
            listener(module, True)


def _attribute(module: nn.Module, name: str) -> Any:
    found = _TORCHS.attribute(module, name)
    if not torch.compiler.is_compiling() and name in _private.buffers(module):
        for listener in _LISTENERS.get(threading.get_ident(), ()):
            listener(module, False)
    return found


def _set_rng_state(new_state: torch.Tensor) -> None:
    rewinds.count += 1
    _TORCHS.set_rng_state(new_state)


def _install() -> None:
    _TORCHS.attribute = nn.Module.__getattr__
    _TORCHS.set_rng_state = torch.set_rng_state
    nn.Module.__getattr__ = _attribute  # type: ignore[method-assign, assignment, unused-ignore]
    torch.set_rng_state = _set_rng_state
    _private.global_pre_hooks()[_KEY] = _announce
    # `catch_warnings` would make every other once-only warning appear at each step.
    cast(list[Any], warnings.filters).insert(0, _QUIET)


def _uninstall() -> None:
    nn.Module.__getattr__ = _TORCHS.attribute  # type: ignore[method-assign]
    torch.set_rng_state = _TORCHS.set_rng_state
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
            named = [x for x in named_by(fn) if compiled or callable(x)]
        if compiled:
            found += reachable(named, nn.Module, opaque=inspect.isfunction)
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

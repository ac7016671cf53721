"""Flax modules, taken apart into state that can cross a trace.

Flax is imported only by programs that have imported it themselves.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, final

from revcore._base.callables import find, substitute
from revcore._base.errors import Label
from revcore._base.types import Array, Tree

from .variables import TraceScope


class Copies(NamedTuple):
    """Modules rebuilt inside a trace.

    Attributes:
        modules: One for each original.
        collect: Gives their state now, in the form that `gather` does.
        advance: Moves the originals' Python-side RNG counters on to the copies'.
    """

    modules: Any
    collect: Callable[[], Tree]
    advance: Callable[[], None]


class Adapter(Protocol):
    """One family of modules. The modules of `_flax` are instances."""

    KINDS: tuple[type, ...]

    def gather(self, modules: list[Any], scope: TraceScope) -> Tree:
        """The modules' state, as vars."""

    def scatter(self, modules: list[Any], scope: TraceScope, vars_: Tree) -> None:
        """Record their new state."""

    def copy(
        self, label: Label, modules: list[Any], values: Tree, passes: Sequence[Array]
    ) -> Copies:
        """The modules with `values` for their state, in these passes of the loops."""

    def refusing_hidden_state(
        self, label: Label
    ) -> contextlib.AbstractContextManager[None]:
        """Refuse any change to a module that was not copied."""


def adapter(family: str) -> Any:
    """The adapter for `"nnx"` or `"linen"`, or `None` if that is not in use."""
    in_use = sys.modules.get(f"flax.{family}")
    return importlib.import_module(f"revcore_jax._flax.{family}") if in_use else None


def adapters() -> list[Adapter]:
    return list(filter(None, map(adapter, ("nnx", "linen"))))


def is_module(x: object) -> bool:
    return any(isinstance(x, adapter.KINDS) for adapter in adapters())


def code_of(fn: Any) -> Any:
    """The function that a call of `fn` runs, if it is a module."""
    return fn.__call__ if is_module(fn) else fn


def refusing_hidden_state(label: Label) -> contextlib.ExitStack:
    """Refuse any change to a module that no `Lift` has copied."""
    stack = contextlib.ExitStack()
    for adapter in adapters():
        stack.enter_context(adapter.refusing_hidden_state(label))
    return stack


@final
class Lift:
    """The Flax modules that are in plain sight in `holder`."""

    def __init__(self, label: Label, holder: Any) -> None:
        self._label, self._holder = label, holder
        found = [(adapter, find(holder, adapter.KINDS)) for adapter in adapters()]
        self._families = [(adapter, modules) for adapter, modules in found if modules]

    def gather(self, scope: TraceScope) -> list[Tree]:
        return [adapter.gather(modules, scope) for adapter, modules in self._families]

    def scatter(self, scope: TraceScope, vars_: list[Tree]) -> None:
        for (adapter, modules), own in zip(self._families, vars_, strict=True):
            adapter.scatter(modules, scope, own)

    def copy(self, values: list[Tree], passes: Sequence[Array]) -> Copies:
        """`holder`, with copies in the place of its modules."""
        parts, twins = [], {}
        for (adapter, modules), own in zip(self._families, values, strict=True):
            parts.append(adapter.copy(self._label, modules, own, passes))
            twins.update(dict(zip(map(id, modules), parts[-1].modules, strict=True)))
        kinds = tuple(adapter.KINDS for adapter, _ in self._families)
        holder = substitute(self._holder, kinds, lambda module: twins[id(module)])

        def advance() -> None:
            for part in parts:
                part.advance()

        return Copies(holder, lambda: [part.collect() for part in parts], advance)


def hidden_module(label: Label) -> TypeError:
    """The error for a stateful module that revcore cannot see."""
    return TypeError(
        f"{label}: a Flax module that is hidden in a lambda or a closure changed its "
        "state or drew a random key, which revcore cannot thread for it. Make the "
        "module the branch itself, pass it with `functools.partial(fn, module)`, or "
        "put it in `Repeat`'s `xs`."
    )

"""Which modules a step uses, in a time that does not grow with the model around them.

A step's modules are those that it calls, those in plain sight in its function, and the
descendants of both: `MultiheadAttention` reads a child's weights and never calls it.
But many steps may refer to one model, and each call a small part. Once a step has shown
that of a module or a list, it is recorded once for all later steps, as a `SharedModel`.
"""

import functools
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any, final

import torch
from torch import nn

from revcore._base.callables import find

from .. import _private
from .discovery import behind_compiled_function
from .journal import Journal
from .modules import ModuleStates
from .names import names_in

_FEW = 8


class _IsLong(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return type(x) in (tuple, list, dict) and len(x) > _FEW


class LongContainer(metaclass=_IsLong):
    """For `find`: a tuple, list or dict that is too long to search at each step."""

    @staticmethod
    def items(x: Any) -> Iterable[Any]:
        return x.values() if isinstance(x, dict) else x


@final
class SharedModel:
    """Modules that many steps refer to, and that any of them may use without a call.

    Attributes:
        root: What holds them, so that its id stays its own.
        buffered: The modules with buffers. Only a step's record shows what it wrote.
        states: The states of the other modules.
    """

    def __init__(self, root: object, modules: list[nn.Module]) -> None:
        self.root = root
        self.states = ModuleStates()
        self.buffered = [m for m in modules if len(_private.buffers(m))]
        self.states.add(m for m in modules if not len(_private.buffers(m)))
        self.states.end_step(set(), attributes=False)
        self._checked_in: int | None = None

    def has_changed(self) -> bool:
        """Whether a replay must restore `states`. It looks once in each backward."""
        if (backward := _private.backward_id()) is None or backward != self._checked_in:
            self._changed = not self.states.are_set_as_found()
            self._checked_in = backward
        return self._changed


@final
class ModuleTracker:
    """Follows the steps of one call. `notice` must hear of each module that is used.

    Attributes:
        is_listening: Whether its owner has seen to that for all steps at once.
        is_blind: Whether the running step has compiled or scripted code in sight.
        has_fast_paths: Whether it has a module that a function mode sends another way.
    """

    def __init__(self) -> None:
        self.journal = Journal()
        self.is_listening = False
        self.is_blind = self.has_fast_paths = False
        self._states: ModuleStates | None = None
        self._called: set[int] = set()
        self._met: dict[SharedModel, None] = {}
        self._large: list[tuple[object, list[nn.Module], int]] = []  # Of this step.
        self._shared: dict[int, SharedModel] = {}
        # By id, each with the function, so that the id stays its own.
        self._compiled: dict[int, tuple[object, list[nn.Module] | None]] = {}

    def begin(self, holder: object) -> ModuleStates:
        """Start a step whose user's code is in `holder`."""
        self._states = states = ModuleStates()
        self.is_blind = self.has_fast_paths = False
        if isinstance(holder, nn.Module):
            self._add_tree(holder)
        else:
            self._search(holder)
        return states

    def notice(self, module: nn.Module, called: bool) -> None:
        if self._states is not None:
            self._called.add(id(module))
            if id(module) in self._states.records:
                return
            if called:
                self._add_tree(module)
            else:
                self._states.add([module])

    def end(self, read: set[int] | None) -> tuple[SharedModel, ...]:
        """Finish the step, which has `read` these, and give the shared models in it."""
        states = self._states
        self._states = None
        met = tuple(self._met)
        assert states is not None
        states.end_step(None if self.is_blind else read)
        while self._large:
            root, modules, size = self._large.pop()
            # A root with a shared model inside it was not searched to the end.
            if not met and size > _FEW + 4 * len(self._called & set(map(id, modules))):
                self._shared[id(root)] = SharedModel(root, modules)
        self._called.clear()
        self._met.clear()
        return met

    def _search(self, holder: object) -> list[nn.Module]:
        """Add the modules in plain sight, and give them with their descendants."""
        assert self._states is not None
        modules = []
        for found in find(holder, (nn.Module, MethodType, FunctionType, LongContainer)):
            if isinstance(found, nn.Module):
                modules += self._add_tree(found)
            elif isinstance(found, MethodType):
                # The owner may be the whole model. The hook finds what it calls.
                if isinstance(owner := found.__self__, nn.Module):
                    self._states.add([owner])
                    modules.append(owner)
            elif isinstance(found, FunctionType):
                modules += self._add_compiled(found)
                if names := names_in(found):
                    self._states.names += tuple(names)
                    self._states.add([x.module for x in names if x.module is not None])
            elif id(found) in self._shared:
                self._meet(found)
            else:
                own = [m for x in LongContainer.items(found) for m in self._search(x)]
                self._large.append((found, own, max(len(found), len(own))))
                modules += own
        return modules

    def _meet(self, root: object) -> None:
        assert self._states is not None
        shared = self._shared[id(root)]
        self._met[shared] = None
        self._states.add(shared.buffered)

    def _add_compiled(self, fn: FunctionType) -> list[nn.Module]:
        if not _private.compiler_is_loaded():
            return []
        if id(fn) not in self._compiled:
            self._compiled[id(fn)] = fn, behind_compiled_function(fn)
        roots = self._compiled[id(fn)][1]
        self.is_blind |= roots is not None
        return [m for root in roots or () for m in self._add_tree(root, whole=True)]

    def _add_tree(self, root: nn.Module, *, whole: bool = False) -> list[nn.Module]:
        modules = [root]
        seen = {id(root)}
        for module in modules:
            if not whole and id(module) in self._shared:
                self._meet(module)
                continue
            for child in _private.children(module).values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        assert self._states is not None
        self._states.add(modules)
        is_scripted, is_fast = _traits(frozenset(map(type, modules)))
        is_unseen = is_scripted or (
            _private.compiler_is_loaded() and _are_compiled(modules)
        )
        self.has_fast_paths |= is_fast
        self.is_blind |= is_unseen
        if len(modules) > _FEW and not (whole or is_unseen):
            self._large.append((root, modules, len(modules)))
        return modules


@functools.lru_cache(maxsize=256)
def _traits(kinds: frozenset[type]) -> tuple[bool, bool]:
    """Whether one of these modules is scripted, and whether one has a fast path."""
    return (
        any(issubclass(kind, torch.jit.ScriptModule) for kind in kinds),
        any(issubclass(kind, nn.MultiheadAttention) for kind in kinds),
    )


def _are_compiled(modules: list[nn.Module]) -> bool:
    """Whether one is, so that no hook hears of its children."""
    for module in modules:
        own = _private.call_override(module) or module.__dict__.get("forward")
        if own is not None and _private.compiled_source(own) is not None:
            return True
    return False

"""Which modules a step uses, in a time that does not grow with the model around them.

A step's modules are those that it calls, those in plain sight in its function, and the
descendants of both: `MultiheadAttention` reads a child's weights and never calls it.
But many steps may refer to one model, and each call a small part. Once a step has shown
that of a module or a list, later steps follow it only where they call it.
"""

from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any, final

import torch
from torch import nn

from revcore._base.callables import find

from .. import _private
from .discovery import behind_compiled_function
from .modules import ModuleStates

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
class ModuleTracker:
    """Follows the steps of one call. `notice` must hear of each module that is called."""

    def __init__(self) -> None:
        self._states: ModuleStates | None = None
        self._called: set[int] = set()
        self._large: list[tuple[object, list[nn.Module], int]] = []  # Of this step.
        # By id, each with the object, so that the id stays its own.
        self._shared: dict[int, object] = {}
        self._compiled: dict[int, tuple[object, list[nn.Module]]] = {}

    def begin(self, holder: object) -> ModuleStates:
        """Start a step whose user's code is in `holder`."""
        self._states = states = ModuleStates()
        if isinstance(holder, nn.Module):
            self._add_tree(holder)
        else:
            self._search(holder)
        return states

    def notice(self, module: nn.Module) -> None:
        if self._states is not None:
            self._called.add(id(module))
            if id(module) not in self._states.records:
                self._add_tree(module)

    def end(self) -> None:
        states, self._states = self._states, None
        assert states is not None
        states.settle()
        while self._large:
            root, modules, size = self._large.pop()
            idle = [m for m in modules if id(m) not in self._called]
            if size > _FEW + 4 * (len(modules) - len(idle)) and not any(
                map(states.wrote_buffers_of, idle)
            ):
                self._shared[id(root)] = root
        self._called.clear()

    def _search(self, holder: object) -> None:
        assert self._states is not None
        for found in find(holder, (nn.Module, MethodType, FunctionType, LongContainer)):
            if isinstance(found, nn.Module):
                self._add_tree(found)
            elif isinstance(found, MethodType):
                # The owner may be the whole model. The hook finds what it calls.
                owner = found.__self__
                if isinstance(owner, nn.Module):
                    self._states.add([owner])
            elif isinstance(found, FunctionType):
                self._add_compiled(found)
            elif id(found) not in self._shared:
                before = set(self._states.records)
                for item in LongContainer.items(found):
                    self._search(item)
                modules = [
                    r[0] for key, r in self._states.records.items() if key not in before
                ]
                self._large.append((found, modules, max(len(found), len(modules))))

    def _add_compiled(self, fn: FunctionType) -> None:
        if _private.compiler_is_loaded():
            if id(fn) not in self._compiled:
                self._compiled[id(fn)] = fn, behind_compiled_function(fn)
            for module in self._compiled[id(fn)][1]:
                self._add_tree(module, whole=True)

    def _add_tree(self, root: nn.Module, *, whole: bool = False) -> None:
        modules, seen = [root], {id(root)}
        for module in modules:
            if whole or id(module) not in self._shared:
                for child in _private.children(module).values():
                    if child is not None and id(child) not in seen:
                        seen.add(id(child))
                        modules.append(child)
        assert self._states is not None
        self._states.add(modules)
        if len(modules) > _FEW and not (whole or any(map(_runs_unseen, modules))):
            self._large.append((root, modules, len(modules)))


def _runs_unseen(module: nn.Module) -> bool:
    """Whether it is compiled or scripted, so that no hook hears of its children."""
    override = _private.call_override(module)
    compiled = _private.compiled_source(override or vars(module).get("forward"))
    return compiled is not None or isinstance(module, torch.jit.ScriptModule)

"""Modules as a step found them: their mode, parameters and buffers.

A replay must see what the forward saw, and leave no trace: the caller may have flipped
the mode or left `functional_call` since, spectral norm reads the buffers that it
writes, and BatchNorm must count each batch once.
"""

import contextlib
import functools
import operator
from collections.abc import Iterable
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from revcore._base.errors import Label
from revcore._numerics.guard import overwritten

from .. import _private

# A buffer with more elements is taken for a constant, such as a mask or a graph, and is
# not copied. If a step writes one other than through `.data`, its backward raises.
_LARGE = 2**22


_requires_grad = operator.attrgetter("requires_grad")


@final
class ModuleStates:
    """The modules of one step. `add` each before it runs, and `settle` after the step.

    Attributes:
        watched: The parameters, and the buffers that the step did not write.
        has_stepping_hooks: Whether an optimiser may step those during the backward.
    """

    __slots__ = (
        "_buffers",
        "_flags",
        "_stateful",
        "_versions",
        "copies",
        "has_stepping_hooks",
        "records",
        "watched",
    )

    def __init__(self) -> None:
        # By id: each module, its mode, and its tables of parameters and of buffers.
        self.records: dict[int, tuple[nn.Module, bool, Any, Any]] = {}
        # By the id of a buffer, which its record keeps alive: a copy and its version.
        self.copies: dict[int, tuple[Tensor | None, int]] = {}
        self._buffers: tuple[Tensor, ...] = ()

    def add(self, modules: Iterable[nn.Module]) -> None:
        records = self.records
        for module in modules:
            if id(module) in records:
                continue
            parameters, buffers = _private.tables(module)
            parameters = dict(parameters.items()) if len(parameters) else None
            buffers = dict(buffers.items()) if len(buffers) else None
            records[id(module)] = module, module.training, parameters, buffers
            if buffers:
                self._add_buffers(tuple(filter(_is_not_none, buffers.values())))

    def _add_buffers(self, buffers: tuple[Tensor, ...]) -> None:
        self._buffers += buffers
        for x in buffers:
            if not (id(x) in self.copies or is_lazy(x)):
                self.copies[id(x)] = (
                    x.clone() if _is_copied(x) else None,
                    _private.version(x),
                )

    def settle(self) -> None:
        """Keep copies of the buffers that the step may have written. Watch the rest."""
        self.watched = tensors = list[Tensor]()
        types: set[type] = set()
        for module, _, parameters, _ in self.records.values():
            types.update(map(type, module.__dict__.values()))
            if parameters:
                tensors += filter(_is_not_none, parameters.values())
        self._flags = list(map(_requires_grad, tensors))
        self._versions = _private.versions(tensors)
        self._stateful = (
            bool(self._buffers)
            or _any_tensor(frozenset(types))
            or (not all(self._flags) and any(map(_is_frozen_state, tensors)))
        )
        for x in self._buffers:
            if (key := id(x)) in self.copies:
                copy, version = self.copies[key]
                if copy is None or not _is_written(x, copy, version):
                    del self.copies[key]
                    tensors.append(x)
                    self._versions.append(version)
        self.has_stepping_hooks = any(map(_private.grad_hooks, tensors))

    def are_current(self, label: Label) -> bool:
        """Whether `restore` would have nothing to do. Raises if it could not succeed."""
        if _private.versions(self.watched) != self._versions:
            raise overwritten(label, self._name_of_changed())
        return not self._stateful and self.are_set_as_found()

    def are_set_as_found(self) -> bool:
        """Whether the modes and the parameters' bindings and flags are unchanged."""
        for module, training, parameters, _ in self.records.values():
            if module.training != training:
                return False
            if parameters:
                now = _private.parameters(module).values()
                if any(map(operator.is_not, now, parameters.values())):
                    return False
        return list(map(_requires_grad, self.watched)) == self._flags

    def restore(self, stack: contextlib.ExitStack) -> None:
        """Put the modules back as they were, until `stack` closes."""
        for x, flag in zip(self.watched, self._flags, strict=False):
            if x.requires_grad != flag and x.is_leaf:
                stack.callback(x.requires_grad_, not flag)
                x.requires_grad_(flag)
            if not flag and _is_frozen_state(x):
                restore_on_exit(stack, x)
        scratch: dict[int, Tensor] = {}
        for x in self._buffers:
            if id(x) not in scratch and _is_copied(x):
                copy, _ = self.copies.get(id(x), (None, 0))
                scratch[id(x)] = (x if copy is None else copy).clone()
                if copy is not None:
                    # The step may bind the original itself, by `functional_call`.
                    restore_on_exit(stack, x)
        for module, training, parameters, buffers in self.records.values():
            if self._stateful:
                stack.callback(
                    _reset_tensors, module, attributes := vars(module).copy()
                )
                if Tensor in map(type, attributes.values()):
                    for x in attributes.values():
                        if type(x) is Tensor and is_small_state(x):
                            restore_on_exit(stack, x)
            if module.training != training:
                stack.callback(setattr, module, "training", module.training)
                module.training = training
            if parameters and not _private.is_fully_sharded(module):
                _rebind(stack, _private.parameters(module), parameters)
            if buffers:
                stand_ins = {name: scratch.get(id(x), x) for name, x in buffers.items()}
                _rebind(stack, _private.buffers(module), stand_ins, always=True)

    def _name_of_changed(self) -> str:
        pairs = zip(self.watched, self._versions, strict=True)
        changed = next(x for x, version in pairs if _private.version(x) != version)
        return next(
            f"`{type(module).__name__}.{name}`"
            for module, _, *tables in self.records.values()
            for table in filter(None, tables)
            for name, x in table.items()
            if x is changed
        )


_is_not_none = partial(operator.is_not, None)


@functools.lru_cache(maxsize=256)
def _any_tensor(types: frozenset[type]) -> bool:
    return any(issubclass(kind, Tensor) for kind in types)


def _is_frozen_state(x: Tensor) -> bool:
    return type(x) is nn.Parameter and is_small_state(x)


def _is_written(x: Tensor, copy: Tensor, version: int) -> bool:
    # BatchNorm writes its statistics without counting a version.
    # So does anything that goes through `.data`, which only on the CPU we can see.
    visible = x.is_cpu and x.layout == torch.strided
    return (
        ((x.ndim <= 1 or not visible) and is_small_state(x))
        or _private.version(x) != version
        or (visible and not torch.equal(x, copy))
    )


def restore_on_exit(stack: contextlib.ExitStack, x: Tensor) -> None:
    """Undo whatever is written to `x` before `stack` closes."""
    stack.callback(x.data.copy_, x.detach().clone())


def isolate_buffers(stack: contextlib.ExitStack, module: nn.Module) -> None:
    """Undo what happens to a module's own buffers before `stack` closes."""
    buffers = _private.buffers(module)
    stack.callback(_reset_tensors, module, vars(module).copy())
    copies = {name: x.clone() if _is_copied(x) else x for name, x in buffers.items()}
    _rebind(stack, buffers, copies, always=True)


def is_small_state(x: Tensor) -> bool:
    """Whether `x` could be a running average, or a count."""
    plain = x.layout == torch.strided and x.is_contiguous() and not x.is_inference()
    return plain and not x.requires_grad and x.numel() <= 2**16


def _is_copied(x: Tensor | None) -> bool:
    return not (x is None or x.requires_grad or is_lazy(x) or x.numel() > _LARGE)


def _rebind(
    stack: contextlib.ExitStack,
    table: Any,
    wanted: dict[str, Any],
    always: bool = False,
) -> None:
    for name, x in wanted.items():
        if name in table and (always or table[name] is not x):
            stack.callback(table.__setitem__, name, table[name])
            table[name] = x


def _reset_tensors(module: nn.Module, found: dict[str, Any]) -> None:
    """Take back the tensors that a replay left on a module, such as a stashed loss."""
    attributes = vars(module)
    if len(attributes) == len(found) and all(
        map(operator.is_, attributes.values(), found.values())
    ):
        return  # The usual case, found without a loop in Python.
    for name in [name for name, x in attributes.items() if x is not found.get(name)]:
        if isinstance(attributes[name], Tensor):
            if name in found:
                attributes[name] = found[name]
            else:
                del attributes[name]

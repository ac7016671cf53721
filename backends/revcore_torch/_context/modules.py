"""Modules as a step found them: their mode, hooks, parameters and buffers.

A replay must see what the forward saw, and leave no trace: the caller may have flipped
the mode or left `functional_call` since, spectral norm reads the buffers that it
writes, and BatchNorm must count each batch once.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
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
        watched: The parameters and buffers that the step did not write.
        start: The number of the step's first node in the graph.
        stashes: Where it has left tensors with a graph, as in `self.loss = ...`.
        has_stepping_hooks: Whether an optimiser may step those during the backward.
    """

    __slots__ = (
        "_buffers",
        "_flags",
        "_hooks",
        "_stateful",
        "_versions",
        "_written",
        "copies",
        "has_stepping_hooks",
        "records",
        "start",
        "stashes",
        "watched",
    )

    def __init__(self) -> None:
        # By id: each module, its mode, and its tables of parameters and of buffers.
        self.records: dict[int, tuple[nn.Module, bool, Any, Any]] = {}
        # By the id of a buffer, which its record keeps alive: a copy and its version.
        self.copies: dict[int, tuple[Tensor | None, int]] = {}
        self._buffers: tuple[Tensor, ...] = ()
        self.watched: list[Tensor] = []
        self._versions: list[int] = []
        self.start = _private.next_node_number()

    def add(self, modules: Iterable[nn.Module]) -> None:
        records, weights = self.records, list[Tensor]()
        for module in modules:
            if id(module) in records:
                continue
            parameters, buffers = _private.tables(module)
            parameters = dict(parameters.items()) if len(parameters) else None
            buffers = dict(buffers.items()) if len(buffers) else None
            records[id(module)] = module, module.training, parameters, buffers
            if parameters:
                weights += filter(_is_not_none, parameters.values())
            if buffers:
                self._add_buffers(tuple(filter(_is_not_none, buffers.values())))
        self.watched += weights
        self._versions += _private.versions(weights)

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
        types: set[type] = set()
        self._hooks: Any = None
        for key, (module, *_) in self.records.items():
            types.update(map(type, module.__dict__.values()))
            if any(tables := _private.hook_tables(module)):
                self._hooks = (self._hooks or {}) | {key: list(map(dict, tables))}
        self._written: Sequence[Tensor] = ()
        if (versions := _private.versions(self.watched)) != self._versions:
            self._set_aside_written(versions)
        tensors, has_tensors = self.watched, _any_tensor(frozenset(types))
        self._flags = list(map(_requires_grad, tensors))
        self.stashes = self._find_stashes() if has_tensors else ()
        self._stateful = bool(
            self._buffers
            or self._written
            or has_tensors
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

    def _set_aside_written(self, versions: list[int]) -> None:
        """Stop watching the weights that it writes, as `Embedding(max_norm=)` does."""
        same = list(map(operator.eq, versions, self._versions))
        self._written = [
            x for x, is_same in zip(self.watched, same, strict=True) if not is_same
        ]
        self.watched = list(itertools.compress(self.watched, same))
        self._versions = list(itertools.compress(versions, same))

    def _find_stashes(self) -> Sequence[tuple[nn.Module, str]]:
        # A view may be of a weight that FSDP has freed again.
        return [
            (module, name)
            for module, *_ in self.records.values()
            for name, x in vars(module).items()
            if isinstance(x, Tensor)
            and x.grad_fn is not None
            and _private.viewed(x) is None
            and _private.node_number(x.grad_fn) >= self.start
        ]

    def are_current(self, label: Label) -> bool:
        """Whether `restore` would have nothing to do. Raises if it could not succeed."""
        if _private.versions(self.watched) != self._versions:
            raise overwritten(label, self._name_of_changed())
        return not self._stateful and self.are_set_as_found()

    def are_set_as_found(self) -> bool:
        """Whether the modes, hooks and weights' bindings and flags are unchanged."""
        for module, training, parameters, _ in self.records.values():
            if module.training != training:
                return False
            if (
                any(_private.hook_tables(module)) or self._hooks
            ) and self._changed_hooks(module):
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
        for x in filter(_can_shield, self._written):
            shield(stack, x)
        stand_ins: dict[int, Tensor] = {}
        for key, x in {id(x): x for x in self._buffers}.items():
            copy, _ = self.copies.get(key, (None, 0))
            if _is_copied(x) and _can_shield(x):
                shield(stack, x, copy)
            elif copy is not None:
                stand_ins[key] = copy.clone()
        for module, training, parameters, buffers in self.records.values():
            if module.training != training:
                stack.callback(setattr, module, "training", module.training)
                module.training = training
            for table, then in self._changed_hooks(module):
                stack.callback(_refill, table, dict(table))
                _refill(table, then)
            if self._stateful:
                stack.callback(
                    _reset_tensors, module, attributes := vars(module).copy()
                )
                if Tensor in map(type, attributes.values()):
                    for x in attributes.values():
                        if type(x) is Tensor and is_small_state(x):
                            shield(stack, x)
            if parameters and not _private.is_fully_sharded(module):
                _rebind(stack, _private.parameters(module), parameters)
                # A buffer may say that they are to be set from the first batch.
                for x in parameters.values() if self._stateful else ():
                    if (
                        type(x) is nn.Parameter
                        and _is_small(x)
                        and (buffers or not x.requires_grad)
                    ):
                        shield(stack, x)
            if buffers:
                wanted = {name: stand_ins.get(id(x), x) for name, x in buffers.items()}
                _rebind(stack, _private.buffers(module), wanted, always=True)

    def _changed_hooks(self, module: nn.Module) -> list[tuple[Any, dict[Any, Any]]]:
        """Each of its tables that has changed, with what that held."""
        tables = _private.hook_tables(module)
        then = (self._hooks or {}).get(id(module)) or [{}] * len(tables)
        return [pair for pair in zip(tables, then, strict=True) if pair[0] != pair[1]]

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


def shield(
    stack: contextlib.ExitStack, x: Tensor, contents: Tensor | None = None
) -> None:
    """Until `stack` closes, `x` stands for a copy. Its own memory is never written."""
    stack.callback(_private.set_version, x, _private.version(x))
    stack.callback(setattr, x, "data", own := x.data)
    x.data = (own if contents is None else contents).clone()


def _can_shield(x: Tensor) -> bool:
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.layout == torch.strided
        and not x.is_inference()
    )


def _refill(table: Any, items: dict[Any, Any]) -> None:
    table.clear()
    table.update(items)


def isolate_buffers(stack: contextlib.ExitStack, module: nn.Module) -> None:
    """Undo what happens to a module's own buffers before `stack` closes."""
    buffers = _private.buffers(module)
    stack.callback(_reset_tensors, module, vars(module).copy())
    copies = {name: x.clone() if _is_copied(x) else x for name, x in buffers.items()}
    _rebind(stack, buffers, copies, always=True)


def is_small_state(x: Tensor) -> bool:
    """Whether `x` could be a running average, or a count."""
    return not x.requires_grad and _is_small(x)


def _is_small(x: Tensor) -> bool:
    plain = x.layout == torch.strided and x.is_contiguous() and not x.is_inference()
    return plain and x.numel() <= 2**16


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

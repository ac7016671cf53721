"""Modules as a step found them: their mode, hooks, parameters, buffers and attributes.

A replay must see what the forward saw, and leave no trace: the caller may have flipped
the mode or left `functional_call` since, spectral norm reads the buffers that it
writes, and BatchNorm must count each batch once.
"""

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
from .attributes import Attributes, protect
from .journal import Journal
from .names import Name
from .undo import Undo, can_shield, refill, shield

# Kernels write buffers unseen by a `Watch`, so each is copied, up to so many elements.
_LARGE = 2**22


_WEIGHTS = frozenset({nn.Parameter, type(None)})
_requires_grad = operator.attrgetter("requires_grad")


@final
class ModuleStates:
    """The modules of one step. `add` each before it runs, and `end_step` after the step.

    Attributes:
        watched: The parameters and buffers that the step did not write.
        start: The number of the step's first node in the graph.
        names: The names in its functions that matter to a replay.
        stashes: Where it has left tensors with a graph, as in `self.loss = ...`.
        has_stepping_hooks: Whether an optimiser may step its weights during the backward.
    """

    __slots__ = (
        "_attributes",
        "_buffers",
        "_flags",
        "_hooks",
        "_stateful",
        "_versions",
        "_written",
        "copies",
        "has_stepping_hooks",
        "names",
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
        self._attributes = Attributes()
        self.names: tuple[Name, ...] = ()
        self.start = _private.next_node_number()

    def add(self, modules: Iterable[nn.Module]) -> None:
        records = self.records
        weights = list[Tensor]()
        new = []
        for module in modules:
            if id(module) in records:
                continue
            parameters, buffers = _private.tables(module)
            parameters = dict(parameters.items()) if len(parameters) else None
            buffers = dict(buffers.items()) if len(buffers) else None
            if (
                parameters and not _WEIGHTS.issuperset(map(type, parameters.values()))
            ) or buffers:
                parameters, buffers = map(self._unless_lent, (parameters, buffers))
            records[id(module)] = module, module.training, parameters, buffers
            new.append(module)
            if parameters:
                weights += filter(_is_not_none, parameters.values())
            if buffers:
                self._add_buffers(tuple(filter(_is_not_none, buffers.values())))
        self._attributes.add(new)
        self.watched += weights
        self._versions += _private.versions(weights)

    def _unless_lent(self, table: Any) -> Any:
        """`None` if the step itself has put tensors there, with `functional_call`."""
        for x in filter(_is_not_none, table.values()) if table else ():
            is_new = (
                x.grad_fn is not None and _private.node_number(x.grad_fn) >= self.start
            )
            if is_new or _private.is_wrapped(x):
                return None
        return table

    def _add_buffers(self, buffers: tuple[Tensor, ...]) -> None:
        self._buffers += buffers
        for x in buffers:
            if not (id(x) in self.copies or is_lazy(x)):
                self.copies[id(x)] = (
                    x.clone() if _is_copied(x) else None,
                    _private.version(x),
                )

    def end_step(self, read: set[int] | None, *, attributes: bool = True) -> None:
        """Keep copies of the buffers that the step may have written. Watch the rest.

        Args:
            read: The ids of the tensors that it has read, if a `Watch` could see them.
            attributes: Whether to keep the plain attributes too.
        """
        self._hooks: Any = None
        for key, (module, *_) in self.records.items():
            if any(tables := _private.hook_tables(module)):
                self._hooks = (self._hooks or {}) | {key: list(map(dict, tables))}
        for x in self._buffers:
            if (key := id(x)) in self.copies:
                copy, version = self.copies[key]
                if copy is None or not _is_written(x, copy, version):
                    del self.copies[key]
                    self.watched.append(x)
                    self._versions.append(version)
        self._written: Sequence[Tensor] = ()
        if (versions := _private.versions(self.watched)) != self._versions:
            self._set_aside_written(versions)
        if not attributes:
            self._attributes = Attributes()
        self._attributes.end_step(read)
        tensors = self.watched
        has_tensors = self._attributes.has_tensors
        self._flags = list(map(_requires_grad, tensors))
        self.stashes = self._find_stashes() if has_tensors else ()
        self._stateful = bool(self._buffers or self._written or self._hooks)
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

    def are_current(self, label: Label, journal: Journal, step: int) -> bool:
        """Whether `restore` would have nothing to do. Raises if it could not succeed."""
        if (versions := _private.versions(self.watched)) != self._versions:
            differ = map(operator.ne, versions, self._versions)
            for x in itertools.compress(self.watched, differ):
                if not journal.explains(x, step):
                    raise overwritten(label, self._name_of(x))
        if self.names and not all(map(Name.is_current, self.names)):
            return False
        if self._stateful or _private.GLOBAL_FORWARD_HOOKS:
            return False
        return self._attributes.are_current() and self.are_set_as_found()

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

    def restore(self, undo: Undo) -> None:
        """Put the modules back as they were, until `undo` ends."""
        for x, flag in zip(self.watched, self._flags, strict=False):
            if x.requires_grad != flag and x.is_leaf:
                undo.callback(x.requires_grad_, not flag)
                x.requires_grad_(flag)
        for x in filter(can_shield, self._written):
            shield(undo, x)
        stand_ins: dict[int, Tensor] = {}
        for key, x in {id(x): x for x in self._buffers}.items():
            copy, _ = self.copies.get(key, (None, 0))
            if _is_copied(x) and can_shield(x):
                shield(undo, x, copy if copy is None else copy.clone())
            elif copy is not None:
                stand_ins[key] = copy.clone()
        for module, training, parameters, buffers in self.records.values():
            is_sharded = _private.is_fully_sharded(module)
            protect(undo, module, weights=not is_sharded)
            module.__dict__["training"] = training
            for table, then in self._changed_hooks(module):
                undo.callback(refill, table, dict(table))
                refill(table, then)
            if parameters and not is_sharded:
                _rebind(undo, _private.parameters(module), parameters)
                # A buffer may say that they are to be set from the first batch.
                for x in filter(can_shield, parameters.values()) if buffers else ():
                    if _is_small(x):
                        shield(undo, x)
            if buffers:
                wanted = {name: stand_ins.get(id(x), x) for name, x in buffers.items()}
                _rebind(undo, _private.buffers(module), wanted)
        self._attributes.restore()
        for name in self.names:
            name.restore(undo)

    def reshard(self) -> None:
        for module, *_ in self.records.values():
            _private.reshard(module)

    def hooks(self) -> list[tuple[Any, nn.Module | None]]:
        """The forward hooks that a replay runs, each with its module."""
        found: list[Any] = [
            (hook, None) for hook in _private.GLOBAL_FORWARD_HOOKS.values()
        ]
        for key, tables in (self._hooks or {}).items():
            module = self.records[key][0]
            found += [(hook, module) for table in tables[:2] for hook in table.values()]
        return found

    def held(self) -> list[Tensor]:
        """The tensors that it keeps for a replay."""
        copies = [copy for copy, _ in self.copies.values() if copy is not None]
        return [*copies, *self._attributes.held()]

    def uncopied(self) -> list[Tensor]:
        """The weights, the tensor attributes, and the buffers too large to copy."""
        large = [x for x in self._buffers if not _is_copied(x)]
        attributes = (x for m, *_ in self.records.values() for x in vars(m).values())
        return [
            *self.watched,
            *large,
            *(x for x in attributes if isinstance(x, Tensor)),
        ]

    def _changed_hooks(self, module: nn.Module) -> list[tuple[Any, dict[Any, Any]]]:
        """Each of its tables that has changed, with what that held."""
        tables = _private.hook_tables(module)
        then = (self._hooks or {}).get(id(module)) or [{}] * len(tables)
        return [pair for pair in zip(tables, then, strict=True) if pair[0] != pair[1]]

    def _name_of(self, changed: Tensor) -> str:
        return next(
            f"`{type(module).__name__}.{name}`"
            for module, _, *tables in self.records.values()
            for table in filter(None, tables)
            for name, x in table.items()
            if x is changed
        )


_is_not_none = partial(operator.is_not, None)


def _is_written(x: Tensor, copy: Tensor, version: int) -> bool:
    # BatchNorm writes its statistics without counting a version.
    # So does anything that goes through `.data`, which only on the CPU we can see.
    visible = x.is_cpu and x.layout == torch.strided
    return (
        ((x.ndim <= 1 or not visible) and is_small_state(x))
        or _private.version(x) != version
        or (visible and not torch.equal(x, copy))
    )


def isolate(undo: Undo, module: nn.Module) -> None:
    """Take back what happens to a module's attributes and buffers before `undo` ends."""
    protect(undo, module, weights=False)
    buffers = _private.buffers(module)
    copies = {name: x.clone() if _is_copied(x) else x for name, x in buffers.items()}
    _rebind(undo, buffers, copies)


def is_small_state(x: Tensor) -> bool:
    """Whether `x` could be a running average, or a count."""
    return not x.requires_grad and _is_small(x)


def _is_small(x: Tensor) -> bool:
    plain = x.layout == torch.strided and x.is_contiguous() and not x.is_inference()
    return plain and x.numel() <= 2**16


def _is_copied(x: Tensor | None) -> bool:
    return not (x is None or x.requires_grad or is_lazy(x) or x.numel() > _LARGE)


def _rebind(undo: Undo, table: Any, wanted: dict[str, Any]) -> None:
    for name, x in wanted.items():
        if name in table:
            undo.callback(table.__setitem__, name, table[name])
            table[name] = x

"""Modules as a step found them: their mode, parameters and buffers.

A replay must see what the forward saw, and leave no trace: the caller may have flipped
the mode or left `functional_call` since, spectral norm reads the buffers that it
writes, and BatchNorm must count each batch once.
"""

import contextlib
import operator
from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from revcore._base.callables import find

from .. import _private
from . import discovery

# A buffer with more elements is taken for a constant, such as a mask or a graph, and is
# not copied. If a step writes one other than through `.data`, its backward raises.
_LARGE = 2**22


class _Record(NamedTuple):
    module: nn.Module
    training: bool
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    trainable: tuple[bool, ...]


@final
class ModuleStates:
    """The modules of one step."""

    __slots__ = ("_copies", "_records", "_versions")

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        # By the id of a tensor, which its record keeps alive.
        self._copies: dict[int, Tensor] = {}  # Of buffers.
        self._versions: dict[int, int] = {}

    @contextlib.contextmanager
    def recording(self, holder: object) -> Iterator[None]:
        """Note the modules in `holder`, and any that are called, before they run."""
        direct = isinstance(holder, nn.Module)
        visible: list[Any] = (
            [holder] if direct else find(holder, (nn.Module, MethodType))
        )
        for found in visible:
            if isinstance(found, nn.Module):
                self._add_tree(found)
            elif isinstance(found.__self__, nn.Module):
                # The owner may be the whole model. The hook finds what it calls.
                self._add(found.__self__)
        if _private.compiler_is_loaded() and not direct:
            for module in discovery.behind_compiled_functions(holder):
                self._add_tree(module)
        with discovery.listening(self._notice):
            yield
        self._settle()

    def knows(self, x: Tensor) -> bool:
        """Whether `x` is a parameter or a buffer of these modules."""
        return id(x) in self._versions or id(x) in self._copies

    def has_stepping_hooks(self) -> bool:
        return any(_private.has_grad_hooks(x) for _, _, x in self._tensors())

    def changed(self) -> str | None:
        """The name of a tensor that was written since, and of which there is no copy."""
        versions = self._versions
        for module, name, x in self._tensors():
            if id(x) in versions and _private.version(x) != versions[id(x)]:
                return f"`{type(module).__name__}.{name}`"
        return None

    def restore(self, stack: contextlib.ExitStack) -> None:
        """Put the modules back as they were, until `stack` closes."""
        scratch: dict[int, Tensor] = {}
        for module, training, parameters, buffers, trainable in self._records.values():
            stack.callback(_reset_tensors, module, attributes := vars(module).copy())
            if Tensor in map(type, attributes.values()):  # Rare, and quick to rule out.
                for x in attributes.values():
                    if type(x) is Tensor and is_small_state(x):
                        restore_on_exit(stack, x)
            for x, flag in zip(parameters.values(), trainable, strict=True):
                if x is not None and x.requires_grad != flag and x.is_leaf:
                    stack.callback(x.requires_grad_, not flag)
                    x.requires_grad_(flag)
                if not flag and type(x) is nn.Parameter and is_small_state(x):
                    restore_on_exit(stack, x)
            if module.training != training:
                stack.callback(setattr, module, "training", module.training)
                module.training = training
            if parameters and not _private.is_fully_sharded(module):
                _rebind(stack, _private.parameters(module), parameters)
            for x in buffers.values():
                if id(x) not in scratch and _is_copied(x):
                    scratch[id(x)] = self._copies.get(id(x), x).clone()
                    if id(x) in self._copies:
                        # The step may bind the original itself, by `functional_call`.
                        restore_on_exit(stack, x)
            if buffers:
                stand_ins = {name: scratch.get(id(x), x) for name, x in buffers.items()}
                _rebind(stack, _private.buffers(module), stand_ins, always=True)
        if _private.compiler_is_loaded():
            # Compiled code guards on the hooks, and must find them as it left them.
            stack.enter_context(discovery.listening(lambda module: None))

    def _notice(self, module: nn.Module) -> None:
        if id(module) not in self._records:
            self._add_tree(module)

    def _add_tree(self, root: nn.Module) -> None:
        for module in root.modules():
            self._add(module)

    def _add(self, module: nn.Module) -> None:
        if id(module) in self._records:
            return
        buffers = dict(_private.buffers(module).items())
        parameters = dict(_private.parameters(module).items())
        self._records[id(module)] = _Record(
            module,
            module.training,
            parameters,
            buffers,
            tuple([x is not None and x.requires_grad for x in parameters.values()]),
        )
        for x in buffers.values():
            if (
                x is not None
                and id(x) not in self._versions
                and not nn.parameter.is_lazy(x)
            ):
                self._versions[id(x)] = _private.version(x)
                if _is_copied(x):
                    self._copies[id(x)] = x.clone()

    def _tensors(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for module, _, parameters, buffers, _ in self._records.values():
            for name, x in (*parameters.items(), *buffers.items()):
                if x is not None:
                    yield module, name, x

    def _settle(self) -> None:
        """Keep copies only of the buffers that the step may have written."""
        for record in self._records.values():
            for x in record.buffers.values():
                if id(x) in self._copies and id(x) in self._versions:
                    del (self._versions if self._is_written(x) else self._copies)[id(x)]
            for x in record.parameters.values():
                if x is not None and not nn.parameter.is_lazy(x):
                    self._versions[id(x)] = _private.version(x)

    def _is_written(self, x: Tensor) -> bool:
        # BatchNorm writes its statistics without counting a version.
        # So does anything that goes through `.data`, which on the CPU we can see.
        visible = x.is_cpu and x.layout == torch.strided
        return (
            (x.ndim <= 1 and is_small_state(x))
            or _private.version(x) != self._versions[id(x)]
            or (visible and not torch.equal(x, self._copies[id(x)]))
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
    return not (
        x is None or x.requires_grad or nn.parameter.is_lazy(x) or x.numel() > _LARGE
    )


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

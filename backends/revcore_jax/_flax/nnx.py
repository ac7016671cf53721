"""The `Adapter` for Flax NNX."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final

import jax
from flax import errors, nnx

from revcore._base.callables import find, substitute
from revcore._base.errors import Label
from revcore._base.types import Array, Function, Tree

from .. import _private
from .._arrays import is_array
from .._trace.lift import Copies, hidden_module
from .._trace.variables import TraceScope

KINDS = (nnx.Pytree, nnx.Variable)


@final
@dataclass(frozen=True, eq=False)
class _Variable:
    variable: nnx.Variable[Any]

    @property
    def key(self) -> int:
        return id(self.variable)

    @property
    def trace(self) -> Any:
        return _private.nnx_trace(self.variable)

    def get(self) -> Tree:
        return self.variable.get_raw_value()

    def set(self, value: Tree) -> None:
        self.variable.set_raw_value(value)


def _contents(modules: list[Any]) -> dict[tuple[Any, ...], Any]:
    """The variables and bare arrays in `modules`, by path, each once."""
    nodes = nnx.iter_graph(modules, graph=True)
    return {path: x for path, x in nodes if isinstance(x, nnx.Variable) or is_array(x)}


def gather(modules: list[Any], scope: TraceScope) -> Tree:
    return [
        scope.read(_Variable(x)) if isinstance(x, nnx.Variable) else scope.hoist(x)
        for x in _contents(modules).values()
    ]


def scatter(modules: list[Any], scope: TraceScope, vars_: Tree) -> None:
    for x, own in zip(_contents(modules).values(), vars_, strict=True):
        if isinstance(x, nnx.Variable):
            scope.write(_Variable(x), own)


def copy(
    label: Label, modules: list[Any], values: Tree, passes: Sequence[Array]
) -> Copies:
    twins = nnx.clone(modules, graph=True)
    arrays = {}
    for (path, x), value in zip(_contents(twins).items(), values, strict=True):
        if isinstance(x, nnx.Variable):
            x.set_raw_value(value)
        else:
            arrays[path] = value
    if arrays:
        nnx.update(twins, nnx.from_flat_state(arrays))
    before = _contents(twins)

    def collect() -> Tree:
        after = _contents(twins)
        for path in before.keys() | after.keys():
            if before.get(path) is not after.get(path):
                raise TypeError(
                    f"{label}: the module created or replaced `"
                    f"{'.'.join(map(str, path[1:]))}` as it ran. revcore threads "
                    "variables that exist beforehand and are updated in place. Make it "
                    "an `nnx.Variable` in `__init__`, or return it with `has_aux=True`."
                )
        return [
            x.get_raw_value() if isinstance(x, nnx.Variable) else x
            for x in after.values()
        ]

    return Copies(twins, collect, lambda: None)


@contextlib.contextmanager
def refusing_hidden_state(label: Label) -> Iterator[None]:
    try:
        yield
    except errors.TraceContextError as error:
        raise hidden_module(label) from error


def call_and_collect(fn: Function, args: Tree) -> tuple[Tree, dict[Any, Any]]:
    """For a tape: `fn(*args)` on a copy of `fn`, and the variables that it changed."""
    originals = find(fn, nnx.Module)
    twins = dict(zip(map(id, originals), nnx.clone(originals), strict=True))
    fn = substitute(fn, nnx.Module, lambda module: twins[id(module)])
    modules = _modules(fn, args)
    before = {path: x.get_raw_value() for path, x in _variables(modules).items()}
    result = fn(*args)
    after = _variables(modules).items()
    return result, {p: x for p, x in after if x.get_raw_value() is not before.get(p)}


def commit(fn: Function, args: Tree, changes: dict[Any, Any]) -> None:
    """Give the original modules what `call_and_collect` found."""
    for index, module in enumerate(_modules(fn, args)):
        if own := {path[1:]: x for path, x in changes.items() if path[0] == index}:
            nnx.update(module, nnx.from_flat_state(own))


def _modules(fn: Function, args: Tree) -> list[Any]:
    leaves = jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, nnx.Module))
    return find(fn, nnx.Module) + [x for x in leaves if isinstance(x, nnx.Module)]


def _variables(modules: list[Any]) -> dict[Any, Any]:
    return {p: x for p, x in _contents(modules).items() if isinstance(x, nnx.Variable)}

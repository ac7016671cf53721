"""The `Adapter` for Flax NNX."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final

from flax import errors, nnx

from revcore._base.errors import Label
from revcore._base.types import Array, Tree
from revcore_jax import _private
from revcore_jax._arrays import is_array
from revcore_jax._trace.lift import Copies, hidden_module
from revcore_jax._trace.variables import TraceScope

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

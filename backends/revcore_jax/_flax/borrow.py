"""NNX modules, lent to a trace, so that a function changes the objects it was given."""

from collections.abc import Iterator
from typing import Any, final

from flax import nnx

from revcore._base.types import Tree

from .. import _private
from .nnx import KINDS

Contents = list[dict[str, Any]]
"""For each node, what it holds itself: a module's attributes, or a variable's value."""


@final
class Borrowed:
    """All the modules and variables under some `roots` that may be changed here."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots, self._home = roots, _private.current_trace()
        self._lent = list(self._nodes(roots, self._home))
        self._before = list(map(_contents, self._lent))
        self._changed: list[Any] = []

    def lend(self) -> None:
        """Let the current trace change them."""
        for node in self._lent:
            _private.set_nnx_trace(node, _private.current_trace())

    def changes(self, results: list[Any]) -> Contents:
        """What they hold now and did not before. `results` may have new modules."""
        before = dict(zip(map(id, self._lent), self._before, strict=True))
        found = self._nodes(
            [self._roots, results, self._lent], _private.current_trace()
        )
        self._changed = list(found)
        return [
            {
                name: x
                for name, x in _contents(node).items()
                if x is not before.get(id(node), {}).get(name)
                or type(x) in (list, dict)
            }
            for node in self._changed
        ]

    def take_back(self, changes: Contents | None) -> None:
        """Give them these `changes`, or with `None` leave them as they were lent."""
        for node in *self._lent, *self._changed:
            _private.set_nnx_trace(node, self._home)
        if changes is not None:
            for node, own in zip(self._changed, changes, strict=True):
                _fill(node, _contents(node) | own)
            return
        for node, own in zip(self._lent, self._before, strict=True):
            _fill(node, own)

    @staticmethod
    def _nodes(roots: Tree, trace: Any) -> Iterator[Any]:
        nodes = (
            x for _, x in nnx.iter_graph(roots, graph=True) if isinstance(x, KINDS)
        )
        return (node for node in nodes if _private.nnx_trace(node) == trace)


def _contents(node: Any) -> dict[str, Any]:
    if isinstance(node, nnx.Variable):
        return {"value": node.get_raw_value()}
    return dict(vars(node))


def _fill(node: Any, contents: dict[str, Any]) -> None:
    if not isinstance(node, nnx.Variable):
        vars(node).clear()
        vars(node).update(contents)
    elif contents["value"] is not node.get_raw_value():
        node.set_raw_value(contents["value"])

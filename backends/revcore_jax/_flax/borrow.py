"""NNX modules, lent to a trace, so that a function changes the objects it was given."""

from typing import Any, final

from flax import nnx

from .. import _private
from .nnx import KINDS

_CONTAINERS = list, dict


@final
class Borrowed:
    """The modules and variables under some `roots` that may be changed here.

    A *holder* is one of those, or a plain list or dict in a module.
    """

    def __init__(self, roots: list[Any]) -> None:
        self._roots, self._home = roots, _private.current_trace()
        self._before = [(holder, _contents(holder)) for holder in _holders(roots)]
        self._nodes = [
            holder for holder, _ in self._before if isinstance(holder, KINDS)
        ]
        self._places: list[tuple[Any, Any]] = []

    def lend(self) -> None:
        """Let the current trace change them."""
        for node in self._nodes:
            _private.set_nnx_trace(node, _private.current_trace())

    def take_changes(self, results: list[Any]) -> list[Any]:
        """Take out all that is new in them, or in the modules among the `results`."""
        before, changes = {id(holder): own for holder, own in self._before}, []
        holders = _holders([self._roots, results, self._nodes])
        self._nodes = [holder for holder in holders if isinstance(holder, KINDS)]
        for holder in holders:
            old = before.get(id(holder), {})
            for name, x in _contents(holder).items():
                if x is not old.get(name) and type(x) not in _CONTAINERS:
                    changes.append(x)
                    self._places.append((holder, name))
                    _put(holder, name, None)
        return changes

    def take_back(self, changes: list[Any] | None) -> None:
        """Put in these `changes`, or with `None` leave all as it was lent."""
        for node in self._nodes:
            _private.set_nnx_trace(node, self._home)
        if changes is not None:
            for place, x in zip(self._places, changes, strict=True):
                _put(*place, x)
            return
        for holder, contents in self._before:
            if isinstance(holder, list):
                holder[:] = contents.values()
                continue
            for name in _contents(holder).keys() - contents.keys():
                del _table(holder)[name]
            for name, x in contents.items():
                _put(holder, name, x)


def _holders(roots: list[Any]) -> list[Any]:
    """Those that the current trace may change."""
    trace, nodes = _private.current_trace(), nnx.iter_graph(roots, graph=True)
    holders = [
        x for _, x in nodes if isinstance(x, KINDS) and _private.nnx_trace(x) == trace
    ]
    seen = set[int]()
    for holder in holders:
        for x in _contents(holder).values():
            if type(x) in _CONTAINERS and id(x) not in seen:
                seen.add(id(x))
                holders.append(x)
    return holders


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, nnx.Variable):
        return {"value": holder.get_raw_value()}
    if type(holder) not in _CONTAINERS:
        return _private.nnx_attributes(holder)
    return dict(enumerate(holder) if isinstance(holder, list) else holder)


def _table(holder: Any) -> Any:
    return holder if type(holder) in _CONTAINERS else vars(holder)


def _put(holder: Any, name: Any, x: Any) -> None:
    if not isinstance(holder, nnx.Variable):
        _table(holder)[name] = x
    elif x is not holder.get_raw_value():
        holder.set_raw_value(x)

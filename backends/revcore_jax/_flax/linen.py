"""The `Adapter` for Flax Linen. A root scope's whole table is one `Variable`.

A copy of a module is bound to a scope of its own, with the original's keys and
counters, so it draws the keys that the plain loop would. Under a `Repeat`, the number
of the pass is folded into them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import Scope, meta

from revcore._base.errors import Label
from revcore._base.types import Array, Tree

from .. import _private
from .._trace.lift import Copies, hidden_module
from .._trace.variables import TraceScope

KINDS = (nn.Module,)
_UNSHARDED = {meta.PARTITION_NAME: None}


@final
@dataclass(frozen=True, eq=False)
class _RootVariables:
    root: Scope

    @property
    def key(self) -> int:
        return id(_private.linen_variables(self.root))

    @property
    def trace(self) -> Any:
        return self.root.trace_level

    def get(self) -> Tree:
        return _copied(_private.linen_variables(self.root))

    def set(self, value: Tree) -> None:
        _put(self.root, value)


def _put(scope: Scope, collections: Tree) -> None:
    for collection, variables in collections.items():
        if scope.is_mutable_collection(collection):
            for name, variable in variables.items():
                scope.put_variable(collection, name, variable)


def _copied(tree: Tree) -> Tree:
    """Nested mappings as new plain dicts, less the empty ones that lookups leave."""
    if not isinstance(tree, Mapping):
        return tree
    copies = {key: _copied(value) for key, value in tree.items()}
    return {key: x for key, x in copies.items() if not isinstance(x, dict) or x}


def _address(scope: Scope) -> tuple[Any, ...]:
    """The key of the scope's root, and then its path from the root."""
    if scope.parent is None:
        return (_RootVariables(scope).key,)
    return (*_address(scope.parent), scope.name)


def _fields(module: nn.Module) -> dict[str, Any]:
    names = (
        f.name for f in dataclasses.fields(module) if f.init and f.name != "parent"
    )
    return {name: getattr(module, name) for name in names}


def _is_bound(x: object) -> bool:
    return isinstance(x, nn.Module) and x.scope is not None


def _scopes(modules: list[Any]) -> dict[tuple[Any, ...], Scope]:
    """The outermost scopes of `modules`, and of the modules that are their fields."""
    found = {}
    pending = list(filter(_is_bound, modules))
    while pending:
        module = pending.pop()
        found[_address(module.scope)] = module.scope
        pending += filter(_is_bound, jax.tree.leaves(_fields(module)))
    return {
        address: scope
        for address, scope in found.items()
        if not any(address[:n] in found for n in range(len(address)))
    }


def gather(modules: list[Any], trace_scope: TraceScope) -> Tree:
    gathered = []
    for (_, *path), scope in _scopes(modules).items():
        collections = trace_scope.read(_RootVariables(scope.root))
        for name in path:
            collections = {
                c: tree[name] for c, tree in collections.items() if name in tree
            }
        gathered.append(collections)
    return gathered


def scatter(modules: list[Any], trace_scope: TraceScope, vars_: Tree) -> None:
    for ((_, *path), scope), own in zip(_scopes(modules).items(), vars_, strict=True):
        root = _RootVariables(scope.root)
        everything = trace_scope.read(root)
        for collection, tree in own.items():
            everything = _with(everything, [collection, *path], tree)
        trace_scope.write(root, everything)


def _with(tree: Tree, path: list[str], value: Tree) -> Tree:
    if not path:
        return value
    return {**tree, path[0]: _with(tree.get(path[0], {}), path[1:], value)}


def copy(
    label: Label, modules: list[Any], values: Tree, passes: Sequence[Array]
) -> Copies:
    scopes = _scopes(modules)
    roots = {
        address: _detached(scope, own, passes)
        for (address, scope), own in zip(scopes.items(), values, strict=True)
    }
    twins: dict[int, nn.Module] = {}

    def twin(module: Any) -> Any:
        if _is_bound(module) and id(module) not in twins:
            address = _address(module.scope)
            depth = next(n for n in range(len(address) + 1) if address[:n] in roots)
            scope = roots[address[:depth]].rewound()
            for name in address[depth:]:
                scope = scope.push(name).rewound()
            fields = {
                name: jax.tree.map(twin, field)
                for name, field in _fields(module).items()
                if any(map(_is_bound, jax.tree.leaves(field)))
            }
            twins[id(module)] = module.clone(parent=scope, **fields)
        return twins.get(id(module), module)

    def advance() -> None:
        for address, scope in scopes.items():
            _merge(scope.rng_counters, roots[address].rng_counters)

    return Copies(
        list(map(twin, modules)),
        lambda: [_RootVariables(root).get() for root in roots.values()],
        advance,
    )


def _detached(scope: Scope, variables: Tree, passes: Sequence[Array]) -> Scope:
    """A root scope like `scope`, but with other variables."""
    rngs = dict(scope.rngs)
    for index in passes:
        rngs = {
            name: lazy.replace(rng=jax.random.fold_in(lazy.rng, index))
            for name, lazy in rngs.items()
        }
    root = Scope(
        _copied(variables),
        rngs,
        scope.name,
        scope.mutable,
        path=scope.path,
        debug_path=scope.debug_path,
        flags=scope.flags,
    )
    _merge(root.rng_counters, scope.rng_counters)
    return root


def _merge(counters: dict[Any, Any], newer: dict[Any, Any]) -> None:
    """Update nested counters in place: child scopes hold the inner dicts."""
    for key, count in newer.items():
        if isinstance(count, dict):
            _merge(counters.setdefault(key, {}), count)
        else:
            counters[key] = count


def _draws(counters: dict[Any, Any]) -> int:
    return sum(_draws(n) if isinstance(n, dict) else n for n in counters.values())


def _fingerprint(root: Scope) -> tuple[int, list[Any]]:
    return _draws(root.rng_counters), jax.tree.leaves(_private.linen_variables(root))


@contextlib.contextmanager
def refusing_hidden_state(label: Label) -> Iterator[None]:
    outside: dict[int, tuple[Scope, tuple[int, list[Any]]] | None] = {}

    def notice(root: Scope) -> None:
        if (key := _RootVariables(root).key) not in outside:
            # A root made inside the step, by `apply` or by `copy`, is the step's own.
            own = root.trace_level == _private.current_trace()
            outside[key] = None if own else (root, _fingerprint(root))

    def intercept(
        call: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        if context.module.scope is not None:
            notice(context.module.scope.root)
        return call(*args, **kwargs)

    if (scope := _private.linen_scope()) is not None:
        notice(scope.root)
    with nn.intercept_methods(intercept):
        yield
    for root, (draws, leaves) in filter(None, outside.values()):
        draws_now, leaves_now = _fingerprint(root)
        if draws != draws_now or list(map(id, leaves)) != list(map(id, leaves_now)):
            raise hidden_module(label)


def _is_partitioned(x: object) -> bool:
    return isinstance(x, meta.Partitioned)


def sliced(variables: Tree) -> Tree:
    """One pass's slices, with no partition named for the axis that they have lost."""

    def fit(x: Any) -> Any:
        is_long = _is_partitioned(x) and len(x.names) > x.value.ndim
        return x.replace(names=x.names[1:]) if is_long else x

    return jax.tree.map(fit, variables, is_leaf=_is_partitioned)


def restacked(variables: Tree, before: Tree) -> Tree:
    """Undo `sliced`, given the stacked variables as they were."""
    old = dict(jax.tree.leaves_with_path(before, is_leaf=_is_partitioned))

    def fit(path: Any, x: Any) -> Any:
        return x.replace(names=old[path].names) if _is_partitioned(old.get(path)) else x

    return jax.tree.map_with_path(fit, variables, is_leaf=_is_partitioned)


def initial_slices(
    label: Label, modules: list[Any], length: int
) -> tuple[list[list[Any]], Callable[[], None]]:
    """During `init`, a blank copy of `modules` for each pass.

    Returns:
        The copies, and what stacks their variables into `modules` once they have run.
    """
    scopes = list(_scopes(modules).values())
    held = [_copied(scope.variables()) for scope in scopes]
    copies = [
        copy(label, modules, sliced(jax.tree.map(lambda x, i=i: x[i], held)), [i])
        for i in range(length)
    ]

    def stack() -> None:
        passes = [one.collect() for one in copies]
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *passes)
        stacked = meta.add_axis(stacked, 0, _UNSHARDED)
        for scope, collections in zip(scopes, stacked, strict=True):
            _put(scope, collections)
        copies[0].advance()

    return [one.modules for one in copies], stack

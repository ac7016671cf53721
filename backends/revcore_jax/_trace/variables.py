"""Names for everything that traced steps read and write, besides the state.

A `custom_vjp` may close over nothing, so each array that a user's function closes over,
each Flax variable and each side output gets a `Ref`. A ref is assigned once. At run
time an `Env` maps refs to arrays; in the backward another maps them to cotangents.
"""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, final

import jax

from revcore._base.types import Array, Tree
from revcore_jax import _private
from revcore_jax._arrays import is_array

_NUMBERS = itertools.count()


@final
@dataclass(frozen=True, order=True, slots=True)
class Ref:
    """The name of one array."""

    aval: Any = field(compare=False)
    number: int = field(default_factory=lambda: next(_NUMBERS))


Env: TypeAlias = dict[Ref, Array]


def refs_in(tree: Tree) -> list[Ref]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Ref)]


def look_up(tree: Tree, env: dict[Ref, Any]) -> Tree:
    """`tree` with each ref that `env` knows replaced."""
    return jax.tree.map(lambda x: env.get(x, x) if isinstance(x, Ref) else x, tree)


def pick(env: Env, refs: Iterable[Ref]) -> Env:
    return {ref: env[ref] for ref in refs if ref in env}


class Cell(Protocol):
    """Mutable state that lives outside JAX, such as a Flax variable."""

    @property
    def key(self) -> Hashable:
        """The same for all cells that stand for the same state."""

    @property
    def trace(self) -> Any:
        """The trace under which it was made."""

    def get(self) -> Tree: ...

    def set(self, value: Tree) -> None: ...


@final
@dataclass
class Entry:
    """A cell's contents as trees of refs: when first read, and now."""

    cell: Cell
    owner: "Ledger"
    initial: Tree
    current: Tree

    @property
    def written(self) -> bool:
        return differ(self.initial, self.current)


def differ(a: Tree, b: Tree) -> bool:
    """Whether two trees of refs differ."""
    return a is not b and jax.tree.flatten(a) != jax.tree.flatten(b)


@final
class Ledger:
    """The refs of one span, or of the body of one loop in it.

    Attributes:
        given: The arrays that come from outside the steps.
        passes: The counters of the enclosing loops.
        entries: The cells that have been read, shared with the enclosing ledgers.
        trial: Whether the steps will never be committed, and must leave no trace.
    """

    def __init__(
        self,
        parent: "Ledger | None" = None,
        counter: Ref | None = None,
        *,
        trial: bool = False,
    ) -> None:
        self.trial: bool = parent.trial if parent else trial
        self.given: Env = {}
        self.passes: list[Ref] = [*parent.passes, counter] if parent and counter else []
        self.entries: dict[Hashable, Entry] = parent.entries if parent else {}
        self._parent = parent
        self._trace = _private.current_trace()
        self._hoisted: dict[int, Ref] = {}

    def hoist(self, x: Array) -> Ref:
        """The ref of a closed-over array. Steps that share the array share the ref."""
        if id(x) not in self._hoisted:
            self._hoisted[id(x)] = self._give(x)
        return self._hoisted[id(x)]

    def read(self, cell: Cell) -> Tree:
        """The cell's contents after the steps traced so far."""
        if cell.key not in self.entries:
            owner = self
            while owner._parent is not None and owner._trace != cell.trace:
                owner = owner._parent
            refs = jax.tree.map(
                lambda x: owner._give(x) if is_array(x) else x, cell.get()
            )
            self.entries[cell.key] = Entry(cell, owner, refs, refs)
        return self.entries[cell.key].current

    def write(self, cell: Cell, refs: Tree) -> None:
        self.entries[cell.key].current = refs

    def commit(self, env: Env) -> None:
        """Give the cells what the steps wrote."""
        for entry in self.entries.values():
            if entry.written:
                entry.cell.set(look_up(entry.current, env))

    def _give(self, x: Array) -> Ref:
        ref = Ref(jax.typeof(x))
        self.given[ref] = x
        return ref

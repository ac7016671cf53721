"""Names for everything that traced steps read and write, besides the state.

A `custom_vjp` may close over nothing, so each array that a user's function closes over,
each Flax variable and each side output gets a `Var`, a name that is assigned once. At
run time an `Env` maps vars to arrays; in the backward another maps them to cotangents.
"""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, final

import jax

from revcore._base.errors import Label
from revcore._base.types import Array, Tree

from .. import _private
from .._arrays import is_array

_NUMBERS = itertools.count()


@final
@dataclass(frozen=True, order=True, slots=True)
class Var:
    """The name of one array.

    Attributes:
        witness: If the array holds sketches of a step that may not repeat itself, that
            step and its tolerance.
    """

    aval: Any = field(compare=False)
    witness: tuple[Label, float] | None = field(default=None, compare=False)
    number: int = field(default_factory=lambda: next(_NUMBERS))


Env: TypeAlias = dict[Var, Array]


def vars_in(tree: Tree) -> list[Var]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Var)]


def look_up(tree: Tree, env: dict[Var, Any]) -> Tree:
    """`tree` with each var that `env` knows replaced."""
    return jax.tree.map(lambda x: env.get(x, x) if isinstance(x, Var) else x, tree)


def pick(env: Env, vars_: Iterable[Var]) -> Env:
    return {var: env[var] for var in vars_ if var in env}


class Variable(Protocol):
    """Mutable state that lives outside JAX, such as a Flax variable."""

    @property
    def key(self) -> Hashable:
        """The same for all variables that stand for the same state."""

    @property
    def trace(self) -> Any:
        """The trace under which it was made."""

    def get(self) -> Tree: ...

    def set(self, value: Tree) -> None: ...


@final
@dataclass
class VariableState:
    """A variable's contents as trees of vars: when first read, and now."""

    variable: Variable
    owner: "TraceScope"
    initial: Tree
    current: Tree

    @property
    def written(self) -> bool:
        return differ(self.initial, self.current)


def differ(a: Tree, b: Tree) -> bool:
    """Whether two trees of vars differ."""
    return a is not b and jax.tree.flatten(a) != jax.tree.flatten(b)


@final
class TraceScope:
    """The vars of one span, or of the body of one loop in it.

    Attributes:
        given: The arrays that come from outside the steps.
        passes: The counters of the enclosing loops.
        states: The variables that have been read, shared with the enclosing scopes.
        jaxprs: All that have been traced, shared likewise.
        trial: Whether the steps will never be committed, and must leave no trace.
    """

    def __init__(
        self,
        parent: "TraceScope | None" = None,
        counter: Var | None = None,
        *,
        trial: bool = False,
    ) -> None:
        self.trial: bool = parent.trial if parent else trial
        self.given: Env = {}
        self.passes: list[Var] = [*parent.passes, counter] if parent and counter else []
        self.states: dict[Hashable, VariableState] = parent.states if parent else {}
        self.jaxprs: list[Any] = parent.jaxprs if parent else []
        self._parent = parent
        self._trace = _private.current_trace()
        self._hoisted: dict[int, Var] = {}

    def hoist(self, x: Array) -> Var:
        """The var of a closed-over array. Steps that share the array share the var."""
        if id(x) not in self._hoisted:
            self._hoisted[id(x)] = self.give(x)
        return self._hoisted[id(x)]

    def read(self, variable: Variable) -> Tree:
        """The variable's contents after the steps traced so far."""
        if variable.key not in self.states:
            owner = self
            while owner._parent is not None and owner._trace != variable.trace:
                owner = owner._parent
            vars_ = jax.tree.map(
                lambda x: owner.give(x) if is_array(x) else x, variable.get()
            )
            self.states[variable.key] = VariableState(variable, owner, vars_, vars_)
        return self.states[variable.key].current

    def write(self, variable: Variable, vars_: Tree) -> None:
        self.states[variable.key].current = vars_

    def commit(self, env: Env) -> None:
        """Give the variables what the steps wrote."""
        for entry in self.states.values():
            if entry.written:
                entry.variable.set(look_up(entry.current, env))

    def give(self, x: Array) -> Var:
        """A var of its own for an array from outside."""
        var = Var(jax.typeof(x))
        self.given[var] = x
        return var

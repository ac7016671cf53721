"""The passes of a `Repeat`: what each one is given, and what kind of steps it has."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, final

import jax
import jax.numpy as jnp

from revcore._base.backend import describe, framework_of
from revcore._base.errors import Label
from revcore._base.types import Array, Tree
from revcore._program.program import Program, build_pass, count_passes
from revcore._program.spans import Outline
from revcore._program.steps import BoundRepeat, Node
from revcore._steps.steps import Repeat, Steps

from .. import _private
from .._arrays import is_array
from .._trace.lift import Copies, Lift, adapter, is_module, refusing_hidden_state
from .._trace.variables import TraceScope, Var, look_up, vars_in


@final
class Stack:
    """The `xs` of a `Repeat`, as vars.

    Attributes:
        lift: The Flax modules in it.
        state: Their state.
        sliced: From a var for one slice to the var of each stacked array.
    """

    def __init__(self, scope: TraceScope, label: Label, repeat: Repeat) -> None:
        leaves, self._structure = _flatten(label, repeat)
        leaves = [scope.give(x) if is_array(x) else x for x in leaves]
        self.lift = Lift(label, leaves)
        self.state, self._linen = self.lift.gather(scope), adapter("linen")
        stacked = [*(x for x in leaves if isinstance(x, Var)), *vars_in(self.state)]
        self.length = count_passes(label, repeat, [var.aval for var in stacked])
        self.sliced = {
            Var(_private.sliced(var.aval)): var for var in dict.fromkeys(stacked)
        }

    def one_pass(self, slices: list[Array]) -> tuple[Tree, Copies]:
        """What the body takes, from one slice of each stacked array."""
        env = dict(zip(self.sliced.values(), slices, strict=True))
        values = look_up(self.state, env)
        copies = self.lift.copy(
            self._linen.sliced(values) if self._linen else values, []
        )
        leaves = [env[x] if isinstance(x, Var) else x for x in copies.modules]
        return self._structure.unflatten(leaves), copies

    def write(self, scope: TraceScope, state: Tree) -> None:
        """Give the modules what the passes have left in them, stacked."""
        self.lift.scatter(
            scope, self._linen.restacked(state, self.state) if self._linen else state
        )


def _flatten(label: Label, repeat: Repeat) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(repeat.xs, is_leaf=is_module)
    for leaf in leaves:
        if framework_of(leaf) == "torch":
            raise TypeError(
                f"{label}: `xs` holds {describe(leaf)}, but the state is JAX's. "
                "Convert it with `jax.numpy.asarray`."
            )
    return leaves, structure


def rolled(program: Program, label: Label, repeat: Repeat) -> Iterable[Node]:
    """`repeat` as one node. This calls its body once, to see what steps it has."""
    stack, body = Stack(TraceScope(), label, repeat), list[Outline]()

    def look(slices: list[Array]) -> None:
        nodes = parse_pass(program, label, repeat, stack.one_pass(slices)[0])
        body.extend(node.outline for node in nodes)

    if stack.length:
        jax.make_jaxpr(look)([var.aval for var in stack.sliced])
    return (
        [BoundRepeat(label, program.backend, repeat, stack.length, body)]
        if body
        else []
    )


def parse_pass(program: Program, label: Label, repeat: Repeat, x: Tree) -> list[Node]:
    """The nodes of the pass that is given `x`."""
    with refusing_hidden_state(label):
        steps = _build(label, repeat.body, x)
    return program.parse(steps, rolled, label)


def _build(label: Label, body: Callable[[Tree], Steps], x: Tree) -> Steps:
    scope = _private.linen_scope()
    names = set(scope.reservations) if scope else None
    steps = build_pass(label, body, x)
    if scope and names != set(scope.reservations):
        raise TypeError(
            f"{label}: the body of a Repeat created a Linen module or variable, but it "
            "is traced only once for all passes. Create the module outside: close over "
            "it for tied weights, or pass it as `xs`, with `length`, for stacked ones."
        )
    return steps


def initializing() -> bool:
    """Whether Linen's `init` is running. It makes variables, and wants plain Python."""
    scope = _private.linen_scope()
    return scope is not None and bool(scope.get_flag("initializing", False))


def unrolled(
    finally_: contextlib.ExitStack, program: Program, label: Label, repeat: Repeat
) -> Iterator[Node]:
    """Every pass of `repeat`, for `init`. Closing `finally_` stacks new variables."""
    leaves, structure = _flatten(label, repeat)
    length = count_passes(label, repeat, list(filter(is_array, leaves)))
    linen = adapter("linen")
    modules = [x for x in leaves if linen and isinstance(x, linen.KINDS)]
    copies: list[list[Any]] = [[]] * length
    if modules and length:
        copies, stack = linen.initial_slices(label, modules, length)
        finally_.callback(stack)
    slices = []
    for i, own in enumerate(copies):
        twins = dict(zip(map(id, modules), own, strict=True))
        picked = (
            jnp.asarray(x)[i] if is_array(x) else twins.get(id(x), x) for x in leaves
        )
        slices.append(structure.unflatten(picked))
    checked = replace(repeat, body=lambda x: _build(label, repeat.body, x))
    return program.unroll(
        label, checked, slices, lambda *args: unrolled(finally_, *args)
    )

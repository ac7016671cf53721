"""A list of steps as a Flax module."""

from typing import Any, cast

import jax
from flax import linen, nnx

from revcore._base.types import Exact, Function, State
from revcore._containers import (
    Container,
    Invocation,
    Part,
    put_together,
    take_apart,
    warn_of_unowned,
)
from revcore._program.program import flatten_steps
from revcore._program.spans import Strategy
from revcore._run import REVERSE, forward
from revcore._steps.steps import Step, Steps


class Sequential(nnx.Module, Container):
    """Steps as an NNX module, which owns their modules, variables and arrays.

    It owns what is a step's function, or sits in a `functools.partial`, a bound method
    or `Repeat`'s `xs`, but not what a lambda closes over. State paths are
    `steps/<position>/<argument>`, such as `steps/0/branch/kernel`. Parts inside an
    argument are numbered in order: `steps/1/branch/0/kernel`.

    Args:
        steps: Steps, or nested lists of them.
        memory: As for `revcore.forward`.
        exact: As for `revcore.forward`.
        split_axis: If given, the module takes one array, halves it along this axis
            into two streams, and joins the result.
    """

    __module__ = "revcore.flax"

    def __init__(
        self,
        *steps: Steps,
        memory: Strategy = REVERSE,
        exact: Exact = True,
        split_axis: int | None = None,
    ) -> None:
        self.memory = memory
        self.exact = exact
        self.split_axis = split_axis
        templates, parts = take_apart(steps, (nnx.Pytree, nnx.Variable, jax.Array))
        self._templates = nnx.static(templates)
        held: list[dict[str, Any]] = [{} for _ in templates]
        for part, item in parts.items():
            if part.index is None:
                held[part.position][part.field] = item
            else:
                held[part.position].setdefault(part.field, nnx.List()).append(item)
        self.steps = nnx.List(map(nnx.Dict, held))

    def __call__(self, *state: State, **keywords: Any) -> State:
        """Run the steps on a state, or on its streams one by one.

        Each keyword goes to the branches, layers and bijections that take it. One that
        none takes is an error.
        """
        return self._invoke(forward, state, keywords)

    def _steps(self) -> list[Step]:
        def fetch(part: Part) -> Any:
            held = self.steps[part.position][part.field]
            return held if part.index is None else held[part.index]

        return put_together(self._templates, fetch)

    def _invoke(self, entry: Function, args: Any, keywords: dict[str, Any]) -> Any:
        def holds_us(module: Any) -> bool:  # Or a twin, since transforms make copies.
            nodes = nnx.iter_graph(module, graph=True)
            return any(
                getattr(x, "_templates", None) is self._templates for _, x in nodes
            )

        warn_of_unowned(self._templates, nnx.Module, holds_us)
        return Invocation(self, _code_of, keywords).call(entry, self._steps(), args)


class LinenSequential(linen.Module, Container):
    """Steps as a Linen module. Its methods are those of the NNX `Sequential`.

    It adopts the unbound modules in its steps, as `<argument>_<position>`, such as
    `branch_0`; parts inside an argument are numbered in order: `branch_1_0`. A module
    that was made in a compact method stays with the parent that made it.

    Attributes:
        steps: A step, or a nested list of them.
        memory: As for `revcore.forward`.
        exact: As for `revcore.forward`.
        split_axis: If given, the module takes one array, halves it along this axis
            into two streams, and joins the result.
    """

    __module__ = "revcore.flax"

    steps: Steps
    memory: Strategy = REVERSE
    exact: Exact = True
    split_axis: int | None = None

    def setup(self) -> None:
        self.templates, parts = take_apart(self.steps, linen.Module)
        for part, module in parts.items():
            setattr(self, _name(part), module)

    def __call__(self, *state: State, **keywords: Any) -> State:
        return self._invoke(forward, state, keywords)

    def _steps(self) -> list[Step]:
        if self.scope is None:
            return cast(list[Step], list(flatten_steps(self.steps)))
        return put_together(self.templates, lambda part: getattr(self, _name(part)))

    def _invoke(self, entry: Function, args: Any, keywords: dict[str, Any]) -> Any:
        return Invocation(self, _code_of, keywords).call(entry, self._steps(), args)


def _name(part: Part) -> str:
    name = f"{part.field}_{part.position}"
    return name if part.index is None else f"{name}_{part.index}"


def _code_of(fn: Function) -> Function:
    module: Any = fn
    return module.__call__ if isinstance(fn, nnx.Module | linen.Module) else fn

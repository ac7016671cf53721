"""A list of steps as an NNX module."""

from typing import Any

import jax
from flax import nnx

from revcore._base.types import Exact, Function, State
from revcore._containers import (
    Container,
    Invocation,
    Part,
    put_together,
    take_apart,
    warn_of_unowned,
)
from revcore._program.spans import Strategy
from revcore._run import REVERSE, forward
from revcore._steps.steps import Step, Steps

from .._trace.lift import code_of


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
        return Invocation(self, code_of, keywords).call(entry, self._steps(), args)

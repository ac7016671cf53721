"""A list of steps as a Linen module."""

from typing import Any, cast

from flax import linen

from revcore._base.types import Exact, Function, State
from revcore._containers import (
    Container,
    Invocation,
    Part,
    put_together,
    take_apart,
)
from revcore._program.program import flatten_steps
from revcore._program.spans import Strategy
from revcore._run import REVERSE, forward
from revcore._steps.steps import Step, Steps

from .._trace.lift import code_of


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
        return Invocation(self, code_of, keywords).call(entry, self._steps(), args)


def _name(part: Part) -> str:
    name = f"{part.field}_{part.position}"
    return name if part.index is None else f"{name}_{part.index}"

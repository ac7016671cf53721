"""A list of steps as an `nn.Module`."""

from typing import Any

from torch import Tensor, nn

from revcore._base.callables import find, substitute
from revcore._base.types import Exact, Function, State
from revcore._chunked import plain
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

from . import _private
from ._chunked import ChunkedModule


class Sequential(nn.Module, Container):
    """Steps as a module, which owns their modules, parameters and tensors.

    It owns what is a step's function, or sits in a `functools.partial`, a bound method
    or `Repeat`'s `xs`. What a lambda closes over gets its gradient, but is not in
    `parameters()` or `state_dict()`, and is not moved or copied with the container.

    Keys are `<position>.<argument>`, such as `0.branch.weight`. Parts inside an
    argument are numbered in order: `1.branch.0.weight`.

    Args:
        steps: Steps, or nested lists of them.
        memory: As for `revcore.forward`.
        exact: As for `revcore.forward`.
        split_axis: If given, the module takes one tensor, halves it along this axis
            into two streams, and joins the result.
    """

    __module__ = "revcore.torch"
    _has_outsiders = False

    def __init__(
        self,
        *steps: Steps,
        memory: Strategy = REVERSE,
        exact: Exact = True,
        split_axis: int | None = None,
    ) -> None:
        super().__init__()
        self.memory = memory
        self.exact = exact
        self.split_axis = split_axis
        # A chunked module keeps the keys that it had before it was a module.
        own = [substitute(step, ChunkedModule, plain) for step in flatten_steps(steps)]
        self._templates, parts = take_apart(own, (nn.Module, Tensor))
        self._has_outsiders = bool(find(self._templates, nn.Module))
        for position, step in enumerate(self._templates):
            self.add_module(str(position), _Parts(type(step).__name__))
        for part, item in parts.items():
            owner = self.get_submodule(str(part.position))
            if part.index is not None and not hasattr(owner, _name(part)):
                owner.add_module(_name(part), _Parts("Parts"))
            owner, name = self._place(part)
            if isinstance(item, nn.Module | nn.Parameter):
                setattr(owner, name, item)
            else:
                owner.register_buffer(name, item)

    @property
    def steps(self) -> list[Step]:
        """The steps, flattened, with the modules and tensors that it holds now."""
        return put_together(self._templates, lambda part: getattr(*self._place(part)))

    def forward(self, *state: State, **keywords: Any) -> State:
        """Run the steps on a state, or on its streams one by one.

        Each keyword goes to the branches, layers and bijections that take it. One that
        none takes is an error.
        """
        return self._invoke(forward, state, keywords)

    def extra_repr(self) -> str:
        split = "" if self.split_axis is None else f", split_axis={self.split_axis}"
        return f"memory={self.memory}, exact={self.exact}{split}"

    def _steps(self) -> list[Step]:
        return self.steps

    def _invoke(self, entry: Function, args: Any, keywords: dict[str, Any]) -> Any:
        if self._has_outsiders:
            warn_of_unowned(self._templates, nn.Module, lambda m: self in m.modules())
        return Invocation(self, _code_of, keywords).call(entry, self.steps, args)

    def _place(self, part: Part) -> tuple[nn.Module, str]:
        owner = getattr(self, str(part.position))
        if part.index is None:
            return owner, _name(part)
        return getattr(owner, _name(part)), str(part.index)


def _name(part: Part) -> str:
    # A module cannot have a child called `forward`.
    return "fn" if part.field == "forward" else part.field


class _Parts(nn.Module):
    """Holds a step's modules and tensors."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self.title = title

    def _get_name(self) -> str:
        return self.title


def _code_of(fn: Function) -> Function:
    fn = _private.uncompiled(fn)
    return fn.forward if isinstance(fn, nn.Module) else fn

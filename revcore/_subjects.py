"""What `check` and `plan` take: steps, a container, a loop or a wrapped model."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ._base import parts
from ._base.backend import describe
from ._base.state import Streams
from ._base.types import Exact, State
from ._engine import WrappedModel
from ._loops.bound import program_of
from ._program.program import Program, flatten_steps
from ._program.spans import Strategy
from ._run import REVERSE, Result, check_strategy, prepare

T = TypeVar("T")


def examine(
    on_program: Callable[[Program, Streams], T],
    on_model: Callable[[WrappedModel], T],
    subject: Any,
    state: State,
    memory: Strategy | None,
    exact: Exact | None,
) -> T:
    """Hand `subject` to one of the two. An option that is `None` is the subject's own."""
    if memory is not None:
        check_strategy(memory)
    found: list[T] = []

    def entry(steps: Any, state: State, **own: Any) -> Result:
        how = memory or own["memory"], own["exact"] if exact is None else exact
        found.append(on_program(*prepare(list(flatten_steps(steps)), state, *how)))  # type: ignore[arg-type]
        return Result(state, None, ())

    if getattr(subject, "_is_container", False):
        subject._invoke(entry, (state,), {})
    elif (loop := program_of(subject, state, memory)) is not None:
        return on_program(*loop)
    elif (model := _wrapped(subject, state, memory)) is not None:
        return on_model(model)
    elif callable(subject):
        raise TypeError(
            f"The first argument is {describe(subject)}, which is not a step. "
            "Pass a model or a loss that `rc.torch.wrap` or `rc.jax.wrap` has "
            "wrapped, with no `jit` around it; a loop as `partial(rc.scan, step)`; one "
            "of revcore's containers; or a list of steps, such as `[rc.Layer(f)]`."
        )
    else:
        entry(subject, state, memory=REVERSE, exact=True)
    return found[0]


def _wrapped(subject: Any, inputs: Any, memory: Strategy | None) -> WrappedModel | None:
    model: WrappedModel | None = None
    if getattr(type(subject), "_is_wrapped", False):
        model = subject._trial(inputs, memory)
    elif isinstance(subject, getattr(sys.modules.get("torch.nn"), "Module", ())):
        model = parts.torch_engine.trial_of(subject, inputs, memory)
    return model

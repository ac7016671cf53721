"""What `check` and `plan` can be asked about: steps, a container or a wrapped model."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ._base.types import State
from ._engine import WrappedModel
from ._program.spans import Strategy
from ._run import REVERSE, Result, check_strategy

T = TypeVar("T")


def examine(
    on_steps: Callable[[Any, State, Strategy, bool | float], T],
    on_model: Callable[[WrappedModel], T],
    subject: Any,
    state: State,
    memory: Strategy | None,
    exact: bool | float | None,
) -> T:
    """Hand `subject` to one of the two. An option that is `None` is the subject's own."""
    if memory is not None:
        check_strategy(memory)
    found: list[T] = []

    def entry(steps: Any, state: State, **own: Any) -> Result:
        how = memory or own["memory"], own["exact"] if exact is None else exact
        found.append(on_steps(steps, state, *how))
        return Result(state, None, ())

    if getattr(subject, "_is_container", False):
        subject._invoke(entry, (state,), {})
    elif (model := _wrapped(subject, state, memory)) is not None:
        return on_model(model)
    else:
        entry(subject, state, memory=REVERSE, exact=True)
    return found[0]


def _wrapped(subject: Any, inputs: Any, memory: Strategy | None) -> WrappedModel | None:
    if not isinstance(subject, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return None
    trials = importlib.import_module("revcore_torch._model_trial")
    model: WrappedModel | None = trials.trial_of(subject, inputs, memory)
    return model

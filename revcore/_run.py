"""The entry points: run a list of steps on the framework that the state belongs to."""

from typing import NamedTuple

from ._base.arguments import natural
from ._base.backend import describe, frameworks_in, load
from ._base.state import Streams, checked, no_streams
from ._base.types import Array, Exact, State, Tree
from ._engine import engine_of
from ._program.program import Program
from ._program.spans import Strategy
from ._program.steps import batched_stream, constant_log_det
from ._steps.steps import Steps
from ._strategies.strategies import Reverse

REVERSE = Reverse()


class Result(NamedTuple):
    """What `run` returns.

    Attributes:
        state: The state after the last step.
        log_det: log |det d(out)/d(in)| for the direction run, shaped like the batch
            axes; `None` if some step has none.
        aux: One entry for each `has_aux` step, in the order of the list, stacked along
            a new first axis under a `Repeat`.
    """

    state: State
    log_det: Array | None
    aux: tuple[Tree, ...]


def forward(
    steps: Steps,
    state: State,
    *,
    memory: Strategy = REVERSE,
    exact: Exact = True,
) -> State:
    """Run the steps. Differentiate the result as usual.

    Args:
        steps: A step, or a nested sequence of steps.
        state: Any pytree of `torch.Tensor` or of `jax.Array`: the streams. They may be
            real, complex, integer, boolean or JAX keys, and are never written.
        memory: What the backward keeps, and what it rebuilds.
        exact: Whether segments that only add and rearrange keep their streams in wide
            accumulators, where they reverse bit for bit. A number also rounds all values
            to that resolution, or to the power of two below it. `"training"` is `True`,
            but on Torch drops the accumulators under `no_grad` and in an export.

    Returns:
        The state after the last step, in its own structure.

    Raises:
        ReconstructionError: In the backward, if a replay differs from the forward.
    """
    program, streams = prepare(steps, state, memory, exact)
    return engine_of(program.backend).execute(program, streams).state.tree()


def inverse(
    steps: Steps,
    state: State,
    *,
    memory: Strategy = REVERSE,
    exact: Exact = True,
) -> State:
    """Run the steps backwards, as differentiably and as frugally as `forward`.

    `inverse(steps, forward(steps, x))` starts from rounded outputs, so it gives `x`
    back only to rounding, and poorly in half precision. A `Layer` is refused.
    """
    program, streams = prepare(steps, state, memory, exact, backwards=True)
    return engine_of(program.backend).execute(program, streams).state.tree()


def run(
    steps: Steps,
    state: State,
    *,
    inverse: bool = False,
    batch_dims: int = 1,
    memory: Strategy = REVERSE,
    exact: Exact = True,
) -> Result:
    """Run the steps in either direction, with their log-determinant and side outputs.

    Gradients flow through all three. The other arguments are those of `forward`.

    Args:
        inverse: Whether to run the steps backwards.
        batch_dims: How many leading axes of each stream count examples.
    """
    batch_dims = natural("run", "batch_dims", batch_dims)
    program, streams = prepare(steps, state, memory, exact, bool(inverse), batch_dims)
    outcome = engine_of(program.backend).execute(program, streams)
    log_det = outcome.log_det if outcome.has_log_det else None
    if outcome.has_log_det and log_det is None:
        log_det = constant_log_det(program.backend, outcome.state, batch_dims, 0.0)
    return Result(outcome.state.tree(), log_det, outcome.stacked_aux(program.backend))


def prepare(
    steps: Steps,
    state: State,
    memory: Strategy,
    exact: Exact,
    backwards: bool = False,
    batch_dims: int | None = None,
) -> tuple[Program, Streams]:
    """Check a call's arguments, and bundle them for a backend."""
    if (framework := next(frameworks_in(state), None)) is None:
        raise no_streams("The state", state)
    backend = load(framework)
    streams = checked(backend, state, lambda: "The state")
    check_strategy(memory)
    if (
        not isinstance(exact, bool)
        and exact != "training"
        and not (isinstance(exact, int | float) and 2.0**-120 <= exact <= 2.0**90)
    ):
        raise ValueError(
            "`exact` must be True, False, 'training' or a resolution from 2.0**-120 to "
            f"2.0**90, but got {exact!r}."
        )
    first = batched_stream(backend, streams, batch_dims or 0)
    if batch_dims is not None and batch_dims > first.ndim:
        raise ValueError(
            f"`batch_dims` is {batch_dims}, but the first stream is {describe(first)}. "
            "Pass the number of leading axes that count examples, or 0 for none."
        )
    if exact == "training":
        exact = engine_of(backend).may_have_backward()
    options = memory, exact, backwards, batch_dims, memory.guard
    return Program(steps, backend, *options), streams


def check_strategy(memory: object) -> None:
    if not isinstance(memory, Strategy):
        raise TypeError(
            f"`memory` must be a strategy, but got {memory!r}. Pass an instance, such "
            "as `revcore.Reverse()`, `revcore.Store()` or `revcore.Budget('2GiB')`."
        )

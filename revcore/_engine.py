"""What the entry points ask of a backend, besides its arrays and its rules."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast

from ._base import parts
from ._base.backend import Backend
from ._base.errors import Label
from ._base.state import Streams
from ._base.types import Array, Function, Tree
from ._numerics.checks import DeferredCheck
from ._numerics.guard import Guard
from ._offload.destination import Destination
from ._program.program import Outcome, Program
from ._program.slices import SlicedCall
from ._program.spans import Span, Strategy
from ._strategies.costs import Profile

Solver: TypeAlias = Callable[[Function, Array], Array]
"""Takes `g` and `b`, and gives the `x` for which `x + g(x) = b`."""


class StepProfiles(NamedTuple):
    """A label and a profile for each step, the spans chosen, and the peak in bytes."""

    labels: Sequence[Label]
    profiles: Sequence[Profile]
    spans: Sequence[Span]
    peak: int


class Measurement(NamedTuple):
    """One forward and backward.

    Attributes:
        gradients: The state's gradients and all others, in an order that depends
            on the steps alone.
        peak: The most bytes alive at once, the weights and these gradients apart.
        outputs: The floating streams of the last state, and the floating side outputs.
        eps: The epsilon of any precision that it used and that its arrays do not show.
        has_exact_sums: Whether any segment was exact.
    """

    gradients: list[Array]
    peak: int
    outputs: Sequence[Array]
    eps: float = 0.0
    has_exact_sums: bool = False


class Site(NamedTuple):
    """Where in a model's step an array was allocated.

    Attributes:
        module: The name of the innermost module. It is empty for the model's own code.
        layer: The name of the layer that holds the module, if any, and `stack` its stack's.
        operation: What the module called; in the backward, what is being differentiated.
    """

    phase: Literal["forward", "replay", "backward"]
    module: str
    layer: str | None
    stack: str | None
    operation: str


Purpose: TypeAlias = Literal[
    "activation", "kept input", "tile", "logits", "weight copy", "weight gradient"
]


class Allocation(NamedTuple):
    """One array's memory. A step's allocations and releases are its events.

    Attributes:
        start: The number of the event that allocates it, and `stop` of that which frees it.
        is_grad: Whether it is added to a weight's `.grad` at `stop`. Where there is none
            yet, it becomes that, and is not freed.
    """

    nbytes: int
    start: int
    stop: int
    site: Site
    purpose: Purpose
    shape: tuple[int, ...]
    dtype: str
    is_grad: bool = False


class StackRuns(NamedTuple):
    """How the forward went through one stack.

    Attributes:
        lengths: The number of calls in each run.
        state: The bytes of its largest input.
    """

    name: str
    lengths: Sequence[int]
    state: int


class Ledger(NamedTuple):
    """All that one step of a model allocates on its device, and what is there besides.

    Attributes:
        times: The time of each event, in forwards.
        weights: The bytes of the weights and buffers. `frozen_float32` of those are of
            frozen weights in that precision.
        gradients: The bytes of the weights' gradients, and `trained` of those weights.
        examples: The length of the batch's first axis.
        has_loss: False if the model gave none, so that the trial made one up.
        has_compiled: Whether compiled code ran, which may allocate unseen.
        is_on_host: Whether the device is the CPU.
        is_whole: Whether a model was wrapped, and not only its layers.
        obstacle: The operation that needed the logits whole, if one did.
    """

    allocations: Sequence[Allocation]
    times: Sequence[float]
    stacks: Sequence[StackRuns]
    weights: int
    frozen_float32: int
    gradients: int
    trained: int
    examples: int
    has_loss: bool
    has_compiled: bool
    is_on_host: bool
    is_whole: bool
    obstacle: str | None


class TrialStep(NamedTuple):
    """One measured step of a wrapped model.

    Attributes:
        layers: For each call: its label, its treatment, and the bytes that it keeps.
        extra: The cost of its replays, in forwards.
        memory: Bytes against time in forwards, or a ledger if each array can be seen.
    """

    layers: Sequence[tuple[Label, str, int]]
    extra: float
    memory: Sequence[tuple[float, int]] | Ledger


class WrappedModel(Protocol):
    """A model that `wrap` has given a strategy, and a batch. Nothing leaves a trace."""

    backend: Backend
    memory: Strategy

    def measure_gradients(self, memory: Strategy, guard: Guard) -> Measurement:
        """Differentiate its loss, or else its outputs against `cotangent`s."""

    def try_step(self) -> TrialStep:
        """Run a step under its strategy."""


class Recording(Protocol):
    """One forward on one framework.

    Attributes:
        output: What the function returned, cut off from any graph.
        leaves: The leaves of `output`, with `None` for each that takes no cotangent.
        nbytes: See `Tape.nbytes`.
    """

    output: Tree
    leaves: list[Array | None]
    nbytes: int

    def match(self, cotangent: Tree) -> list[Any]:
        """What `cotangent` has in the place of each leaf, or a `ValueError`."""

    def backward(self, cotangents: Sequence[Array | None], keep: bool) -> Tree:
        """The arguments' cotangents, from those of the leaves."""

    def close(self) -> None:
        """Free all that was saved."""


class Engine(Protocol):
    """How one framework runs and differentiates. Each backend package is an instance."""

    def execute(self, program: Program, state: Streams) -> Outcome:
        """Run `program`, differentiably, keeping only what its strategy allows."""

    def may_have_backward(self) -> bool:
        """False if the framework knows that what runs now is inference."""

    def profile_steps(self, program: Program, state: Streams) -> StepProfiles:
        """Size up the steps, and leave no trace of it."""

    def measure_gradients(self, program: Program, state: Streams) -> Measurement:
        """Differentiate `program` against `cotangent`s, and leave no trace of it."""

    def over_slices(self, call: SlicedCall) -> Tree:
        """The joined results, differentiable, with nothing kept but the arguments."""

    @property
    def record(self) -> Callable[[Function, Tree, Destination | None], Recording]:
        """Runs a function on its arguments, for a tape."""

    def while_loop(self, go_on: Function, step: Function, carry: Tree) -> Tree:
        """Apply `step` for as long as `go_on` holds. It is not differentiated."""

    def report(self, check: DeferredCheck, x: Array) -> Array:
        """`x`. A program that uses it reports the check, if that has failed."""

    def freeze(self, f: Function, x: Array) -> tuple[Array, Function]:
        """`f(x)`, and `f` as that call found it.

        The latter repeats the call's random draws, and changes no module's state.
        """

    def root(self, f: Function, y: Array, solve: Solver) -> Array:
        """`solve(f, y)` for a frozen `f`, differentiated implicitly."""

    def jacobian(self, f: Function, x: Array) -> Array:
        """The Jacobian of each row of `f(x)` by that row of `x`, differentiably."""


def engine_of(backend: Backend) -> Engine:
    return cast(Engine, getattr(parts, f"{backend.name}_engine"))

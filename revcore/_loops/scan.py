"""`scan`: `jax.lax.scan`'s contract, on either framework, in little memory."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, final

from .._base.arguments import natural, require_callable
from .._base.backend import Backend, describe, framework_of
from .._base.callables import Transparent, name_of
from .._base.state import Streams, Structure, flat_tuple
from .._base.types import Array, Function, Tree
from .._engine import engine_of
from .._program.program import Program
from .._program.spans import Strategy
from .._run import prepare
from .._steps.loop import Loop, Transition
from .._steps.steps import Layer, Repeat
from .._strategies.strategies import Checkpoint, Reverse
from .carry import MOST_STEPS, Carry, backend_for, checked_leaves, loops_of
from .progress import Progress, Reporter

CHECKPOINT = Checkpoint()
REPAIR = Reverse(slots=8)
_shape = operator.attrgetter("shape")


def scan(
    f: Function,
    init: Tree,
    xs: Tree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    inverse: Function | None = None,
    memory: Strategy | None = None,
    progress: Progress | None = None,
) -> tuple[Tree, Tree]:
    """`jax.lax.scan`, on JAX or Torch, with a backward that keeps few of the carries.

    The forward is the plain loop's arithmetic. Whatever `f` closes over gets its gradient.

    Args:
        f: `(carry, x) -> (carry, y)`. The carry keeps its structure, shapes and dtypes.
        init: The first carry: a pytree of arrays and Python numbers.
        xs: A pytree of arrays, stacked along their first axis, or `None`.
        length: The number of steps, needed when `xs` holds no array.
        reverse: Whether to go from the last `x` to the first.
        unroll: How many steps each round of the compiled loop makes, on JAX.
        inverse: `(carry, x, y) -> carry`, the carry before a step from the one after it.
            `y` is that step's own output, so a step can record what it destroys. Where the
            inverse drifts or is wrong, the step is recomputed.
        memory: By default `Checkpoint()`, or with an inverse `Reverse(slots=8)`.
        progress: Called as `progress(step, backward)` once for each step in each
            direction, counting from 0 in the forward's order. On JAX it is a host callback.

    Returns:
        The last carry, and the `y`s stacked in the order of `xs`.
    """
    call = bind_scan(
        f,
        init,
        xs,
        length,
        reverse,
        unroll,
        inverse=inverse,
        memory=memory,
        progress=progress,
    )
    backend = call.program.backend
    run = partial(engine_of(backend).execute, call.program, call.state)
    carry = call.body.carry
    outputs = call.body.outputs
    if not call.is_empty:
        outcome = run()
        return carry.tree(outcome.state), outputs.tree(*outcome.stacked_aux(backend))
    if (outcome := loops_of(backend).without_effects(run, call.state)) is None:
        return carry.tree(call.state), None
    (ys,) = outcome.stacked_aux(backend)
    return carry.tree(call.state), outputs.tree([backend.detach(y[:0]) for y in ys])


@final
class Outputs:
    """The structure of a step's `y`, once one has shown it."""

    def __init__(self, owner: str, backend: Backend) -> None:
        self._owner = owner
        self._backend = backend
        self._first: Streams | None = None
        self._copies = loops_of(backend).as_outputs

    @property
    def is_known(self) -> bool:
        return self._first is not None

    def streams(self, y: Tree, state: Sequence[Array]) -> tuple[Array, ...]:
        given = checked_leaves(self._owner, "`y`", self._backend, y)
        leaves = Streams.of(
            loops_of(self._backend).as_outputs(given, state), given.structure
        )
        if self._first is None:
            self._first = leaves.map(lambda x: tuple(x.shape))
        arranged = leaves.arranged_as(self._first.structure)
        if arranged is None or tuple(x.shape for x in arranged) != self._first:
            now = leaves.map(lambda x: tuple(x.shape)).tree()
            raise TypeError(
                f"{self._owner}: the `y`s are stacked, so each must have the shapes of the "
                f"first, {self._first.tree()}, but one has {now}. Pad it."
            )
        return tuple(arranged)

    def quickly(self, y: Tree, state: Sequence[Array]) -> Sequence[Array]:
        """`streams`, in a few calls if all is as it should be."""
        new: list[Array] = []
        first = self._first
        kind = self._backend.array_type
        if first is not None and first.structure.take(y, new):
            if not new:
                return new
            if {*map(type, new)} == {kind} and tuple(map(_shape, new)) == first:
                return self._copies(new, state)
        return self.streams(y, state)

    def tree(self, streams: Sequence[Array]) -> Tree:
        assert self._first is not None
        return self._first.structure.build(iter(streams))


@final
@dataclass(frozen=True)
class Body(Transparent):
    """Makes the step of each pass. Each slice is `x`, and the step's number if needed."""

    f: Function
    inverse: Function | None
    carry: Carry
    inputs: Structure
    outputs: Outputs
    tell: Reporter | None

    @property
    def __name__(self) -> str:
        return "scan"

    @property
    def name(self) -> str:
        return name_of(self.f)

    def passes(self, call: Function) -> Function:
        f = self.f
        tell = self.tell
        outputs = self.outputs.quickly
        carry = self.carry.structure.packer()
        inputs = self.inputs.packer()
        check = self.carry.checker("`f`")

        def advance(x: Sequence[Array], state: Sequence[Array]) -> Any:
            result = call(f, carry(state), inputs(x))
            if type(result) is not tuple or len(result) != 2:
                self._require_pair(result)
            new = check(result[0], state) or state
            y = outputs(result[1], state)
            if tell is not None:
                loops_of(self.carry.backend).announce(tell, x[-1], (*new, *y))
            return new, y

        return advance

    def __call__(self, own: tuple[list[Array], Array | None]) -> Any:
        forward = _Pass(self, *own)
        if self.inverse is None:
            return Layer(forward, has_aux=True)
        return Transition(forward, partial(_backward, self, own[0]))

    def step(
        self, x: Sequence[Array], state: Sequence[Array], strict: bool = True
    ) -> Any:
        result = self.f(self.carry.tree(state), self.inputs.build(iter(x)))
        self._require_pair(result)
        return self.carry.streams("`f`", result[0], state, strict=strict), result[1]

    def _require_pair(self, result: Any) -> None:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{self.carry.owner}: `f` returned {describe(result)}, but must return a "
                "pair `(carry, y)`. With no output, return `carry, None`."
            )


@final
@dataclass(frozen=True)
class _Pass(Transparent):
    body: Body
    x: list[Array]
    index: Array | None

    @property
    def __name__(self) -> str:
        return name_of(self.body.f)

    def __call__(self, state: tuple[Array, ...]) -> tuple[Tree, Tree]:
        body = self.body
        loops = loops_of(self.body.carry.backend)
        is_first = not body.outputs.is_known
        new, y = body.step(self.x, state)
        new = new or state
        y = body.outputs.streams(y, state)
        if is_first and body.inverse is not None:
            # To refuse one of the wrong form now.
            both = Streams.of((*new, *y), flat_tuple(len(new) + len(y)))
            loops.try_out(partial(_try_inverse, body, self.x, len(new)), both)
        if body.tell is not None:
            both = loops.announce(body.tell, self.index, (*new, *y))
            new, y = both[: len(new)], both[len(new) :]
        return new, y


def _backward(body: Body, x: list[Array], state: Tree, y: Sequence[Array]) -> Tree:
    assert body.inverse is not None
    carry = body.carry
    old = body.inverse(
        carry.tree(state), body.inputs.build(iter(x)), body.outputs.tree(y)
    )
    return carry.streams("`inverse`", old, state, strict=False) or state


def _trial(body: Body, state: Tree, x: list[Array]) -> Tree:
    return body.step(x, state, strict=False)[0]


def _try_inverse(body: Body, x: list[Array], count: int, both: Tree) -> None:
    _backward(body, x, both[:count], both[count:])


class ScanCall(NamedTuple):
    """One call. If it `is_empty`, its program makes one step, to show what `y` is like."""

    program: Program
    state: Streams
    body: Body
    is_empty: bool


def bind_scan(
    f: Function,
    init: Tree,
    xs: Tree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    inverse: Function | None = None,
    memory: Strategy | None = None,
    progress: Progress | None = None,
) -> ScanCall:
    """Check the arguments of `scan`, and make its program."""
    optional = {"inverse": inverse, "progress": progress}
    require_callable(
        "scan", f=f, **{k: fn for k, fn in optional.items() if fn is not None}
    )
    if not isinstance(unroll, bool):
        unroll = natural("scan", "unroll", unroll)
    owner = f"scan({name_of(f)})"
    backend = backend_for("scan", (init, xs), f)
    first = checked_leaves(owner, "`init`", backend, init)
    given = checked_leaves(owner, "`xs`", backend, xs)
    xp = backend.xp
    count = _length(owner, given, length)
    device = next(
        (backend.device_of(x) for x in (*first, *given) if framework_of(x)), None
    )
    loops = loops_of(backend)
    arrays = [x for x in (*first, *given) if framework_of(x)]
    stacked = [
        x if framework_of(x) else loops.as_outputs([x], arrays)[0] for x in given
    ]
    if not count:
        stacked = [
            xp.zeros((1, *x.shape[1:]), dtype=x.dtype, device=device) for x in stacked
        ]
    tell = Reporter(progress) if progress and count else None
    body = Body(
        f,
        inverse,
        Carry.of(owner, backend, first),
        given.structure,
        Outputs(owner, backend),
        tell,
    )
    state = loops.as_carry(first, stacked, partial(_trial, body))
    indices = None
    if tell is not None:
        indices = xp.arange(count - 1, -1, -1) if reverse else xp.arange(count)
        indices += loops.zero_after(tell.restart)
    program, streams = prepare(
        Repeat(body, (stacked, indices), length=count or 1),
        tuple(state) or (xp.zeros((), device=device),),  # A state needs a stream.
        (REPAIR if inverse else CHECKPOINT) if memory is None else memory,
        exact=False,
    )
    loop = Loop(bool(reverse), unroll, is_passing=inverse is None, is_call=True)
    return ScanCall(replace(program, loop=loop), streams, body, is_empty=not count)


def _length(owner: str, xs: Streams, length: int | None) -> int:
    shapes = xs.map(lambda x: tuple(getattr(x, "shape", ())))
    lengths = {shape[0] if shape else None for shape in shapes}
    if length is not None:
        lengths.add(natural(owner, "length", length))
    if not lengths:
        raise ValueError(f"{owner} has no `xs` to scan over. Pass them, or `length=`.")
    if len(lengths) > 1 or (count := lengths.pop()) is None:
        raise ValueError(
            f"{owner}: the arrays in `xs` must have first axes of one length, but their "
            f"shapes are {shapes.tree()} and `length` is {length}. Stack a list of inputs "
            "into one array, and close over what all steps share."
        )
    if count > MOST_STEPS:
        raise ValueError(
            f"{owner}: its length is {count}, but may be at most 2**29. Make each step "
            "several of the simulation's."
        )
    return int(count)

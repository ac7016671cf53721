"""`while_loop`: `jax.lax.while_loop`, with a backward.

Its state is the carry's streams, the number of steps taken, and whether it goes on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, final

import numpy as np

from .._base.arguments import natural, require_callable
from .._base.backend import describe, framework_of
from .._base.callables import Transparent, name_of
from .._base.state import Streams
from .._base.types import Array, Function, Tree
from .._engine import engine_of
from .._numerics.checks import DeferredCheck
from .._program.program import Program
from .._program.spans import Strategy
from .._run import prepare
from .._steps.loop import Loop
from .._steps.steps import Layer, Repeat
from .carry import MOST_STEPS, Carry, backend_for, checked_leaves, form_of, loops_of
from .progress import Progress, Reporter
from .scan import CHECKPOINT


def while_loop(
    cond: Function,
    body: Function,
    init: Tree,
    *,
    max_steps: int,
    memory: Strategy | None = None,
    progress: Progress | None = None,
) -> Tree:
    """`jax.lax.while_loop`, on JAX or Torch, with a backward that keeps few of the carries.

    Time follows the steps that are taken. The number of steps has no derivative.

    Args:
        cond: `carry -> bool`, a scalar.
        body: `carry -> carry`, which keeps its structure, shapes and dtypes.
        init: The first carry: a pytree of arrays and Python numbers.
        max_steps: The most steps that it may take.
        memory: By default `Checkpoint()`. On JAX that has `sqrt(2 * max_steps)` slots.
        progress: As for `scan`.

    Returns:
        The first carry for which `cond` is false.

    Raises:
        RuntimeError: If `cond` still holds after `max_steps`. Under `jit` that takes a host
            callback; with `on_drift="nan"` there is none, and floats come out NaN instead.
    """
    program, state, step = bind_while_loop(
        cond, body, init, max_steps=max_steps, memory=memory, progress=progress
    )
    backend = program.backend
    engine = engine_of(program.backend)
    xp = program.backend.xp
    *last, _, going = engine.execute(program, state).state
    if program.guard.on_drift == "nan" and any(map(backend.is_inexact, last)):
        factor = xp.where(going, math.nan, 1.0)
        last = [
            x * xp.astype(factor, x.dtype) if backend.is_inexact(x) else x for x in last
        ]
    else:
        report = partial(_unfinished, step.carry.owner, max_steps)
        last = engine.report(DeferredCheck(xp.astype(going, xp.float32), report), last)
    return step.carry.tree(last)


def _unfinished(owner: str, max_steps: int, _: float) -> None:
    raise RuntimeError(
        f"{owner}: `cond` still holds after `max_steps={max_steps}`. Raise that, or have "
        "`cond` count the steps if it is to stop there."
    )


@final
@dataclass(frozen=True)
class _Step(Transparent):
    cond: Function
    body: Function
    carry: Carry
    tell: Reporter | None

    @property
    def __name__(self) -> str:
        return name_of(self.body)

    def __call__(self, state: tuple[Array, ...]) -> Any:
        return loops_of(self.carry.backend).unless_stopped(
            state[-1], self._advance, state
        )

    def _advance(self, state: tuple[Array, ...]) -> tuple[Array, ...]:
        new = self.apply(state)
        count = state[-2]
        if self.tell is not None:
            new = loops_of(self.carry.backend).announce(self.tell, count, new)
        return *new, count + 1, self.goes_on(new, count)

    def apply(self, state: Any, strict: bool = True) -> tuple[Array, ...]:
        return self.carry.streams(
            "`body`", self.body(self.carry.tree(state)), state, strict=strict
        )

    def goes_on(self, state: Any, count: Array) -> Array:
        return self.as_flag(self.cond(self.carry.tree(state)), count)

    def as_flag(self, answer: Any, count: Array) -> Array:
        backend = self.carry.backend
        if isinstance(answer, bool | np.bool):
            answer = backend.xp.asarray(answer, device=backend.device_of(count))
        if not framework_of(answer) or answer.shape or backend.number(answer) != "bool":
            raise TypeError(
                f"{self.carry.owner}: `cond` returned {describe(answer)}, but must return "
                "a boolean scalar. Compare, and reduce with `any` or `all`."
            )
        return answer


@final
@dataclass(frozen=True)
class _Body(Transparent):
    """Makes the step of each pass."""

    step: _Step

    @property
    def __name__(self) -> str:
        return "while_loop"

    @property
    def name(self) -> str:
        return name_of(self.step)

    def __call__(self, _: None) -> Layer:
        return Layer(self.step)

    def passes(self, call: Function) -> Function:
        step = self.step
        carry = step.carry.structure.packer()
        check = step.carry.checker("`body`")

        def advance(x: Sequence[Array], state: Sequence[Array]) -> Any:
            new = check(call(step.body, carry(state)), state)
            count = state[-2]
            if step.tell is not None:
                loops_of(step.carry.backend).announce(step.tell, count, new)
                count = count + 1
            going = call(step.cond, carry(new))
            if type(going) is not type(count) or form_of(going) != form_of(state[-1]):
                going = step.as_flag(going, count)
            return (*new, count, going), ()

        return advance


def _trial(step: _Step, state: Any, _: object) -> tuple[Array, ...]:
    return step.apply(state, strict=False)


class WhileCall(NamedTuple):
    """One call of `while_loop`."""

    program: Program
    state: Streams
    step: _Step


def bind_while_loop(
    cond: Function,
    body: Function,
    init: Tree,
    *,
    max_steps: int,
    memory: Strategy | None = None,
    progress: Progress | None = None,
) -> WhileCall:
    """Check the arguments of `while_loop`, and make its program."""
    require_callable(
        "while_loop",
        cond=cond,
        body=body,
        **({"progress": progress} if progress else {}),
    )
    if (most := natural("while_loop", "max_steps", max_steps)) > MOST_STEPS:
        raise ValueError(
            f"while_loop: `max_steps` is {most}, but may be at most 2**29."
        )
    owner = f"while_loop({name_of(body)})"
    backend = backend_for("while_loop", init, (cond, body))
    first = checked_leaves(owner, "`init`", backend, init)
    xp = backend.xp
    loops = loops_of(backend)
    step = _Step(
        cond, body, Carry.of(owner, backend, first), progress and Reporter(progress)
    )
    arrays = loops.as_carry(first, (), partial(_trial, step))
    device = backend.device_of(arrays[0]) if arrays else None
    count = xp.zeros((), dtype=xp.int32, device=device)
    going = step.goes_on(arrays, count)
    count = xp.where(going, count, count)  # It differs between whatever `going` does.
    if step.tell is not None:
        count += loops.zero_after(step.tell.restart)
    memory = CHECKPOINT if memory is None else memory
    program, state = prepare([], (*arrays, count, going), memory, exact=False)
    steps = Repeat(_Body(step), length=most)
    loop = Loop(stops=True, is_passing=True, is_call=True)
    return WhileCall(replace(program, steps=steps, loop=loop), state, step)

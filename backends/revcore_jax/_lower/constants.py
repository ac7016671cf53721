"""Streams that a loop only passes through, such as weights or materials in its carry.

They become vars, as if its step had closed over them. So no slot holds a copy.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, final

import jax

from revcore._base.state import Streams, Structure, flat_tuple

from .. import _private
from .._replay.loops.scan import Scan
from .._replay.step import TracedNode, TracedStep
from .._trace.jaxpr import TracedFunction
from .._trace.variables import Env, Var


class Lifted(NamedTuple):
    """A loop without them, and the nodes that go before it and after it."""

    before: list[TracedNode]
    loop: Scan
    after: list[TracedNode]


def without_constants(loop: Scan) -> Lifted:
    step, state = loop.body[0], loop.state
    is_plain = jax.tree.leaves(state) == list(state)
    is_lone = len(loop.body) == 1 and isinstance(step, TracedStep)
    if (
        not (is_plain and is_lone and isinstance(step, TracedStep))
        or step.branch
        or step.witness
    ):
        return Lifted([], loop, [])
    jaxpr, first = step.update.jaxpr, len(step.update.inputs)
    places = [
        i for i in range(len(state)) if jaxpr.outvars[i] is jaxpr.invars[first + i]
    ]
    # A loop that stops has its flag last, and any loop needs a stream.
    constants = {
        i: Var(state[i])
        for i in places
        if i < len(state) - 1 or (len(places) < len(state) and state[i].dtype != bool)
    }
    if not constants:
        return Lifted([], loop, [])
    rest = _others(state, constants)
    step = replace(
        step,
        update=_closing_over(step.update, constants, rest),
        revert=step.revert and _closing_over(step.revert, constants, rest),
        used=tuple(range(len(rest))),
    )
    smaller = replace(loop, body=[step], state=rest)
    return Lifted([_Take(constants)], smaller, [_Return(constants, state.structure)])


def _others(state: Streams, constants: dict[int, Var]) -> Streams:
    rest = [x for i, x in enumerate(state) if i not in constants]
    return Streams.of(rest, flat_tuple(len(rest)))


def _closing_over(
    call: TracedFunction, constants: dict[int, Var], result: Streams
) -> TracedFunction:
    """`call`, which takes and gives a state first, with those streams as inputs."""
    first, jaxpr = len(call.inputs), call.jaxpr
    moved = [first + i for i in constants]
    others = [i for i in range(first, len(jaxpr.invars)) if i not in moved]
    results = [i for i in range(len(jaxpr.outvars)) if i not in constants]
    return replace(
        call,
        jaxpr=_private.rewired(jaxpr, [*range(first), *moved, *others], results),
        inputs=[*call.inputs, *constants.values()],
        result=result,
    )


@final
@dataclass(frozen=True, eq=False)
class _Take(TracedNode):
    constants: dict[int, Var]

    @property
    def inputs(self) -> list[Var]:
        return []

    @property
    def outputs(self) -> list[Var]:
        return list(self.constants.values())

    def forward(self, env: Env, state: Streams) -> Streams:
        env.update({var: state[i] for i, var in self.constants.items()})
        return _others(state, self.constants)


@final
@dataclass(frozen=True, eq=False)
class _Return(TracedNode):
    constants: dict[int, Var]
    structure: Structure

    @property
    def inputs(self) -> list[Var]:
        return list(self.constants.values())

    @property
    def outputs(self) -> list[Var]:
        return []

    def forward(self, env: Env, state: Streams) -> Streams:
        streams = list(state)
        for i, var in self.constants.items():
            streams.insert(i, env[var])
        return Streams.of(streams, self.structure)

"""Strategies: what the backward keeps, rebuilds and recomputes."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias, final, get_args

from ._guard import Guard, OnDrift
from ._moves import Enter, Leave
from ._program import Loop, Node, invertible
from ._steps import natural

Mode: TypeAlias = Literal["keep", "invert", "recompute"]


@final
@dataclass(frozen=True)
class Span:
    """Neighbouring nodes that the backward treats alike.

    Attributes:
        mode: `"keep"` is ordinary autodiff. `"invert"` keeps the last state and undoes
            the nodes one by one. `"recompute"` keeps the first state and replays them.
            A loop in a kept span has its body cut into spans in turn.
        nodes: What to run.
        stride: For a lone inverted loop, also keep the state after every so many passes.
    """

    mode: Mode
    nodes: Sequence[Node]
    stride: int | None = None


class Strategy(abc.ABC):
    """A trade of memory for time. None changes what the forward computes."""

    @property
    @abc.abstractmethod
    def guard(self) -> Guard:
        """How replays are checked."""

    @abc.abstractmethod
    def spans(self, nodes: Sequence[Node]) -> list[Span]:
        """`nodes`, cut into spans."""


@final
@dataclass(frozen=True)
class Store(Strategy):
    """Keep every activation, as ordinary autodiff does. This is the reference.

    With `exact=False` it is the plain loop. It is the one strategy that supports JAX's
    forward mode.
    """

    @property
    def guard(self) -> Guard:
        return Guard("ignore")

    def spans(self, nodes: Sequence[Node]) -> list[Span]:
        return [Span("keep", nodes)]


@final
@dataclass(frozen=True)
class Reverse(Strategy):
    """Rebuild each step's input from its output. Memory is constant in depth.

    It keeps the state at the end of each segment and the input of each `Layer`, and
    evaluates each branch twice in all.

    Args:
        every: Also keep the state after every so many steps. This bounds the drift of
            segments that are inverted in floating point. With 1, nothing is inverted.
        on_drift: What to do when a replay differs from the forward: `"raise"` a
            `ReconstructionError`, make the gradients `"nan"`, or `"ignore"` it. Only
            `"raise"` waits for the device, or needs a host callback under `jit`.
        tolerance: The relative error that counts as drift. The default depends on the
            dtype and on whether the segment is exact.

    Example:
        >>> Reverse(every=8, on_drift="nan")
        Reverse(every=8, on_drift='nan', tolerance=None)
    """

    _: KW_ONLY
    every: int | None = None
    on_drift: OnDrift = "raise"
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.every is not None:
            natural("Reverse", "every", self.every, least=1)
        check_guard("Reverse", self.guard)

    @property
    def guard(self) -> Guard:
        return Guard(self.on_drift, self.tolerance)

    def spans(self, nodes: Sequence[Node]) -> list[Span]:
        spans: list[Span] = []
        for reversible, group in itertools.groupby(nodes, invertible):
            # With every state kept, replaying from the input costs no more than undoing.
            if reversible and self.every != 1:
                spans += self._cut(list(group))
            else:
                spans += (
                    Span("recompute" if is_step(node) else "keep", [node])
                    for node in group
                )
        return spans

    def _cut(self, segment: list[Node]) -> Iterator[Span]:
        """A segment, in spans that undo at most `every` steps from a kept state."""
        every = self.every or sum(node.size for node in segment)
        pending: list[Node] = []
        room = every
        for node in segment:
            size = node.size
            if size > room and pending:
                yield Span("invert", pending)
                pending, room = [], every
            if isinstance(node, Loop) and size > every:
                stride = every // (size // node.length)
                yield Span("invert", [node], stride) if stride else Span("keep", [node])
            else:
                pending.append(node)
                room -= size
        if pending:
            yield Span("invert", pending)


def is_step(node: Node) -> bool:
    """Whether it is one of the user's steps, and not a loop or the end of a segment."""
    return not isinstance(node, Loop | Enter | Leave)


def check_guard(owner: str, guard: Guard) -> None:
    """Refuse options that make no guard."""
    if guard.on_drift not in get_args(OnDrift):
        raise ValueError(
            f"{owner}: `on_drift` must be 'raise', 'nan' or 'ignore', but got "
            f"{guard.on_drift!r}."
        )
    tolerance = guard.tolerance
    if tolerance is not None and not (
        isinstance(tolerance, int | float) and tolerance >= 0
    ):
        raise ValueError(
            f"{owner}: `tolerance` must be a relative error such as 1e-3, but got "
            f"{tolerance!r}."
        )

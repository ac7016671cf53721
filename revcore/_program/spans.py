"""Spans: neighbouring steps that the backward treats alike."""

import abc
import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, TypeAlias

from .._numerics.guard import Guard
from .._offload.destination import Destination

Mode: TypeAlias = Literal["keep", "invert", "recompute"]


class Kind(enum.IntEnum):
    """How well a step can be undone. A run of steps is as bad as its worst."""

    MOVES = enum.auto()
    ADDS = enum.auto()
    ROUNDS = enum.auto()
    OPAQUE = enum.auto()


class Passes(NamedTuple):
    """How one rolled loop is recomputed.

    Attributes:
        group: How many passes are replayed at once.
        slots: How many states may be kept, each at the start of a group.
        tail: How many passes at the end keep their activations. The rest make whole
            groups.
    """

    group: int
    slots: int
    tail: int


class Span(NamedTuple):
    """The steps from `start` up to `stop`, and what the backward does about them.

    Attributes:
        mode: `"keep"` is ordinary autodiff. `"invert"` keeps the last state and undoes
            the steps one by one. `"recompute"` keeps the first state and replays them.
        slots: Recompute step by step from this many checkpoints, and not all at once.
            An inverted span does so where it drifts, by default from a few.
        passes: How to recompute a lone loop.
        inner: For a kept loop, what cuts its body into spans in turn.
        within: The slots of each loop inside its loops, for when those are replayed; 0 for
            a square root's worth. Without, they keep their activations.
    """

    mode: Mode
    start: int
    stop: int
    slots: int | None = None
    passes: Passes | None = None
    inner: "Schedule | None" = None
    within: int | None = None


class Outline(NamedTuple):
    """All that a schedule needs to know of a step, or of a loop that stays rolled.

    Attributes:
        kind: That of its worst step.
        size: How many steps it runs in all.
        passes: The length of a loop.
        inner: How many passes the loops inside a loop make in each of its own.
    """

    kind: Kind
    size: int = 1
    passes: int | None = None
    inner: int = 1

    @property
    def invertible(self) -> bool:
        return self.kind is not Kind.OPAQUE


class Strategy(abc.ABC):
    """A trade of memory for time. None changes what the forward computes."""

    destination: Destination | None
    replay_context: Callable[[], AbstractContextManager[object]] | None = None

    @property
    @abc.abstractmethod
    def guard(self) -> Guard:
        """How replays are checked."""


class Schedule(Strategy):
    """A strategy that needs only the list of steps, and not their sizes."""

    @abc.abstractmethod
    def spans(self, steps: Sequence[Outline]) -> list[Span]:
        """`steps`, cut into spans."""

"""Spans: neighbouring steps that the backward treats alike."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, final

from .program import BoundRepeat, Node, Strategy
from .steps import Enter, Leave

Mode: TypeAlias = Literal["keep", "invert", "recompute"]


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


@final
@dataclass(frozen=True)
class Span:
    """Nodes, and what the backward does about them.

    Attributes:
        mode: `"keep"` is ordinary autodiff. `"invert"` keeps the last state and undoes
            the nodes one by one. `"recompute"` keeps the first state and replays them.
        nodes: What to run.
        slots: Recompute step by step from this many kept states, and not all at once.
        passes: How to recompute a lone loop.
        stride: For a lone inverted loop, keep the state after every so many passes.
        inner: For a kept loop, what cuts its body into spans in turn.
    """

    mode: Mode
    nodes: Sequence[Node]
    slots: int | None = None
    passes: Passes | None = None
    stride: int | None = None
    inner: "Schedule | None" = None


class Block(NamedTuple):
    """A span of the units from `start` up to `stop`."""

    mode: Mode
    start: int
    stop: int
    slots: int | None = None
    passes: Passes | None = None


def is_step(node: Node) -> bool:
    """Whether it is the user's, and not the start or end of an exact segment."""
    return not isinstance(node, Enter | Leave)


def units_of(nodes: Sequence[Node]) -> list[list[Node]]:
    """Each of the user's steps, with the `Enter` before it and the `Leave` after it."""
    units: list[list[Node]] = []
    for node in nodes:
        if isinstance(node, Leave) or (units and isinstance(units[-1][-1], Enter)):
            units[-1].append(node)
        else:
            units.append([node])
    return units


def loop_in(unit: Sequence[Node]) -> BoundRepeat | None:
    return next((node for node in unit if isinstance(node, BoundRepeat)), None)


def spans_of(nodes: Sequence[Node], blocks: Sequence[Block]) -> list[Span]:
    """The spans that `blocks` describe."""
    units, spans = units_of(nodes), []
    for mode, start, stop, slots, passes in blocks:
        own = [node for unit in units[start:stop] for node in unit]
        if mode != "invert" and passes is None:
            spans.append(Span(mode, own, slots))
            continue
        # The ends of a segment save nothing, and cannot be undone.
        spans += [Span("keep", own[:1])] * isinstance(own[0], Enter)
        spans.append(Span(mode, list(filter(is_step, own)), passes=passes))
        spans += [Span("keep", own[-1:])] * isinstance(own[-1], Leave)
    return spans


def blocks_of(spans: Sequence[Span]) -> list[Block]:
    """The inverse of `spans_of`."""
    blocks, start = [], 0
    for span in spans:
        if count := sum(map(is_step, span.nodes)):
            blocks.append(
                Block(span.mode, start, start + count, span.slots, span.passes)
            )
            start += count
    return blocks


class Schedule(Strategy):
    """A strategy that needs only the list of steps, and not their sizes."""

    @abc.abstractmethod
    def spans(self, nodes: Sequence[Node]) -> list[Span]:
        """`nodes`, cut into spans."""

"""Strategies: what the backward keeps, rebuilds and recomputes."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, final, get_args

from .._base.arguments import natural
from .._base.pickles import stored_as
from .._base.sizes import parse_size
from .._numerics.guard import Guard, OnDrift
from .._offload.destination import Destination, Offload, destination
from .._program.spans import Kind, Outline, Passes, Schedule, Span, Strategy
from .binomial import first_sweep
from .costs import Profile
from .planner import best_spans, least_budget, too_small


@stored_as("revcore._strategies")
@final
@dataclass(frozen=True)
class Store(Schedule):
    """Keep every activation, as ordinary autodiff does. This is the reference.

    With `exact=False` it is the plain loop.
    """

    destination: ClassVar[None] = None  # type: ignore[misc]

    @property
    def guard(self) -> Guard:
        return Guard("ignore")

    def spans(self, steps: Sequence[Outline]) -> list[Span]:
        return [Span("keep", 0, len(steps))] if steps else []


@dataclass(frozen=True, kw_only=True)
class _Replaying(Strategy):
    """The options of every strategy that replays."""

    on_drift: OnDrift = "raise"
    tolerance: float | None = None
    offload: Offload = field(default=None, compare=False)
    replay_context: Callable[[], AbstractContextManager[object]] | None = field(
        default=None, repr=False
    )
    destination: Destination | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        owner, tolerance = type(self).__name__, self.tolerance
        if self.on_drift not in get_args(OnDrift):
            raise ValueError(
                f"{owner}: `on_drift` must be 'raise', 'nan' or 'ignore', but got "
                f"{self.on_drift!r}."
            )
        if tolerance is not None and not (
            isinstance(tolerance, int | float) and tolerance >= 0
        ):
            raise ValueError(
                f"{owner}: `tolerance` must be a relative error such as 1e-3, but got "
                f"{tolerance!r}."
            )
        context = self.replay_context
        if context is not None and (
            not callable(context) or isinstance(context, AbstractContextManager)
        ):
            raise TypeError(
                f"{owner}: `replay_context` must make a new context manager for each "
                f"replay, but got {context!r}. Write `replay_context=lambda: context(...)`."
            )
        object.__setattr__(self, "destination", destination(owner, self.offload))

    @property
    def guard(self) -> Guard:
        return Guard(self.on_drift, self.tolerance)


@stored_as("revcore._strategies")
@final
@dataclass(frozen=True)
class Reverse(_Replaying, Schedule):
    """Rebuild each step's input from its output. Memory is constant in depth.

    It keeps the states at both ends of each segment and the input of each `Layer`, and
    evaluates each branch twice in all. A step whose inverse has drifted is recomputed,
    which costs time and no accuracy.

    Args:
        slots: How many states it may hold for that, the segment's input among them. By
            default 4 on Torch, which takes them only when it needs them, and 2 on JAX.
            More make a run that drifts faster.
        every: Also keep the state after every so many steps. With 1, nothing is inverted.
        on_drift: What to do when a replay differs from the forward: `"raise"` a
            `ReconstructionError`, make the gradients `"nan"`, or `"ignore"` it, which also
            turns repairs off. Only `"raise"` needs a host callback under `jit`.
        tolerance: The relative error that counts as drift. The default follows the
            precision that the steps compute in.
        offload: Where the kept states wait: `"host"`, or on Torch a folder.
        replay_context: Makes a context manager, inside which each replay runs on Torch.
            JAX replays a trace, which has seen the forward's contexts already.

    Examples:
        >>> Reverse(every=8, on_drift="nan").every
        8
    """

    _: KW_ONLY
    every: int | None = None
    slots: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every is not None:
            natural("Reverse", "every", self.every, least=1)
        if self.slots is not None:
            natural("Reverse", "slots", self.slots, least=1)
            if self.every is not None or self.on_drift == "ignore":
                raise ValueError(
                    "Reverse: `slots` keeps states where the guard finds drift, so it goes "
                    'with neither `every` nor `on_drift="ignore"`. Leave those out.'
                )

    def spans(self, steps: Sequence[Outline]) -> list[Span]:
        spans: list[Span] = []
        every = self.every or sum(map(operator.attrgetter("size"), steps))
        room = 0  # How many more steps the last span may undo.
        for i, step in enumerate(steps):
            # With every state kept, replaying from the input costs no more than undoing.
            inverts = step.kind is not Kind.OPAQUE and self.every != 1
            if inverts and step.size <= room:
                spans[-1], room = spans[-1]._replace(stop=i + 1), room - step.size
                continue
            room = every - step.size if inverts else 0
            if inverts and room >= 0:
                spans.append(Span("invert", i, i + 1, self.slots))
            elif step.passes is None:
                spans.append(Span("recompute", i, i + 1))
            elif inverts and every >= step.size // step.passes:
                slots = -(-step.size // every)
                spans.append(Span("invert", i, i + 1, slots))
                if self.on_drift == "ignore":  # Nothing would tell it when to use them.
                    spans[-1] = Span("recompute", i, i + 1, None, Passes(1, slots, 0))
            else:
                spans.append(Span("keep", i, i + 1, inner=self))
        return spans


@stored_as("revcore._strategies")
@final
@dataclass(frozen=True)
class Checkpoint(_Replaying, Schedule):
    """Keep a few states, and recompute from them. It inverts nothing.

    On JAX, a `Repeat` is cut between its passes only. The keyword options are those of
    `Reverse`.

    Args:
        slots: How many states may be kept at once, the input included. The backward
            then holds one step's activations at a time, and follows the binomial
            schedule, which takes the fewest evaluations. By default up to sqrt(n)
            steps are replayed at once, for one extra forward. A group is
            shorter where its activations would outweigh the states that it saves,
            except in a list of steps on JAX.

    Examples:
        >>> Checkpoint(20).slots
        20
    """

    slots: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.slots is not None:
            natural("Checkpoint", "slots", self.slots, least=1)

    def spans(self, steps: Sequence[Outline]) -> list[Span]:
        runs: list[
            tuple[int, int, int | None]
        ] = []  # Each loop, and what lies between.
        for i, count in enumerate(step.passes for step in steps):
            if count is None and runs and runs[-1][2] is None:
                runs[-1] = runs[-1][0], i + 1, None
            else:
                runs.append((i, i + 1, count))
        shares = self._shares([count or stop - start for start, stop, count in runs])
        spans = []
        for (start, stop, count), slots in zip(runs, shares, strict=True):
            # XLA puts off a kept span's backward to overlap it with the copies.
            last = stop == len(steps) and self.destination is None
            if count is not None:
                spans.append(
                    Span("recompute", start, stop, None, _passes(count, slots, last))
                )
            elif last:
                spans += _ending_kept(start, stop, slots)
            elif slots is None:
                spans += _in_groups(start, stop)
            else:
                spans.append(Span("recompute", start, stop, slots))
        return spans

    def _shares(self, lengths: list[int]) -> Sequence[int | None]:
        """The slots of each loop, and of each run of steps between loops."""
        if self.slots is None:
            return [None] * len(lengths)
        if self.slots < len(lengths):
            raise ValueError(
                f"Checkpoint({self.slots}): on JAX each Repeat, and each run of steps "
                f"beside one, needs a slot of its own. Pass {len(lengths)} or more."
            )
        spare = self.slots - len(lengths)
        ends = [spare * end // sum(lengths) for end in itertools.accumulate(lengths)]
        return [1 + end - start for start, end in itertools.pairwise([0, *ends])]


def _root(length: int) -> int:
    return math.isqrt(length - 1) + 1


def _in_groups(start: int, stop: int) -> list[Span]:
    size = _root(stop - start)
    return [Span("recompute", i, min(i + size, stop)) for i in range(start, stop, size)]


def _ending_kept(start: int, stop: int, slots: int | None) -> list[Span]:
    """The backward needs the last steps first, so they keep their activations."""
    if slots is None:
        *spans, last = _in_groups(start, stop)
        return [*spans, last._replace(mode="keep")]
    ends = itertools.accumulate(first_sweep(stop - start, slots), initial=start)
    pairs = enumerate(itertools.pairwise(ends))
    return [
        *(Span("recompute", *pair, slots - i) for i, pair in pairs),
        Span("keep", stop - 1, stop),
    ]


def _passes(length: int, slots: int | None, last: bool) -> Passes:
    if slots is not None:
        return Passes(1, slots, int(last))
    return in_groups_of(_root(length), length, last)


def in_groups_of(group: int, length: int, last: bool) -> Passes:
    """A slot for each group of a loop. If it comes `last`, its last group is kept."""
    tail = (length - 1) % group + 1 if last else length % group
    return Passes(group, max((length - tail) // group, 1), tail)


@stored_as("revcore._strategies")
@final
@dataclass(frozen=True)
class Budget(_Replaying):
    """The fastest plan whose activations fit in so many bytes.

    Each step keeps its activations, or is inverted, or is recomputed. `revcore.plan`
    shows the choice. The keyword options are those of `Reverse`.

    Args:
        size: Bytes, or text such as `"2GiB"`, `"500 MB"` or `"1.5G"`. `GiB` counts in
            1024s, and `GB` and `G` in 1000s.

    Examples:
        >>> Budget("1.5G").nbytes
        1500000000
    """

    size: int | float | str = field(compare=False)
    nbytes: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "nbytes", parse_size("Budget", self.size))

    def spans(self, profiles: tuple[Profile, ...]) -> Sequence[Span]:
        """The fastest plan for steps of these sizes, or an error."""
        if (spans := best_spans(profiles, self.nbytes)) is None:
            raise too_small(self.nbytes, least_budget(profiles))
        return spans

"""What each strategy keeps of a forward that decides as it goes.

Any kept state but the first, and any step's residuals, can be recomputed. So a `Keeping`
may drop them at any time. It sees only counts of steps and of bytes.
"""

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, final

from .._base.errors import warn
from .._base.sizes import format_size
from .._program.spans import Outline, Schedule, Span, Strategy
from . import online
from .binomial import first_sweep
from .planner import too_small
from .strategies import Checkpoint

_REPAIR_SLOTS = 8


class Sizes(NamedTuple):
    """The bytes of one step.

    Attributes:
        saved: Of the residuals that it has made, and `held` of those with its inputs.
        work: The most that its replay and its backward take at once.
        cost: Its operations.
        doubt: How much of `work` is an estimate that no budget is refused for.
    """

    state: int
    saved: int = 0
    held: int = 0
    work: int = 0
    cost: float = 0.0
    doubt: int = 0


class Chain(Protocol):
    """A backend's runner, as its `Keeping` sees it.

    Attributes:
        places: The steps whose inputs it keeps, in order. One that inverts has none.
        retained: The steps that still have the residuals of their forward.
        length: How many steps it is now expected to have, and `planned` was at its start.
        stays_whole: Whether its steps gain from being replayed one at a time.
        drifts: Whether it inverts in floating point, and so may have to repair that.
    """

    places: list[int]
    retained: deque[int]
    sizes: list[Sizes]
    length: int
    planned: int
    stays_whole: bool
    drifts: bool
    is_offloaded: bool

    def drop_state(self, index: int | None = None) -> bool:
        """Drop the input of that step, or else the one that will be missed least."""

    def drop_residuals(self) -> None:
        """Drop the residuals of the step that its backward can best do without."""

    def drop_result(self, index: int | None = None) -> bool:
        """Drop the result of a costly operation, which that step's replay would reuse."""


class Keeping:
    """Keeps each step's input, and no more.

    Attributes:
        measures: Whether it needs each step's `work`.
    """

    measures = False

    def add(self, run: Chain) -> None:
        """A runner has been made."""

    def wants(self, run: Chain, index: int) -> bool:
        """Whether to keep the input of that step, which is the next."""
        return True

    def retains(self, run: Chain, index: int) -> bool:
        """Whether that step may keep its residuals, for now."""
        return False

    def thin(self, run: Chain) -> None:
        """Drop what must go, now that `run` has grown."""

    def note(self, *arrays: object) -> None:
        """These have been allocated."""

    def note_shared(self, holders: Sequence[Any]) -> None:
        """These share one allocation, which lasts as long as any of them."""

    def make_room(self, need: Callable[[], int]) -> bool:
        """Drop what it takes for so many more bytes to fit, if they can."""
        return True

    def replays_at_once(self, run: Chain, start: int, index: int) -> bool:
        """Whether the steps from `start` to `index` may all hold their residuals."""
        return False

    def free_slots(self, run: Chain, start: int, index: int) -> int:
        """How many more states may be kept on the way from `start` to `index`."""
        return index

    def slots_from(self, run: Chain, position: int) -> int | None:
        """For `plan`, the `slots` of the span from the kept state at that position."""
        return None


def keeping_for(memory: Strategy, *, ends_kept: bool) -> Keeping:
    """That of a strategy other than a `Budget`.

    Args:
        ends_kept: Whether the last steps may keep their activations, which the backward
            needs first.
    """
    if not isinstance(memory, Checkpoint):
        return Keeping()
    return Slots(memory.slots) if memory.slots else Groups(ends_kept)


@final
class Latest(Keeping):
    """Also keeps the latest step's residuals, for a backward that follows at once."""

    def retains(self, run: Chain, index: int) -> bool:
        return index == len(run.sizes)


@final
class Slots(Keeping):
    """`Checkpoint(slots)`: Revolve's states, and the best ones beyond its plan."""

    def __init__(self, slots: int) -> None:
        self._slots = slots

    def wants(self, run: Chain, index: int) -> bool:
        return index >= run.planned or index in _revolve(run.planned, self._slots)

    def retains(self, run: Chain, index: int) -> bool:
        return index == run.length - 1

    def thin(self, run: Chain) -> None:
        while len(run.places) > self._slots and run.drop_state():
            pass

    def free_slots(self, run: Chain, start: int, index: int) -> int:
        return self._slots - len(run.places)

    def slots_from(self, run: Chain, position: int) -> int | None:
        return max(self._slots - position, 1)


@functools.lru_cache(maxsize=64)
def _revolve(length: int, slots: int) -> frozenset[int]:
    return frozenset(itertools.accumulate(first_sweep(length, slots)[:-1], initial=0))


@final
class Groups(Keeping):
    """`Checkpoint()`: a state for each group of steps, which is replayed at once."""

    def __init__(self, ends_kept: bool) -> None:
        self._ends_kept = ends_kept

    def _size(self, run: Chain, start: int) -> int:
        """Of the group from `start`, by the steps that are nearest to it."""
        near = run.sizes[start : start + 1] + run.sizes[-1:]
        if not near:
            return 1
        saved = max(one.saved for one in near)
        return online.group_size(run.length, near[-1].state, saved)

    def wants(self, run: Chain, index: int) -> bool:
        return index - run.places[-1] >= self._size(run, run.places[-1])

    def retains(self, run: Chain, index: int) -> bool:
        start = run.places[-1]
        is_last = run.length - start <= self._size(run, start)
        return self._ends_kept and is_last and index >= start

    def thin(self, run: Chain) -> None:
        if run.retained and len(run.sizes) == run.length:
            run.drop_state(run.retained[0])

    def replays_at_once(self, run: Chain, start: int, index: int) -> bool:
        return True


@final
class _Grouping:
    """The longest groups of a run that fit a budget when each is replayed at once.

    Attributes:
        spare: The steps that start no group, whose inputs such a plan does not need.
        holds: Whether the whole run is expected to fit in that way.
    """

    def __init__(self, room: int) -> None:
        self.spare = deque[int]()
        self.holds = True
        self._room = room
        self._in_group = self._total = self._count = 0

    def follow(self, run: Chain) -> None:
        """Take in the steps that are new."""
        for index in range(self._count, len(run.sizes)):
            own = run.sizes[index]
            state = 0 if run.is_offloaded else own.state
            if index and self._in_group + own.state + own.work <= self._room:
                self.spare.append(index)
            else:
                self._room -= state
                self._in_group = 0
            self._in_group += own.held
            self._total += own.held
            self._count += 1
            fits = online.steps_in_groups(
                self._room - own.work, state, self._total // self._count, self._in_group
            )
            self.holds = self._room >= own.work and fits >= run.length - self._count


class ByteBudget(Keeping):
    """`Budget`: everything, until the next piece of work needs the room.

    What costs least to give up goes first. A state inside a group that will be replayed at
    once costs nothing, and residuals cost one replay. A costly operation's result frees
    fewer bytes for the work that it adds, and any other state costs many replays.

    Attributes:
        alive: The bytes of all that it has been told of, which a backend keeps true.
        reserved: Those of gradients that will wait in the graph.
        earlier: What was alive when this forward began, for another's backward.
        least: Unless it is `None`, a forward that does not fit runs on, and needs this.
    """

    measures = True

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.alive = self.reserved = self.earlier = 0
        self.least: int | None = None
        self._runs = weakref.WeakKeyDictionary[Chain, _Grouping]()

    def add(self, run: Chain) -> None:
        droppable = sum(one.sizes[i].held for one in self._runs for i in one.retained)
        self._runs[run] = _Grouping(min(self.room + droppable, self.nbytes))

    def runs(self) -> list[Chain]:
        return list(self._runs)

    @property
    def room(self) -> int:
        return self.nbytes - self.alive - self.reserved

    def retains(self, run: Chain, index: int) -> bool:
        return True

    def make_room(self, need: Callable[[], int]) -> bool:
        while need() > self.room:
            if not (
                self._drop_spare()
                or self._drop_residuals()
                or any(run.drop_result() for run in self._runs)
                or self._drop_state()
            ):
                return False
        return True

    def _drop_spare(self) -> bool:
        for run, grouping in self._runs.items():
            is_free = grouping.holds and not (run.stays_whole or run.is_offloaded)
            while is_free and grouping.spare:
                if run.drop_state(grouping.spare.popleft()):
                    return True
        return False

    def _drop_residuals(self) -> bool:
        for run in self._runs:
            if run.retained:
                run.drop_residuals()
                return True
        return False

    def _drop_state(self) -> bool:
        keeping = [run for run in self._runs if run.sizes and not run.is_offloaded]
        keeping.sort(key=lambda run: -len(run.places) * run.sizes[-1].state)
        return any(run.drop_state() for run in keeping)

    def require(self, need: Callable[[], int], what: object, doubt: int = 0) -> None:
        """`make_room`, or say that no plan fits.

        Args:
            doubt: How much of the `need` is a mere estimate. Some of what is alive may be
                freed before the rest is needed, so only each by itself is then a proof.
        """
        if self.make_room(need):
            return
        least = self.nbytes - self.room + need()
        if least - self.earlier <= self.nbytes:
            warn(
                "Earlier forwards still wait for their backward, and leave this one too "
                f"little of its Budget of {format_size(self.nbytes)}, which it exceeds."
            )
        elif doubt and max(self.alive - self.earlier, need() - doubt) <= self.nbytes:
            warn(
                f"A budget of {format_size(self.nbytes)} may be too small for {what}, so "
                "revcore keeps as little as it can. `rc.plan` measures the peak."
            )
        elif self.least is None:
            raise self._too_small(least, what)
        else:
            self.least = max(self.least, least - self.earlier)

    def require_alone(self, nbytes: int, what: str) -> None:
        """The backward will end by allocating so much, when all else has been freed."""
        if self.reserved + nbytes > self.nbytes:
            raise self._too_small(self.reserved + nbytes, what)

    def conclude(self) -> None:
        """End a forward that has run on to find the `least` that it needs."""
        least, self.least = self.least, None
        if least:
            raise too_small(self.nbytes, least)

    def _too_small(self, least: int, what: object) -> ValueError:
        return ValueError(
            f"A budget of {format_size(self.nbytes)} is too small for {what}. The least "
            f"possible up to there is {least} bytes ({format_size(least)}). Raise it, or "
            "use a smaller batch."
        )

    def thin(self, run: Chain) -> None:
        self._runs[run].follow(run)
        need = functools.partial(self.backward_need, run)
        self.require(need, "these layers", run.sizes[-1].doubt)
        if run.drifts and len(run.retained) < len(run.sizes):
            repairs = _REPAIR_SLOTS * run.sizes[-1].state
            while run.retained and self.backward_need(run) + repairs > self.room:
                run.drop_residuals()

    def backward_need(self, run: Chain) -> int:
        """What the backward of the run's last step will take."""
        sizes = run.sizes[-1]
        is_retained = bool(run.retained) and run.retained[-1] == len(run.sizes) - 1
        return sizes.work - sizes.saved * is_retained

    def replays_at_once(self, run: Chain, start: int, index: int) -> bool:
        held = 0
        for own in run.sizes[start : index + 1]:
            if held + own.state + own.work > self.room:
                return False
            held += own.held
        return True

    def free_slots(self, run: Chain, start: int, index: int) -> int:
        own = run.sizes[start : index + 1]
        spare = self.room - max(sizes.work for sizes in own)
        return spare // max(1, *(sizes.state for sizes in own))

    def slots_from(self, run: Chain, position: int) -> int | None:
        return None if self._runs[run].holds else len(run.places) - position


def runs_of(memory: Strategy, steps: Sequence[Outline]) -> list[Span]:
    """The steps that are inverted, and those between, of which a `Keeping` takes charge."""
    if isinstance(memory, Checkpoint):
        spans = [Span("recompute", 0, len(steps))] if steps else []
    elif isinstance(memory, Schedule):
        spans = memory.spans(steps)
    else:
        spans, start = [], 0
        for invertible, group in itertools.groupby(step.invertible for step in steps):
            stop = start + len(list(group))
            # Each span keeps a state that nothing can drop, so there must be few.
            inverts = invertible and 4 * (stop - start) >= len(steps)
            spans.append(Span("invert" if inverts else "recompute", start, stop))
            start = stop
    joined: list[Span] = []
    for span in spans:
        if joined and span.mode == joined[-1].mode == "recompute":
            span = span._replace(start=joined.pop().start)
        joined.append(span)
    return joined

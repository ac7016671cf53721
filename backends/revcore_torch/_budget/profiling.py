"""The first forward of a shape under a `Budget`: it measures itself, and then plans.

A trial run would repeat the branches' Python side effects, so there is none. The real
forward keeps its activations for as long as they fit. If they all do, that is the plan.
If not, it drops them, and its backward starts with one more forward that carries out
the plan. Later forwards of that shape follow the plan from the start.
"""

import contextlib
from collections.abc import Callable
from typing import Any, final

from torch import Tensor

from revcore._base.state import Streams
from revcore._base.types import Tree
from revcore._numerics.grid import is_exact, read
from revcore._program.steps import BoundLayer, BoundStep, Update
from revcore._strategies.costs import Profile, undo_cost
from revcore._strategies.strategies import Budget

from .._replay.checkpoint import SavedState, detached
from .._replay.frame import Diverged, Frame, Residual
from .._replay.guard import PendingChecks, checked_later
from .._replay.modes import new_runner
from .._replay.options import CallOptions
from .._replay.sample import sample
from .._replay.span import SpanRunner
from .meter import Meter, storages


@final
class Profiler(SpanRunner):
    """Runs steps under a meter.

    Args:
        options: For the spans of the plan.
        budget: What the plan must fit.
        learn: Called with the profiles once they are known.
    """

    def __init__(
        self,
        options: CallOptions,
        budget: Budget,
        learn: Callable[[tuple[Profile, ...]], None],
    ) -> None:
        super().__init__(options)
        self._budget, self._learn = budget, learn
        self._starts: dict[int, SavedState] = {}
        self._sizes: list[Profile] = []
        self._held = self._besides = self._cotangent = 0
        self._retaining = True

    @property
    def is_over(self) -> bool:
        """Whether it has handed its frames to the planned spans."""
        return bool(self._sizes) and not self._frames

    def start(self, state: Streams, besides: int = 0) -> None:
        """Keep `state` for the next step, whose other arguments take `besides` bytes."""
        self._besides = besides
        self._starts[len(self._frames)] = self.options.keep(state)
        self._held += self._kept_size(state)

    def profiles(self) -> tuple[Profile, ...]:
        """One for each step so far. Each one's backward holds a cotangent too."""
        return tuple(p._replace(work=p.work + self._cotangent) for p in self._sizes)

    def review(self) -> None:
        """Raise if the steps so far cannot fit, and otherwise pass on their profiles."""
        self._learn(profiles := self.profiles())
        self._spans = self._budget.spans(profiles)

    def conclude(self) -> None:
        """End the forward. If all residuals were kept and fit, leave them to the graph."""
        self.review()
        if self._retaining and all(span.mode == "keep" for span in self._spans):
            for frame in self._frames:
                frame.belong_to(None)
            self._frames = []
        else:
            self._drop()

    def fetch(self, residual: Residual) -> Tensor | None:
        self.nan_factor(residual.index)
        return None

    def nan_factor(self, index: int) -> Tensor | None:
        with self._lock:
            if self._frames:
                self.conclude()
            if self._frames:
                checked_later(self._fill, index)
        return None

    def _record(
        self, frame: Frame, step: BoundStep, state: Streams, *args: Any
    ) -> tuple[Update, Tree, Tree, list[Tensor]]:
        given = {id(s): s.nbytes() for s in storages([read(x) for x in state])}
        # A layer works on a copy, and an accumulator has its planes beside its view.
        copied = isinstance(step, BoundLayer) or is_exact(state)
        present = state_bytes(state, views=True) + copied * state_bytes(state)

        def watch(alive: int, size: int) -> None:
            if self._held + present + alive + 2 * size > self._budget.nbytes:
                self._drop()

        with Meter(watch) as meter:
            result = frame.record(step, state, self, self._sketch, retain=True)
        saved = {
            id(s): s.nbytes()
            for s in storages([residual.tensor for residual in frame.residuals()])
        }
        made = sum(size for key, size in saved.items() if key in meter.sizes)
        weight = max(
            (
                n
                for key, n in saved.items()
                if key not in meter.sizes and key not in given
            ),
            default=0,
        )
        # An operation's backward holds its cotangent, its result and one intermediate.
        backward = made + 3 * max([meter.largest, *given.values()]) + weight
        after, besides, self._besides = result[0].state, self._besides, 0
        self._cotangent = max(
            self._cotangent,
            state_bytes(state, views=True),
            state_bytes(after, views=True),
        )
        cost = meter.cost + 1.0
        sizes = Profile(
            state=self._kept_size(state, views=bool(frame.step.enters)) + besides,
            end=self._kept_size(after),
            saved=made
            + besides
            + sum(size for key, size in saved.items() if key in given),
            work=present + besides + max(meter.peak, backward),
            cost=cost,
            undo=undo_cost(frame.step.kind, cost),
            follows=len(self._frames) not in self._starts,
            drifts=not is_exact(state),
        )
        self._sizes.append(sizes)
        self._held += sizes.saved
        if not self._retaining:
            frame.empty()
        return result

    def _drop(self) -> None:
        if self._retaining:
            self._retaining = False
            for frame in self._frames:
                frame.empty()

    def _kept_size(self, state: Streams, *, views: bool = False) -> int:
        offloaded = self.options.frees(read(state[0]).device)
        return 0 if offloaded else state_bytes(state, views=views)

    def _fill(self, pending: PendingChecks, index: int) -> None:
        """Replay every step, and hand it to the span that the plan has for it."""
        position, unfinished = 0, contextlib.ExitStack()
        state: Any = None
        try:
            for span in self._spans:
                runner = None
                for frame in self._frames[span.start : span.stop]:
                    if position in self._starts:
                        state = self._starts.pop(position).load()
                    if runner is None and span.mode != "keep":
                        runner = new_runner(self.options, span, state)
                        # Another thread's backward can reach it from its first step on.
                        unfinished.enter_context(runner._lock)
                    before = frame.entered(state)
                    update, value, saved = self._replay(pending, frame, before)
                    state = detached(update.state)
                    if runner is None:
                        frame.belong_to(None)
                    else:
                        if position == span.start:
                            runner.begin(before)
                        frame.empty()
                        samples = sample(frame.pattern.picks, saved)
                        update = update._replace(state=state, sketches=())
                        runner.adopt(frame, before, value, update, samples)
                        if position + 1 == span.stop:
                            runner.finish(state)
                    position, state = position + 1, frame.left(state)
                    del before, update, value, saved
        except Diverged as diverged:
            pending.verify()
            raise diverged.error from None
        finally:
            # After an error, what is left cannot be rebuilt.
            for frame in self._frames[position:]:
                frame.belong_to(None)
            self._frames = []
            unfinished.close()
        if self._nan_factor is not None:
            self._nan_factors.append(self._nan_factor)


def state_bytes(state: Streams, *, views: bool = False) -> int:
    """What keeping `state` takes, or with `views` what a cotangent of it does."""
    tensors = [
        x
        for stream in state
        for x in ([read(stream)] if views else getattr(stream, "planes", [stream]))
    ]
    return sum(x.numel() * x.element_size() for x in tensors)

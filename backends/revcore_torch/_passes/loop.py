"""Running a loop in groups of passes.

The first pass runs alone, and so do the next few if gradients are still spreading through
the carry. That shows how much a pass saves, and so how long a group should be, and whether
a group's graph can be folded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast, final

import torch
from torch import Tensor

from revcore._base.errors import Label, warn
from revcore._base.state import Streams
from revcore._program.program import Outcome, Program
from revcore._steps.loop import Passing
from revcore._steps.steps import Repeat
from revcore._strategies import online
from revcore._strategies.keeping import Groups, Keeping

from .. import _arrays, _private
from .._context.watch import Watch
from .._replay.options import CallOptions
from .._replay.run import Run
from .fold import Ancestry, Tracing
from .group import Body, BoundGroup, Group, Way, run_passes

_MOST_ALONE = 3
_PLAIN_GROUP = 256  # Passes whose slices and outputs may be separate tensors at once.


def run_loop(
    program: Program, state: Streams, options: CallOptions, keeping: Keeping | None
) -> Outcome:
    """With no `keeping`, this is the plain loop."""
    return _Loop(program, options, keeping).run(state)


@final
class _Loop:
    def __init__(
        self, program: Program, options: CallOptions, keeping: Keeping | None
    ) -> None:
        repeat = cast(Repeat, program.steps)
        self._code = cast(Passing, repeat.body)
        self._body = Body(self._code.passes, program.loop.stops, Ancestry())
        self._label = Label((0, 0), self._code.name)
        self._xs = [x for x in _arrays.flatten(repeat.xs)[0] if x is not None]
        self._length = cast(int, repeat.length)
        self._reverse = program.loop.reverse
        self._options = options
        self._is_plain = keeping is None
        self._in_groups = isinstance(keeping, Groups)
        self._keeping = Keeping() if keeping is None or self._in_groups else keeping
        self._run = None if keeping is None else self._new_run()
        self._done = 0
        self._way = Way.EMPTIED
        self._stale: set[int] = set()  # Streams of which a kept state lacks the values.
        self._state = self._saved = 0
        self._has_transforms = False
        self._is_learning = True

    def _new_run(self) -> Run:
        return Run(self._options, self._keeping)

    def run(self, state: Streams) -> Outcome:
        state = state.map(torch.clone)
        ys = []
        for count, xs in self._groups():
            if self._body.stops and not state[-1]:
                break
            step = self._plain_step if self._run is None else self._step
            state, own = step(state, xs, count)
            ys.append(own)
        if self._run is not None and self._done:
            self._run.finish(state)
        outcome = Outcome(state.map(torch.clone), has_log_det=False)
        stacked = [x[0] if len(x) == 1 else torch.cat(x) for x in zip(*ys, strict=True)]
        del ys
        outcome.add_aux(
            self._label, [y.flip(0) for y in stacked] if self._reverse else stacked
        )
        return outcome

    def _groups(self) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """The number of passes in each, and its `xs` in their order."""
        rest: Sequence[Tensor] = self._xs
        while self._done < self._length and self._is_learning:
            first, rest = self._split(rest, [1, self._length - self._done - 1])
            yield 1, first
        if not self._xs:
            while self._done < self._length:
                yield self._size(self._done), ()
            return
        sizes = []
        done = self._done
        while done < self._length:
            sizes.append(self._size(done))
            done += sizes[-1]
        # One node for all slices: narrowing would make a full-size gradient for each.
        for size, xs in zip(sizes, self._split(rest, sizes), strict=True):
            yield size, self._in_order(xs)

    def _split(self, xs: Sequence[Tensor], sizes: list[int]) -> list[Sequence[Tensor]]:
        if not (xs and sizes):
            return [()] * len(sizes)
        order = -1 if self._reverse else 1
        return list(zip(*(x.split(sizes[::order])[::order] for x in xs), strict=True))

    def _in_order(self, xs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [x.flip(0) if len(x) > 1 else x for x in xs] if self._reverse else xs

    def _size(self, done: int) -> int:
        """The size of the group that follows so many passes."""
        remaining = self._length - done
        if self._is_plain:
            return min(_PLAIN_GROUP, remaining)
        if not self._in_groups:
            return 1
        if self._body.stops:
            return min(online.open_group(done, self._state, self._saved), remaining)
        return online.next_group(self._length, remaining, self._state, self._saved)

    def _plain_step(
        self, state: Streams, xs: Sequence[Tensor], count: int
    ) -> tuple[Streams, Sequence[Tensor]]:
        given = state.map(torch.clone)
        versions = _private.versions(given)
        last, ys, made = run_passes(self._body, given, xs, count)
        if self._is_learning:
            self._is_learning = False
            now = _private.versions(given)
            writes = [i for i, x in enumerate(given) if now[i] != versions[i]]
            self._body = self._body._replace(writes=writes * torch.is_grad_enabled())
        self._done += made
        return Streams.of(last, state.structure), ys

    def _step(
        self, state: Streams, xs: Sequence[Tensor], count: int
    ) -> tuple[Streams, Sequence[Tensor]]:
        run = cast(Run, self._run)
        options = self._options
        remaining = 0 if self._body.stops else self._length - self._done - count
        is_last = self._done + count == self._length
        may_keep = self._in_groups and options.may_retain
        way = Way.KEPT if is_last and may_keep and self._done else self._way
        group = Group(
            self._label_for(count), self._body, xs, count, way, may_keep, self._stale
        )
        is_traced = way is Way.FOLDED or self._is_learning
        run.counts = self._is_learning
        run.watching = Tracing if is_traced else Watch
        run.may_retain = options.may_retain and way is not Way.FOLDED
        options.tracker.journal.keeps_all = not self._done
        index = len(run.sizes)
        is_kept = run.arrive(remaining)
        update, _, ys = run.apply(
            BoundGroup(group.label, _arrays, group, self._code), state
        )
        options.settings.forget_casts()
        if group.refusal is not None:
            return self._again_without_hooks(group, state, xs, count)
        options.tracker.journal.forget_unread()
        is_unique = any(i not in group.unread for i in self._stale)
        if is_kept or is_unique:
            run.keep(index, state, for_good=is_unique)
        if group.way is Way.KEPT and is_last:
            run.drop_state(index)
        self._stale = set(group.unread)
        self._keeping.thin(run)
        if self._is_learning:
            flags = [[x.requires_grad for x in own] for own in (state, update.state)]
            self._is_learning = flags[0] != flags[1] and self._done < _MOST_ALONE
            self._learn(group, state, run.sizes[-1].held)
        elif way is Way.FOLDED and group.way is Way.KEPT and not group.could_fold:
            self._give_up_folding(update.state)
        self._done += group.count
        return update.state, ys

    def _label_for(self, count: int) -> Label:
        first, last = self._done, self._done + count - 1
        if self._reverse:
            first, last = self._length - 1 - last, self._length - 1 - first
        return replace(
            self._label, passes=(first,), through=last if count > 1 else None
        )

    def _learn(self, first: Group, state: Streams, saved: int) -> None:
        skipped = *first.constant, *first.unread
        own = [x for i, x in enumerate(state) if i not in skipped]
        self._state = sum(x.numel() * x.element_size() for x in own)
        self._saved = self._state if self._has_transforms else saved
        writes = [i for i in first.written if i not in first.unread]
        self._body = self._body._replace(writes=writes)
        closure, first.closure = first.closure, None
        if self._has_transforms:
            if first.way is Way.KEPT:
                self._give_up_folding(state)
        elif (
            self._in_groups
            and closure
            and not (self._is_learning or closure.has_leaked())
        ):
            size = self._size(self._length // 2 if self._body.stops else 1)
            if online.folding_pays(size, saved, first.gradients):
                self._way = Way.FOLDED

    def _again_without_hooks(
        self, group: Group, state: Streams, xs: Sequence[Tensor], count: int
    ) -> tuple[Streams, Sequence[Tensor]]:
        """`torch.func` refuses saved-tensor hooks, and a folded group has none."""
        if self._done or group.closure is None or group.closure.has_leaked():
            raise RuntimeError(
                f"{group.label} uses `torch.func`, which refuses revcore's saved-tensor "
                "hooks. A loop can do without those if its first pass uses `torch.func` "
                "before it stores any tensor. Reorder it, or use `torch.autograd.grad` "
                "with `create_graph=True`."
            ) from group.refusal
        cast(Run, self._run).take_back()
        self._run = self._new_run()
        self._way = Way.FOLDED
        self._has_transforms = True
        return self._step(state, xs, count)

    def _give_up_folding(self, state: Streams) -> None:
        if self._body.stops and not state[-1]:
            return
        self._way = Way.KEPT if self._has_transforms else Way.EMPTIED
        if self._has_transforms:
            warn(
                f"{self._code.name}: the body uses `torch.func`, and also a custom "
                "autograd function or a tensor that outlives it, so the loop keeps its "
                "activations. Use `torch.autograd.grad(..., create_graph=True)` instead."
            )

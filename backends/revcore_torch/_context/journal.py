"""The older tensors that the steps of one call write, such as a running average.

A replay writes to a copy. That has the values which the step found, if any step reads the
tensor. Nothing is kept of one that is only written, so a sum over time costs no memory.
"""

import bisect
import operator
import weakref
from collections.abc import Container, Iterable
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from revcore._base.callables import substitute

from .. import _private
from .undo import Undo, can_shield, shield, stand_for

_SMALL = 2**16  # Elements. A copy of so few is cheap enough for each replay.


class Write(NamedTuple):
    """What one operation replaced.

    Attributes:
        view: The shape, strides and offset in the tensor of what was written, if not all.
    """

    step: int
    old: Tensor
    view: tuple[Any, Any, int] | None = None
    index: Any = ...

    def apply(self, x: Tensor) -> "Write":
        """Put the old values in `x`, and give the write that takes that back."""
        assert self.view is not None
        part = x.as_strided(*self.view)
        replaced = self._replace(old=part[self.index].clone())
        part[self.index] = self.old
        return replaced


_step_of = operator.attrgetter("step")


@final
class History:
    """The writes to one tensor.

    Attributes:
        steps: The steps that have written it.
        tracked: The first of them at whose start it had a graph.
    """

    def __init__(self, tensor: weakref.ref[Tensor]) -> None:
        self.tensor = tensor
        self.steps: set[int] = set()
        self.writes: list[Write] = []
        self.tracked: int | None = None
        self._copied = 0  # Elements, in the latest step.
        self._undone: dict[int, Write] = {}
        self._past: tuple[int, Tensor] | None = None

    def note(
        self,
        step: int,
        x: Tensor,
        view: Tensor,
        index: Any,
        is_lost: bool,
        is_skipped: bool,
    ) -> None:
        """`view[index]` of `x` is about to be written.

        Args:
            is_lost: Whether its memory is to be replaced, and so needs no copy.
            is_skipped: Whether to do without its old values.
        """
        if step not in self.steps and self.tracked is None and x.requires_grad:
            self.tracked = step
        self.steps.add(step)
        last = self.writes[-1] if self.writes else None
        if is_skipped or (last and last[::2] == (step, None)):
            return
        if last is None or last.step != step:
            self._copied = 0
        is_part = (
            index is not ... or view.numel() < x.numel()
        ) and 2 * self._copied < x.numel()
        if is_lost:
            write = Write(step, x.data)
        elif is_part and x.is_contiguous() and view.dtype == x.dtype:
            offset = int(view.storage_offset() - x.storage_offset())
            write = Write(
                step,
                view.detach()[index].clone(),
                (view.shape, view.stride(), offset),
                substitute(index, Tensor, Tensor.clone),
            )
        else:
            write = Write(step, x.detach().clone())
        self._copied += write.old.numel()
        self.writes.append(write)

    def before(self, step: int, x: Tensor) -> Tensor:
        """A copy of `x` as that step found it."""
        writes = self.writes
        start = stop = bisect.bisect_left(writes, step, key=_step_of)
        known, past = self._past or (-1, x)
        if 0 <= known < start and all(
            map(self._undone.__contains__, range(known, start))
        ):
            for i in range(known, start):
                self._undone.pop(i).apply(past)
            known = start
            self._past = (start, past)
        while stop not in (known, len(writes)) and writes[stop].view is not None:
            stop += 1
        if stop != known:
            past = writes[stop].old if stop < len(writes) else x.detach()
            past = past if start == stop else past.clone()
        if start < stop:
            for i in reversed(range(start, stop)):
                self._undone[i] = writes[i].apply(past)
            self._past = start, past  # The next replay is usually of a neighbour.
        return past.clone()


@final
class Journal:
    """See the module's docstring.

    Attributes:
        step: The number of the running step.
        keeps_all: Whether to keep old values that nothing has read, for `put_back`.
    """

    keeps_all = False

    def __init__(self) -> None:
        self.step = 0
        self.histories: dict[int, History] = {}
        self._first_read: dict[int, int] = {}

    def history_of(self, x: Tensor) -> History:
        key = id(x)
        journal = weakref.ref(self)

        def forget(_: object) -> None:
            if (own := journal()) is not None:
                own.histories.pop(key, None)

        if key not in self.histories:
            self.histories[key] = History(weakref.ref(x, forget))
        return self.histories[key]

    def end_step(self, read: set[int], written: Iterable[Tensor]) -> None:
        """`read` has the ids of what the step has read."""
        first_read = self._first_read
        first_read.update(dict.fromkeys(read.difference(first_read), self.step))
        for x in written:
            writes = self.histories[id(x)].writes
            if not ((self.keeps_all or id(x) in first_read) and can_shield(x)):
                writes.clear()
            elif writes and _changed_nothing(writes[-1], self.step, x):
                writes.pop()
        self.step += 1

    def forget_unread(self) -> None:
        """Stop keeping all."""
        for key, history in self.histories.items() if self.keeps_all else ():
            if key not in self._first_read:
                history.writes.clear()
        self.keeps_all = False

    def put_back(self, step: int, only: Container[int] | None = None) -> None:
        """Undo for good the writes from `step` on: to all, or `only` to these ids."""
        for key, history in list(self.histories.items()):
            if only is not None and key not in only:
                continue
            x = history.tensor()
            writes = history.writes
            if x is not None and writes and writes[-1].step >= step and can_shield(x):
                past = history.before(step, x)
                if past.shape == x.shape:
                    x.data.copy_(past)
                else:
                    x.data = past

    def held(self, step: int) -> list[Tensor]:
        """What it keeps of the step that has just ended."""
        lasts = (x.writes[-1] for x in list(self.histories.values()) if x.writes)
        return [write.old for write in lasts if write.step == step]

    def explains(self, x: Tensor, step: int) -> bool:
        """Whether a replay of `step` is right although `x` has been written since."""
        is_weight = x.requires_grad and x.is_leaf
        history = self.histories.get(id(x))
        return history is not None and (step in history.steps or not is_weight)

    def restore(self, undo: Undo, step: int) -> None:
        """Give the tensors that `step` has used their values of then, until `undo` ends."""
        for key, history in list(self.histories.items()):
            writes = history.writes
            x = history.tensor()
            is_read = self._first_read.get(key, step + 1) <= step
            is_outdated = is_read and bool(writes) and writes[-1].step >= step
            if x is None or not (is_outdated or step in history.steps):
                continue
            if not can_shield(x):
                continue
            if is_outdated:
                past = history.before(step, x)
            elif is_read or x.numel() <= _SMALL or (x.requires_grad and x.is_leaf):
                past = x.detach().clone()
            else:
                past = torch.empty_like(x)
            if x.is_leaf or x.retains_grad:
                shield(undo, x, past)
                continue
            if history.tracked is not None and history.tracked <= step:
                past = past.requires_grad_().clone()
            _private.set_version(past, _private.version(x))
            stand_for(undo, x, past)


def _changed_nothing(write: Write, step: int, x: Tensor) -> bool:
    """Whether a write left `x` as it was. Only on the CPU is it free to look."""
    old = write.old
    if write[::2] != (step, None) or (old.shape, old.dtype) != (x.shape, x.dtype):
        return False
    if old.is_cpu and x.is_cpu:
        return torch.equal(old, x)
    return _private.share_storage(old, x) and old.storage_offset() == x.storage_offset()

"""Some passes of a loop, as one step from a carry to a carry."""

import contextlib
import enum
import itertools
import operator
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from revcore._base.errors import Label
from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._numerics.guard import diverged, overwritten
from revcore._program.spans import Kind
from revcore._program.steps import BoundStep, Update

from .. import _private
from .._context.watch import Watch
from .._replay.snapshot import snapshot
from .fold import (
    Ancestry,
    Closure,
    Cutting,
    Graph,
    Tracing,
    edges_of,
    ends_of,
    fold,
    is_observed,
    needs_cut,
)

_form = operator.attrgetter("shape", "dtype", "is_leaf")


class Way(enum.Enum):
    """What becomes of a group's graph."""

    EMPTIED = enum.auto()  # It stays, without its residuals.
    FOLDED = enum.auto()
    KEPT = enum.auto()


class Body(NamedTuple):
    """A loop's code.

    Attributes:
        passes: The method of a `revcore._steps.loop.Passing`.
        stops: Whether the loop ends when the carry's last stream is false.
        ancestry: The ancestry of the tensors that it closes over.
        writes: The streams that it writes in place, and so gets a copy of in each pass.
    """

    passes: Function
    stops: bool
    ancestry: Ancestry
    writes: Sequence[int] = ()


def run_passes(
    body: Body,
    state: Sequence[Tensor],
    xs: Sequence[Tensor],
    most: int,
    mode: Any = None,
) -> tuple[Sequence[Tensor], list[Tensor], int]:
    """The last carry, the stacked `y`s, and how many passes were made.

    Args:
        xs: A slice for each pass, in their order.
        mode: The function mode under which the user's code runs.
    """

    def watched(fn: Function, *args: Any) -> Any:
        if type(mode) is Cutting and mode.is_done:
            return fn(*args)
        depth = _private.count_function_modes()
        _private.push_function_mode(mode)
        try:
            return fn(*args)
        finally:
            while _private.count_function_modes() > depth:
                _private.pop_function_mode()

    passes, stops, _, writes = body
    advance = passes(operator.call if mode is None else watched)
    columns = [x.unbind() if most > 1 else (x.squeeze(0),) for x in xs]
    if closure := getattr(mode, "closure", None):
        closure.known.update(map(id, itertools.chain(*columns)))
    ys: list[Sequence[Tensor]] = []
    for x in zip(*columns, strict=True) if xs else itertools.repeat((), most):
        if writes and ys:
            state = [s.clone() if i in writes else s for i, s in enumerate(state)]
            _adopt(mode, [state[i] for i in writes])
        state, y = advance(x, state)
        ys.append(y)
        if stops and not state[-1]:
            break
    return state, list(map(torch.stack, zip(*ys, strict=True))), len(ys)


def _adopt(mode: Any, tensors: Sequence[Tensor]) -> None:
    """Tell `mode` that these are the step's own."""
    if isinstance(mode, Watch) and mode.journal is not None:
        mode.own(tensors)
    if closure := getattr(mode, "closure", None):
        closure.own(tensors)


@final
class Group:
    """The passes. Its first call is the forward, which sets the attributes.

    Args:
        may_keep: Whether it keeps its graph if it turns out to be the loop's last.
        stale: The streams that were `unread` in the group before.

    Attributes:
        way: What is to become of its graph; and after the forward, what did.
        count: How many passes it may make; and after the forward, how many it did.
        constant: The streams that it has passed through.
        written: The streams that it has written in place, and `unread` those only
            written into. No replay needs their old values.
        could_fold: Whether its graph could have been folded, and `gradients` the bytes
            of the closed-over tensors' gradients.
        refusal: The error with which `torch.func` has refused its hooks, if it has.
    """

    could_fold = False
    gradients = 0
    refusal: RuntimeError | None = None

    def __init__(
        self,
        label: Label,
        body: Body,
        xs: Sequence[Tensor],
        count: int,
        way: Way,
        may_keep: bool,
        stale: Collection[int],
    ) -> None:
        self.label = label
        self.body = body
        self.count = count
        self.way = way
        self._xs = xs
        self._may_keep = may_keep
        self._stale = stale
        self._twins: list[int] | None = None
        self.constant: list[int] = []
        self.written: list[int] = []
        self.unread: list[int] = []
        self.closure: Closure | None = None

    def __call__(self, state: Streams) -> Update:
        is_first = self._twins is None
        if self._twins is None:
            places = {id(x): i for i, x in reversed(list(enumerate(state)))}
            self._twins = [places[id(x)] for x in state]
        modes = _private.function_modes()
        is_ours = is_first or (modes and getattr(modes[-1], "journal", 0) is None)
        mode: Any = _private.pop_function_mode() if is_ours else None
        is_hooked = self.way is Way.EMPTIED
        try:
            with (
                contextlib.nullcontext()
                if is_hooked
                else _private.no_saved_tensor_hooks()
            ):
                run = self._forward if is_first else self._replay
                outputs, folding = run(state, mode)
        finally:
            _private.set_function_modes(modes)
        if folding is not None:
            with _private.without_overrides():
                outputs = list(fold(outputs, *folding))
        count = len(state)
        new = [state[i] if i in self.constant else outputs[i] for i in range(count)]
        return Update(Streams.of(new, state.structure), aux=tuple(outputs[count:]))

    def _copies(self, state: Sequence[Tensor], mode: Any) -> list[Tensor]:
        """What the body may write. They share the memory of `state` until it does."""
        assert self._twins is not None
        copies = {i: snapshot(state[i], "for a call") for i in set(self._twins)}
        _adopt(mode, list(copies.values()))
        return [copies[i] for i in self._twins]

    def _leaving(self, given: list[Tensor], last: Sequence[Tensor]) -> Iterator[Tensor]:
        """New objects, so that whoever still holds the old ones can be found."""
        places = {id(x): i for i, x in enumerate(given)}
        aliases: dict[int, Tensor] = {}
        for i, x in enumerate(last):
            if id(x) not in aliases:
                # One that has moved gets its own memory, which is freed with its state.
                has_moved = places.get(id(x), i) != i
                is_dense = x.layout == torch.strided and not x.is_nested
                aliases[id(x)] = x[...] if is_dense and not has_moved else x.clone()
            yield x.detach() if i in self.constant else aliases[id(x)]

    def _forward(self, state: Streams, watch: Watch) -> tuple[list[Tensor], Any]:
        start = _private.next_node_number()
        given = self._copies(state, watch)
        stops = {edge.node for edge in edges_of([*given, *self._xs]) if edge}
        self._versions = _private.versions(self._xs)
        versions = _private.versions(given)
        most = self.count
        try:
            last, ys, self.count = run_passes(self.body, given, self._xs, most, watch)
        except RuntimeError as error:
            if self.way is not Way.EMPTIED or "saved tensor hooks" not in str(error):
                raise
            self.refusal = error.with_traceback(None)
            is_clean = not any(x.grad_fn for x in watch.written.values())
            self.closure = getattr(watch, "closure", None) if is_clean else None
            return list(state), None
        self._sort(state, given, versions, last, [y.shape[1:] for y in ys], watch)
        has_stopped = self.body.stops and not last[-1]
        outputs = [*self._leaving(given, last), *ys]
        del given, last
        if self.way is Way.KEPT or (
            self.way is Way.FOLDED and has_stopped and self._may_keep
        ):
            self.way = Way.KEPT
            return outputs, None
        inputs = isinstance(watch, Tracing) and self._closed_over(
            outputs, stops, start, watch
        )
        if self.way is Way.EMPTIED:
            return outputs, None
        if inputs is False or inputs is None or not self.could_fold:
            self.way = Way.KEPT
            return outputs, None
        return outputs, ([*state, *self._xs, *inputs], None)

    def _sort(
        self,
        state: Streams,
        given: list[Tensor],
        versions: list[int],
        last: Sequence[Tensor],
        shapes: list[Any],
        watch: Watch,
    ) -> None:
        """Find the streams that are `constant`, `written` or `unread`."""
        for i, (old, x) in enumerate(zip(state, given, strict=True)):
            is_written = _private.version(x) != versions[i]
            is_only_here = [y is x for y in last] == [k == i for k in range(len(last))]
            if is_written:
                self.written.append(i)
            if not is_only_here or type(x) is not Tensor or x.layout != torch.strided:
                continue
            if (
                not is_written
                and x.numel()
                and _private.address(x) == _private.address(old)
            ):
                self.constant.append(i)
            # A `y` is copied, and the bound of a slice is read, unseen by the watch.
            may_be_read = watch.has_read(x) or x.numel() == 1 or x.shape in shapes
            if (is_written or i in self._stale) and watch.sees_all and not may_be_read:
                self.unread.append(i)

    def _closed_over(
        self, outputs: list[Tensor], stops: set[Any], start: int, watch: Tracing
    ) -> list[Tensor] | None:
        """What the graph leads to besides its carry and its `xs`, if it can be folded."""
        closure = watch.closure
        older = list(closure.older.values())
        if any(x.layout != torch.strided for x in older):
            return None
        nodes = [edge.node for edge in edges_of(older) if edge]
        ends = len(nodes) == len(older) and ends_of(
            edges_of(outputs), {*stops, *nodes}, start
        )
        if (
            ends is None
            or ends is False
            or any(x.grad_fn for x in watch.written.values())
        ):
            return None
        inner = set(map(id, map(operator.call, closure.made)))
        leaves = [_private.leaf_of(node) for node in ends.difference(stops, nodes)]
        hidden = [x for x in leaves if x is not None and id(x) not in inner]
        del leaves
        if any(needs_cut(x) or x.layout != torch.strided for x in hidden):
            return None
        self._reached = [i for i, node in enumerate(nodes) if node in ends]
        inputs = [*(older[i] for i in self._reached), *hidden]
        self.gradients = sum(x.numel() * x.element_size() for x in inputs)
        if self.way is Way.EMPTIED:
            self.could_fold = True  # Its residuals still hold some of its tensors.
            self.closure = closure
            return None
        # A checkpoint in the body would not find the generator that a replay draws from.
        self.could_fold = not (watch.drew_under - {None} or closure.has_leaked())
        self._hidden = hidden
        self._shapes = list(map(_form, older))
        self._older = list(map(weakref.ref, older))
        self._edges = edges_of(inputs)
        self._are_related = self.body.ancestry.has_relatives(
            [x.node for x in self._edges if x]
        )
        self._watched = [_private.version_watcher(x) for x in inputs]
        self._versions += _private.versions(self._watched)
        return inputs

    def _replay(self, state: Streams, idle: Watch | None) -> tuple[list[Tensor], Any]:
        is_folded = self.way is Way.FOLDED
        watched = [*self._xs, *(self._watched if is_folded else ())]
        for x, version in zip(watched, self._versions, strict=False):
            if _private.version(x) != version:
                raise overwritten(self.label, "a tensor that the loop reads")
        mode = Cutting(self._trusted()) if is_folded else idle
        start = _private.next_node_number()
        given = self._copies(state, mode)
        xs = [x.detach().requires_grad_(x.requires_grad) for x in self._xs]
        edges = edges_of([*given, *xs]) if is_folded else []
        last, ys, _ = run_passes(self.body, given, xs, self.count, mode)
        outputs = [*self._leaving(given, last), *ys]
        if not is_folded:
            return outputs, None
        ends = edges_of(outputs)
        inputs = self._edges
        stops, wanted = ({edge.node for edge in own if edge} for own in (edges, inputs))
        check: Any = partial(_check_ends, self.label, ends, stops, wanted, start)
        if isinstance(mode, Cutting) and not mode.is_done:
            older = mode.inputs()
            if list(map(_form, mode.closure.older.values())) != self._shapes:
                raise _used_others(self.label)
            inputs = edges_of([*(older[i] for i in self._reached), *self._hidden])
            if ends_of(ends, stops, start) is None:
                raise _used_others(self.label)
            check = bool
        return outputs, ([*state, *xs], Graph(ends, [*edges, *inputs], on_unused=check))

    def _trusted(self) -> list[int] | None:
        """The ids of the closed-over tensors, if they can serve as the graph's inputs."""
        older = list(map(operator.call, self._older))
        if self._are_related or any(x is None or is_observed(x) for x in older):
            return None
        return list(map(id, older))


def _check_ends(
    label: Label, outputs: Any, stops: set[Any], wanted: set[Any], start: int
) -> None:
    """A name may have been bound to another tensor, with the same values, meanwhile."""
    ends = ends_of(outputs, stops | wanted, start)
    if ends is None or not wanted <= ends:
        raise _used_others(label)


def _used_others(label: Label) -> Exception:
    return diverged(label, "used other tensors with gradients than its forward")


@final
@dataclass(frozen=True)
class BoundGroup(BoundStep):
    """A `Group`, as the runners know steps."""

    group: Group
    code: object
    kind = Kind.OPAQUE

    def __post_init__(self) -> None:
        self._decide(holder=self.code, has_log_det=False)

    def to_keep(self, state: Streams) -> Streams:
        unread = self.group.unread
        blanks = [state[i].new_zeros(()).expand_as(state[i]) for i in unread]
        return state.put(unread, blanks)

    def guarded_streams(self, state: Streams) -> tuple[int, ...]:
        skipped = *self.group.constant, *self.group.unread
        return tuple(i for i in range(len(state)) if i not in skipped)

    def update(
        self, state: Streams, value: Tree, sketch: Function | None = None
    ) -> Update:
        return self.group(state)

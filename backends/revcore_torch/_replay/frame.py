"""One step's graph, minus its data, and the replay that gives the data back.

The rules:

1. A step runs with autograd on. Each tensor that it saves goes into a `Residual`, which
   the graph holds. They are emptied when the step returns, and not before, since a
   branch may call `autograd.grad` itself.
2. A replay saves the same tensors in the same order, so its n-th fills the n-th.
3. Residuals hold their span, spans hold frames, and frames hold residuals weakly. So all
   is freed when the graph is, by reference counting alone.
4. Hooks turn off autograd's version checks, so we make them.
"""

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar, final

import torch
from torch import Tensor

from revcore._base.errors import ReconstructionError
from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._numerics.grid import Accumulator, read
from revcore._numerics.guard import diverged, overwritten
from revcore._program.steps import BoundStep, Update

from .. import _private
from .._context.forward import ForwardContext
from .._context.modules import is_small_state
from .inputs import Look, as_it_looked, decoded, is_same
from .sample import Pick, choose, sample

T = TypeVar("T")

# Plain tuples, which the cycle collector soon stops visiting. A deep model has many.
_Description: TypeAlias = tuple[tuple[int, ...], torch.dtype, torch.device]


@final
class Residual:
    """Stands in the graph for one saved tensor.

    Attributes:
        runner: What fills it, and `index` the place of its step there.
        remake: Gives the tensor without a replay, if that is possible.
    """

    __slots__ = ("__weakref__", "index", "remake", "runner", "tensor", "version")

    runner: Any
    index: int
    tensor: Any
    remake: Callable[[], Tensor] | None
    version: int


class _Residuals(list[Residual]):
    """Those of one run of a step. The graph holds this list, so clear it (rule 3)."""

    __slots__ = ()

    @_private.never_traced
    def pack(self, tensor: Tensor) -> Residual:
        self.append(residual := Residual())
        residual.runner = residual.remake = None
        residual.tensor, residual.version = tensor, _private.counter(tensor)
        return residual


@_private.never_traced
def _unpack(residual: Residual) -> Tensor:
    tensor: Tensor | None = None
    while tensor is None and residual.runner is not None:
        tensor = residual.runner.fetch(residual)
    tensor = residual.tensor if tensor is None else tensor
    if tensor is None:
        raise RuntimeError(
            "This tensor was computed while revcore replayed a step in the backward, "
            "and cannot be differentiated. A branch that appends to a list does so "
            "again in its replay: clear the list before each forward, or return the "
            "tensor with `has_aux=True`."
        )
    if _private.counter(tensor) != residual.version:
        raise RuntimeError(
            "One of the tensors needed for gradient computation, of shape "
            f"{tuple(tensor.shape)}, has been modified by an inplace operation inside "
            "a step. Use the out-of-place form of that operation."
        )
    return tensor


_tensor_of, _weakref = operator.attrgetter("tensor"), weakref.ref


@final
class Frame:
    """What a replay of one step needs.

    Attributes:
        like: The `Look` of each stream of the step's input.
        runner: What fills its residuals, weakly, and `index` its place there.
        picks: Which residuals the guard samples.
        sketches: Where the guard's record of the forward is.
    """

    __slots__ = (
        "__weakref__",
        "_outside",
        "_residuals",
        "_saved",
        "context",
        "index",
        "like",
        "picks",
        "runner",
        "sketches",
        "step",
    )

    sketches: Any
    _outside: Sequence[tuple[weakref.ref[Tensor], int]]

    def record(
        self,
        step: BoundStep,
        state: Streams,
        runner: Any,
        sketch: Function | None,
        retain: bool = False,
    ) -> tuple[Update, Tree, Tree, Tensor | None]:
        """`step.apply`, and a sample of what it saved.

        The graph keeps none of that, unless told to `retain` it (rule 1).
        """
        options, residuals, own = runner.options, _Residuals(), list(map(read, state))
        self.step, self.context, self.sketches = step, ForwardContext(), None
        looks = [(x.shape, x.dtype, x.requires_grad, x.stride()) for x in own]
        _private.push_hooks(residuals.pack, _unpack)
        try:
            update, value, aux = self.context.capture(
                runner.settings, options.tracker, step.holder, step.apply, state, sketch
            )
            saved = list(map(_tensor_of, residuals))
            described = self._survey(saved, own, value)
            key = id(state.structure), *looks, *described
            if (kind := options.kinds.get(key)) is None:
                like = Streams.of(map(Look._make, looks), state.structure)
                kind = options.kinds[key] = _kind(like, saved, described)
            self.like, self._saved, self.picks = kind
            part = sketch and sample(self.picks, saved, runner.samples_constants)
            self._residuals = tuple(map(_weakref, residuals))
        finally:
            _private.pop_hooks()
            for residual in residuals:
                residual.tensor = residual.tensor.detach() if retain else None
            residuals.clear()
        del saved  # What only the graph held is now gone, and needs no watching.
        self._outside = tuple([pair for pair in self._outside if pair[0]() is not None])
        return update, value, aux, part

    def _survey(self, saved: list[Tensor], own: list[Tensor], value: Tree) -> list[Any]:
        """Describe each saved tensor, and watch those that nothing else does (rule 4)."""
        modules, described, outside = self.context.modules, [], []
        watched = {*map(id, own), *map(id, modules.watched), *modules.copies}
        sketched = set(map(id, value)) if type(value) is tuple else ()
        for x in saved:
            root = x if (root := _private.viewed(x)) is None else root
            moving = None if id(x) in sketched else root.grad_fn is not None
            shape = () if x.is_nested else x.shape
            described.append((shape, x.dtype, x.device, type(x), x.layout, moving))
            if id(root) not in watched:
                watched.add(id(root))
                outside.append((_weakref(root), _private.counter(root)))
        self._outside = outside
        return described

    def replay(self, fn: Callable[..., T], *args: Any) -> T:
        """`fn(*args)` under the conditions of the forward. It leaves no trace."""
        protect = []
        for reference, version in self._outside:
            if (x := reference()) is not None:
                if _private.counter(x) != version:
                    raise overwritten(
                        self.step.label, f"a tensor of shape {tuple(x.shape)}"
                    )
                # It may be the running statistics that `F.batch_norm` was given.
                if x.ndim == 1 and x.is_floating_point() and is_small_state(x):
                    protect.append(x)
        return self.context.replay(self.step.label, protect, fn, *args)

    def refill(self, fn: Callable[..., T], *args: Any) -> tuple[T, list[Tensor]]:
        """`replay`, and fill the residuals with what it saves (rule 2), which it gives."""
        residuals = _Residuals()
        _private.push_hooks(residuals.pack, _unpack)
        try:
            result = self.replay(fn, *args)
            saved = [residual.tensor.detach() for residual in residuals]
            got = [(() if x.is_nested else x.shape, x.dtype, x.device) for x in saved]
            if got != self._saved:
                raise Diverged(diverged(self.step.label, _differ(got, self._saved)))
            for reference, x, new in zip(
                self._residuals, saved, residuals, strict=True
            ):
                if (residual := reference()) is not None:
                    residual.tensor, residual.version = x, new.version
        finally:
            _private.pop_hooks()
            for new in residuals:
                new.tensor = None
            residuals.clear()
        return result, saved

    def entered(self, state: Streams) -> Streams:
        """What the step took, given the state that the one before it left."""
        return self.step.enter(state).state if self.step.enters else state

    def left(self, state: Streams) -> Streams:
        """What the next step was left, given the state that this one gave."""
        return state.map(read) if self.step.leaves else state

    def as_it_looked(
        self, state: Streams, indices: Sequence[int], anchor: Tensor
    ) -> Streams:
        """`state`, with the streams at `indices` as the forward saw them."""
        new = list(state)
        for i in indices:
            view = as_it_looked(old := state[i], self.like[i], anchor)
            new[i] = view if isinstance(old, Tensor) else replace(old, view=view)
        return Streams.of(new, state.structure)

    def residuals(self) -> Iterator[Residual]:
        """Those that the graph still holds."""
        return filter(None, map(operator.call, self._residuals))

    def belong_to(self, runner: object, index: int = 0) -> None:
        """Say what fills the residuals. With nothing, they must be full and stay so."""
        self.runner, self.index = weakref.ref(runner) if runner else None, index
        for residual in filter(None, map(operator.call, self._residuals)):
            residual.runner, residual.index = runner, index

    def fill_with_nan(self) -> None:
        """Make the gradients that pass through this step not finite."""
        for reference, (shape, dtype, device) in zip(
            self._residuals, self._saved, strict=True
        ):
            if (residual := reference()) is not None:
                filler = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
                residual.tensor = torch.full(shape, filler, dtype=dtype, device=device)
                residual.version = _private.version(residual.tensor)

    def empty(self) -> None:
        for residual in filter(None, map(operator.call, self._residuals)):
            residual.tensor = residual.remake = None

    def defer(self, index: int, view: Tensor, stream: Accumulator) -> None:
        """Empty the residuals that hold `view`, and decode it again when they are read.

        A branch's input is needed last, and would otherwise sit under its peak.
        """
        for residual in self.residuals():
            if residual.tensor is not None and is_same(residual.tensor, view):
                residual.tensor = None
                residual.remake = partial(decoded, stream, self.like[index])


class Diverged(Exception):
    """A replay saved other tensors than the forward. Carries the error to raise."""

    def __init__(self, error: ReconstructionError) -> None:
        self.error = error


def _kind(
    like: Streams, saved: list[Tensor], described: list[Any]
) -> tuple[Streams, list[_Description], list[Pick]]:
    """What all frames with such inputs and residuals share."""
    moving, shapes = [one[-1] for one in described], [look.shape for look in like]
    return like, [one[:3] for one in described], choose(saved, moving, shapes)


def _differ(got: Sequence[_Description], want: Sequence[_Description]) -> str:
    if len(got) != len(want):
        return f"saved {len(got)} tensors, where the forward saved {len(want)}"
    new, old = next(
        [
            f"{dtype} of shape {tuple(shape)} on {device}"
            for shape, dtype, device in pair
        ]
        for pair in zip(got, want, strict=True)
        if pair[0] != pair[1]
    )
    return f"saved {new}, where the forward saved {old}"

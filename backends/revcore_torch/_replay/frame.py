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

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, final

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from revcore._base.errors import ReconstructionError
from revcore._base.state import each, spec_of, streams
from revcore._base.types import State, Tree
from revcore._numerics.grid import Accumulator, read
from revcore._numerics.guard import diverged, overwritten
from revcore._program.spans import Kind
from revcore._program.steps import BoundCoupling, BoundStep, Update

from .. import _private
from .._context.modules import ModuleStates, is_small_state, restore_on_exit
from .._context.settings import RngState, Settings
from .inputs import decoded, is_same, laid_out, layout_of, stand_in
from .sample import spread, worth_sampling

# Plain tuples, which the cycle collector soon stops visiting. A deep model has many.
_Description: TypeAlias = tuple[tuple[int, ...], torch.dtype, torch.device]


@final
class Residual:
    """Stands in the graph for one saved tensor."""

    __slots__ = ("__weakref__", "index", "remake", "span", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.span: Any = None
        self.index = 0
        self.tensor: Tensor | None = tensor
        self.remake: Callable[[], Tensor] | None = None
        self.version = _private.version(tensor)


@_private.never_compiled
def _unpack(residual: Residual) -> Tensor:
    tensor = None
    while tensor is None and (span := residual.span) is not None:
        tensor = span.fetch(residual)
    tensor = residual.tensor if tensor is None else tensor
    if tensor is None:
        raise RuntimeError(
            "This tensor was computed while revcore replayed a step in the backward, "
            "and cannot be differentiated. A branch that appends to a list does so "
            "again in its replay: clear the list before each forward, or return the "
            "tensor with `has_aux=True`."
        )
    if _private.version(tensor) != residual.version:
        raise RuntimeError(
            "One of the tensors needed for gradient computation, of shape "
            f"{tuple(tensor.shape)}, has been modified by an inplace operation inside "
            "a step. Use the out-of-place form of that operation."
        )
    return tensor


@final
class Frame:
    """What a replay of one step needs.

    Attributes:
        like: The shapes and dtypes of the step's input.
        sketches: The guard's record of the forward.
        guarded: Whether its replays are checked.
        span: What fills its residuals, and `index` its place there.
    """

    def __init__(self, step: BoundStep, settings: Settings, state: State) -> None:
        self.step, self.settings = step, settings
        self.span: weakref.ref[Any] | None = None
        self.index = 0
        self.like = spec_of(state)
        self.sketches: Sequence[Tensor] = ()
        self._layouts = tuple([layout_of(read(stream)) for stream in streams(state)])
        self._shapes = {tuple(stream.shape) for stream in streams(state)}
        self._modules = ModuleStates()
        self.guarded = True
        self._sampled: list[tuple[int, bool]] | None = None
        self._sample: Sequence[tuple[Tensor, bool]] = ()
        self._residuals: list[weakref.ref[Residual]] = []
        self._saved: list[_Description] = []
        self._outside: list[tuple[weakref.ref[Tensor], int]] = []

    def record(
        self, state: State, *, retain: bool = False
    ) -> tuple[Update, Tree, Tree]:
        """Apply the step, and keep none of what it saves unless told to (rule 1)."""
        with self.settings.exclusive():
            self._rng = RngState(self.settings)
            with (
                self._modules.recording(_functions(self.step)),
                self._collecting() as residuals,
            ):
                result = self.step.apply(state)
                self._note(residuals, (*streams(state), *streams(result[0].state)))
                self._take_sample(residuals)
                retained = [
                    (s, s.tensor.detach())
                    for s in residuals
                    if retain and s.tensor is not None
                ]
            self._rng.forget_unused()
        while retained:
            residual, tensor = retained.pop()
            residual.tensor = tensor
            del residual, tensor
        self._outside = [pair for pair in self._outside if pair[0]() is not None]
        return result

    def entered(self, state: State) -> State:
        """What the step took, given the state that the one before it left."""
        return self.step.enter(state).state if self.step.enters else state

    def left(self, state: State) -> State:
        """What the next step was left, given the state that this one gave."""
        return each(read, state) if self.step.leaves else state

    def has_stepping_hooks(self) -> bool:
        """Whether an optimiser may step its modules' weights during the backward."""
        return self._modules.has_stepping_hooks()

    def residuals(self) -> Iterator[Residual]:
        """Those that the graph still holds."""
        return (
            residual
            for reference in self._residuals
            if (residual := reference()) is not None
        )

    def belong_to(self, span: object, index: int = 0) -> None:
        """Say what fills the residuals. With nothing, they must be full and stay so."""
        self.span = weakref.ref(span) if span else None
        self.index = index
        for residual in self.residuals():
            residual.span, residual.index = span, index

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Compute under the conditions of the forward, and leave no trace."""
        if name := self._modules.changed():
            raise overwritten(self.step.label, name)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.settings.exclusive())
            for reference, version in self._outside:
                if (x := reference()) is None:
                    continue
                if _private.version(x) != version:
                    what = f"a tensor of shape {tuple(x.shape)}"
                    raise overwritten(self.step.label, what)
                if x.ndim == 1 and x.is_floating_point() and is_small_state(x):
                    restore_on_exit(stack, x)
            self._modules.restore(stack)
            self._rng.restore(stack)
            self.settings.restore(stack)
            yield

    @contextlib.contextmanager
    def refilling(self) -> Iterator[None]:
        """Fill the residuals with what is saved inside this block (rule 2)."""
        with self.restored(), self._collecting() as residuals:
            yield
            tensors: list[Any] = [residual.tensor for residual in residuals]
            if (got := list(map(_describe, tensors))) != self._saved:
                raise Diverged(diverged(self.step.label, _differ(got, self._saved)))
            self._take_sample(residuals)
            for reference, tensor, new in zip(
                self._residuals, tensors, residuals, strict=True
            ):
                if (residual := reference()) is not None:
                    residual.tensor, residual.version = tensor.detach(), new.version

    def sample(self, *, constants: bool) -> list[Tensor]:
        """A few elements of each activation that the last run saved.

        A replay can give the right value from the wrong activations, as when they meet
        a weight of zero. With `constants`, masks and the like are in it too.
        """
        parts = [x for x, moving in self._sample if moving or constants]
        return [torch.cat(parts)] if parts else []

    def drop_sample(self) -> None:
        """Its views hold the activations."""
        self._sample = ()

    def fill_with_nan(self) -> None:
        """Make the gradients that pass through this step not finite."""
        for reference, saved in zip(self._residuals, self._saved, strict=True):
            if (residual := reference()) is not None:
                shape, dtype, device = saved
                filler = torch.nan if dtype.is_floating_point else 0
                residual.tensor = torch.full(shape, filler, dtype=dtype, device=device)
                residual.version = _private.version(residual.tensor)

    def empty(self) -> None:
        for residual in self.residuals():
            residual.tensor = residual.remake = None

    def defer(self, index: int, view: Tensor, stream: Accumulator) -> None:
        """Empty the residuals that hold `view`, and decode it again when they are read.

        A branch's input is needed last, and would otherwise sit under its peak.
        """
        for residual in self.residuals():
            x = residual.tensor
            if x is not None and is_same(x, view):
                residual.tensor, residual.remake = (
                    None,
                    partial(decoded, stream, self._layouts[index]),
                )

    def leaf(self, index: int, x: Tensor) -> Tensor:
        """`x` as the forward saw stream `index`, cut off from any graph."""
        layout = self._layouts[index]
        x = laid_out(x.detach(), layout)
        return stand_in(x) if layout.requires_grad else x

    def leaves(self, state: State, indices: tuple[int, ...]) -> State:
        """`state`, with the streams at `indices` as the forward saw them."""
        new = list(streams(state))
        for i in indices:
            view = self.leaf(i, read(new[i]))
            new[i] = view if isinstance(new[i], Tensor) else replace(new[i], view=view)
        return tuple(new) if type(state) is tuple else new[0]

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[list[Residual]]:
        residuals: list[Residual] = []

        def pack(tensor: Tensor) -> Residual:
            residuals.append(Residual(tensor))
            return residuals[-1]

        try:
            with saved_tensors_hooks(pack, _unpack):
                yield residuals
        finally:
            for residual in residuals:
                residual.tensor = None
            residuals.clear()  # The graph holds `pack`, and so this list. See rule 3.

    def _take_sample(self, residuals: list[Residual]) -> None:
        if not self.guarded:
            return
        tensors: list[Any] = [residual.tensor for residual in residuals]
        if self._sampled is None:
            self._sampled = worth_sampling(tensors, self._shapes)
        self._sample = [(spread(tensors[i]), moving) for i, moving in self._sampled]

    def _note(self, residuals: list[Residual], own: tuple[Any, ...]) -> None:
        """Remember the residuals, and the tensors in them that are not ours (rule 4)."""
        seen = {id(_private.base(read(stream))) for stream in own}
        for residual in residuals:
            assert residual.tensor is not None
            self._residuals.append(weakref.ref(residual))
            self._saved.append(_describe(residual.tensor))
            x = _private.base(residual.tensor)
            if id(x) not in seen and not self._modules.knows(x):
                seen.add(id(x))
                self._outside.append((weakref.ref(x), _private.version(x)))


class Diverged(Exception):
    """A replay saved other tensors than the forward. Carries the error to raise."""

    def __init__(self, error: ReconstructionError) -> None:
        self.error = error


def _functions(step: BoundStep) -> object:
    """What holds the user's code. Searching less is faster."""
    return (
        step.step.branch
        if isinstance(step, BoundCoupling) and step.kind is Kind.ADDS
        else step
    )


def _describe(x: Tensor) -> _Description:
    return () if x.is_nested else tuple(x.shape), x.dtype, x.device


def _differ(got: list[_Description], want: list[_Description]) -> str:
    if len(got) != len(want):
        return f"saved {len(got)} tensors, where the forward saved {len(want)}"
    new, old = next(
        [f"{dtype} of shape {shape} on {device}" for shape, dtype, device in pair]
        for pair in zip(got, want, strict=True)
        if pair[0] != pair[1]
    )
    return f"saved {new}, where the forward saved {old}"

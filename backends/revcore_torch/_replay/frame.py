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

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast, final

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Parameter

from revcore._base.callables import find
from revcore._base.errors import ReconstructionError
from revcore._base.state import Spec, Streams
from revcore._base.types import Function, Tree
from revcore._numerics.grid import Accumulator, read
from revcore._numerics.guard import coarsest, diverged, overwritten
from revcore._program.coupling import BoundCoupling
from revcore._program.spans import Kind
from revcore._program.steps import BoundStep, Update

from .. import _arrays, _private
from .._context.forward import ForwardContext
from .._context.modules import is_small_state
from .._context.undo import can_shield
from .inputs import Look, as_it_looked, decoded, is_same
from .sample import Picks, Role, choose, sample

T = TypeVar("T")

# Plain tuples, which the cycle collector soon stops visiting. A deep model has many.
_Description: TypeAlias = tuple[tuple[int, ...], torch.dtype, torch.device]


@final
class Residual:
    """Stands in the graph for one saved tensor.

    Attributes:
        runner: What fills it, and `index` the place of its step there.
        remake: Gives the tensor without a replay, if that is possible.
        role: For the guard's sample.
        version: What the tensor's must be when it is read, and `first` was in the forward.
    """

    __slots__ = (
        "__weakref__",
        "first",
        "form",
        "index",
        "remake",
        "role",
        "runner",
        "tensor",
        "version",
    )

    runner: Any
    index: int
    tensor: Any
    remake: Callable[[], Tensor] | None
    role: Role
    form: _Description
    version: int
    first: int


class _Residuals(list[Residual]):
    """Those of one run of a step. The graph holds this list, so clear it (rule 3)."""

    has_custom_weights = False

    @_private.never_traced
    def pack(self, tensor: Tensor) -> Residual:
        self.append(residual := Residual())
        residual.runner = residual.remake = None
        if not tensor.requires_grad:
            residual.role = _private.saver(_private.references(tensor))
        else:
            residual.role = "activation"
            if tensor.is_leaf and _private.is_custom_save():
                self.has_custom_weights = True
        # ZeRO empties a weight as soon as its module has run.
        is_ragged = tensor.is_nested and tensor.layout == torch.strided
        residual.form = () if is_ragged else tensor.shape, tensor.dtype, tensor.device
        residual.tensor = tensor
        residual.version = residual.first = _private.counter(tensor)
        return residual

    def replay(
        self, stashes: Any, fn: Function, *args: Any
    ) -> tuple[Update, Tree, list[Tensor]]:
        """`fn(*args)`, and what it saves, while buffers and modules are the replay's."""
        update, value = fn(*args)
        saved = []
        for residual in self:
            saved.append(x := residual.tensor.detach())
            if _private.counter(x) != residual.version:
                residual.version = -1
        return _with_stashes(update, stashes) if stashes else update, value, saved


@_private.never_traced
def _unpack(residual: Residual) -> Tensor:
    runner = residual.runner
    tensor: Tensor | None = (
        residual.tensor if runner is None else runner.fetch(residual)
    )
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
            "a step or since. Use the out-of-place form of that operation, or run the "
            "backward first."
        )
    return tensor


def running_residuals() -> Sequence[Residual]:
    """What the running step has saved so far."""
    hooks = _private.saved_tensor_hooks()
    return getattr(hooks[0], "__self__", ()) if hooks and hooks[1] is _unpack else ()


_tensor_of = operator.attrgetter("tensor")
_form_of = operator.attrgetter("form")
_weakref = weakref.ref
_first = operator.itemgetter(0)
_is_not_none = partial(operator.is_not, None)


class Pattern(NamedTuple):
    """What all frames with the same kinds of input and residual share.

    Attributes:
        like: The `Look` of each stream of the input.
        picks: Which residuals the guard samples, and `constants` how many of its samples
            are of those.
        eps: Of the coarsest precision that the step computes in.
        finest: As for `Noise`, and `held_to` is the `eps` of its input's fingerprints.
        nbytes: About what its residuals take, the weights apart.
    """

    like: Streams
    saved: list[_Description]
    picks: Picks
    constants: int
    eps: float
    nbytes: int
    finest: float = 0.0
    held_to: float = 0.0


@final
class Frame:
    """What a replay of one step needs.

    Attributes:
        runner: What fills its residuals, weakly, and `index` its place there.
        sketches: Where the guard's record of the forward is.
    """

    __slots__ = (
        "__weakref__",
        "_outside",
        "_residuals",
        "context",
        "index",
        "pattern",
        "runner",
        "sketches",
        "step",
    )

    runner: Any
    sketches: Any
    pattern: Pattern
    _outside: Sequence[tuple[weakref.ref[Tensor], int]]

    def record(
        self,
        step: BoundStep,
        state: Streams,
        runner: Any,
        sketch: Function | None,
        retain: bool = False,
    ) -> tuple[Update, Tree, Tree, list[Tensor]]:
        """`step.apply`, and samples of what it saved.

        The update's `aux` is all that the step gave on the side, its stashes included.
        The graph keeps none of that, unless told to `retain` it (rule 1).
        """
        options, residuals, own = runner.options, _Residuals(), list(map(read, state))
        self.step, self.context, self.sketches = step, ForwardContext(), None
        looks = [(x.shape, x.dtype, x.requires_grad, x.stride()) for x in own]
        _private.push_hooks(residuals.pack, _unpack)
        try:
            where = runner.settings, options.tracker, step.holder, own
            if step.kind is Kind.ADDS:
                capture = partial(self.context.capture, *where)  # Of the branch alone.
                update, value, aux = cast(BoundCoupling, step).apply(
                    state, sketch, capture
                )
            else:
                update, value, aux = self.context.capture(
                    *where, step.apply, state, sketch, watching=runner.watching
                )
            saved, context = list(map(_tensor_of, residuals)), self.context
            described = self._survey(residuals, own, value)
            key = id(state.structure), id(context.switches), *looks, *described
            if runner.drifts:
                sides = find(aux, Tensor)
                key += (tuple(x.dtype for x in sides),)
            if (pattern := options.kinds.get(key)) is None:
                like = Streams.of(map(Look._make, looks), state.structure)
                pattern = _pattern(like, saved, described, context)
                if runner.drifts:
                    finest = options.guard.finest(_arrays, pattern.eps, own, sides)
                    held = finest or max(pattern.eps, coarsest(_arrays, own))
                    pattern = pattern._replace(finest=finest, held_to=held)
                options.kinds[key] = pattern
            self.pattern, samples = (
                pattern,
                sample(pattern.picks, saved) if sketch else [],
            )
            if aux is not None:
                update = update._replace(aux=aux)
            if context.modules.stashes:
                update = _with_stashes(update, context.modules.stashes)
            if runner.drifts:
                runner.count_kinks(
                    (value, tuple(update.state), update.aux), context.modules.start
                )
            if residuals.has_custom_weights:
                _hand_back_weights((value, tuple(update.state), update.aux), context)
            self._residuals = tuple(map(_weakref, residuals))
            originals = list(map(_weakref, saved)) if retain else ()
        finally:
            _private.pop_hooks()
            for residual in residuals:
                residual.tensor = residual.tensor.detach() if retain else None
            residuals.clear()
        del saved  # What only the graph held is now gone, and needs no watching.
        for reference, original in zip(self._residuals, originals, strict=False):
            self._hand_back(reference(), original())
        is_alive = map(_is_not_none, map(operator.call, map(_first, self._outside)))
        self._outside = tuple(itertools.compress(self._outside, is_alive))
        return update, value, aux, samples

    @staticmethod
    def _hand_back(residual: Residual | None, original: Tensor | None) -> None:
        """Give a retained residual the very weight or buffer, which has no graph."""
        if residual is not None and original is not None and original.is_leaf:
            residual.tensor = original

    def _survey(
        self, residuals: _Residuals, own: list[Tensor], value: Tree
    ) -> list[Any]:
        """Describe each saved tensor, and watch those that nothing else does (rule 4)."""
        modules, described, outside = self.context.modules, [], []
        weights = {*map(id, modules.watched), *modules.copies}
        watched = {*map(id, own), *weights}
        sketched = set(map(id, value)) if type(value) is tuple else ()
        for residual in residuals:
            x, role = residual.tensor, residual.role
            root = x if (root := _private.viewed(x)) is None else root
            if (
                id(x) in sketched
                or id(root) in weights
                or (root.is_leaf and role == "activation")
            ):
                role = None
            described.append((*residual.form, type(x), x.layout, role))
            if id(root) not in watched:
                watched.add(id(root))
                outside.append((_weakref(root), _private.counter(root)))
        self._outside = outside
        return described

    def replay(self, fn: Callable[..., T], *args: Any) -> T:
        """`fn(*args)` under the conditions of the forward. It leaves no trace."""
        protect: list[Tensor] = []
        for reference, version in self._outside:
            if (x := reference()) is not None:
                if _private.counter(x) != version:
                    raise overwritten(
                        self.step.label, f"a tensor of shape {tuple(x.shape)}"
                    )
                # It may be the running statistics that `F.batch_norm` was given.
                if x.ndim == 1 and x.is_floating_point() and is_small_state(x):
                    protect += filter(can_shield, [x])
        return self.context.replay(self.step.label, protect, fn, *args)

    def refill(
        self, fn: Callable[..., tuple[Update, Tree]], *args: Any
    ) -> tuple[Update, Tree, list[Tensor]]:
        """`replay`, and fill the residuals with what it saves (rule 2), which it gives."""
        residuals, stashes = _Residuals(), self.context.modules.stashes
        _private.push_hooks(residuals.pack, _unpack)
        try:
            update, value, saved = self.replay(residuals.replay, stashes, fn, *args)
            got = list(map(_form_of, residuals))
            if got != self.pattern.saved:
                raise Diverged(
                    diverged(self.step.label, _differ(got, self.pattern.saved))
                )
            for reference, x, new in zip(
                self._residuals, saved, residuals, strict=True
            ):
                if (residual := reference()) is not None:
                    version = _private.counter(x)
                    is_older = new.role != "activation" or type(new.tensor) is Parameter
                    if is_older and version == residual.first:
                        x = _itself(new.tensor)
                    residual.tensor, residual.version = (
                        x,
                        -1 if new.version < 0 else version,
                    )
        finally:
            _private.pop_hooks()
            for new in residuals:
                new.tensor = None
            residuals.clear()
        return update, value, saved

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
            view = as_it_looked(old := state[i], self.pattern.like[i], anchor)
            new[i] = view if isinstance(old, Tensor) else replace(old, view=view)
        return Streams.of(new, state.structure)

    def residuals(self) -> Iterator[Residual]:
        """Those that the graph still holds."""
        return filter(None, map(operator.call, self._residuals))

    def outside(self) -> list[Tensor]:
        """What the step saved, and something besides the graph holds."""
        return [x for reference, _ in self._outside if (x := reference()) is not None]

    def weights(self) -> list[Tensor]:
        """The older tensors with gradients that the step is known to have used."""
        found = (*self.context.modules.watched, *self.outside())
        return [x for x in found if x.requires_grad and x.is_leaf]

    def belong_to(self, runner: object, index: int) -> None:
        """Say what fills the residuals."""
        self.runner, self.index = weakref.ref(runner), index
        for residual in filter(None, map(operator.call, self._residuals)):
            residual.runner, residual.index = runner, index

    def fill_with_nan(self) -> None:
        """Make the gradients that pass through this step not finite."""
        for reference, (shape, dtype, device) in zip(
            self._residuals, self.pattern.saved, strict=True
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
                residual.remake = partial(decoded, stream, self.pattern.like[index])


class Diverged(Exception):
    """A replay saved other tensors than the forward. Carries the error to raise."""

    def __init__(self, error: ReconstructionError) -> None:
        self.error = error


def _pattern(
    like: Streams, saved: list[Tensor], described: list[Any], context: ForwardContext
) -> Pattern:
    roles = [one[-1] for one in described]
    picks = choose(saved, roles, [look.shape for look in like])
    made = [
        x
        for x, role in zip(saved, roles, strict=True)
        if role not in (None, "argument")
    ]
    dtypes = [*(x.dtype for x in made), *context.settings.narrow_dtypes(saved)]
    eps = coarsest(_arrays, [Spec((), dtype) for dtype in dtypes])
    constants = bool(picks.floats) + bool(picks.integers)
    nbytes = sum(
        {id(_private.base(x)): x.numel() * x.element_size() for x in made}.values()
    )
    return Pattern(like, [one[:3] for one in described], picks, constants, eps, nbytes)


def _hand_back_weights(outputs: Tree, context: ForwardContext) -> None:
    tensors = [x for x in _arrays.flatten(outputs)[0] if isinstance(x, Tensor)]
    for node in _arrays.nodes_since(context.modules.start, tensors):
        if isinstance(node, BackwardCFunction):
            node.__class__ = _private.with_own_weights(cast(Any, type(node)))


def _with_stashes(update: Update, stashes: Sequence[tuple[Any, str]]) -> Update:
    stashed = tuple(vars(module).get(name) for module, name in stashes)
    return update._replace(aux=(update.aux, stashed))


def _itself(x: Tensor) -> Tensor:
    """A constant for the backward: the very object, or a view of the very buffer."""
    base: Tensor | None = _private.viewed(x)
    if base is None or type(x) is not Tensor or _private.share_storage(x, base):
        return x
    if x.dtype != base.dtype or not base.is_contiguous():
        return x
    return base.as_strided(
        x.shape, x.stride(), base.storage_offset() + x.storage_offset()
    )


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

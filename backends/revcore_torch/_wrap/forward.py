"""One forward of a wrapped model, as its layers are called."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from revcore._base.callables import name_of
from revcore._base.errors import Label, warn
from revcore._base.types import Function
from revcore._strategies import tiling
from revcore._strategies.keeping import Groups, Keeping, Latest
from revcore._strategies.strategies import Store

from .. import _private
from .._arrays import is_captured
from .._budget.meter import state_bytes
from .._budget.storages import BetweenLayers, StorageBudget
from .._context.forward import interruptible
from .._context.settings import Settings
from .._execute import can_replay, open_keeping, warn_of_duals
from .._lazy.mode import LazyProducts
from .._replay.options import CallOptions
from . import checkpointing
from .head import Head, tile_bytes
from .layer_call import LayerCall, is_stream, tiled_without_graph
from .lookups import Lookup, put_off
from .run import LayerRun
from .setup import UNSEEN, LayerRole, ModelRole, Setup


@interruptible
def call_model(
    role: ModelRole,
    model: nn.Module,
    inner: Function,
    args: Any,
    kwargs: Any,
    callback: Any,
) -> Any:
    """`inner(*args, **kwargs)`, as one forward."""
    local = role.setup.local
    if local.is_in_layer or not can_replay(role.setup.strategy):
        return inner(*args, **kwargs)
    if local.forward is not None and local.forward.is_bounded:
        with _private.lifted(local.head if _minds_modes(model) else None):
            return inner(*args, **kwargs)
    local.forward = forward = _Forward(role.setup, callback, is_bounded=True)
    try:
        with forward.around(role, model):
            return inner(*args, **kwargs)
    finally:
        local.forward = None


def _minds_modes(model: nn.Module) -> bool:
    """Under any function mode, Torch's encoder gives other values for padding."""
    return isinstance(model, nn.TransformerEncoder)


@interruptible
def call_without_graph(
    role: LayerRole | ModelRole,
    module: nn.Module,
    inner: Function,
    args: Any,
    kwargs: Any,
) -> Any:
    """`inner(*args, **kwargs)` under `no_grad`, with tiles but with no replay."""
    setup, local = role.setup, role.setup.local
    if isinstance(role, LayerRole):
        if local.forward is not None:
            local.forward.has_called = True
        call = partial(_inside, setup, inner, *args, **kwargs)
        width = _width_to_tile(setup, module, (*args, *kwargs.values()))
        with _private.lifted(local.head):
            return tiled_without_graph(width, call) if width else call()
    if _minds_modes(module):
        with _private.lifted(local.head):
            return inner(*args, **kwargs)
    is_nested = local.is_in_layer or local.head is not None
    if is_nested or isinstance(setup.strategy, Store) or _private.is_recorded():
        return inner(*args, **kwargs)
    head = Head(role.tables, setup, None)
    local.head = LazyProducts(head)
    try:
        with local.head:
            return inner(*args, **kwargs)
    finally:
        local.head, head.is_open = None, False


def _width_to_tile(setup: Setup, layer: nn.Module, arguments: Any) -> int | None:
    """The width of the layer's stream, if this call with no graph is to run in tiles.

    A long pass in a training step is. Evaluation keeps its bits, and decoding its speed.
    """
    local = setup.local
    is_own = local.head is not None and not local.is_in_layer and setup.is_whole
    if not (is_own and layer.training) or torch.is_inference_mode_enabled():
        return None
    x = next((x for x in arguments if isinstance(x, Tensor) and is_stream(x)), None)
    if x is None or x.ndim < 2 or is_captured(x):
        return None
    wide = 4 * x.nbytes  # As in the usual MLP.
    return x.shape[-1] if tiling.teacher_pays(x.shape[-2], wide) else None


@interruptible
def call_layer(
    role: LayerRole,
    layer: nn.Module,
    inner: Function,
    args: Any,
    kwargs: Any,
    callback: Any,
    is_compiled: bool,
) -> Any:
    """`inner(*args, **kwargs)`, as a step of the running forward or the first of one."""
    setup = role.setup
    local = role.setup.local
    if local.is_in_layer:
        return inner(*args, **kwargs)
    forward: _Forward | None = local.forward
    if callback := callback or (forward and forward.callback):
        inner = partial(_private.compiled_by, callback, inner)
    if checkpointing.must_keep_own(layer):
        setup.notes[role.stack] = "left to the model's own checkpointing function"
        with forward.lifted() if forward else contextlib.nullcontext():
            return _inside(setup, inner, *args, **kwargs)
    if not can_replay(setup.strategy):
        warn_of_duals(setup.strategy, result := inner(*args, **kwargs))
        return result
    name = f"{name_of(layer)} in {role.stack}" if role.stack else name_of(layer)
    label = Label((role.position,), name)
    previous = forward.outputs if forward else []
    with forward.lifted() if forward else contextlib.nullcontext():
        call = LayerCall(
            label, layer, partial(_inside, setup, inner), args, kwargs, previous
        )
        if forward is None or not (
            forward.is_bounded or call.takes or role.position > forward.position
        ):
            forward = local.forward = _Forward(setup, None, is_bounded=False)
        return forward.extend(role, call, is_compiled or bool(callback))


def _inside(setup: Setup, inner: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A module that is wrapped too, and that a layer calls, is part of that layer."""
    was, setup.local.is_in_layer = setup.local.is_in_layer, True
    try:
        return inner(*args, **kwargs)
    finally:
        setup.local.is_in_layer = was


class _Seen(NamedTuple):
    """The latest call of some kind: what it saved, and what its `Parts` found."""

    saved: int
    spared: int
    stops: bool
    attends: bool
    futile: set[Any]


@final
class _Forward:
    """How far the forward has come. It holds no tensor alive.

    Attributes:
        is_bounded: Whether the model's own call says where it ends.
        callback: The compiler's, if the model was called under `torch.compile`.
        has_called: Whether it has called a layer, with gradients or without.
    """

    def __init__(self, setup: Setup, callback: Any, *, is_bounded: bool) -> None:
        self.callback = callback
        self.is_bounded = is_bounded
        self.position = -1
        self.has_called = False
        self._setup = setup
        self._memory = setup.strategy
        self._options: Any = lambda: None
        self._run: Any = lambda: None
        self._seen: dict[Any, _Seen] = {}
        self._noted: set[str] = set()  # The stacks of which some layer was tiled.
        self._modes: list[Any] = []
        self._heads: Sequence[nn.Linear] = ()
        self._lookups: list[Lookup] = []
        self._table = 0  # The gradient of the largest embedding, and so of a head.
        # The model's head and loss come between its last layer and the backward.
        self._keeping = open_keeping(self._memory, ends_kept=False)
        # A reentrant checkpoint of the model's own is recomputing these layers already.
        if type(self._keeping) is Keeping and _private.backward_id() is not None:
            self._keeping = Latest()
        elif type(self._keeping) is Keeping and setup.is_flat:
            self._keeping = Groups(ends_kept=False)
        self._budget = (
            self._keeping if isinstance(self._keeping, StorageBudget) else None
        )

    @property
    def outputs(self) -> Any:
        return run.outputs if (run := self._run()) else []

    @contextlib.contextmanager
    def around(self, role: ModelRole, model: nn.Module) -> Iterator[None]:
        """The model's own code, in which a head is lazy and a budget counts."""
        head = Head(role.tables, self._setup, self._budget)
        self._heads, self._lookups = role.heads, head.lookups
        mode = None if _minds_modes(model) else LazyProducts(head)
        self._modes += [mode] if mode else []
        self._setup.notes["head"] = ""
        if self._budget is not None:
            tables = [t for t in role.tables if t.weight.requires_grad and not t.sparse]
            if not any(map(_private.is_fully_sharded, (model, *model.children()))):
                self._table = max((t.weight.nbytes for t in tables), default=0)
            self._budget.require_alone(self._table, "an embedding's gradient")
            head.counter = BetweenLayers(self._budget)
            self._modes.append(head.counter)
        local, outer = self._setup.local, self._setup.local.head
        local.head = mode
        try:
            with _private.lifted(outer), contextlib.ExitStack() as stack:
                for mode in self._modes:
                    stack.enter_context(mode)
                yield
        finally:
            local.head = outer
            head.is_open = False
            head.counter = None
            self._modes.clear()
            self._lookups.clear()
        if run := self._run():
            run.options.settle()
        if not self.has_called and UNSEEN in self._setup.notes.values():
            warn(
                f"{name_of(model)} called none of its wrapped layers, so none is "
                "recomputed. If it runs them as `layer.forward(x)`, write `layer(x)`."
            )
        if self._budget is not None:
            self._budget.require(lambda: 0, "what the model keeps outside its layers")

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for mode in self._modes:
                stack.enter_context(_private.lifted(mode))
            yield

    def extend(self, role: LayerRole, call: LayerCall, is_compiled: bool) -> Any:
        self.position, self.has_called = role.position, True
        state = call.state
        memory = self._memory
        run = self._run_for(call)
        run.settings = Settings(state, memory.replay_context)
        run.settings.is_compiled = is_compiled
        self._warn_of_jagged(call)
        shapes = tuple(
            (x.shape, x.dtype) for x in (*state, *call.others) if is_stream(x)
        )
        kind: Any = type(call.module), role.weights, shapes, call.module.training
        if self._setup.is_whole and is_compiled:
            self._setup.notes[role.stack] = "not tiled: left to the compiler"
        elif self._setup.is_whole and state[0].ndim > 1:
            seen = self._seen.get(kind)
            call.tiles = self._tiles(role, run, call, seen)
            call.futile = seen.futile if seen else ()
            call.results = [] if self._budget is not None else None
        if self._setup.notes.get(role.stack, UNSEEN) == UNSEEN:
            self._setup.notes[role.stack] = "not tiled: no part would gain"
        if (budget := self._budget) is not None:
            budget.note([x for x in (*state, *call.others) if x.grad_fn is not None])
            budget.note([x.values() for x in call.others if x.layout == torch.jagged])
        autocast = tuple(run.settings.autocast.dtypes.items())
        result = run.extend(call, role.remaining, (kind, call.tiles, autocast))
        if (parts := call.parts) is not None:
            self._seen[kind] = _Seen(
                run.sizes[-1].saved,
                parts.spared,
                bool(call.stop),
                bool(parts.attention_cost),
                parts.futile,
            )
            self._note(role, call)
        call.parts = None
        if self._lookups:
            self._put_off_lookups(run)
        self._keeping.thin(run)
        run.settings.forget_casts()
        if (log := self._setup.local.log) is not None:
            log(call, run)
        if not role.remaining:
            run.options.settle()
        return result

    def _put_off_lookups(self, run: LayerRun) -> None:
        outputs = (reference() for reference, _ in run.outputs)
        if node := next((x.grad_fn for x in outputs if x is not None), None):
            put_off(tuple(self._lookups), node)
            self._lookups.clear()

    def _run_for(self, call: LayerCall) -> LayerRun:
        run: LayerRun | None = self._run()
        if run is not None:
            run.keep_input()
            if call.takes:
                return run
        options = self._options() or CallOptions(
            self._setup.guard, self._memory, call.state
        )
        options.sizes = self._setup.sizes
        run = LayerRun(options, self._keeping)
        self._options = weakref.ref(options)
        self._run = weakref.ref(run)
        return run

    def _tiles(
        self, role: LayerRole, run: LayerRun, call: LayerCall, seen: _Seen | None
    ) -> bool:
        """Whether tiling its parts would lower the peak, or come for nothing."""
        state = state_bytes(call.state)
        if not tiling.may_tile(state):
            self._setup.notes[role.stack] = "not tiled: too small to gain"
            return False
        # An enclosing checkpoint replays this layer alone, and must see the same choice.
        if _private.saved_tensor_hooks() is not None:
            return True
        if self._budget is not None:
            guess = 0 if seen else tiling.most_saved(state, call.state[0].shape[-2])
            like = [seen] if seen else self._seen.values()
            each = max([guess, *(state + one.saved + one.spared for one in like)])
            if (role.remaining + 3) * each <= self._budget.room - self._table:
                self._setup.notes[role.stack] = "not tiled: the budget has room"
                return False
            if seen and seen.attends:
                return True
        if seen is None or not seen.spared:
            return seen is None
        if seen.stops or type(self._keeping) is not Keeping or run.is_offloaded:
            return True
        weights = [p for p in call.module.parameters() if p.requires_grad]
        growth = state - sum(p.numel() * p.element_size() for p in weights)
        # These tiles cost a third evaluation, and the head may set the peak anyway.
        head = max((tile_bytes(x, call.state[0]) for x in self._heads), default=0)
        return role.remaining * growth + max(head - seen.saved, 0) < seen.spared

    def _note(self, role: LayerRole, call: LayerCall) -> None:
        assert call.parts is not None
        notes = self._setup.notes
        own = sorted(call.parts.kinds, reverse=True)
        if obstacle := call.parts.obstacle:
            own.append(f"`{obstacle}` needs a wide part whole")
        if call.parts.kinds and not (role.stack in self._noted and not obstacle):
            notes[role.stack] = "; ".join(own)
            self._noted.add(role.stack)
        elif role.stack not in self._noted and (obstacle or role.position == 0):
            notes[role.stack] = f"not tiled: {own[0] if own else 'no part would gain'}"

    def _warn_of_jagged(self, call: LayerCall) -> None:
        if type(self._keeping) is Keeping or call.takes:
            return
        if any(x.grad_fn is not None and not is_stream(x) for x in call.others):
            warn(
                "A wrapped layer takes a nested or sparse tensor, which revcore cannot "
                "recompute from an earlier one, so each layer's input is kept. Pass its "
                "dense `values()` from layer to layer instead."
            )

"""One call of a wrapped layer, as a step from a state to a state.

The state that it takes is those of the previous layer's outputs that it is given, and
otherwise its first floating argument; for a call on its own, all of those. Its other
tensors are held detached. The state that it gives is the floating tensors that it made.
"""

import contextlib
import inspect
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, final

import torch
from torch import Tensor

from revcore._base.errors import Label
from revcore._base.state import Streams, flat_tuple
from revcore._base.types import Function, Tree
from revcore._numerics.guard import overwritten
from revcore._program.spans import Kind
from revcore._program.steps import BoundStep, Update

from .. import _private
from .._arrays import is_inexact
from .._lazy.calls import as_plain, end_parts
from .._lazy.mode import LazyProducts
from .._lazy.tensor import Hollow, Real
from .._replay.frame import running_residuals
from .._replay.inputs import stand_in
from .arguments import Template, tensors_in
from .parts import Choices, Parts, Tiled

Outputs: TypeAlias = list[tuple[weakref.ref[Tensor], int]]


def is_stream(x: Tensor) -> bool:
    return is_inexact(x) and x.layout == torch.strided and not x.is_nested


def streams(tensors: Sequence[Tensor]) -> Streams:
    return Streams.of(tensors, flat_tuple(len(tensors)))


@final
class LayerCall:
    """The call, and then what its replays need.

    Attributes:
        takes: Which of the `previous` outputs it is given, unchanged.
        state: Its own tensors, until it has run; `others` are the remaining ones.
        tiles: Whether its token-wise `parts` are looked for.
        futile: The products that it need not try, and `results` is for `Parts` too.
        choices: Which parts its first call tiled.
        stop: The part with which it has saved all that its backward needs, if any.
        on_replay: Called at each replay, if `plan` has set it.
        is_last_replay: Whether the next replay's output is of no use, so that it may be
            left lazy.
        part_inputs: What the guard checks in place of its output, if it has a `stop`.
    """

    def __init__(
        self,
        label: Label,
        module: Any,
        inner: Function,
        args: Any,
        kwargs: Any,
        previous: Outputs | None = None,
    ) -> None:
        self.label = label
        self.module = module
        self._inner = inner
        self._given: Any = args, kwargs
        self._template = Template(self._given)
        tensors = self._template.tensors
        for i, x in enumerate(tensors):
            if isinstance(x, Hollow | Real):
                tensors[i] = as_plain(x, "a layer")
                self._given = self._template.fill(tensors)
        places = {id(x): i for i, x in enumerate(tensors)}
        alive: list[Any] = [(reference(), then) for reference, then in previous or ()]
        chained = {
            k: places[id(y)]
            for k, (y, version) in enumerate(alive)
            if id(y) in places and _private.version(y) == version
        }
        self.takes = list(chained)
        self._places = list(chained.values())
        if not chained:
            floats = [i for i, x in enumerate(tensors) if is_stream(x)]
            moving = [i for i in floats if tensors[i].requires_grad]
            self._places = floats if previous is None else (moving or floats)[:1]
        device = tensors[0].device if tensors else None
        own = [tensors[i] for i in self._places] or [torch.zeros((), device=device)]
        self.state: Any = streams(own)
        self.others = [x for i, x in enumerate(tensors) if i not in self._places]
        self.tiles = self.is_last_replay = self._writes = False
        self.stop: int | None = None
        self.parts: Parts | None = None
        self.part_inputs: list[Tensor] = []
        self.result: Any = None
        self.on_replay: Function | None = None
        self.choices: Choices | None = None
        self.futile: Collection[Any] = ()
        self.results: list[Any] | None = None

    def __call__(self, state: Streams) -> Streams:
        """The first call is the real one, and leaves its `result`."""
        if self._given is None:
            return self._again(state)
        tensors = self._template.tensors
        start = _private.next_node_number()
        versions = _private.versions(tensors)
        self.result, self.parts = self._run(state, self._given, None)
        self._held = [
            None if i in self._places else _Held(x) for i, x in enumerate(tensors)
        ]
        for i, version in enumerate(versions):
            if _private.version(tensors[i]) != version:
                self._writes = True
                if i not in self._places:
                    raise self._changed(tensors[i])
        self._template.take_tensors()
        outputs = _outputs(self.result, self.parts, tensors, versions)
        self._given = None
        last = self.parts and self.parts.last
        self.choices = self.parts.choices if self.parts else None
        if self.parts and last and _ends_with(last, outputs, start):
            self.stop = len(self.parts.choices.tiled)
            self.part_inputs = last.inputs
        return streams(outputs or [state[0].new_zeros(())])

    def _again(self, state: Streams) -> Streams:
        if self.on_replay is not None:
            self.on_replay()
        own = state.map(torch.clone) if self._writes else state
        given = dict(zip(self._places, own, strict=False))
        tensors = [
            given[i] if held is None else held.load(self.label)
            for i, held in enumerate(self._held)
        ]
        versions = _private.versions(tensors)
        stop = self.stop if self.is_last_replay else None
        self.is_last_replay = False
        result, parts = self._run(state, self._template.fill(tensors), stop)
        self.parts = parts
        if self.stop and parts and parts.last:
            self.part_inputs = parts.last.inputs
            parts.last = None
        outputs = _outputs(result, parts, tensors, versions)
        return streams(outputs or [state[0].new_zeros(())])

    def _run(
        self, state: Streams, arguments: Any, stop: int | None
    ) -> tuple[Any, Parts | None]:
        args, kwargs = arguments
        if not self.tiles:
            return self._inner(*args, **kwargs), None
        parts = Parts(state[0].shape[-1], self.choices, stop, self.futile, self.results)
        result = _tiled(parts, partial(self._inner, *args, **kwargs))
        return None if parts.is_coasting else result, parts

    @property
    def is_tiled(self) -> bool:
        return bool(self.choices and self.choices.tiled)

    @property
    def vouching(self) -> list[Tensor]:
        """What the guard checks besides its output, as a replay may not get to use it."""
        return [*self.part_inputs, *(self.parts.attended if self.parts else ())]

    def close(self) -> None:
        """End a run of the layer, the first or a replay."""
        if self.parts is not None:
            self.parts.close()
        self.part_inputs = []

    def end_replay(self) -> None:
        self.close()
        self.parts = None

    def finish(self) -> Any:
        """The result, once nothing here holds it or the arguments."""
        self.close()
        result = self.result
        self.result = None
        self.state = None
        self.others = []
        return result

    def _changed(self, x: Tensor) -> TypeError:
        args, kwargs = self._given
        try:
            fn = getattr(self.module, "forward", self.module)
            names = list(inspect.signature(fn).parameters)
        except ValueError:
            names = []
        names += [f"at position {i}" for i in range(len(names), len(args))]
        name, holder = next(
            (name, holder)
            for name, holder in (dict(zip(names, args, strict=False)) | kwargs).items()
            if any(x is own for own in tensors_in(holder))
        )
        return TypeError(
            f"{self.label} wrote to its argument `{name}`, a {type(holder).__name__}, and "
            "its replay would write to it again. If that is a key-value cache, pass "
            "`use_cache=False` to the model while it trains."
        )


def tiled_without_graph(width: int, call: Function) -> Any:
    """The result of a layer's `call` that nothing will replay."""
    with contextlib.closing(Parts(width, None, None, (), None)) as parts:
        return _tiled(parts, call)


def _tiled(parts: Parts, call: Function) -> Any:
    # A replay may start from anywhere, and must decide as the forward did.
    with _private.with_subclasses(), _private.outside_custom_forward():
        with LazyProducts(parts):
            result = call()
        return _real(result, parts)


def _real(result: Any, parts: Parts) -> Any:
    """A layer gives ordinary tensors, but for those that `parts` sets aside.

    So does a replay, unless its result is of no use.
    """
    template = Template(result)
    end_parts("the result", template.tensors, {})
    aside = parts.set_aside(template.tensors)
    ours = [x for x in template.tensors if isinstance(x, Hollow | Real)]
    if parts.is_coasting or not ours:
        return result
    tensors = enumerate(template.tensors)
    return template.update(
        [x if i in aside else as_plain(x, "the result") for i, x in tensors]
    )


def _outputs(
    result: Any, parts: Parts | None, given: list[Tensor], versions: list[int]
) -> list[Tensor]:
    """The streams of `result`, less those that the layer has only passed through."""
    pairs = zip(given, versions, strict=True)
    passed = {id(x) for x, version in pairs if _private.version(x) == version}
    aside = parts.choices.aside if parts else ()
    own = enumerate(tensors_in(result))
    return [
        x for i, x in own if i not in aside and is_stream(x) and id(x) not in passed
    ]


def _ends_with(part: Tiled, outputs: list[Tensor], start: int) -> bool:
    """Whether nothing is saved after `part`, and its inputs vouch for all before it."""
    if part.node is None or part.residuals != len(running_residuals()):
        return False
    end = _private.node_number(part.node)
    nodes = _nodes([x.grad_fn for x in outputs], start)
    before = {n for n in nodes if _private.node_number(n) < end}
    return before <= _nodes([part.node], start)


def _nodes(pending: list[Any], start: int) -> set[Any]:
    """The `pending` nodes and those behind them since node `start`, but for the leaves."""
    found = set()
    while pending:
        node = pending.pop()
        is_new = node is not None and node.next_functions and node not in found
        if is_new and _private.node_number(node) >= start:
            found.add(node)
            pending += [child for child, _ in node.next_functions]
    return found


@final
class _Held:
    """An argument without its graph, which may lead back to this very run."""

    def __init__(self, x: Tensor) -> None:
        self._tensor = x.detach() if x.requires_grad else x
        self._requires_grad = x.requires_grad
        self._version = _private.version(x)

    def load(self, label: Label) -> Tensor:
        x = self._tensor
        if _private.version(x) != self._version:
            raise overwritten(label, f"an argument of shape {tuple(x.shape)}")
        if self._requires_grad and not is_stream(x):
            return x.detach().requires_grad_()
        return stand_in(x) if self._requires_grad else x


@final
@dataclass(frozen=True)
class BoundCall(BoundStep):
    """A `LayerCall`, as the runners know steps."""

    call: LayerCall
    kind = Kind.OPAQUE

    def __post_init__(self) -> None:
        self._decide(holder=self.call.module, has_log_det=False)

    @property
    def tile_work(self) -> int:
        return self.call.parts.work if self.call.parts else 0

    def guarded_streams(self, state: Streams) -> tuple[int, ...]:
        return () if self.call.stop else self.targets(state)

    def update(
        self, state: Streams, value: Tree, sketch: Function | None = None
    ) -> Update:
        return Update(self.call(state))

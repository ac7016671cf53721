"""One call of a wrapped layer, as a step from a state to a state.

The state that it takes is the previous layer's floating outputs, if it is given any of
them, and otherwise its first floating argument; for a call on its own, all of those. Its
other arguments are held detached.
"""

import inspect
import weakref
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from revcore._base.callables import Transparent, reachable
from revcore._base.errors import Label
from revcore._base.state import Streams, flat_tuple
from revcore._base.trees import Place, Skeleton
from revcore._base.types import Function
from revcore._numerics.guard import overwritten
from revcore._program.steps import BoundLayer
from revcore._steps.steps import Layer

from .. import _arrays, _private
from .._arrays import Watch, is_inexact
from .._budget.meter import storages
from .._context.discovery import listening
from .._replay.inputs import stand_in
from .._replay.span import SpanRunner
from .._trees import flatten

Outputs = list[tuple[weakref.ref[Tensor], int]]


def _is_stream(x: object) -> bool:
    return isinstance(x, Tensor) and is_inexact(x) and x.layout == torch.strided


@final
class LayerCall:
    """The arguments of one call.

    Attributes:
        follows: Whether it is given one of `previous`, unchanged.
        state: What a replay must be given.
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
        self.label, self._module, self._inner = label, module, inner
        self._args, self._kwargs = args, kwargs
        self.arguments, self._rebuild = flatten((args, kwargs))
        given = {id(x) for x in self.arguments}
        alive = [(reference(), version) for reference, version in previous or []]
        chained = [
            x if x is not None and id(x) in given and _private.version(x) == v else None
            for x, v in alive
        ]
        self.follows = any(x is not None for x in chained)
        if not self.follows:
            floats = list(filter(_is_stream, self.arguments)) or [None]
            moving = [x for x in floats if x is not None and x.requires_grad]
            chained = floats if previous is None else (moving or floats)[:1]
        device = next((x.device for x in self.arguments if isinstance(x, Tensor)), None)
        streams = [torch.zeros((), device=device) if x is None else x for x in chained]
        self.state = Streams.of(streams, flat_tuple(len(streams)))

    def restart(self) -> Streams:
        """The state, to keep. The model may go on to write the original."""
        return self.state.map(lambda x: x.detach().clone())

    def held(self) -> dict[StorageWeakRef, int]:
        """The sizes of the other activations among the arguments."""
        own = set(map(id, self.state))
        others = [
            x
            for x in self.arguments
            if getattr(x, "grad_fn", None) and id(x) not in own
        ]
        return {
            StorageWeakRef(storage): storage.nbytes() for storage in storages(others)
        }

    def outputs_of(self, result: Any) -> Outputs:
        """The tensors to look for in the next call."""
        return [
            (weakref.ref(x), _private.version(x))
            for x in flatten(result)[0]
            if _is_stream(x)
        ]

    def directly(self) -> Any:
        return self._inner(*self._args, **self._kwargs)

    def through(self, runner: SpanRunner) -> tuple[Any, Outputs]:
        """Make the call under `runner`. Gives its result, and the tensors to look for."""
        places = {id(x): Place(i) for i, x in enumerate(self.state)}
        others = {
            id(x): x
            for x in self.arguments
            if isinstance(x, Tensor) and id(x) not in places
        }
        every = places | {
            key: Place(len(self.state) + i) for i, key in enumerate(others)
        }
        skeleton = Skeleton(
            [every.get(id(x), x) for x in self.arguments], self._rebuild
        )
        held = list(map(_Held, others.values()))
        named = {
            k: x for k, x in self._named_arguments().items() if id(x) not in places
        }
        before = {name: _contents(x) for name, x in named.items()}
        first: list[Any] = [self.directly]
        replay = _Replay(self.label, self._module, self._inner, skeleton, held, first)
        with listening(runner.options.tracker.notice):
            update, _, _ = runner.apply(
                BoundLayer(self.label, _arrays, Layer(replay, has_aux=True)), self.state
            )
        result = first.pop()
        for name, x in named.items():
            if _contents(x) != before[name]:
                raise TypeError(
                    f"{self.label} changed its argument `{name}`, a {type(x).__name__}, "
                    "and its replay would change it again. If that is a key-value cache, "
                    "pass `use_cache=False` to the model while it trains."
                )
        runner.finish(update.state)
        return result, self.outputs_of(result)

    def _named_arguments(self) -> dict[str, Any]:
        """By the names of the layer's parameters."""
        try:
            names = list(
                inspect.signature(
                    getattr(self._module, "forward", self._module)
                ).parameters
            )
        except ValueError:
            names = []
        names += [f"at position {i}" for i in range(len(names), len(self._args))]
        return dict(zip(names, self._args, strict=False)) | self._kwargs  # type: ignore[no-any-return]


def _contents(x: object) -> list[tuple[int, int]]:
    """Which tensors `x` holds, and their versions. A module may change its own."""
    return [(id(t), _private.version(t)) for t in reachable(x, Tensor, 5, callable)]


@final
class _Held:
    """An argument without its graph, which may lead back to this very span."""

    def __init__(self, x: Tensor) -> None:
        self._tensor, self._requires_grad = x.detach(), x.requires_grad
        self._watch = Watch([self._tensor])

    def load(self, label: Label) -> Tensor:
        if self._watch.changed():
            raise overwritten(
                label, f"an argument of shape {tuple(self._tensor.shape)}"
            )
        return stand_in(self._tensor) if self._requires_grad else self._tensor


@final
@dataclass(frozen=True, eq=False)
class _Replay(Transparent):
    """`state -> (state, aux)`. The first call is the real one: its result goes in `first`.

    The side output is for the guard: the result's other objects, such as dataclasses.
    """

    label: Label
    module: Any
    inner: Function
    skeleton: Skeleton
    held: list[_Held]
    first: list[Any]

    def __call__(self, state: tuple[Tensor, ...]) -> tuple[Any, Any]:
        if self.first:
            self.first.append(result := self.first.pop()())
        else:
            held = [x.load(self.label) for x in self.held]
            args, kwargs = self.skeleton.fill([*state, *held])
            result = self.inner(*args, **kwargs)
        leaves = flatten(result)[0]
        objects = [x for x in leaves if x is not None and not isinstance(x, Tensor)]
        streams = tuple(filter(_is_stream, leaves)) or (state[0].new_zeros(()),)
        return streams, objects or None

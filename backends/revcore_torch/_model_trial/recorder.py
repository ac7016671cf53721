"""Following each array of a model's step, from its allocation to its release."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn

from revcore._engine import Site

from .. import _private
from .._arrays import graph_behind
from .._budget.meter import Meter, storages
from .._context.watch import Watch
from .._trees import flatten
from .sites import Sighting, Sites


@final
@dataclass(slots=True)
class Record:
    """One allocation. `start` and `stop` are numbers of events.

    Attributes:
        kernel: The name of the operator that made it.
        holders: How many storages share its memory, as a snapshot's does.
        kept_at: Where it was kept as a layer's input, if it was.
        is_grad: Whether it is a gradient of the step, which is due to `.grad` at `stop`.
    """

    nbytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    kernel: str
    sighting: Sighting
    start: int
    stop: int | None = None
    holders: int = 0
    kept_at: Site | None = None
    is_grad: bool = False


@final
class Recorder(_private.TorchDispatchMode):
    """Records what is allocated while it is entered. It sees what a `Meter` does.

    Make it inside the `trial` of `model`.

    Attributes:
        costs: The `cost` at each event: an allocation, a release, or a gradient's arrival.
    """

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.sites = Sites(model)
        self.records: list[Record] = []
        self.costs = [0]
        self._meter = Meter()
        self._watches = [m for m in _private.function_modes() if isinstance(m, Watch)]
        self._is_between_nodes = False
        self._sums: list[tuple[Record, Record]] = []
        self._alive: dict[int, tuple[Record, Any]] = {}  # By the `id` of a storage.
        self._latest: dict[int, Record] = {}  # By address.
        self._due: list[int] = []
        self._arrivals: dict[int, int] = {}  # By the `id` of a leaf.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # As for a `Meter`.

    @property
    def cost(self) -> int:
        """The work so far, as a `Meter` counts it."""
        return self._meter.cost

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _private.without_overrides():
            given = _by_storage((args, kwargs))
            for key in given.keys() - self._alive.keys():
                self._follow_snapshot(given[key])
        result = self._meter.__torch_dispatch__(func, types, args, kwargs)
        with _private.without_overrides():
            self._note(func, given, _by_storage(result))
        return result

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._alive.clear()

    @contextlib.contextmanager
    def following(self, loss: Tensor) -> Iterator[None]:
        """A block in which the backward of `loss` tells which node it has reached."""
        with contextlib.ExitStack() as stack:
            for node in graph_behind([loss]):
                if children := [child for child, _ in node.next_functions]:
                    leaves = map(_private.leaf_of, children)
                    keys = [id(leaf) for leaf in leaves if leaf is not None]
                    hook = partial(
                        self._enter, _private.node_number(node), node.name(), keys
                    )
                    stack.callback(node.register_prehook(hook).remove)
                    stack.callback(node.register_hook(self._leave).remove)
            yield
        self._settle()

    def accumulate(self, leaf: Tensor, gradient: Tensor) -> None:
        """Count `gradient` as freed on its arrival, as if it were added to a `.grad`."""
        for key in _by_storage(gradient):
            if key in self._alive and id(leaf) in self._arrivals:
                record, _ = self._alive[key]
                record.is_grad = True
                stop = max(record.stop or 0, self._arrivals[id(leaf)])
                record.stop = max(stop, record.start + 1)

    def _enter(self, number: int, name: str, leaves: Sequence[int], _: object) -> None:
        self._settle()
        self._due += leaves
        self.sites.enter(number, name)

    def _leave(self, *_: object) -> None:
        self._is_between_nodes = True

    def _settle(self) -> None:
        """The engine has passed on a node's gradients."""
        self._is_between_nodes = False
        # It adds in place to a gradient that nothing else holds, except under a mode.
        for term, total in self._sums:
            if term.stop is not None and term.nbytes == total.nbytes:
                term.stop = total.start
        self._sums.clear()
        if self._due:  # Of the nodes that feed a leaf, the last one counts.
            self._arrivals.update(dict.fromkeys(self._due, self._event()))
            self._due.clear()

    def _event(self) -> int:
        self.costs.append(self.cost)
        return len(self.costs) - 1

    def _note(
        self, func: Any, given: dict[int, Tensor], made: dict[int, Tensor]
    ) -> None:
        new = [
            x for key, x in made.items() if key not in given and key not in self._alive
        ]
        if not (new or func is torch.ops.aten.detach.default or self.sites.is_due()):
            return
        sighting = self.sites.look(func)
        if sighting.is_keeping:
            for key in given.keys() & self._alive.keys():
                self._alive[key][0].kept_at = sighting.site
        # The trial would hold on to a view of what it takes for an older tensor, as it
        # does of dropout's mask, which no function returns.
        for watch in self._watches:
            watch.own(new)
        kernel = getattr(func, "overloadpacket", func).__name__
        for x in new:
            nbytes = x.untyped_storage().nbytes()
            shape = () if x.is_nested else tuple(x.shape)
            record = Record(
                nbytes, shape, x.dtype, x.device, kernel, sighting, self._event()
            )
            self.records.append(record)
            if not nbytes:
                self.sites.note_example(sighting.site)
            elif self._is_between_nodes and func is torch.ops.aten.add.Tensor:
                first = self._alive.get(next(iter(given), 0))
                self._sums += [(first[0], record)] if first else []
            self._hold(x, record)
            if _private.holds_data(x):
                self._latest[_private.address(x)] = record

    def _follow_snapshot(self, x: Tensor) -> None:
        """A copy on write is made unseen, and keeps its original's memory alive."""
        record = (
            self._latest.get(_private.address(x)) if _private.holds_data(x) else None
        )
        if record is not None and record.nbytes == x.untyped_storage().nbytes():
            record.stop = None
            self._hold(x, record)

    def _hold(self, x: Tensor, record: Record) -> None:
        key = id(storage := x.untyped_storage())

        def freed(_: object) -> None:
            del self._alive[key]
            record.holders -= 1
            if not record.holders:
                record.stop = self._event()

        record.holders += 1
        self._alive[key] = record, weakref.ref(storage, freed)


def _by_storage(tree: Any) -> dict[int, Tensor]:
    """The plain tensors in a pytree, by the `id` of the storage of each."""
    tensors = [_private.local(x) for x in flatten(tree)[0] if isinstance(x, Tensor)]
    return {id(storage): x for x in tensors for storage in storages(x)}

"""The storages that are alive under a `Budget`."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any, final

import torch

from revcore._strategies.keeping import ByteBudget
from revcore._strategies.strategies import Budget

from .. import _private
from .meter import allocated, storages


class _Local(threading.local):
    def __init__(self) -> None:
        self.budgets = weakref.WeakValueDictionary[int, "StorageBudget"]()


_LOCAL = _Local()


def storage_budget(strategy: Budget) -> "StorageBudget":
    """Forwards with one `Budget` object that wait for their backward together share it."""
    # An enclosing checkpoint expects its replay to keep just what its forward did.
    if _private.saved_tensor_hooks() is not None:
        return StorageBudget(strategy)
    budget = _LOCAL.budgets.get(id(strategy))
    if budget is None or not budget.runs():
        budget = _LOCAL.budgets[id(strategy)] = StorageBudget(strategy)
    budget.earlier = budget.alive
    budget.least = None
    return budget


@final
class StorageBudget(ByteBudget):
    """Follows the storages that it is told of, until they are freed."""

    def __init__(self, strategy: Budget) -> None:
        super().__init__(strategy.nbytes)
        self._strategy = strategy  # So that its id stays its own.
        self._blocks = weakref.WeakKeyDictionary[torch.UntypedStorage, _Block]()

    def note(self, *tensors: Any) -> None:
        for item in tensors:
            is_storage = isinstance(item, torch.UntypedStorage)
            for storage in [item] if is_storage else storages(*item):
                self.note_shared([storage])

    def note_shared(self, holders: Sequence[torch.UntypedStorage]) -> None:
        known = (self._blocks[x] for x in holders if x in self._blocks)
        block = next(known, None) or _Block(self, holders[0].nbytes())
        self._blocks.update(dict.fromkeys(holders, block))


@final
class _Block:
    """Memory that counts against a budget while a storage refers to it."""

    def __init__(self, budget: StorageBudget, nbytes: int) -> None:
        self._budget, self._nbytes = weakref.ref(budget), nbytes
        budget.alive += nbytes

    def __del__(self) -> None:
        if (budget := self._budget()) is not None:
            budget.alive -= self._nbytes


@final
class BetweenLayers(_private.TorchDispatchMode):
    """Tells a budget of what a model allocates outside its layers."""

    supports_higher_order_operators = True

    def __init__(self, budget: StorageBudget) -> None:
        super().__init__()
        self._budget = budget

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if new := allocated((args, kwargs), result):
            self._budget.note(*new)
            # The next operation, or this one's backward, may take a few times as much.
            need = 3 * max(storage.nbytes() for storage in new)
            self._budget.make_room(lambda: need)
        return result

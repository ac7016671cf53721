"""The storages that are alive under a `Budget`."""

import threading
import weakref
from typing import Any, final

import torch

from revcore._strategies.keeping import ByteBudget
from revcore._strategies.strategies import Budget

from .. import _private
from .meter import allocated, storages


class _Local(threading.local):
    def __init__(self) -> None:
        self.ledgers = weakref.WeakValueDictionary[int, "Ledger"]()


_LOCAL = _Local()


def ledger_for(budget: Budget) -> "Ledger":
    """Forwards with one `Budget` object that wait for their backward together share it."""
    # An enclosing checkpoint expects its replay to keep just what its forward did.
    if _private.saved_tensor_hooks() is not None:
        return Ledger(budget)
    ledger = _LOCAL.ledgers.get(id(budget))
    if ledger is None or not ledger.runs():
        ledger = _LOCAL.ledgers[id(budget)] = Ledger(budget)
    ledger.earlier, ledger.least = ledger.alive, None
    return ledger


@final
class Ledger(ByteBudget):
    """Follows the storages that it is told of, until they are freed."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget.nbytes)
        self._budget = budget  # So that its id stays its own.
        self._storages: dict[int, Any] = {}

    def note(self, *tensors: Any) -> None:
        for item in tensors:
            is_storage = isinstance(item, torch.UntypedStorage)
            for storage in [item] if is_storage else storages(*item):
                if id(storage) not in self._storages:
                    self._follow(storage)

    def _follow(self, storage: torch.UntypedStorage) -> None:
        key, size, ledger = id(storage), storage.nbytes(), weakref.ref(self)

        def freed(_: object) -> None:
            if (own := ledger()) is not None:
                del own._storages[key]
                own.alive -= size

        self._storages[key] = weakref.ref(storage, freed)
        self.alive += size


@final
class BetweenLayers(_private.TorchDispatchMode):
    """Tells a ledger of what a model allocates outside its layers."""

    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if new := allocated((args, kwargs), result):
            self._ledger.note(*new)
            # The next operation, or this one's backward, may take a few times as much.
            need = 3 * max(storage.nbytes() for storage in new)
            self._ledger.make_room(lambda: need)
        return result

"""What each strategy keeps of a wrapped model's forward."""

import weakref
from collections.abc import Callable
from typing import Any, final

import torch

from revcore._base.errors import warn
from revcore._base.sizes import format_size
from revcore._strategies import online

from .. import _private
from .._budget.meter import allocated, storages
from .run import Keeping, Run


@final
class Slots(Keeping):
    """`Checkpoint(slots)`: so many states for each run."""

    def __init__(self, slots: int) -> None:
        self._slots = slots

    def thin(self, run: Run) -> None:
        while len(run.kept) > self._slots:
            run.drop_state()

    def free_slots(self, run: Run, index: int) -> int:
        return self._slots - len(run.kept)


@final
class Groups(Keeping):
    """`Checkpoint()`: a state for each group of layers, which is replayed at once."""

    counts_residuals = True

    def thin(self, run: Run) -> None:
        super().thin(run)
        if index := len(run.sizes) - 1:
            start = sorted(run.kept)[-2]
            saved = max(own.saved for own in run.sizes[start:])
            state = run.sizes[index].state
            if index - start < online.group_size(run.length, state, saved):
                run.drop_state(index)

    def replays_at_once(self, run: Run, start: int, index: int) -> bool:
        return True


@final
class Ledger(Keeping):
    """`Budget`: everything, until the next piece of work needs the room.

    It follows the storages that the step has allocated, so it knows what is alive.

    Attributes:
        alive: Their bytes, and `reserved` those of gradients that will wait in the graph.
        earlier: What was alive when this forward began, for another's backward.
    """

    counts_residuals = True

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.alive = self.reserved = self.earlier = 0
        self._runs: list[weakref.ref[Run]] = []
        self._storages: dict[int, Any] = {}

    def add(self, run: Run) -> None:
        self._runs = [*map(weakref.ref, self.runs()), weakref.ref(run)]

    def runs(self) -> list[Run]:
        return [run for reference in self._runs if (run := reference()) is not None]

    @property
    def room(self) -> int:
        return self.nbytes - self.alive - self.reserved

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

    def make_room(self, need: Callable[[], int]) -> bool:
        """Drop residuals, and then states, until so many more bytes fit, if they can."""
        while need() > self.room:
            runs = self.runs()
            holding = [run for run in runs if run.retained]
            keeping = [r for r in runs if len(r.kept) > 1 and not r.is_offloaded]
            if holding:
                holding[0].drop_residuals()
            elif keeping:
                max(keeping, key=lambda r: len(r.kept) * r.sizes[-1].state).drop_state()
            else:
                return False
        return True

    def require(self, need: Callable[[], int], what: object) -> None:
        """`make_room`, or say that no plan fits."""
        if self.make_room(need):
            return
        least = self.nbytes - self.room + need()
        if least - self.earlier <= self.nbytes:
            warn(
                "Earlier forwards still wait for their backward, and leave this one too "
                f"little of its Budget of {format_size(self.nbytes)}, which it exceeds."
            )
            return
        raise self._too_small(least, what)

    def require_alone(self, nbytes: int, what: str) -> None:
        """The backward will end by allocating so much, when all else has been freed."""
        if self.reserved + nbytes > self.nbytes:
            raise self._too_small(self.reserved + nbytes, what)

    def _too_small(self, least: int, what: object) -> ValueError:
        return ValueError(
            f"A budget of {format_size(self.nbytes)} is too small for {what}. The least "
            f"possible up to there is {least} bytes ({format_size(least)}). Raise it, or "
            "use a smaller batch."
        )

    def thin(self, run: Run) -> None:
        self.require(lambda: self.backward_need(run), "these layers")

    def backward_need(self, run: Run) -> int:
        """What the backward of the run's last step will take."""
        sizes, index = run.sizes[-1], len(run.sizes) - 1
        return sizes.work - sizes.saved * (index in run.retained)

    def prepare(self, run: Run, index: int) -> None:
        self.make_room(lambda: run.sizes[index].work)

    def replays_at_once(self, run: Run, start: int, index: int) -> bool:
        saved = sum(own.saved + own.state for own in run.sizes[start:index])
        return (
            saved + max(own.work for own in run.sizes[start : index + 1]) <= self.room
        )

    def free_slots(self, run: Run, index: int) -> int:
        own = run.sizes[max(i for i in run.kept if i <= index) : index + 1]
        spare = self.room - max(sizes.work for sizes in own)
        return spare // max(1, *(sizes.state for sizes in own))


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

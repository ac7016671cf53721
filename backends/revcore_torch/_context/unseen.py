"""Finding the writes of compiled or scripted code, which no `Watch` sees.

The first such step that has a tensor in reach compares it with a copy. If that step leaves
it alone, later ones only look at its version.
"""

from collections.abc import Iterable
from typing import final

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _private
from .undo import can_shield
from .watch import Watch

_MOST_ON_TRIAL = 2**26  # The bytes that one step may copy on suspicion alone.
_IS_STATE = WeakIdKeyDictionary()


@final
class Suspects:
    """The tensors with no gradient that a step may write, as they are before it."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._found: list[tuple[Tensor, int, Tensor | None]] = []
        room = _MOST_ON_TRIAL
        for x in {id(x): x for x in tensors}.values():
            if x.requires_grad or not (can_shield(x) and _private.holds_data(x)):
                continue
            is_copied = _IS_STATE.get(x, x.nbytes <= room)
            room -= x.nbytes * is_copied
            self._found.append(
                (x, _private.version(x), x.clone() if is_copied else None)
            )

    def tell(self, watch: Watch) -> None:
        """Tell `watch` of the suspects that have been written."""
        for x, version, copy in self._found:
            is_written = _private.version(x) != version or _IS_STATE.get(x, False)
            if not is_written and copy is not None and can_shield(x):
                is_written = x.shape != copy.shape or not _have_equal_bits(x, copy)
            _IS_STATE[x] = is_written
            watch.read.add(id(x))
            if is_written and id(x) not in watch.written:
                watch.note_unseen(x, copy)


def _have_equal_bits(x: Tensor, y: Tensor) -> bool:
    return torch.equal(*(z.contiguous().view(-1).view(torch.uint8) for z in (x, y)))

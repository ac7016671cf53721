"""Processes whose steps communicate must all replay the same steps."""

from typing import Any, final

import torch
import torch.distributed as dist

from .. import _private


@final
class Ranks:
    """The process groups that are `used` from now until `finish`."""

    def __init__(self) -> None:
        self._counts = _private.collectives_made()
        self.used: list[Any] = []

    def finish(self) -> None:
        now = _private.collectives_made()
        self.used = [group for group in now if now[group] != self._counts.get(group, 0)]

    def any(self, flags: list[bool], device: torch.device) -> list[bool]:
        """Each flag, or true if it is so in another of their processes."""
        for group in self.used:
            shared = torch.tensor(flags, dtype=torch.int32, device=device)
            dist.all_reduce(shared, dist.ReduceOp.MAX, group)
            flags = shared.bool().tolist()
        return flags

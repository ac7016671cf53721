"""Process groups."""

import contextlib
from typing import Any, cast

import torch.distributed as dist

from .names import explained, internals


def collectives_made() -> dict[Any, int]:
    """How many operations each process group has started, if its backend counts them."""
    counts = {}
    if dist.is_available() and dist.is_initialized():
        for group in internals.distributed.distributed_c10d._world.pg_map:
            with contextlib.suppress(RuntimeError), explained():
                counts[group] = cast(Any, group)._get_sequence_number_for_group()
    return counts

"""revcore's lowering to PyTorch. This package is a `revcore._base.backend.Backend`."""

from ._arrays import (
    accumulate,
    add_into,
    attach,
    detach,
    device_of,
    flatten,
    fuse,
    most_shards,
    prefers_float64,
    project,
    round_into,
    xp,
)

__all__ = [
    "accumulate",
    "add_into",
    "attach",
    "detach",
    "device_of",
    "flatten",
    "fuse",
    "most_shards",
    "prefers_float64",
    "project",
    "round_into",
    "xp",
]

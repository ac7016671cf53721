"""Residuals that wait in JAX's host memory space. XLA schedules the copies."""

from typing import Any

import jax
import numpy as np

from revcore._base.types import Array, Tree
from revcore._offload.destination import Destination, no_folder

from ._fences import barrier


def check_destination(destination: Destination | None) -> None:
    """Refuse a destination that a strategy cannot use on JAX."""
    if destination is not None and destination.folder is not None:
        raise no_folder(
            "for a strategy on JAX, where XLA holds the kept states",
            "put the whole call in `revcore.record(..., offload=folder)`, outside `jit`",
        )


def put_away(destination: Destination | None, tree: Tree) -> Tree:
    """`tree` with its arrays on the host, under any transformation."""
    return _moved(destination, tree, jax.memory.Space.Device, jax.memory.Space.Host)


def bring_back(destination: Destination | None, tree: Tree) -> Tree:
    """Undo `put_away`."""
    return _moved(destination, tree, jax.memory.Space.Host, jax.memory.Space.Device)


def between(destination: Destination | None, held: Tree, beside: Tree) -> Any:
    """`held` and `beside`, with `held` on the host when `beside` is ready.

    XLA cancels a move against the move back unless something stands between them. Tying
    it to the computation also says when: soon after it is made, and not before its use.
    """
    return (held, beside) if destination is None else barrier((held, beside))


def is_movable(x: object) -> bool:
    """Whether `x` is an array of numbers, and not a key, a `jax.Ref` or a mere scalar."""
    return (
        isinstance(x, jax.Array)
        and isinstance(jax.typeof(x), jax.core.ShapedArray)
        and isinstance(x.dtype, np.dtype)
        and x.dtype != jax.dtypes.float0
        and x.ndim > 0
        and x.size > 0
    )


def _moved(
    destination: Destination | None, tree: Tree, source: Any, target: Any
) -> Tree:
    check_destination(destination)
    if destination is None:
        return tree

    def move(x: Array) -> Array:
        # Without `src`, the transpose leaves a cotangent in the wrong memory space.
        # https://github.com/jax-ml/jax/blob/jax-v0.10.2/jax/_src/dispatch.py#L685
        return jax.device_put(x, target, src=source) if is_movable(x) else x

    return jax.tree.map(move, tree)

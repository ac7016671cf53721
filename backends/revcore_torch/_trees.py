"""Torch's pytrees, taken apart without making garbage for the cycle collector."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from revcore._base.types import Tree

from . import _private


def flatten(tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
    if torch.compiler.is_compiling():
        leaves, structure = _private.tree_flatten(tree)
        return leaves, lambda new: _private.tree_unflatten(new, structure)
    leaves = []
    nesting = _nesting(tree, leaves)
    return leaves, lambda new: _built(nesting, iter(new))


def children(node: Tree) -> list[Tree] | None:
    opened = _private.open_node(node)
    return None if opened is None else opened[0]


def _nesting(node: Tree, leaves: list[Any]) -> Any:
    """`None` for a leaf, else how to rebuild the node and how its parts nest."""
    if type(node) is tuple:  # Most nodes and leaves are spared the registry.
        return tuple, [_nesting(part, leaves) for part in node]
    if type(node) is torch.Tensor or (opened := _private.open_node(node)) is None:
        leaves.append(node)
        return None
    return opened[1], [_nesting(part, leaves) for part in opened[0]]


def _built(nesting: Any, leaves: Iterator[Any]) -> Tree:
    if nesting is None:
        return next(leaves)
    rebuild, parts = nesting
    return rebuild([_built(part, leaves) for part in parts])

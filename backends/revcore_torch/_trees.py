"""Torch's pytrees, taken apart without making garbage for the cycle collector."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from revcore._base.backend import Opened
from revcore._base.types import Tree

from . import _private


def flatten(tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
    if torch.compiler.is_compiling():
        leaves, structure = _private.tree_flatten(tree)
        return leaves, lambda new: _private.tree_unflatten(new, structure)
    leaves = []
    nesting = _nesting(tree, leaves)
    return leaves, lambda new: _built(nesting, iter(new))


def open_node(node: Tree) -> Opened | None:
    if (kind := _private.node_kind(node)) is None:
        return None
    parts, context = kind.flatten_fn(node)
    keys: Sequence[Any] = range(len(parts))
    if kind.flatten_with_keys_fn is not None:
        keys = [_plain(key) for key, _ in kind.flatten_with_keys_fn(node)[0]]
    return Opened(keys, parts, lambda new: kind.unflatten_fn(new, context))


def _plain(key: Any) -> Any:
    """The index, key or field name in one entry of a path."""
    return getattr(key, dataclasses.fields(key)[0].name)


def _nesting(node: Tree, leaves: list[Any]) -> Any:
    """`None` for a leaf, else how to rebuild the node and how its parts nest."""
    if type(node) is tuple:  # Most nodes and leaves are spared the registry.
        return tuple, [_nesting(part, leaves) for part in node]
    if type(node) is torch.Tensor or (kind := _private.node_kind(node)) is None:
        leaves.append(node)
        return None
    parts, context = kind.flatten_fn(node)
    return lambda new: kind.unflatten_fn(new, context), [
        _nesting(p, leaves) for p in parts
    ]


def _built(nesting: Any, leaves: Iterator[Any]) -> Tree:
    if nesting is None:
        return next(leaves)
    rebuild, parts = nesting
    return rebuild([_built(part, leaves) for part in parts])

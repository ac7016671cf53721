"""The private Torch calls that rules need. `tests/torch/test_rule_private.py` pins each."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, UntypedStorage


def open_node(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """One level of a pytree and how to make its like, or `None` for a leaf.

    This is the registry that Torch's containers are in. Its own `tree_flatten` leaves a
    reference cycle behind at each call.
    """
    kind = pytree.SUPPORTED_NODES.get(pytree._get_node_type(node))
    if kind is None:
        return None
    parts, context = kind.flatten_fn(node)
    return list(parts), lambda new: kind.unflatten_fn(new, context)


def owners(x: Tensor) -> int:
    """How many C++ references there are to `x`: the engine's, `.grad`, its views."""
    return int(x._use_count())  # type: ignore[attr-defined]


def storage_owners(storage: UntypedStorage) -> int:
    """How many tensors use `storage`, plus one for its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def share_storage(a: Tensor, b: Tensor) -> bool:
    """False for tensors that have no storage, where `untyped_storage` would raise."""
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def has_storage(x: Tensor) -> bool:
    """False for sparse tensors, and for the cotangents of `is_grads_batched`."""
    return torch._C._has_storage(x)


def saved_tensor_hooks() -> (
    tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None
):
    """The innermost pack and unpack hooks, which decide what a backward gets back."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)

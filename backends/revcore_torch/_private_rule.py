"""The private Torch calls that rules need. `tests/torch/test_rule_private.py` pins each."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, UntypedStorage


def children(node: Any) -> list[Any] | None:
    """One level of a pytree, from the registry that Torch's containers are in."""
    parts = pytree.tree_leaves(node, is_leaf=lambda part: part is not node)
    return None if len(parts) == 1 and parts[0] is node else parts


def owners(x: Tensor) -> int:
    """How many C++ references there are to `x`: the engine's, `.grad`, its views."""
    return x._use_count()


def storage_owners(storage: UntypedStorage) -> int:
    """How many tensors use `storage`, plus one for its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def share_storage(a: Tensor, b: Tensor) -> bool:
    """False for tensors that have no storage, where `untyped_storage` would raise."""
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def has_storage(x: Tensor) -> bool:
    """False for sparse tensors, and for the cotangents of `is_grads_batched`."""
    return torch._C._has_storage(x)


def unpack_hook() -> Callable[[Any], Tensor] | None:
    """The innermost saved-tensor hook, which decides what a backward gets back."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[1]

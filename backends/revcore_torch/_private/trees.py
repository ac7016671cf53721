"""The registry that Torch and the libraries around it put their containers in."""

from typing import Any

import torch

from .names import found, internals

tree_flatten = found(lambda: torch.utils._pytree.tree_flatten)
tree_unflatten = found(lambda: torch.utils._pytree.tree_unflatten)


def node_kind(node: Any) -> Any:
    """How Torch's pytrees take `node` apart, or `None` for a leaf.

    Their own `tree_flatten` leaves a reference cycle behind at each call.
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/_pytree.py#L1471
    """
    pytree = internals.utils._pytree
    return pytree.SUPPORTED_NODES.get(pytree._get_node_type(node))

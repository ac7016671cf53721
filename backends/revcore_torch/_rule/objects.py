"""Keeping a rule's Python objects for exactly as long as its saved tensors.

A `ctx` outlives its backward for as long as anyone holds the loss, so the objects hang
on the storage of an empty saved tensor, the *token*. Autograd frees them with it, and a
reversible step drops them with its other residuals and gets new ones from its replay.
Other saved-tensor hooks may hand back a mere copy of the token. Under those we hold the
objects too, until a backward that does not retain the graph.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, final

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from revcore._rule import errors

from .. import _private
from .._replay import frame
from .node import FinishedForward

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.Size)


@final
class ResidualHolder:
    """Gets a `FinishedForward` from a forward to its backwards."""

    def __init__(self, node: FinishedForward) -> None:
        self._node: FinishedForward | None = node
        objects = [
            *node.record.residuals.objects(),
            *node.record.output.objects(),
            *node.call.signature.skeleton.objects(),
            *node.call.options.values(),
        ]
        self._has_token = not all(isinstance(item, _PLAIN) for item in objects)

    def tokens(self) -> list[Tensor]:
        """What to save after the residuals: the token, unless nothing needs freeing."""
        if not self._has_token:
            return []
        token = torch.empty(0, device="cpu")
        storage: Any = token.untyped_storage()
        storage.revcore_node = self._node
        if _foreign_hooks() is None:
            self._node = None
        return [token]

    def open(self, saved: Sequence[Tensor]) -> tuple[FinishedForward, Sequence[Tensor]]:
        """The node, and the saved tensors without the token."""
        node = self._node
        if self._has_token:
            *saved, token = saved
            node = getattr(token.untyped_storage(), "revcore_node", node)
            if not _private.graph_is_retained():
                self._node = None
        assert node is not None
        return node, saved


def guarded_hooks() -> AbstractContextManager[object]:
    """Make foreign hooks safe for what a rule saves.

    One that keeps the very tensor, as `save_on_cpu` does on the CPU, would tie a node to
    its own output in a cycle, and would hide a later write from autograd's check.
    """
    if (hooks := _foreign_hooks()) is None:
        return nullcontext()

    def pack(x: Tensor) -> Any:
        ours = isinstance(getattr(x.grad_fn, "holder", None), ResidualHolder)
        storage = _storage(x)
        place = None if storage is None else weakref.ref(storage)
        return hooks[0](x.detach() if ours else x), place, _private.version(x)

    def unpack(packed: Any) -> Tensor:
        theirs, place, version = packed
        x: Tensor = hooks[1](theirs)
        if place and place() is _storage(x) and _private.version(x) > version:
            raise errors.residual_written(tuple(x.shape))
        return x

    return saved_tensors_hooks(pack, unpack)


def _storage(x: Tensor) -> torch.UntypedStorage | None:
    return x.untyped_storage() if _private.has_storage(x) else None


def _foreign_hooks() -> Any:
    hooks = _private.saved_tensor_hooks()
    return None if hooks is None or hooks[1] is frame._unpack else hooks

"""A tape on Torch: the real graph, with its saved tensors in a store."""

from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor, nn

from revcore._base.types import Function, Tree
from revcore._offload.destination import Destination

from .. import _private
from .._arrays import anchor, flatten, graph_behind, is_inexact, leaves_of
from .._context.discovery import listening
from .._offload.store import OffloadStore
from .versions import WeightChecksums


@final
class TorchRecording:
    """A `revcore._engine.Recording`."""

    @_private.never_compiled
    def __init__(
        self, fn: Function, args: tuple[Tree, ...], destination: Destination | None
    ) -> None:
        if torch.is_inference_mode_enabled() or _private.in_func_transform():
            raise RuntimeError(
                "record: a tape needs ordinary autograd, which `torch.inference_mode` "
                "and the `torch.func` transforms turn off. Call `record` outside them."
            )
        given, self._rebuild = flatten(args)
        self._input_nodes = [_InputNode(x) if _is_inexact(x) else None for x in given]
        self._store = OffloadStore(destination, immediately=False)
        called: list[nn.Module] = []
        try:
            with listening(lambda module, _: called.append(module)):
                output = self._run(fn, given)
            self._roots, self._structure = _private.tree_flatten(output)
            self._store.flush()
        except BaseException:
            self._store.close("their forward failed.")
            raise
        leaves = [x.detach() if isinstance(x, Tensor) else x for x in self._roots]
        self.output = _private.tree_unflatten(leaves, self._structure)
        self.leaves = [x if _is_inexact(x) else None for x in leaves]
        self.nbytes = self._store.nbytes
        # Saved tensors would not do: a checkpoint saves no weight, and reads them again.
        weights: list[Tensor] = [p for m in called for p in m.parameters(False)]
        weights += leaves_of(
            graph_behind(x for x in self._roots if getattr(x, "grad_fn", None))
        )
        # In training, a later forward may update statistics that no backward reads.
        buffers = [b for m in called if not m.training for b in m.buffers(False)]
        self._checksums = WeightChecksums(
            self._store.saved(), weights, [*given, *buffers]
        )

    def match(self, cotangent: Tree) -> list[Any]:
        return self._structure.flatten_up_to(cotangent)

    @_private.never_compiled
    def backward(self, cotangents: Sequence[Tensor | None], keep: bool) -> Tree:
        # Whatever can be found out now is, so that a fault leaves `.grad` as it was.
        self._checksums.check()
        self._store.inspect()
        roots = []
        seeds = []
        for root, cotangent in zip(self._roots, cotangents, strict=True):
            if cotangent is not None and root.requires_grad:
                roots.append(root)
                seeds.append(cotangent)
        for node in filter(None, self._input_nodes):
            node.cotangent = None  # `fn` may have taken gradients of its own.
        if roots:
            torch.autograd.backward(roots, seeds, retain_graph=keep)
        return self._rebuild([node and node.collect() for node in self._input_nodes])

    def close(self) -> None:
        self._store.close("their tape is spent.")
        # A traceback may hold this object for long.
        del self._roots, self._checksums

    def _run(self, fn: Function, given: list[Any]) -> Tree:
        with torch.enable_grad(), self._store.hooks():
            entered = [
                x if node is None else node.enter(x)
                for x, node in zip(given, self._input_nodes, strict=True)
            ]
            return fn(*self._rebuild(entered))


@final
class _InputNode:
    """Where one argument enters the graph, and its cotangent is caught."""

    def __init__(self, x: Tensor) -> None:
        self.cotangent: Tensor | None = None
        self._like = x.shape, x.dtype, x.device

    def enter(self, x: Tensor) -> Tensor:
        """`x` as a tensor that is no leaf. `fn` may write to it, if it is no weight."""
        if x.is_inference():
            x = x.clone()
        elif not isinstance(x, nn.Parameter):
            x = x.detach()
        entered: Tensor = _Enter.apply(self, anchor(x.device), x)
        return entered

    def collect(self) -> Tensor:
        cotangent, self.cotangent = self.cotangent, None
        if cotangent is not None:
            return cotangent
        shape, dtype, device = self._like
        return torch.zeros(shape, dtype=dtype, device=device)


class _Enter(torch.autograd.Function):
    """The identity. It hands the cotangent to its node, and on only to a parameter."""

    @staticmethod
    def forward(ctx: Any, node: _InputNode, anchor: Tensor, x: Tensor) -> Any:
        ctx.node = node
        # Autograd refuses a write to a view, as it would to the parameter itself.
        return x.view_as(x) if ctx.needs_input_grad[2] else x.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        # A reentrant checkpoint makes a backward of its own, so there may be several.
        (cotangent,) = cotangents
        earlier = ctx.node.cotangent
        ctx.node.cotangent = cotangent if earlier is None else earlier + cotangent
        # `.grad` may take over the tensor that it is given.
        return None, None, cotangent.clone() if ctx.needs_input_grad[2] else None


def _is_inexact(x: object) -> bool:
    return isinstance(x, Tensor) and is_inexact(x)

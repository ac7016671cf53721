"""A tape on Torch: the real graph, with its saved tensors on a shelf."""

from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor, nn

from revcore._base.types import Function, Tree
from revcore._offload.destination import Destination
from revcore_torch import _private
from revcore_torch._arrays import flatten
from revcore_torch._context.discovery import listening
from revcore_torch._offload.store import Shelf

from .versions import Seal, weights_behind


@final
class Recording:
    """A `revcore._tape.Recording`."""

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
        self._inlets = [_Inlet(x) if _is_inexact(x) else None for x in given]
        self._shelf = Shelf(destination, at_once=False)
        called: list[nn.Module] = []
        try:
            with listening(called.append):
                output = self._run(fn, given)
            self._roots, self._structure = _private.tree_flatten(output)
            self._shelf.settle()
        except BaseException:
            self._shelf.close("their forward failed.")
            raise
        leaves = [x.detach() if isinstance(x, Tensor) else x for x in self._roots]
        self.output = _private.tree_unflatten(leaves, self._structure)
        self.leaves = [x if _is_inexact(x) else None for x in leaves]
        self.nbytes = self._shelf.nbytes
        weights = weights_behind(self._roots, called)
        # In training, a later forward may update statistics that no backward reads.
        buffers = [b for m in called if not m.training for b in m.buffers(False)]
        self._seal = Seal(self._shelf.saved(), weights, [*given, *buffers])

    def match(self, cotangent: Tree) -> list[Any]:
        return self._structure.flatten_up_to(cotangent)

    @_private.never_compiled
    def backward(self, cotangents: Sequence[Tensor | None], keep: bool) -> Tree:
        # Whatever can be found out now is, so that a fault leaves `.grad` as it was.
        self._seal.check()
        self._shelf.inspect()
        roots, seeds = [], []
        for root, cotangent in zip(self._roots, cotangents, strict=True):
            if cotangent is not None and root.requires_grad:
                roots.append(root)
                seeds.append(cotangent)
        for inlet in filter(None, self._inlets):
            inlet.cotangent = None  # `fn` may have taken gradients of its own.
        if roots:
            torch.autograd.backward(roots, seeds, retain_graph=keep)
        return self._rebuild([inlet and inlet.collect() for inlet in self._inlets])

    def close(self) -> None:
        self._shelf.close("their tape is spent.")
        # A traceback may hold this object for long.
        del self._roots, self._seal

    def _run(self, fn: Function, given: list[Any]) -> Tree:
        with torch.enable_grad(), self._shelf.hooks():
            entered = [
                x if inlet is None else inlet.enter(x)
                for x, inlet in zip(given, self._inlets, strict=True)
            ]
            return fn(*self._rebuild(entered))


@final
class _Inlet:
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
        anchor = torch.empty(0, device=x.device, requires_grad=True)
        entered: Tensor = _Enter.apply(self, anchor, x)
        return entered

    def collect(self) -> Tensor:
        cotangent, self.cotangent = self.cotangent, None
        if cotangent is not None:
            return cotangent
        shape, dtype, device = self._like
        return torch.zeros(shape, dtype=dtype, device=device)


class _Enter(torch.autograd.Function):
    """The identity. It hands the cotangent to an inlet, and on only to a parameter."""

    @staticmethod
    def forward(ctx: Any, inlet: _Inlet, anchor: Tensor, x: Tensor) -> Any:
        ctx.inlet = inlet
        # Autograd refuses a write to a view, as it would to the parameter itself.
        return x.view_as(x) if ctx.needs_input_grad[2] else x.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        # A reentrant checkpoint makes a backward of its own, so there may be several.
        (cotangent,), earlier = cotangents, ctx.inlet.cotangent
        ctx.inlet.cotangent = cotangent if earlier is None else earlier + cotangent
        # `.grad` may take over the tensor that it is given.
        return None, None, cotangent.clone() if ctx.needs_input_grad[2] else None


def _is_inexact(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())

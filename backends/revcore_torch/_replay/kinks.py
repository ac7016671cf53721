"""The kinks of a step's graph, for `revcore._numerics.kinks`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from revcore._base.types import Tree
from revcore._numerics.kinks import Kink, tally

from .. import _arrays, _private
from .frame import Residual
from .host import quietly, tensor, viewed

# By node: the saved tensor that it compares, and with what, if that is not zero.
_COMPARED: dict[str, tuple[Any, ...]] = {
    "Relu": ("result",),
    "LeakyRelu": ("self",),
    "PreluKernel": ("self",),
    "Elu": ("self",),
    "Abs": ("self",),
    "Hardswish": ("self", -3, 3),
    "Hardsigmoid": ("self", -3, 3),
    "Threshold": ("self", "threshold"),
    "Hardtanh": ("self", "min_val", "max_val"),
    "Clamp": ("self", "min", "max"),
    "ClampMin": ("self", "min"),
    "ClampMax": ("self", "max"),
    "Maximum": ("self", "other"),
    "Minimum": ("self", "other"),
    "Fmax": ("self", "other"),
    "Fmin": ("self", "other"),
    "Where": ("condition",),
    "MaskedFill": ("mask",),
    "Mul": (),
}


@quietly
def tally_of(outputs: Tree, start: int) -> Tensor | None:
    """Of the graph behind `outputs` from node `start` on, which must have its residuals."""
    tensors = [x for x in _arrays.flatten(outputs)[0] if isinstance(x, Tensor)]
    with torch.no_grad():
        nodes = _arrays.nodes_since(start, tensors)
        kinks = [kink for node in nodes for kink in _kinks_in(node)]
        if not kinks:
            return None
        backend, sides = viewed([side for kink in kinks for side in kink], counts=True)
        return tensor(tally(backend, list(zip(sides[::2], sides[1::2], strict=True))))


def _kinks_in(node: torch.autograd.graph.Node) -> Iterator[Kink]:
    kind = type(node).__name__.rpartition("Backward")[0]
    if (names := _COMPARED.get(kind)) is None:
        return
    if not names:  # A product has a kink if one factor is a mask.
        factors = (_saved(node, name) for name in ("self", "other"))
        masks = (
            x
            for x in factors
            if isinstance(x, Tensor) and x.dtype == torch.bool and not x.is_nested
        )
        yield from ((_private.local(x), 0) for x in masks)
        return
    x, *bounds = (_saved(node, k) if isinstance(k, str) else k for k in names)
    x = _saved(node, "result") if x is None else x  # It was in place.
    if (
        isinstance(x, Tensor)
        and x.layout == torch.strided
        and not (x.is_complex() or x.is_nested)
    ):
        for bound in bounds or [0]:
            if bound is not None:
                yield _private.local(x), _private.local(bound)


def _saved(node: torch.autograd.graph.Node, name: str) -> Any:
    """A tensor counts only if this step packed it. Reading another would recompute it."""
    found = _private.saved_by(node, name)
    if type(found) is Residual:
        return found.tensor if found.runner is None else None
    return found if isinstance(found, int | float) else None

"""The kinks of a step's graph, for `revcore._numerics.kinks`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from revcore._base.types import Tree
from revcore._numerics.kinks import Kink, tally

from .. import _arrays, _private

# By node: the saved tensor that it compares, and with what, if that is not zero.
_COMPARED = {
    "Relu": ("result",),
    "LeakyRelu": ("self",),
    "PreluKernel": ("self",),
    "Elu": ("self",),
    "Abs": ("self",),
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


def tally_of(outputs: Tree, start: int) -> Tensor | None:
    """Of the graph behind `outputs` from node `start` on, which must have its residuals."""
    tensors = [x for x in _arrays.flatten(outputs)[0] if isinstance(x, Tensor)]
    with torch.no_grad():
        nodes = _arrays.nodes_since(start, tensors)
        kinks = [kink for node in nodes for kink in _kinks_in(node)]
        return tally(_arrays, kinks) if kinks else None


def _kinks_in(node: torch.autograd.graph.Node) -> Iterator[Kink]:
    kind = type(node).__name__.rpartition("Backward")[0]
    if (names := _COMPARED.get(kind)) is None:
        return
    if not names:  # A product has a kink if one factor is a mask.
        factors = (_private.saved_by(node, name) for name in ("self", "other"))
        masks = (x for x in factors if isinstance(x, Tensor) and x.dtype == torch.bool)
        yield from ((_private.local(x), 0) for x in masks)
        return
    x, *bounds = (_private.saved_by(node, name) for name in names)
    x = _private.saved_by(node, "result") if x is None else x  # It was in place.
    if isinstance(x, Tensor) and not x.is_complex() and x.layout == torch.strided:
        for bound in bounds or [0]:
            if bound is not None:
                yield _private.local(x), _private.local(bound)

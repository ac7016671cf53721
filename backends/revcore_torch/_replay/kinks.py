"""The kinks of a step's graph, for `revcore._numerics.kinks`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from revcore._base.types import Tree
from revcore._numerics.kinks import Kink, tally

from .. import _arrays, _private
from .frame import Residual, running_residuals
from .host import quietly, tensor, viewed

# By node: the saved tensor that it compares, and with what, if that is not zero. Masks of
# booleans count whichever node has saved them.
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
    "Softshrink": ("self", "lambd", "-lambd"),
    "Hardshrink": ("self", "lambd", "-lambd"),
    "LinalgVectorNorm": ("self",),
    "Norm": ("self",),
    "Amax": ("self", "result"),
    "Amin": ("self", "result"),
    "Mul": (),
}


@quietly
def tally_of(outputs: Tree, start: int) -> Tensor | None:
    """Of the graph behind `outputs` from node `start` on, which must have its residuals."""
    tensors = [x for x in _arrays.flatten(outputs)[0] if isinstance(x, Tensor)]
    with torch.no_grad():
        nodes = _arrays.nodes_since(start, tensors)
        kinks = [kink for node in nodes for kink in _kinks_in(node)]
        masks = (x.tensor for x in running_residuals() if x.form[1] == torch.bool)
        kinks += [(_private.local(x), 0) for x in filter(_is_dense, masks)]
        if not kinks:
            return None
        backend, sides = viewed([side for kink in kinks for side in kink], counts=True)
        return tensor(tally(backend, list(zip(sides[::2], sides[1::2], strict=True))))


def _kinks_in(node: torch.autograd.graph.Node) -> Iterator[Kink]:
    kind = type(node).__name__.rpartition("Backward")[0]
    if (names := _COMPARED.get(kind)) is None:
        return
    if not names:  # A factor with no gradient may be a mask that was cast.
        for name in "self", "other":
            found = _private.saved_by(node, name)
            is_given = type(found) is Residual and found.role == "argument"
            x: Any = _saved(node, name) if is_given else None
            if _is_dense(x) and x.ndim and x.is_floating_point():
                yield _private.local(x), 0
        return
    x, *bounds = (_saved(node, k) if isinstance(k, str) else k for k in names)
    x = _saved(node, "result") if x is None else x  # It was in place.
    if not _is_dense(x):
        return
    for bound in bounds or [0]:
        if bound is None:
            continue
        if kind in ("Amax", "Amin") and bound.ndim:
            axes = _private.reduced_axes(node, x.ndim)
            bound = bound.reshape(
                [1 if i in axes else n for i, n in enumerate(x.shape)]
            )
        yield _private.local(x), _private.local(bound)


def _is_dense(x: Any) -> bool:
    is_strided = isinstance(x, Tensor) and x.layout == torch.strided
    return is_strided and not (x.is_complex() or x.is_nested)


def _saved(node: torch.autograd.graph.Node, name: str) -> Any:
    """A tensor counts only if this step packed it. Reading another would recompute it."""
    if name.startswith("-"):
        return -_saved(node, name[1:])
    found = _private.saved_by(node, name)
    if type(found) is Residual:
        return found.tensor if found.runner is None else None
    return found if isinstance(found, int | float) else None

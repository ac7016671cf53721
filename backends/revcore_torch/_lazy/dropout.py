"""Recording dropout. Its mask is drawn whole, as in the plain model, but as booleans."""

from typing import Any

import torch
from torch import Tensor

from .. import _private
from .._context.draws import drawing
from .arguments import operation, window_of
from .layout import Layout
from .tensor import Contents, Hollow

aten = torch.ops.aten


def noise(args: Any, kwargs: dict[str, Any]) -> Any:
    """`bernoulli_`, which Torch's dropout is made of unless the device has a kernel."""
    x, *rest = args
    # Only the CPU is known to draw the same numbers for every dtype.
    if not (_is_all_of_it(x) and x.contents.device.type == "cpu"):
        return NotImplemented
    if x.contents.recipe.requires_grad:
        return NotImplemented
    mask = drawing(aten.bernoulli_.float, _blank(x, torch.bool), *rest, **kwargs)
    recipe = operation(_as_numbers, [x, mask], x.window())
    assert recipe is not None
    x.contents.follow(recipe)
    return x


def _as_numbers(rows: Tensor, mask: Tensor) -> Tensor:
    return mask.expand_as(rows).to(rows.dtype)


def fused(x: Hollow, p: float, train: bool | None) -> Any:
    """`native_dropout`, whose kernel draws by its input's dtype and strides."""
    window = x.window()
    if not _is_all_of_it(x) or train is False or not 0 < p < 1:
        return NotImplemented
    assert window is not None
    assert window.axis is not None
    mask = drawing(aten.native_dropout.default, _blank(x, x.dtype), p, train)[1]

    def fn(rows: Tensor, own: Tensor) -> Any:
        return aten.native_dropout_backward(rows, own.expand_as(rows), 1 / (1 - p))

    like = _private.hollow(x.shape, x.stride())
    recipe = operation(fn, [x, mask], window_of(like, window.axis))
    assert recipe is not None
    layout = Layout.of(like, window.axis)
    contents = Contents(x.contents.source, recipe, layout, x.contents.is_narrow)
    return x.of(contents, like), mask


def _is_all_of_it(x: Any) -> bool:
    if not isinstance(x, Hollow) or (window := x.window()) is None:
        return False
    height, width, _ = x.contents.layout
    is_dense = x.numel() == height * width and 0 not in x.stride()
    return is_dense and window.axis is not None and x.numel() > 0


def _blank(x: Hollow, dtype: torch.dtype) -> Tensor:
    device = x.contents.device
    return torch.empty_strided(x.shape, x.stride(), dtype=dtype, device=device)

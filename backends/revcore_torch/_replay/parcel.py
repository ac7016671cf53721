"""Having autograd save what is not a tensor, so that a replay supplies its own."""

from typing import Any, final

import torch
from torch import Tensor

from .. import _private


@final
class Parcel(Tensor):
    """A tensor with no elements, which holds `contents`."""

    __torch_function__ = _private.no_torch_function  # type: ignore[assignment]

    contents: Any

    @classmethod
    def of(cls, contents: object) -> "Parcel":
        parcel: Parcel = _private.empty_wrapper(cls)
        parcel.contents = contents
        return parcel

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_detach = func is torch.ops.aten.detach.default
        return cls.of(args[0].contents) if is_detach else NotImplemented


def has_contents(x: Tensor) -> bool:
    """Whether it is a lazy tensor, or a parcel of what one needs."""
    return type(x) is not Tensor and hasattr(vars(x).get("contents"), "held")


def held_by(x: Any) -> list[Tensor]:
    """The activations that a saved tensor keeps alive."""
    return x.contents.held(x) if has_contents(x) else [x]

"""Taking over from the checkpointing that a Hugging Face layer does itself.

Such a layer hands its own `forward` to the function that it keeps under `NAME`. Inside our
replay, that would run the layer a third time, and hide its parts from the tiles.
"""

from functools import partial
from typing import Any, final

from torch import nn
from torch.utils.checkpoint import checkpoint

from revcore._base.types import Function
from revcore._strategies.strategies import Store

from .setup import role_of

NAME = "_gradient_checkpointing_func"


def has_own(layer: nn.Module) -> bool:
    return hasattr(layer, "gradient_checkpointing")


def must_keep_own(layer: Any) -> bool:
    """Whether it checkpoints with a function that may do more, such as offload."""
    own = vars(layer).get(NAME)
    is_on = own is not None and layer.training and layer.gradient_checkpointing
    return is_on and not _is_torchs(own)


def _is_torchs(own: Function) -> bool:
    has_context = "context_fn" in getattr(own, "keywords", ())
    return getattr(own, "func", own) is checkpoint and not has_context


@final
class Bypass:
    """Stands under `NAME` in a wrapped layer's class, and leaves its own entry alone."""

    def __get__(self, layer: Any, kind: Any = None) -> Any:
        if layer is None:
            return self
        if NAME not in layer.__dict__:
            raise AttributeError(NAME)
        return partial(_run, layer, layer.__dict__[NAME])

    def __set__(self, layer: Any, own: Function) -> None:
        vars(layer)[NAME] = own

    def __delete__(self, layer: Any) -> None:
        del vars(layer)[NAME]


def _run(layer: Any, own: Function, fn: Any, /, *args: Any, **options: Any) -> Any:
    """A checkpoint of only a part of the layer lowers the peak, and so it stays."""
    role = role_of(layer)
    is_ours = role is not None and not isinstance(role.setup.memory, Store)
    if is_ours and _is_torchs(own) and _runs(fn, layer) and not options:
        return fn(*args)
    return own(fn, *args, **options)


def _runs(fn: Any, layer: nn.Module) -> bool:
    """Whether `fn` is the call of `layer`, or its `forward`."""
    if isinstance(fn, partial):
        fn, owner = fn.func, fn.args[0] if fn.args else None
    else:
        owner = None
    is_whole = getattr(fn, "__name__", "") in ("forward", "_wrapped_call_impl")
    return is_whole and getattr(fn, "__self__", owner) is layer

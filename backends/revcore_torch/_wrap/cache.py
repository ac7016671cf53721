"""Leaving out the key-value cache that a training step has not asked for.

A Hugging Face model fills one by default, which would keep the keys and values of every
layer. Its place in the output is taken by a `NoCache`, which refuses to be used.
"""

import inspect
from dataclasses import fields, replace
from typing import Any, NoReturn, Self, final

from torch import nn

# What transformers calls a cache, among both a model's arguments and its outputs.
_NAMES = "cache", "past_key_values", "cache_params", "past_buckets_states", "state"


class MissingCacheError(RuntimeError, AttributeError):
    """Raised by a `NoCache`. It is an `AttributeError` too, so that `hasattr` works."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "A wrapped model makes no key-value cache in a training step unless it is "
            "asked to, so there is none to use here. Pass `use_cache=True` to the forward "
            "that should fill it."
        )


@final
class NoCache:
    """A stand-in that can be passed around as a cache can, and raises at every use."""

    def __init__(self, *_: object) -> None:
        """`DataParallel` gathers an output by calling its class on an iterator."""

    def _refuse(self, *_: object) -> NoReturn:
        raise MissingCacheError

    __getattr__ = __getitem__ = __len__ = __next__ = _refuse

    def __iter__(self) -> Self:
        return self

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "<no cache: pass use_cache=True to have one>"


_NO_CACHE = NoCache()


def positional_names(model: nn.Module) -> list[str] | None:
    """The model's positional names, if its config may turn on a cache by default."""
    try:
        parameters = inspect.signature(model.forward).parameters
    except (TypeError, ValueError):  # A scripted module has no signature.
        return None
    if "use_cache" not in parameters or not hasattr(model, "config"):
        return None
    return [k for k, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]


def refuse_no_cache(args: Any, kwargs: Any) -> None:
    for x in (*args, *kwargs.values()):
        if type(x) is NoCache:
            raise MissingCacheError


def may_leave_out(model: Any, names: list[str] | None, args: Any, kwargs: Any) -> bool:
    """Whether nobody has asked for a cache, and the output has a field to say so in."""
    if names is None:
        return False
    given = dict(zip(names, args, strict=False)) | kwargs
    if any(given.get(name) is not None for name in ("use_cache", *_NAMES)):
        return False
    if "use_cache" in names[: len(args)]:
        return False
    return_dict = given.get("return_dict")
    return (
        getattr(model.config, "return_dict", False)
        if return_dict is None
        else return_dict
    )


def marked(model: Any, output: Any) -> Any:
    """`output`, with a `NoCache` where the plain model's has a cache."""
    config = model.config
    configs = (
        config,
        getattr(config, "text_config", None),
        getattr(config, "decoder", None),
    )
    is_default = any(getattr(own, "use_cache", False) for own in configs)
    if not (is_default and hasattr(output, "__dataclass_fields__")):
        return output
    name = next((f.name for f in fields(output) if f.name in _NAMES), None)
    if name is None or getattr(output, name) is not None:
        return output
    new = replace(output, **{name: _NO_CACHE})  # Its items keep their order.
    for key in (
        [key for key in output if key not in new] if isinstance(new, dict) else ()
    ):
        new[key] = output[key]
    vars(new).update(vars(output) | vars(new))
    return new

"""Finding the framework that a rule's arguments belong to."""

from collections.abc import Iterator, MappingView, Sequence
from typing import Any, cast

from .._base import parts
from .._base.backend import describe, framework_of, frameworks_in
from .._base.trees import partition
from .._base.types import Array, Function, Tree
from .call import Rules, Signature, specs_of, title


def rules_for(framework: str) -> Rules:
    """How `framework` lowers a rule."""
    return cast(Rules, getattr(parts, f"{framework}_rules"))


def bind(
    kind: str, forward: Function, args: tuple[Tree, ...], options: dict[str, Any]
) -> tuple[list[Array], Signature]:
    """Take the arrays out of a call's arguments, and refuse any that would be missed."""
    found = [name for name in map(framework_of, args) if name]
    found = found or list(frameworks_in(args))
    if not found:
        _refuse_iterators(kind, forward, args)
        raise TypeError(
            f"{title(kind, forward)} found no torch.Tensor or jax.Array in its "
            f"arguments ({', '.join([describe(arg) for arg in args])}). Pass arrays, "
            "alone or in tuples, lists and dicts; for a module, `list(module."
            "parameters())`."
        )
    framework, rules = found[0], rules_for(found[0])
    backend = rules.backend
    arrays, skeleton = partition(backend, args)
    _refuse_iterators(kind, forward, skeleton.objects())
    signature = Signature(kind, forward, rules, skeleton, specs_of(arrays))
    for index, x in enumerate(arrays):
        if framework_of(x) != framework:
            raise TypeError(
                f"{signature}: {signature.array(index)} is {describe(x)}, but the other "
                f"arrays belong to {framework}. Convert them all to one framework."
            )
    for name, option in options.items():
        if partition(backend, option)[0]:
            raise TypeError(
                f"{signature}: the keyword `{name}` holds an array, which would get no "
                "gradient. Pass arrays by position."
            )
    return arrays, signature


def _refuse_iterators(kind: str, forward: Function, leaves: Sequence[object]) -> None:
    for leaf in leaves:
        if isinstance(leaf, (Iterator, MappingView)):
            raise TypeError(
                f"{title(kind, forward)} was passed a {type(leaf).__name__}, and "
                "arrays inside one would get no gradient. Pass a list, as in "
                "`list(module.parameters())`, or a dict, as in "
                "`dict(module.named_parameters())`."
            )

"""What rules ask of a framework, and how they find out which one is meant."""

import sys
from collections.abc import Callable, Iterator, MappingView, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from revcore._base.backend import describe, framework_of, load_part
from revcore._base.state import Spec
from revcore._base.types import Array, Function, Tree

from .call import Lowering, Signature, specs_of, title
from .trees import split


class Host(Protocol):
    """The way to NumPy and back. Each backend's `_host_rule` is an instance."""

    def to_host(self, x: Array) -> Any:
        """A NumPy copy of `x`, of `host_dtype(x.dtype)`."""

    def from_host(self, x: Any, like: Array) -> Array:
        """A copy of a NumPy array, on the device of `like`."""

    def host_dtype(self, dtype: Any) -> Any:
        """The NumPy dtype that stands for one of NumPy's or the framework's."""

    def on_host(
        self, fn: Callable[..., list[Any]], like: list[Spec], arrays: list[Array]
    ) -> list[Array]:
        """`fn` of NumPy copies of `arrays`, per example under `vmap`. No derivative."""

    def is_staged(self, arrays: list[Array]) -> bool:
        """Whether `on_host` may run later, and any number of times."""

    def uncompiled(self, fn: Function, *args: Any) -> Any:
        """`fn(*args)`, hidden from a compiler that would try to trace NumPy code."""

    def constant_copy(self, x: Array) -> Array:
        """`x` with no derivative, such that writing it leaves `x` as it is."""

    def float64(self) -> AbstractContextManager[object]:
        """A block in which arrays can have 64 bits."""

    def pull_back(
        self,
        fn: Callable[..., list[Array]],
        arrays: list[Array],
        cotangents: list[Array],
    ) -> list[Array]:
        """The framework's own vector-Jacobian product, as an adjoint."""


def lowering(framework: str) -> Lowering:
    """How `framework` lowers a rule."""
    if framework == "torch":
        # `torch.compile` can trace an import statement, but not `importlib`.
        import revcore_torch._rule.lowering as module

        return cast(Lowering, module)
    return cast(Lowering, load_part(framework, "rule.lowering"))


def host(framework: str) -> Host:
    """How `framework` reaches the host."""
    return cast(Host, load_part(framework, "rule.host"))


def framework_in(args: tuple[Tree, ...]) -> str | None:
    """The framework of the first array in `args`, however deep."""
    for arg in args:
        if found := framework_of(arg):
            return found
    for framework in ("torch", "jax"):
        if sys.modules.get(framework) is not None:
            leaves, _ = lowering(framework).flatten(args)
            if any(framework_of(leaf) == framework for leaf in leaves):
                return framework
    return None


def bind(
    kind: str, forward: Function, args: tuple[Tree, ...], options: dict[str, Any]
) -> tuple[list[Array], Signature]:
    """Take the arrays out of a call's arguments, and refuse any that would be missed."""
    framework = framework_in(args)
    if framework is None:
        _refuse_iterators(kind, forward, args)
        raise TypeError(
            f"{title(kind, forward)} found no torch.Tensor or jax.Array in its "
            f"arguments ({', '.join([describe(arg) for arg in args])}). Pass arrays, "
            "alone or in tuples, lists and dicts; for a module, `list(module."
            "parameters())`."
        )
    backend = lowering(framework)
    arrays, layout = split(backend, args)
    _refuse_iterators(kind, forward, layout.objects())
    signature = Signature(kind, forward, framework, backend, layout, specs_of(arrays))
    for index, x in enumerate(arrays):
        if framework_of(x) != framework:
            raise TypeError(
                f"{signature}: {signature.array(index)} is {describe(x)}, but the other "
                f"arrays belong to {framework}. Convert them all to one framework."
            )
    for name, option in options.items():
        if split(backend, option)[0]:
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

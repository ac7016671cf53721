"""What rules ask of a framework, and how they find out which one is meant."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, cast

from ._backend import framework_of, load_part
from ._state import Spec
from ._types import Array, Function, Tree

if TYPE_CHECKING:
    from ._rule_call import Call, Memo


class Lowering(Protocol):
    """Custom gradients on one framework. Each backend's `_rule` is an instance."""

    @property
    def xp(self) -> Any:
        """The framework's array API namespace."""

    def flatten(self, tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
        """The leaves of a pytree, and how to make its like from other leaves."""

    def children(self, node: Tree) -> list[Tree] | None:
        """What a pytree node holds, one level down, or `None` for a leaf."""

    def is_inexact(self, x: Array) -> bool:
        """Whether an array, or a `Spec`, has derivatives."""

    def apply(self, call: "Call", arrays: list[Array]) -> tuple[list[Array], "Memo"]:
        """The outputs of `call.forward`, with `call.backward` as their derivative."""

    def is_writable(self, *arrays: Array) -> bool:
        """Whether writing to a slice of these saves memory, unseen by autodiff."""

    def sum_of_slices(self, fn: Function, axis: int, arrays: list[Array]) -> Array:
        """`fn(*arrays)`, which sums over `axis`, in slices if the compiler needs them.

        An array of length 1 along `axis` is broadcast.
        """

    def after(self, x: Array, earlier: Array) -> Array:
        """`x`, such that a compiler computes `earlier` before anything that uses it."""

    def is_readable(self, x: Array) -> bool:
        """Whether Python can branch on `x` now, without waiting for a device."""

    def may_be_differentiated(self, x: Array) -> bool:
        """False if no backward will ask for the cotangent of `x`."""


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
        import revcore_torch._rule as module

        return cast(Lowering, module)
    return cast(Lowering, load_part(framework, "rule"))


def host(framework: str) -> Host:
    """How `framework` reaches the host."""
    return cast(Host, load_part(framework, "host_rule"))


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

"""What the core asks of a framework, and how it picks one."""

import importlib
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeVar, cast

from .types import Array, Function, Tree

F = TypeVar("F", bound=Function)

# Framework: the name of its array class, and the package that lowers to it.
_FRAMEWORKS = {"torch": ("Tensor", "revcore_torch"), "jax": ("Array", "revcore_jax")}


class Backend(Protocol):
    """The mechanics of one framework. Each backend package is an instance."""

    @property
    def xp(self) -> Any:
        """The framework's array API namespace."""

    def flatten(self, tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
        """The leaves of a pytree, and how to make its like from other leaves."""

    def detach(self, x: Array) -> Array:
        """`x`, with no derivative."""

    def attach(
        self, decode: Function, planes: Sequence[Array], terms: Sequence[Array]
    ) -> Array:
        """`decode(planes)`, with the derivatives of `sum(terms)`, to any order."""

    def add_into(self, scratch: Array, other: Array) -> Array:
        """`scratch + other`, where `scratch` may be overwritten."""

    def round_into(self, scratch: Array) -> Array:
        """`round(scratch)`, where `scratch` may be overwritten."""

    def accumulate(self, plane: Array, steps: Array, size: float) -> Array:
        """`plane + size * steps`, in the plane's wider dtype, and perhaps in place."""

    def fuse(self, formula: F) -> F:
        """`formula`, or something faster. Its first argument is hashable."""

    def most_shards(self) -> int:
        """Over how many devices one array may be spread."""

    def project(self, x: Array, axis: int, probes: Function) -> Array:
        """`einsum("ki,ij,kj->k", rows, x, columns)`, where `j` is the axes from `axis` on.

        The probes are constants. `probes(xp, count, side, dtype, device)` makes those of
        so many rows, with `side` 0, or columns, with 1. With no axes, `i` has weight 1.
        """

    def device_of(self, x: Array) -> Any:
        """The `device=` with which to create an array that will meet `x`."""

    def prefers_float64(self, x: Array) -> bool:
        """Whether one float64 plane is the best accumulator where `x` lives."""


def framework_of(x: object) -> str | None:
    """The framework whose array `x` is. This imports none."""
    for name, (array, _) in _FRAMEWORKS.items():
        if isinstance(x, getattr(sys.modules.get(name), array, ())):
            return name
    return None


def load(framework: str) -> Backend:
    """The backend for `framework`."""
    package = _FRAMEWORKS[framework][1]
    return cast(Backend, sys.modules.get(package) or importlib.import_module(package))


def load_part(framework: str, part: str) -> ModuleType:
    """The module of a backend that lowers one feature, imported on first use."""
    return importlib.import_module(f"{_FRAMEWORKS[framework][1]}._{part}")


def require(package: str, *, extra: str, by: str) -> ModuleType:
    """Import `package`, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"`{by}` needs {package}, which is not installed. Run `pip install "
            f'{package}`, or `pip install ".[{extra}]"` in a clone of revcore.',
            name=package,
        ) from error


def describe(x: object) -> str:
    """What `x` is, for an error message."""
    if framework := framework_of(x):
        array = cast(Array, x)
        dtype = str(array.dtype).removeprefix("torch.")
        return f"a {framework} array of {dtype} and shape {tuple(array.shape)}"
    if isinstance(x, tuple | list):
        return f"a {type(x).__name__} of {len(x)}"
    if x is None:
        return "None"
    kind = type(x)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    return f"an object of type {module}{kind.__qualname__}"

"""What the core asks of a framework, and how it picks one."""

import importlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast

from array_api_compat import array_namespace

from . import parts
from .types import Array, Function, Tree

# The class of each framework's arrays. The package `revcore_<name>` lowers to it.
FRAMEWORKS = {"torch": "Tensor", "jax": "Array"}


Number: TypeAlias = Literal["real", "complex", "integer", "bool", "key"]


class Opened(NamedTuple):
    """A pytree node's children, their indices, keys or field names, and its maker."""

    keys: Sequence[Hashable]
    children: Sequence[Tree]
    rebuild: Callable[..., Tree]


class Backend(Hashable, Protocol):
    """The array mechanics of one framework. Each backend's `_arrays` is an instance."""

    name: str
    array_type: Any

    @property
    def xp(self) -> Any:
        """The framework's array API namespace."""

    def flatten(self, tree: Tree) -> tuple[list[Any], Callable[[Sequence[Any]], Tree]]:
        """The leaves of a pytree, and how to make its like from other leaves."""

    def open_node(self, node: Tree) -> Opened | None:
        """One level of a pytree, or `None` for a leaf."""

    def is_inexact(self, x: Array) -> bool:
        """Whether an array, or anything else with a dtype, has derivatives."""

    def number(self, x: Array) -> Number:
        """What the elements of an array, or of anything else with a dtype, are."""

    def key_data(self, x: Array, /) -> Array:
        """The integers in a random key."""

    def complex(self, real: Array, imaginary: Array, /) -> Array:
        """The complex array with these parts."""

    def key_for(self, key: Any, index: Any, /) -> Any:
        """The random key of one slice of a `chunked` call."""

    def detach(self, x: Array, /) -> Array:
        """`x`, with no derivative."""

    def attach(
        self, decode: Function, planes: Sequence[Array], terms: Sequence[Array]
    ) -> Array:
        """`decode(planes)`, with the derivatives of `sum(terms)`, to any order."""

    def update_stream(
        self,
        stream: Any,
        value: Array,
        sign: int,
        dtype: Any,
        sketch: Function | None,
        /,
    ) -> tuple[Any, Any]:
        """`revcore._numerics.grid.update_stream`, or a kernel with the same bits."""

    def fuse(self, formula: Function, /) -> Function:
        """`formula`, or something faster. Its first argument is hashable."""

    def bits(self, x: Array, /) -> Array:
        """The bits of floats of 32 or 64, as signed integers."""

    def is_sharded(self, x: Array, axis: int, /) -> bool:
        """Whether its type says that this axis is spread over devices."""

    def ulp(self, x: Array, /) -> Array:
        """The gap from a float that is not negative to the next."""

    def most_shards(self) -> int:
        """Over how many devices one array may be spread."""

    def projector(
        self,
        shape: tuple[int, ...],
        axis: int,
        dtype: Any,
        device: Any,
        probes: Function,
    ) -> Function:
        """`x -> einsum("ki,ij,kj->k", rows, x, columns)`; `j` is the axes from `axis` on.

        The probes are constants. `probes(xp, count, side, dtype, device)` makes those of
        so many rows, with `side` 0, or columns, with 1. With no axes, `i` has weight 1.
        """

    def norm(self, x: Array, /) -> Array:
        """The Euclidean norm of all of `x`."""

    def device_of(self, x: Array) -> Any:
        """The `device=` with which to create an array that will meet `x`."""

    def prefers_float64(self, x: Array) -> bool:
        """Whether one float64 plane is the best accumulator where `x` lives."""

    def known(self, x: Array) -> Any:
        """The elements of `x` as nested lists, or `None` if it is only being traced."""

    def matmul(self, a: Array, b: Array, /) -> Array:
        """`a @ b` in their own dtype, whatever autocast or the device would prefer."""

    def invert_triangle(self, matrix: Array, *, upper: bool) -> Array:
        """The inverse of a triangular matrix."""

    def lu(self, matrix: Array, /) -> tuple[Array, Array, Array]:
        """The matrices `P`, `L` and `U` whose product is `matrix`."""


def framework_of(x: object) -> str | None:
    """The framework whose array `x` is. This imports none."""
    for name, array in FRAMEWORKS.items():
        if isinstance(x, getattr(sys.modules.get(name), array, ())):
            return name
    return None


def load(framework: str) -> Backend:
    """The backend for `framework`."""
    return cast(Backend, getattr(parts, f"{framework}_arrays"))


def frameworks_in(tree: Tree) -> Iterator[str]:
    """The frameworks whose arrays `tree` holds. Each knows only its own containers.

    Take no more than is needed: Torch's compiler cannot trace JAX's `flatten`.
    """
    for name in FRAMEWORKS:
        if sys.modules.get(name) and name in map(
            framework_of, load(name).flatten(tree)[0]
        ):
            yield name


def backend_of(x: Array) -> Backend:
    """The backend of an array."""
    framework = framework_of(x)
    assert framework is not None
    return load(framework)


def namespace_of(x: Array, *others: Array) -> Any:
    """`array_namespace`, of whose caches Torch's compiler would warn."""
    return (
        load("torch").xp if framework_of(x) == "torch" else array_namespace(x, *others)
    )


def array_types() -> tuple[type, ...]:
    """Those of the frameworks that are imported."""
    return tuple(
        [
            getattr(sys.modules[name], kind)
            for name, kind in FRAMEWORKS.items()
            if sys.modules.get(name)
        ]
    )


def wide(xp: Any, dtype: Any) -> Any:
    """The real dtype to compute in: that of `dtype`, but at least float32."""
    return xp.float64 if dtype in (xp.float64, xp.complex128) else xp.float32


def widened(xp: Any, x: Array) -> Array:
    """A real `x` in at least float32."""
    return xp.astype(x, wide(xp, x.dtype), copy=False)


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

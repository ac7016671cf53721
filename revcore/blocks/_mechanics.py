"""What the blocks ask of a framework, beyond the array API."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, cast

from revcore._base.backend import framework_of, load, load_part
from revcore._base.types import Array, Function, Tree
from revcore._numerics.checks import DeferredCheck

Solver: TypeAlias = Callable[[Function, Array], Array]
"""Takes `g` and `b`, and gives the `x` for which `x + g(x) = b`."""


class Mechanics(Protocol):
    """Each backend's `_blocks` module is an instance."""

    def known(self, x: Array) -> Any:
        """The elements of `x` as nested lists, or `None` if it is only being traced."""

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b` in their own dtype, whatever autocast or the device would prefer."""

    def invert_triangle(self, matrix: Array, *, upper: bool) -> Array:
        """The inverse of a triangular matrix."""

    def lu(self, matrix: Array) -> tuple[Array, Array, Array]:
        """The matrices `P`, `L` and `U` whose product is `matrix`."""

    def while_loop(self, go_on: Function, step: Function, carry: Tree) -> Tree:
        """Apply `step` for as long as `go_on` holds. It is not differentiated."""

    def report(self, check: DeferredCheck) -> None:
        """Report the check if it has failed."""

    def freeze(self, f: Function, x: Array) -> tuple[Array, Function]:
        """`f(x)`, and `f` as that call found it.

        The latter repeats the call's random draws, and changes no module's state.
        """

    def root(self, f: Function, y: Array, solve: Solver) -> Array:
        """`solve(f, y)` for a frozen `f`, differentiated implicitly."""

    def jacobian(self, f: Function, x: Array) -> Array:
        """The Jacobian of each row of `f(x)` by that row of `x`, differentiably."""


def _framework(x: Array) -> str:
    framework = framework_of(x)
    assert framework is not None
    return framework


def mechanics_of(x: Array) -> Mechanics:
    return cast(Mechanics, load_part(_framework(x), "blocks"))


def namespace_of(x: Array) -> Any:
    return load(_framework(x)).xp


def device_of(x: Array) -> Any:
    return load(_framework(x)).device_of(x)


def detach(x: Array) -> Array:
    return load(_framework(x)).detach(x)


def widened(x: Array) -> Array:
    """`x` in at least float32."""
    xp = namespace_of(x)
    return xp.astype(x, xp.result_type(x.dtype, xp.float32), copy=False)

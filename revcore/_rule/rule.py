"""A custom gradient, written once for every framework."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, final

from .._base.arguments import require_callable
from .._base.callables import name_of
from .._base.pickles import stored_as
from .._base.types import Function, Tree
from .call import RuleCall
from .check import compare
from .dispatch import bind


@stored_as("revcore._rule")
@final
@dataclass(frozen=True, repr=False)
class Rule:
    """A function with a hand-written backward, callable on either framework.

    Arguments, output and residuals are pytrees. Leaves that are not arrays pass through
    untouched, as do keyword arguments, which must hold no array. Everything that needs
    a gradient must be an argument, and not in a closure.

    Args:
        forward: `(*args) -> (output, residuals)`. Arrays among the residuals are saved
            the framework's way. Any other object lives as long as the graph. A second
            derivative through an array that is neither an argument nor an output runs
            `forward` again, and is an error if its code has another derivative.
        backward: `(residuals, cotangent, needs) -> cotangents`, one for each positional
            argument, with `None` for zero. `cotangent` mirrors the output, with `None`
            for integers. `needs` mirrors the arguments, and is true where a cotangent
            is wanted. On complex numbers, compute the conjugate transpose.
        overwrites: The positions of the arguments that `forward` may write, as in
            `x *= 2`. Callers must use the output in their place from then on. If there
            are any, `backward` may write its cotangent.

    Examples:
        >>> def square(x):
        ...     return x * x, x
        >>> Rule(square, lambda x, cotangent, needs: (2 * x * cotangent,))
        Rule(square)
    """

    forward: Function
    backward: Function
    _: KW_ONLY
    overwrites: Sequence[int] = ()

    def __post_init__(self) -> None:
        require_callable("Rule", forward=self.forward, backward=self.backward)
        positions = self.overwrites
        if not isinstance(positions, tuple | list | range) or not all(
            type(position) is int and position >= 0 for position in positions
        ):
            raise TypeError(
                f"Rule: `overwrites` is {positions!r}, but must list the positions of "
                "arguments, counted from 0, such as `overwrites=[0]`."
            )
        object.__setattr__(self, "overwrites", tuple(sorted(set(positions))))

    def __repr__(self) -> str:
        option = f", overwrites={list(self.overwrites)}" if self.overwrites else ""
        return f"Rule({name_of(self.forward)}{option})"

    def __call__(self, *args: Tree, **options: Any) -> Tree:
        arrays, signature = bind("Rule", self.forward, args, options)
        return RuleCall(
            signature,
            self.forward,
            self.backward,
            options=options,
            overwrites=self.overwrites,
        ).run(arrays)

    def check(
        self, *args: Tree, tolerance: float | None = None, **options: Any
    ) -> dict[str, float]:
        """Compare the backward with finite differences of the forward, at `args`.

        It works on float64 copies, along a few random directions for each array, so
        `args` are never written and may be of any size. Call it outside `jit`.

        Args:
            tolerance: The relative error allowed. By default 1e-5, or 1e-2 if the
                forward gives fewer than 64 bits even then.

        Returns:
            The relative error of each floating array's cotangent, by name.

        Raises:
            AssertionError: If one is wrong. The message names it.
        """
        arrays, signature = bind("Rule", self.forward, args, options)
        return compare(lambda *a: self(*a, **options), signature, arrays, tolerance)

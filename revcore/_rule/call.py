"""One call of a rule, as the backends see it: flat lists of arrays, checked."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, final

from .._base.backend import Backend, describe, framework_of
from .._base.callables import name_of, reachable
from .._base.state import Spec
from .._base.trees import Skeleton, partition
from .._base.types import Array, Function, Tree
from .trees import Mismatch, align, paths, places


class Rules(Protocol):
    """Custom gradients on one framework. Each backend's `_rule/lowering` is one."""

    @property
    def backend(self) -> Backend:
        """The same framework's arrays."""

    def apply(
        self, call: "RuleCall", arrays: list[Array]
    ) -> tuple[list[Array], "ForwardRecord"]:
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


class ForwardRecord(NamedTuple):
    """What a forward leaves for its backward, besides arrays."""

    residuals: Skeleton
    output: Skeleton
    like: list[Spec]


@final
class Signature:
    """The arguments of one call, without their arrays, and how errors name them."""

    def __init__(
        self, kind: str, forward: Function, rules: Rules, skeleton: Skeleton, like: Any
    ) -> None:
        self._kind, self._forward = kind, forward
        self.rules, self.backend, self.skeleton = rules, rules.backend, skeleton
        self.like: list[Spec] = like

    def __str__(self) -> str:
        return title(self._kind, self._forward)

    def argument(self, position: int, path: str = "") -> str:
        """Such as "argument 1 (`weights['a']`)"."""
        try:
            parameters = list(inspect.signature(self._forward).parameters.values())
        except (TypeError, ValueError):  # A builtin.
            parameters = []
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        name = names[position] if position < len(names) else f"args[{position}]"
        return f"argument {position} (`{name}{path}`)"

    def array(self, index: int) -> str:
        """The argument, or the part of one, that is the array of this index."""
        return next(
            self.argument(position, path)
            for position, template in enumerate(self.skeleton.template())
            for found, path in paths(self.backend, template)
            if found == index
        )

    def pair(self, result: object) -> tuple[Tree, Tree]:
        """What a forward returned, if it is an output and residuals."""
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                f"{self}: the forward returned {describe(result)}, but must return a "
                "pair `(output, residuals)`. With nothing to keep, return "
                "`output, None`."
            )
        return result[0], result[1]

    def cotangents(self, result: Tree) -> list[Any]:
        """What a backward returned for each array, or `None` where it has no use."""
        templates = self.skeleton.template()
        if len(templates) == 1 and not isinstance(result, tuple | list):
            result = (result,)
        if not isinstance(result, tuple | list) or len(result) != len(templates):
            names = ", ".join([self.argument(i) for i in range(len(templates))])
            raise TypeError(
                f"{self}: the backward returned {describe(result)}, but must return a "
                f"tuple of {len(templates)}, with a cotangent or None for each of: "
                f"{names}."
            )
        found: list[Any] = [None] * len(self.like)
        for position, template in enumerate(templates):
            try:
                pairs = align(self.backend, template, result[position])
            except Mismatch as fault:
                raise TypeError(
                    f"{self}: the backward returned {fault.got} for "
                    f"{self.argument(position, fault.path)}, which is {fault.want}. A "
                    "cotangent has the structure of its argument, with None for any "
                    "part that is zero."
                ) from None
            for index, cotangent in pairs:
                if self.backend.is_inexact(self.like[index]):
                    found[index] = cotangent
        return found

    def misfit(self, index: int, got: str, advice: str) -> str:
        """The message for a cotangent that does not look like its argument."""
        shape, dtype = self.like[index]
        return (
            f"{self}: the backward returned {got} for {self.array(index)}, which is of "
            f"{str(dtype).removeprefix('torch.')} and shape {shape}. {advice}"
        )


RESHAPE = "Give it that shape, by summing over any axes that the forward broadcast."
CAST = "Cast it to that dtype."


@final
class RuleCall:
    """A rule bound to everything but its arrays. It holds none of them.

    Attributes:
        overwritten: The indices of the arrays that `forward` may write.
        primal: Used in place of `forward` where no backward can follow.
    """

    def __init__(
        self,
        signature: Signature,
        forward: Function,
        backward: Function,
        *,
        options: dict[str, Any],
        overwrites: Sequence[int] = (),
        primal: Function | None = None,
    ) -> None:
        self.signature, self.options = signature, options
        self._forward, self._backward = forward, backward
        self._primal = primal or forward
        templates = signature.skeleton.template() if overwrites else ()
        self.overwritten: list[int] = []
        for position in overwrites:
            if position >= len(templates):
                raise TypeError(
                    f"{signature}: `overwrites` lists {signature.argument(position)}, "
                    f"but the call has {len(templates)} positional arguments. Pass it "
                    "by position."
                )
            self.overwritten += places(signature.backend, templates[position])

    def run(self, arrays: list[Array]) -> Tree:
        """The rule's output, differentiable."""
        outputs, record = self.signature.rules.apply(self, arrays)
        return record.output.fill(outputs)

    def forward(
        self, arrays: Sequence[Array], *, primal: bool = False
    ) -> tuple[list[Array], list[Array], ForwardRecord]:
        """The arrays of the output, those of the residuals, and the rest of both."""
        signature, forward = self.signature, self._primal if primal else self._forward
        result = forward(*signature.skeleton.fill(arrays), **self.options)
        output, residuals = signature.pair(result)
        outputs, skeleton = partition(signature.backend, output)
        if not outputs or any(
            framework_of(y) != signature.backend.name for y in outputs
        ):
            raise TypeError(
                f"{signature}: the forward's output is {describe(output)}, but must be "
                f"a pytree of {signature.backend.name} arrays. For NumPy code, use "
                "`HostRule`."
            )
        for leaf in skeleton.objects():
            hidden = reachable(leaf, signature.backend.array_type)
            if any(map(signature.backend.is_inexact, hidden)):
                raise TypeError(
                    f"{signature}: the forward's output has an array inside a "
                    f"{type(leaf).__name__}, where it would get no gradient. Return "
                    "arrays in tuples, lists, dicts or registered pytrees."
                )
        kept, residuals = partition(signature.backend, residuals, self._is_ours)
        return (outputs, kept, ForwardRecord(residuals, skeleton, specs_of(outputs)))

    def backward(
        self,
        record: ForwardRecord,
        kept: Sequence[Array],
        cotangents: Sequence[Array | None],
        needs: Sequence[bool],
        *,
        cast: bool = False,
        like: Sequence[Spec] | None = None,
    ) -> list[Array | None]:
        """The cotangent of each array, or `None` where it is zero or not needed.

        With `cast`, one of another precision is converted and not refused. `like`
        stands for the call's own types, if the forward has run again on others.
        """
        result = self._backward(
            record.residuals.fill(kept),
            record.output.mirror(cotangents, None),
            self.signature.skeleton.mirror(needs, False),
        )
        like = like or self.signature.like
        found = [
            None if g is None else self._fitted(index, g, like[index], cast)
            for index, g in enumerate(self.signature.cotangents(result))
        ]
        return [x if need else None for x, need in zip(found, needs, strict=True)]

    def _is_ours(self, leaf: object) -> bool:
        return framework_of(leaf) == self.signature.backend.name

    def _fitted(self, index: int, x: Array, like: Spec, cast: bool) -> Array:
        signature = self.signature
        shape, dtype = like
        if not self._is_ours(x):
            advice = f"Return a {signature.backend.name} array, or None for zero."
            raise TypeError(signature.misfit(index, describe(x), advice))
        if tuple(x.shape) != shape:
            raise ValueError(signature.misfit(index, describe(x), RESHAPE))
        if x.dtype == dtype:
            return x
        xp = signature.backend.xp
        if cast and xp.isdtype(x.dtype, "real floating"):
            return xp.astype(x, dtype)
        raise TypeError(signature.misfit(index, describe(x), CAST))


def title(kind: str, forward: Function) -> str:
    """How an error names a rule."""
    return f"{kind} `{name_of(forward)}`"


def specs_of(arrays: Sequence[Array]) -> list[Spec]:
    return [Spec(tuple(x.shape), x.dtype) for x in arrays]

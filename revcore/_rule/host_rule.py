"""A custom gradient whose two halves are NumPy code."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, final

import numpy as np

from .._base.arguments import require_callable
from .._base.backend import describe
from .._base.callables import name_of
from .._base.pickles import stored_as
from .._base.state import Spec
from .._base.trees import partition
from .._base.types import Array, Function, Tree
from . import errors
from .call import CAST, RESHAPE, RuleCall, Signature
from .check import compare
from .dispatch import bind
from .host_cache import FINGERPRINT, TICKET, ResidualCache, differ, fingerprint
from .trees import Mismatch, align, paths


@stored_as("revcore._host_rule")
@final
@dataclass(frozen=True, repr=False)
class HostRule:
    """A `Rule` made of NumPy or SciPy code, callable on either framework and any device.

    Both functions get NumPy copies of the arrays, one example at a time under `vmap`.
    Results are rounded to the precision that is due. There are first derivatives only.

    Args:
        forward: `(*args) -> (output, residuals)`. The residuals may be anything, and
            stay on the host. It must be deterministic, as it may be run again.
        backward: `(residuals, cotangent, needs) -> cotangents`, as for a `Rule`.
        out_like: `(*args) -> output`, with any leaves that have a `shape` and a
            `dtype`. It gets NumPy stand-ins for the arrays, which hold no data.
        keep: How many residuals may wait for their backward in traced JAX code, which
            cannot tell that one will never run. Beyond that the oldest are dropped, and
            recomputed if needed. Elsewhere, residuals live as long as the graph.

    Examples:
        >>> import numpy as np
        >>> def exp(x):
        ...     y = np.exp(x)
        ...     return y, y
        >>> HostRule(exp, lambda y, g, needs: (g * y,), out_like=lambda x: x)
        HostRule(exp)
    """

    forward: Function
    backward: Function
    _: KW_ONLY
    out_like: Function
    keep: int = 32
    _shelf: ResidualCache = field(init=False, compare=False)  # Pickles hold the name.

    def __post_init__(self) -> None:
        require_callable(
            "HostRule",
            forward=self.forward,
            backward=self.backward,
            out_like=self.out_like,
        )
        if type(self.keep) is not int or self.keep < 0:
            raise ValueError(
                f"HostRule: `keep` is {self.keep!r}, but must be a count of 0 or more."
            )
        object.__setattr__(self, "_shelf", ResidualCache(self.keep))

    def __repr__(self) -> str:
        return f"HostRule({name_of(self.forward)})"

    def __call__(self, *args: Tree, **options: Any) -> Tree:
        arrays, signature = bind("HostRule", self.forward, args, options)
        return signature.rules.uncompiled(self._run, signature, arrays, options)

    def check(
        self, *args: Tree, tolerance: float | None = None, **options: Any
    ) -> dict[str, float]:
        """Compare the backward with finite differences, as `Rule.check` does."""
        arrays, signature = bind("HostRule", self.forward, args, options)
        return compare(lambda *a: self(*a, **options), signature, arrays, tolerance)

    def _run(
        self, signature: Signature, arrays: list[Array], options: dict[str, Any]
    ) -> Tree:
        host_call = _HostCall(self, signature, options)
        call = RuleCall(
            signature,
            host_call.forward,
            host_call.backward,
            primal=host_call.primal,
            options={},
        )
        return call.run(arrays)


@final
class _HostCall:
    """One call of a `HostRule`, as an ordinary rule that calls out to the host."""

    def __init__(
        self, rule: HostRule, signature: Signature, options: dict[str, Any]
    ) -> None:
        self._rule, self._signature, self._options = rule, signature, options
        self._host, self._backend = signature.rules, signature.backend
        self._arguments = [self._spec(like) for like in signature.like]
        hollow = [np.broadcast_to(np.zeros((), t), s) for s, t in self._arguments]
        out_like = rule.out_like(*signature.skeleton.fill(hollow), **options)
        likes, self._output = partition(self._backend, out_like, _has_shape_and_dtype)
        if not likes or any(leaf is not None for leaf in self._output.objects()):
            raise TypeError(
                f"{signature}: `out_like` returned {describe(out_like)}, but each leaf "
                "must have a shape and a dtype. Return an argument, or "
                "`np.empty(shape, dtype)`."
            )
        self._like = [self._spec(like) for like in likes]

    def primal(self, *args: Tree) -> tuple[Tree, None]:
        arrays, _ = partition(self._backend, args)
        outputs = self._host.on_host(lambda *x: self._compute(x)[0], self._like, arrays)
        return self._output.fill(outputs), None

    def forward(self, *args: Tree) -> tuple[Tree, Tree]:
        arrays, _ = partition(self._backend, args)
        staged = self._host.is_staged(arrays)
        own = None if staged else ResidualCache(None)  # Freed with the graph.

        def compute(*arrays: Any) -> list[Any]:
            outputs, residuals = self._compute(arrays)
            ticket = (own or self._rule._shelf).put(residuals)
            return [*outputs, ticket, fingerprint(outputs)]

        *outputs, ticket, mark = self._host.on_host(
            compute, [*self._like, TICKET, FINGERPRINT], arrays
        )
        return self._output.fill(outputs), (own, ticket, mark, arrays if staged else [])

    def backward(self, residuals: Tree, cotangent: Tree, needs: Tree) -> Tree:
        own, ticket, mark, arrays = residuals
        skeleton, xp = self._signature.skeleton, self._backend.xp
        wanted = [
            i for i, need in align(self._backend, skeleton.template(), needs) if need
        ]
        cotangents, cotangent_skeleton = partition(self._backend, cotangent)

        def compute(ticket: Any, mark: Any, *rest: Any) -> list[Any]:
            given = rest[: len(arrays)]
            kept = own.get(ticket) if own else self._recall(ticket, mark, given)
            g = cotangent_skeleton.fill(rest[len(arrays) :])
            found = self._signature.cotangents(self._rule.backward(kept, g, needs))
            return [self._cotangent(index, found[index]) for index in wanted]

        # `mark` depends on the arguments, so a second derivative cannot pass unnoticed.
        results = self._host.on_host(
            compute,
            [self._arguments[index] for index in wanted],
            [ticket, mark, *arrays, *cotangents],
        )
        found: list[Array | None] = [None] * len(self._arguments)
        for index, x in zip(wanted, results, strict=True):
            found[index] = xp.astype(x, self._signature.like[index].dtype, copy=False)
        return skeleton.mirror(found, None)

    def _recall(self, ticket: Any, mark: Any, arrays: Sequence[Any]) -> Any:
        """The residuals from the shared cache, or else from another forward."""
        if found := self._rule._shelf.take(ticket):
            return found[0]
        outputs, residuals = self._compute(arrays)
        if differ(mark, fingerprint(outputs)):
            raise errors.unrepeatable(self._signature)
        return residuals

    def _compute(self, arrays: Sequence[Any]) -> tuple[list[Any], Any]:
        """The user's forward, with its output held to `out_like`."""
        signature, template = self._signature, self._output.template()
        result = self._rule.forward(*signature.skeleton.fill(arrays), **self._options)
        output, residuals = signature.pair(result)
        wrong = partial(_unlike_promised, signature)
        try:
            found = dict(align(self._backend, template, output))
        except Mismatch as fault:
            raise wrong(fault.path, fault.got, fault.want) from None
        outputs = []
        for index, like in enumerate(self._like):
            y = np.asarray(found.get(index))
            if y.shape != like.shape or not _same_kind(y.dtype, like.dtype):
                path = dict(paths(self._backend, template))[index]
                raise wrong(path, _describe(y), _describe(like))
            outputs.append(y.astype(like.dtype, copy=False))
        return outputs, residuals

    def _cotangent(self, index: int, found: Any) -> Any:
        shape, dtype = self._arguments[index]
        x = np.zeros(shape, dtype) if found is None else np.asarray(found)
        if x.shape != shape:
            raise ValueError(self._signature.misfit(index, _describe(x), RESHAPE))
        if not _same_kind(x.dtype, dtype):
            raise TypeError(self._signature.misfit(index, _describe(x), CAST))
        return x.astype(dtype, copy=False)

    def _spec(self, like: Any) -> Spec:
        return Spec(tuple(like.shape), self._host.host_dtype(like.dtype))


def _has_shape_and_dtype(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _same_kind(got: Any, want: Any) -> bool:
    return bool(got.kind == want.kind or {got.kind, want.kind} == {"i", "u"})


def _describe(x: Any) -> str:
    return f"an array of {x.dtype} and shape {x.shape}"


def _unlike_promised(rule: Signature, path: str, got: str, want: str) -> ValueError:
    return ValueError(
        f"{rule}: the forward returned {got} as `output{path}`, where `out_like` "
        f"promised {want}. Make the two agree."
    )

"""A rule under `torch.func`, forward mode or `torch.compile`.

These want pure functions, so a rule gets copies to overwrite, as it does on JAX, and
all its arguments are saved. The compiler removes what turns out not to be needed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from revcore._rule import errors
from revcore._rule.call import ForwardRecord, RuleCall

from .. import _private
from .._arrays import is_inexact
from .node import FinishedForward, added, index_of, own_copies, writable_copy


def apply(call: RuleCall, tensors: list[Tensor]) -> tuple[list[Tensor], ForwardRecord]:
    arguments = own_copies(call, [x.detach() for x in tensors])
    outputs, kept, record = call.forward(arguments)
    if any(y.requires_grad for y in outputs):
        raise errors.captured(call.signature)
    node = FinishedForward(call, record, arguments, outputs, kept)
    results = [*outputs, *[kept[position].detach() for position in node.intermediates]]
    if torch.compiler.is_compiling():
        # The compiler refuses a tensor that is passed twice, and a forward mode.
        distinct = [x.view_as(x) for x in [*own_copies(call, tensors), *results]]
        linked = list(_Traceable.apply(node, *distinct))
        for i in call.overwritten:  # A caller may drop the output, as of `relu_`.
            k, x = index_of(arguments[i], outputs), tensors[i]
            if k is None:  # `revcore.ops` compute out of place for the compiler.
                alike = [(y.shape, y.dtype) == (x.shape, x.dtype) for y in outputs]
                k = alike.index(True) if True in alike else None
            if k is not None and not (x.requires_grad and x.is_leaf):
                x.copy_(linked[k])
    else:
        linked = _Transformable.apply(node, *tensors, *results)
    return list(linked[: len(outputs)]), record


class _Traceable(torch.autograd.Function):
    """Takes the arguments and the results, and gives the results a derivative."""

    @staticmethod
    def forward(node: FinishedForward, *tensors: Tensor) -> Any:
        return tuple([y.clone() for y in tensors[len(node.call.signature.like) :]])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.node = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1 : -len(output)], *output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        needs = ctx.needs_input_grad[1:]
        if any(needs[-len(cotangents) :]):  # `vmap` hid this from `apply`.
            raise errors.captured(ctx.node.call.signature)
        found = _pull(
            ctx.node, ctx.saved_tensors, cotangents, needs[: -len(cotangents)]
        )
        if ctx.node.pushed:
            found = _with_sound_tangents(ctx.node, ctx.saved_tensors, found)
        return None, *found, *[None] * len(cotangents)


class _Transformable(torch.autograd.Function):
    """`_Traceable`, with a batching rule and a forward mode."""

    generate_vmap_rule = True
    forward = staticmethod(_Traceable.forward)
    backward = staticmethod(_Traceable.backward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _Traceable.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[1 : -len(output)], *output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        """The transpose of the backward, which is linear in its cotangent."""
        node, saved = ctx.node, ctx.saved_tensors
        count = len(node.call.signature.like)
        given = tangents[1 : 1 + count]
        if any(t is not None for t in tangents[1 + count :]):
            raise errors.captured(node.call.signature)
        if node.pushed:  # An outer forward mode has been here already.
            # Torch hides this method from that one, which would then find a zero.
            with _private.outside_custom_forward():
                try:
                    saved = [forward_ad.unpack_dual(x).primal for x in saved]
                except RuntimeError as error:  # That has no batching rule.
                    raise errors.forward_mode_twice(node.call.signature) from error
                found = _with_sound_tangents(node, saved, _push(node, saved, given))
        else:
            found = _push(node, saved, given)
        moving = [i for i, t in enumerate(given) if t is not None]
        node.pushed = sorted({*node.pushed, *moving})
        return tuple(found)


def _push(
    node: FinishedForward, saved: Sequence[Tensor], given: Sequence[Tensor | None]
) -> list[Tensor | None]:
    results, needs = saved[len(given) :], [t is not None for t in given]

    def backward(cotangents: dict[int, Tensor]) -> dict[int, Tensor]:
        dense = [cotangents.get(i) for i in range(len(results))]
        found = _pull(node, saved, dense, needs, vet=False)
        return {i: g for i, g in enumerate(found) if g is not None}

    zeros = {i: torch.zeros_like(y) for i, y in enumerate(results) if is_inexact(y)}
    found, transpose, *_ = torch.func.vjp(backward, zeros)
    (pushed,) = transpose({i: given[i] for i in found})
    return [pushed.get(i) for i in range(len(results))]


def _with_sound_tangents(
    node: FinishedForward, saved: Sequence[Tensor], found: list[Tensor | None]
) -> list[Tensor | None]:
    """`found`, which was computed from intermediates that may have tangents.

    Forward mode gives them those before it is known that a second derivative is meant.
    """
    count = len(node.call.signature.like)
    residuals = [p for p in node.intermediates if is_inexact(saved[node.sources[p]])]
    if not residuals:
        return found
    if not _private.in_func_transform() and all(
        forward_ad.unpack_dual(saved[i]).tangent is None for i in node.pushed
    ):
        return found
    return node.vetted(found, saved[:count], node.pushed, residuals)


def _pull(
    node: FinishedForward,
    saved: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    needs: Sequence[bool],
    *,
    vet: bool = True,
) -> list[Tensor | None]:
    kept, count = [saved[source] for source in node.sources], len(node.record.like)
    found: list[Tensor | None] = [None] * len(needs)
    if any(g is not None for g in cotangents[:count]):
        dense = node.filled(cotangents[:count])
        if node.call.overwritten:
            others = [*kept, *[g for g in dense if g is not None]]
            dense = [None if g is None else writable_copy(g, others) for g in dense]
        found = node.backward(kept, dense, needs)
    # The compiler has no second derivatives, and passes zeros where we would get `None`.
    if torch.compiler.is_compiling() or all(g is None for g in cotangents[count:]):
        return found
    arguments = saved[: len(needs)]
    rest = cotangents[count:]
    return added(
        found, node.through_intermediates(arguments, kept, rest, needs, vet=vet)
    )

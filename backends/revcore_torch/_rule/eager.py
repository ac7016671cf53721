"""A rule in ordinary eager Torch, where it really writes in place.

The node's outputs are the rule's outputs, then its intermediates, then the overwritten
arguments that it did not return.
"""

import weakref
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor

from revcore._rule import errors
from revcore._rule.call import ForwardRecord, RuleCall

from .. import _private
from .._arrays import Watch
from . import ownership
from .node import FinishedForward, added, index_of
from .objects import ResidualHolder, guarded_hooks
from .views import Window, may_overlap, window_of


@_private.never_compiled
def apply(call: RuleCall, tensors: list[Tensor]) -> tuple[list[Tensor], ForwardRecord]:
    for index in call.overwritten:
        _require_writable(call, tensors, index)
    windows = {i: w for i in call.overwritten if (w := window_of(tensors[i]))}
    arguments = [x.detach() for x in tensors]
    watch = Watch(x for i, x in enumerate(arguments) if i not in call.overwritten)
    outputs, kept, record = call.forward(arguments)
    if written := watch.changed():
        raise errors.undeclared_write(
            call.signature, index_of(written[0], arguments) or 0
        )
    if any(y.requires_grad for y in outputs):
        raise errors.captured(call.signature)
    node = FinishedForward(call, record, arguments, outputs, kept)
    wiring = _Wiring(node, tensors, arguments, outputs, windows)
    inputs = [_private.base(x) if i in windows else x for i, x in enumerate(tensors)]
    results = [*outputs, *(kept[position] for position in node.intermediates)]
    with guarded_hooks():
        linked = _Link.apply((node, wiring, arguments, results), *inputs)
    node.watch([*arguments, *outputs])
    return [wiring.seen(k, y) for k, y in enumerate(linked[: len(outputs)])], record


def _require_writable(call: RuleCall, tensors: Sequence[Tensor], index: int) -> None:
    """Refuse before anything is written. Autograd would refuse only afterwards."""
    x = tensors[index]
    if any(t.requires_grad and t.is_leaf for t in (_private.base(x), x)):
        raise errors.leaf_overwritten(call.signature, index)
    if may_overlap(x):
        raise errors.overlapping(call.signature, index)
    for other, y in enumerate(tensors):
        if other != index and _private.share_storage(x, y):
            raise errors.aliased(call.signature, index, other)


@final
class _Wiring:
    """How a node's tensors relate to the rule's.

    Attributes:
        returned: For each output that is an overwritten argument, that argument's index.
        spent: The overwritten arguments that are no output.
        windows: For each overwritten argument that is a view, its place in its base.
    """

    def __init__(
        self,
        node: FinishedForward,
        tensors: Sequence[Tensor],
        arguments: Sequence[Tensor],
        outputs: Sequence[Tensor],
        windows: dict[int, Window],
    ) -> None:
        overwritten = node.call.overwritten
        found = {i: index_of(arguments[i], outputs) for i in overwritten}
        self.returned = {k: i for i, k in found.items() if k is not None}
        self.spent = [i for i, k in found.items() if k is None]
        self.windows = windows
        # For a second derivative. Holding them would cost every first derivative memory.
        self.arguments = [
            (weakref.ref(x), -1 if i in overwritten else _private.version(x))
            for i, x in enumerate(tensors)
        ]

    def window(self, output: int) -> Window | None:
        return self.windows.get(self.returned.get(output, -1))

    def seen(self, output: int, y: Tensor) -> Tensor:
        """An output of the node, or its cotangent, as the rule sees it."""
        window = self.window(output)
        return y if window is None else window.of(y)


class _Link(torch.autograd.Function):
    """Gives a derivative to results that are already computed."""

    @staticmethod
    def forward(ctx: Any, done: Any, *inputs: Tensor) -> Any:
        node, wiring, arguments, results = done
        count = len(node.record.like)
        linked = [
            inputs[wiring.returned[k]]
            if k in wiring.returned
            else _exposed(k, results[:count], node.call, arguments, inputs)
            for k in range(count)
        ]
        linked += [x.detach() for x in results[count:]]
        tensors = [*inputs, *linked]
        ctx.wiring, ctx.holder = wiring, ResidualHolder(node)
        ctx.fresh = ownership.fresh_counts() if node.call.overwritten else frozenset()
        ctx.save_for_backward(*(tensors[i] for i in node.sources), *ctx.holder.tokens())
        ctx.mark_dirty(*(inputs[index] for index in node.call.overwritten))
        ctx.set_materialize_grads(False)
        return (*linked, *(inputs[index] for index in wiring.spent))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        owned = ownership.unshared(cotangents, ctx.fresh)
        return None, *_pull(ctx, cotangents, owned)


def _exposed(
    position: int,
    outputs: Sequence[Tensor],
    call: RuleCall,
    arguments: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> Tensor:
    """An output as a new tensor, which callers may write only if it aliases nothing.

    Autograd forbids writing a view that a `Function` returned, so that is what we give
    for one that shares memory with an argument or with another output.
    """
    y = outputs[position]
    root = _private.base(y)
    index = index_of(root, arguments)
    if index is not None and index not in call.overwritten:
        x = inputs[index]
        if y is root:
            return x.view_as(x)
        if (y.dtype, y.is_conj(), y.is_neg()) != (x.dtype, x.is_conj(), x.is_neg()):
            return y.clone()
        return x.as_strided(y.shape, y.stride(), y.storage_offset())
    if sum(_private.base(other) is root for other in outputs) > 1:
        return y.view_as(y)
    return y.detach()


@_private.never_compiled
def _pull(
    ctx: Any, cotangents: Sequence[Tensor | None], owned: list[bool]
) -> list[Tensor | None]:
    node, saved = ctx.holder.open(ctx.saved_tensors)
    wiring, needs = ctx.wiring, ctx.needs_input_grad[1:]
    count, end = len(node.record.like), len(cotangents) - len(wiring.spent)
    for index, g in zip(wiring.spent, cotangents[end:], strict=True):
        if g is not None:
            raise errors.used_after_overwrite(node.call.signature, index)
    kept = [
        wiring.seen(source - len(needs), x)
        for source, x in zip(node.sources, saved, strict=True)
    ]
    found: list[Tensor | None] = [None] * len(needs)
    if any(g is not None for g in cotangents[:count]):
        if node.call.overwritten:
            found = _in_place(node, wiring, kept, cotangents[:count], owned, needs)
        else:
            found = node.backward(kept, node.filled(cotangents[:count]), needs)
    if all(g is None for g in cotangents[count:end]):
        return found
    arguments = [_argument(node, wiring, kept, i) for i in range(len(needs))]
    return added(
        found, node.through_intermediates(arguments, kept, cotangents[count:end], needs)
    )


def _in_place(
    node: FinishedForward,
    wiring: _Wiring,
    kept: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    owned: Sequence[bool],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """The backward of a rule that may write its cotangents."""
    recording = torch.is_grad_enabled()
    wholes: dict[int, Tensor] = {}
    parts: list[Tensor | None] = []
    for k, g in enumerate(cotangents):
        window, ours = wiring.window(k), owned[k] and not recording
        if g is None:
            parts.append(None)
        elif window is None or window.covers:
            part = wiring.seen(k, g)
            parts.append(part if ours else part.clone())
        else:
            whole = g if ours and window.fits(g) else window.blank(g).copy_(g)
            wholes[wiring.returned[k]] = whole
            # What a second derivative saves must not be written by `_embedded`.
            parts.append(window.of(whole).clone() if recording else window.of(whole))
    found = node.backward(kept, node.filled(parts), needs)
    for index, window in wiring.windows.items():
        if needs[index]:
            found[index] = _embedded(found, index, window, wholes.get(index))
    return found


def _embedded(
    found: list[Tensor | None], index: int, window: Window, whole: Tensor | None
) -> Tensor | None:
    """The cotangent of a base, from that of the view and what reached the rest of it."""
    part = found[index]
    if window.covers:
        return None if part is None else window.back(part)
    if whole is None:
        if part is None:
            return None
        whole = window.blank(part)
    target = window.of(whole)
    if part is not None and part.is_set_to(target):
        return whole
    for other, g in enumerate(found):
        if g is not None and _private.share_storage(g, whole):
            found[other] = g.clone()
    target.zero_() if (part := found[index]) is None else target.copy_(part)
    return whole


def _argument(
    node: FinishedForward, wiring: _Wiring, kept: Sequence[Tensor], index: int
) -> Tensor:
    """An argument as the forward saw it, from the residuals or from whoever has it."""
    if index in node.sources:
        return kept[node.sources.index(index)]
    reference, version = wiring.arguments[index]
    if (x := reference()) is None or _private.version(x) != version:
        raise errors.argument_gone(node.call.signature, index)
    return x

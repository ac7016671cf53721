"""What both kinds of rule node share: their wiring, and their backward.

The rules:

1. The user's forward runs outside the node, on detached tensors. So nothing that it
   keeps can hold the graph in a cycle, and a result that requires a gradient shows that
   it captured a tensor.
2. A residual that is an argument or an output is saved as that. Any other, an
   *intermediate*, becomes a hidden output of the node.
3. Only a second derivative sends a cotangent to an intermediate. The forward is then
   run again under autograd, to carry it to the arguments, if `revcore._rule.second`
   finds the derivative of its code sound.
"""

import contextlib
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor

from revcore._base.callables import reachable
from revcore._rule import errors
from revcore._rule.call import ForwardRecord, RuleCall
from revcore._rule.second import Arrays, Results, is_unsound

from .. import _private
from .._arrays import Watch, has_autocast, is_inexact
from .._context.settings import Autocast
from . import calculus


@final
class FinishedForward:
    """One finished forward, with no tensor in it but those that its objects hide.

    Attributes:
        sources: Where each residual is among arguments, outputs and intermediates, in
            one numbering (rule 2).
        intermediates: Which residuals are intermediates.
        pushed: The arguments whose tangents forward mode has carried to the results.
    """

    def __init__(
        self,
        call: RuleCall,
        record: ForwardRecord,
        arguments: Sequence[Tensor],
        outputs: Sequence[Tensor],
        kept: Sequence[Tensor],
    ) -> None:
        self.call, self.record = call, record
        self._devices = [y.device for y in outputs]
        self._autocast = Autocast(arguments)
        # An overwritten argument is gone: what is left in its buffer is a result.
        known = [None if i in call.overwritten else x for i, x in enumerate(arguments)]
        known += outputs
        self.sources: list[int] = []
        self.intermediates: list[int] = []
        for position, x in enumerate(kept):
            if (source := index_of(x, known)) is None:
                source = len(known)
                known.append(x)
                self.intermediates.append(position)
            self.sources.append(source)
        self._hidden = Watch([])
        self.pushed: list[int] = []

    def watch(self, public: Sequence[Tensor]) -> None:
        """Have the backward notice a write to any of these that a residual hides.

        Autograd cannot, as it never saved them. Other hidden tensors are the rule's own.
        """
        hidden = reachable(self.record.residuals.objects(), Tensor)
        self._hidden = Watch(
            x for x in hidden if any(_private.share_storage(x, y) for y in public)
        )

    def filled(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The outputs' cotangents, with zeros for a floating output that was not used."""
        return [
            None
            if not is_inexact(like)
            else torch.zeros(like.shape, dtype=like.dtype, device=device)
            if g is None
            else g
            for g, like, device in zip(
                cotangents, self.record.like, self._devices, strict=True
            )
        ]

    def backward(
        self,
        kept: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        """The user's backward, under the forward's autocast."""
        call, cast = self.call, bool(self._autocast.dtypes)
        if torch.compiler.is_compiling() and not cast:
            return call.backward(self.record, kept, cotangents, needs)
        if torch.compiler.is_compiling():
            with torch.autocast(*next(iter(self._autocast.dtypes.items()))):
                return call.backward(self.record, kept, cotangents, needs, cast=True)
        if torch.is_grad_enabled() and reachable(
            self.record.residuals.objects(), Tensor
        ):
            raise errors.hidden_residual(call.signature)
        if written := self._hidden.changed():
            raise errors.residual_written(tuple(written[0].shape))
        lent = Watch(g for g in cotangents if g is not None and not call.overwritten)
        with self._as_in_forward():
            found = call.backward(self.record, kept, cotangents, needs, cast=cast)
        if lent.changed():
            raise errors.cotangent_written(call.signature)
        return found

    def through_intermediates(
        self,
        arguments: Sequence[Tensor],
        kept: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
        *,
        vet: bool = True,
    ) -> list[Tensor | None]:
        """The arguments' share of the intermediates' cotangents (rule 3)."""
        wanted = [i for i, need in enumerate(needs) if need]
        pairs = zip(self.intermediates, cotangents, strict=True)
        reached = {position: g for position, g in pairs if g is not None}

        def again(*varied: Tensor) -> list[Tensor]:
            given = dict(enumerate(arguments)) | dict(zip(wanted, varied, strict=True))
            with self._as_in_forward():
                _, new, _ = self.call.forward(own_copies(self.call, [*given.values()]))
            return [new[position] for position in reached]

        try:
            new, pull, *_ = torch.func.vjp(again, *(arguments[i] for i in wanted))
        except (torch.OutOfMemoryError, NotImplementedError):
            raise
        except RuntimeError as error:  # As for a forward that calls NumPy.
            raise errors.unverifiable(self.call.signature) from error
        found = pull(list(reached.values()))
        moved = torch.stack(
            [_moved(x, kept[p]) for x, p in zip(new, reached, strict=True)]
        ).any()
        if _private.in_func_transform():  # Python cannot branch on it under `vmap`.
            found = [torch.where(moved, torch.nan, g) for g in found]
        elif moved:
            raise errors.unrepeatable(self.call.signature)
        if vet:
            found = self.vetted(found, arguments, wanted, list(reached))
        shares = dict(zip(wanted, found, strict=True))
        return [shares.get(i) for i in range(len(needs))]

    def vetted(
        self,
        found: Sequence[Tensor | None],
        arguments: Sequence[Tensor],
        moving: Sequence[int],
        residuals: Sequence[int],
    ) -> list[Tensor | None]:
        """`found`, if the code of these residuals may be differentiated."""
        mechanics = _Calculus(self.call, self._autocast, self._devices)
        arguments = [x.detach() for x in arguments]
        with torch.no_grad():
            fault = is_unsound(
                self.call, mechanics, arguments, moving, residuals=residuals
            )
        if fault is None or not _private.holds_data(fault):
            return list(found)
        try:
            refused = bool(fault)
        except RuntimeError:  # Python cannot branch on it under `vmap`.
            poison = torch.where(fault, torch.nan, 1.0)
            return [None if g is None else g * poison.to(g.dtype) for g in found]
        if refused:
            raise errors.unsound_residual(self.call.signature)
        return list(found)

    def _as_in_forward(self) -> contextlib.ExitStack:
        self._autocast.restore(stack := contextlib.ExitStack())
        return stack


@final
class _Calculus:
    """It meets the protocol in `revcore._rule.second`."""

    flow = staticmethod(calculus.flow)
    pull = staticmethod(calculus.pull)
    push = staticmethod(calculus.push)

    def __init__(
        self, call: RuleCall, autocast: Autocast, devices: Sequence[torch.device]
    ) -> None:
        self._call, self._autocast, self._devices = call, autocast, devices

    def precision(self, full: bool) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if not full:
            self._autocast.restore(stack)
            return stack
        for kind in filter(has_autocast, {device.type for device in self._devices}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        return stack

    def forward(self, arguments: Arrays) -> Results:
        return self._call.forward(own_copies(self._call, arguments))

    def writable(self, x: Tensor, others: Arrays) -> Tensor:
        return writable_copy(x, others)


def index_of(x: Tensor, tensors: Sequence[Tensor | None]) -> int | None:
    for index, other in enumerate(tensors):
        if other is x:
            return index
    return None


def own_copies(call: RuleCall, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The arguments, with a copy of each that the forward may write."""
    return [
        writable_copy(x, tensors) if i in call.overwritten else x
        for i, x in enumerate(tensors)
    ]


def writable_copy(x: Tensor, others: Sequence[Tensor]) -> Tensor:
    """A copy of `x` with room for any batch axis that `vmap` has given to `others`."""
    if torch.compiler.is_compiling() or not _private.in_func_transform():
        return x.clone()
    one = x.new_ones(())
    for other in others:
        one = one * other.new_ones((), dtype=x.dtype, device=x.device)
    return x * one


def added(
    first: Sequence[Tensor | None], second: Sequence[Tensor | None]
) -> list[Tensor | None]:
    return [
        b if a is None else a if b is None else a + b
        for a, b in zip(first, second, strict=True)
    ]


def _moved(new: Tensor, old: Tensor) -> Tensor:
    """Whether two results are further apart than rounding explains."""
    new, old = new.detach(), old.detach()
    slack = torch.finfo(old.dtype).eps ** 0.5 * old.abs().sum()
    return torch.gt((new - old).abs().sum(), slack)

"""What would lower a measured step's memory.

Each remedy takes from the step's curve what it would free, and finds the peak again. So
one that would only uncover another peak, as high as the first, is not offered. No step is
run again, since the model's hooks would see that.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._base.pickles import stored_as
from .._engine import Allocation, Ledger
from .._offload.queue import SLACK
from .._program.spans import Strategy
from .._strategies.strategies import Budget, Store
from .curves import Curve, curve_of, curve_where

ADAM_COPIES = 2
"""Adam keeps two numbers for each one that it trains, in the same precision."""

_PEAK_SHARE = 0.1  # Of the step's peak, for a change to the step to be worth making.
_TOTAL_SHARE = 0.2  # Of all the memory, for a change to the weights to be.


@stored_as("revcore._plan")
class Remedy(NamedTuple):
    """Something to do, and estimates of the fewest and the most bytes that it saves."""

    action: str
    least: int
    most: int


def for_peak(ledger: Ledger, memory: Strategy, total: Curve) -> tuple[Remedy, ...]:
    """What would lower the peak of `total`, which is the step's curve under `memory`."""
    found = [*_freeze_the_largest(ledger, total)]
    if isinstance(memory, Store | Budget):
        found += _store_less(ledger, memory, total)
    elif ledger.stacks:
        found += _keep_fewer_inputs(ledger, memory, total)
    if not isinstance(memory, Store):
        found += _tile_the_head(ledger, total)
    if not isinstance(memory, Budget):  # It would fill the room that this leaves.
        found += _halve_the_batch(ledger, total)
    return _ranked(found, _PEAK_SHARE * total.max())


def for_weights(ledger: Ledger, peak: int) -> tuple[Remedy, ...]:
    """What would shrink the weights, their gradients and the optimiser's state."""
    state = ADAM_COPIES * ledger.trained
    half = ledger.frozen_float32 // 2
    found = [
        Remedy("Use an optimiser that keeps less, such as Adafactor.", 0, state),
        Remedy("Load the frozen weights in bfloat16.", half, half),
    ]
    if 2 * ledger.trained > ledger.weights:
        action = "Freeze weights, or train adapters such as LoRA in their place."
        found.append(Remedy(action, 0, ledger.gradients + state))
    everything = peak + ledger.weights + ledger.gradients + state
    return _ranked(found, _TOTAL_SHARE * everything)


def _ranked(remedies: Iterable[Remedy], worth: float) -> tuple[Remedy, ...]:
    """Those that may save as much as `worth`, from the greatest."""
    found = (one for one in remedies if one.most >= worth)
    return tuple(sorted(found, key=lambda one: -one.least - one.most))


def _saving(total: Curve, freed: Curve) -> int:
    return max(int(total.max() - (total - freed).max()), 0)


def _logits(ledger: Ledger) -> Curve:
    return curve_where(ledger, lambda one: one.purpose == "logits")


def _store_less(ledger: Ledger, memory: Strategy, total: Curve) -> Iterator[Remedy]:
    """For a strategy that stores activations, where the default would replay them."""
    later = (one.start for one in ledger.allocations if one.site.phase != "forward")
    turn = min(later, default=len(ledger.times))
    held = [
        one
        for one in ledger.allocations
        if one.site.layer is not None
        and one.site.phase != "backward"
        and (one.site.phase == "replay" or one.stop > turn)
    ]
    by_layer = Counter[str | None]()
    for one in held:
        by_layer[one.site.layer] += one.nbytes
    inputs = sum(stack.state * sum(stack.lengths) for stack in ledger.stacks)
    if not ledger.stacks:  # The last array that a layer leaves is about its output.
        inputs = sum({one.site.layer: one.nbytes for one in held}.values())
    freed = curve_of(ledger, held)
    # The default still holds each layer's input, and one layer's activations.
    least = _saving(total, freed) - inputs - max(by_layer.values(), default=0)
    if isinstance(memory, Store) and ledger.is_whole:
        freed += _logits(ledger)
    if least > 0:
        action = "Pass `memory=rc.Reverse()`, the default, to store no activations."
        yield Remedy(action, least, _saving(total, freed))


def _keep_fewer_inputs(
    ledger: Ledger, memory: Strategy, total: Curve
) -> Iterator[Remedy]:
    longest = max(max(stack.lengths) for stack in ledger.stacks)
    slots = math.isqrt(longest - 1) + 1
    dropped, offloaded = np.zeros_like(total), np.zeros_like(total)
    for stack in ledger.stacks:
        own = [one for one in ledger.allocations if one.site.stack == stack.name]
        kept = curve_of(ledger, (one for one in own if one.purpose == "kept input"))
        # The input of the layer in hand is alive too, whether or not it is kept.
        left = sum(min(length, slots + 1) for length in stack.lengths)
        dropped += np.maximum(kept - left * stack.state, 0)
        dropped -= _last_activations(ledger, own)
        offloaded += np.maximum(kept - (SLACK + 1) * stack.state, 0)
    saving = _saving(total, dropped)
    action = (
        f"Pass `memory=rc.Checkpoint({slots})`, to keep fewer inputs and replay more."
    )
    yield Remedy(action, saving, saving)
    if memory.destination is None:
        saving = _saving(total, offloaded)
        place = "./scratch" if ledger.is_on_host else "host"
        action = (
            f'Pass `memory=rc.Reverse(offload="{place}")`, to move the inputs there.'
        )
        yield Remedy(action, saving, saving)


def _last_activations(ledger: Ledger, own: list[Allocation]) -> Curve:
    """`Checkpoint(slots)` keeps these from the end of a stack's forward to its backward."""
    start = max((one.start for one in own if one.site.phase == "forward"), default=0)
    stop = min((one.start for one in own if one.site.phase != "forward"), default=start)
    replayed = (x for x in own if x.site.phase == "replay" and x.purpose != "tile")
    curve = np.zeros(len(ledger.times), np.int64)
    curve[start:stop] = curve_of(ledger, replayed).max()
    return curve


def _tile_the_head(ledger: Ledger, total: Curve) -> Iterator[Remedy]:
    if not ledger.is_whole:
        action = "Wrap the whole model, and not only its layers, to tile the logits."
    elif cause := ledger.obstacle:
        action = f"Reduce or slice the logits before `{cause}`, which needs them whole."
    else:
        return
    yield Remedy(action, 0, _saving(total, _logits(ledger)))


def _freeze_the_largest(ledger: Ledger, total: Curve) -> Iterator[Remedy]:
    """A weight's gradient is made whole before it is added to `.grad`."""
    top = total.argmax()
    gradients = [one for one in ledger.allocations if one.purpose == "weight gradient"]
    if alive := [one for one in gradients if one.start <= top < one.stop]:
        shape = max(alive, key=lambda one: one.nbytes).shape
        alike = (one for one in gradients if one.shape in (shape, shape[::-1]))
        saving = _saving(total, curve_of(ledger, alike))
        yield Remedy(f"Freeze the weights of shape {list(shape)}.", saving, saving)


def _halve_the_batch(ledger: Ledger, total: Curve) -> Iterator[Remedy]:
    """An array surely shrinks if its first axis is the batch's, alone or with the next.

    Any other, such as a bias for each pair of positions, may be the same for any batch.
    """
    own = [one for one in ledger.allocations if not one.purpose.startswith("weight")]
    wholes = [one for one in own if one.purpose != "tile" and one.shape]
    shapes = {one.shape for one in wholes if one.shape[0] == ledger.examples}
    rows = {math.prod(shape[:n]) for shape in shapes for n in range(1, len(shape))}
    surely = curve_of(ledger, (one for one in wholes if one.shape[0] in rows))
    action = "Halve the batch, and accumulate gradients over two steps."
    if ledger.examples < 2:
        action = "Halve the length of the input."
    if (least := _saving(total, surely // 2)) >= _PEAK_SHARE * total.max():
        yield Remedy(action, least, _saving(total, curve_of(ledger, own) // 2))

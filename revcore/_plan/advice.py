"""What would lower a measured step's memory.

Each remedy takes from the step's curve what it would free, and finds the peak again. So
one that would only uncover another peak, as high as the first, is not offered. No step is
run again, since the model's hooks would see that.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._base.pickles import stored_as
from .._engine import Allocation, Ledger, StackRuns
from .._offload.queue import SLACK
from .._program.spans import Strategy
from .._strategies.strategies import Budget, Store
from .curves import Curve, curve_of, curve_where

ADAM_COPIES = 2
"""Adam keeps two numbers for each one that it trains, in the same precision."""

_MOST_REMEDIES = 4  # Three at most concern the weights.
_STEP_SHARE = 0.1  # Of the step's peak, for a change to the step to be worth making.
_TOTAL_SHARE = 0.2  # Of all the memory, for a change to the weights to be.
_SHORT_TILE = 128  # Rows. A tile that has fewer may not shrink with the batch.


@stored_as("revcore._plan")
class Remedy(NamedTuple):
    """Something to do, and estimates of the fewest and the most bytes that it saves."""

    action: str
    least: int
    most: int


def remedies(ledger: Ledger, memory: Strategy, total: Curve) -> tuple[Remedy, ...]:
    """Those that are worth following, from the greatest. `total` is the step's curve."""
    peak = int(total.max())
    everything = peak + ledger.weights + ledger.gradients + ADAM_COPIES * ledger.trained
    of_step = [
        *_store_less(ledger, memory, total),
        *_keep_fewer_inputs(ledger, memory, total),
        *_tile_the_head(ledger, memory, total),
        *_halve_the_batch(ledger, memory, total),
    ]
    found = [one for one in of_step if one.most >= _STEP_SHARE * peak]
    found += [
        one for one in _of_weights(ledger) if one.most >= _TOTAL_SHARE * everything
    ]
    found.sort(key=lambda one: -one.least - one.most)
    return tuple(found[:_MOST_REMEDIES])


def _saving(total: Curve, freed: Curve) -> int:
    return max(int(total.max() - (total - freed).max()), 0)


def _is_logits(one: Allocation) -> bool:
    return one.purpose == "logits"


def _backward_start(ledger: Ledger) -> int:
    later = (one.start for one in ledger.allocations if one.site.phase != "forward")
    return min(later, default=len(ledger.times))


def _store_less(ledger: Ledger, memory: Strategy, total: Curve) -> Iterator[Remedy]:
    """For a strategy that stores activations, where the default would replay them."""
    if not isinstance(memory, Store | Budget):
        return
    turn = _backward_start(ledger)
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
    least = _saving(total, freed) - inputs - max(by_layer.values(), default=0)
    if isinstance(memory, Store) and ledger.is_whole:
        freed += curve_where(ledger, _is_logits)
    elif least <= 0:
        return
    action = (
        "Use the default, `memory=rc.Reverse()`, which stores no layer's activations."
    )
    if isinstance(memory, Budget):
        action = "Lower the `Budget`, or use the default, `memory=rc.Reverse()`."
    yield Remedy(action, max(least, 0), _saving(total, freed))


def _keep_fewer_inputs(
    ledger: Ledger, memory: Strategy, total: Curve
) -> Iterator[Remedy]:
    if isinstance(memory, Store | Budget) or not ledger.stacks:
        return
    longest = max(max(stack.lengths) for stack in ledger.stacks)
    slots = math.isqrt(longest - 1) + 1
    dropped, offloaded = np.zeros_like(total), np.zeros_like(total)
    for stack in ledger.stacks:
        own = [one for one in ledger.allocations if one.site.stack == stack.name]
        kept = curve_of(ledger, (one for one in own if one.purpose == "kept input"))
        # The input of the layer in hand is alive too, whether or not it is kept.
        left = sum(min(length, slots + 1) for length in stack.lengths)
        dropped += np.maximum(kept - left * stack.state, 0)
        dropped -= _last_residuals(ledger, stack, own)
        offloaded += np.maximum(kept - (SLACK + 1) * stack.state, 0)
    saving = _saving(total, dropped)
    action = (
        f"Pass `memory=rc.Checkpoint({slots})`, to keep fewer inputs and replay more."
    )
    yield Remedy(action, saving, saving)
    if memory.destination is None:
        saving = _saving(total, offloaded)
        offload, place = (
            ("./scratch", "disk") if ledger.is_on_host else ("host", "the host")
        )
        action = f'Pass `memory=rc.Reverse(offload="{offload}")`, to use {place}.'
        yield Remedy(action, saving, saving)


def _last_residuals(ledger: Ledger, stack: StackRuns, own: list[Allocation]) -> Curve:
    """`Checkpoint(slots)` keeps these from the end of a stack's forward to its backward."""
    start = max((one.start for one in own if one.site.phase == "forward"), default=0)
    stop = min((one.start for one in own if one.site.phase != "forward"), default=start)
    curve = np.zeros(len(ledger.times), np.int64)
    curve[start:stop] = stack.saved
    return curve


def _tile_the_head(ledger: Ledger, memory: Strategy, total: Curve) -> Iterator[Remedy]:
    if isinstance(memory, Store):
        return
    if not ledger.is_whole:
        action = "Wrap the whole model, and not only its layers, to tile the logits."
    elif "evaluation mode" in ledger.head:
        action = "Call `model.train()`, to tile the logits."
    elif cause := re.search("whole for (`.+?`)", ledger.head):
        action = (
            f"Reduce or slice the logits before {cause[1]}, which needs them whole."
        )
    else:
        return
    yield Remedy(action, 0, _saving(total, curve_where(ledger, _is_logits)))


def _halve_the_batch(
    ledger: Ledger, memory: Strategy, total: Curve
) -> Iterator[Remedy]:
    if isinstance(memory, Budget):  # It would fill the room that this leaves.
        return
    surely = curve_where(
        ledger, lambda one: one.purpose in ("activation", "kept input", "logits")
    )
    tiles = curve_where(
        ledger,
        lambda one: one.purpose == "tile" and math.prod(one.shape[:-1]) >= _SHORT_TILE,
    )
    action = "Halve the batch, and accumulate gradients over two steps."
    if ledger.examples < 2:
        action = "Halve the length of the input."
    yield Remedy(
        action, _saving(total, surely // 2), _saving(total, (surely + tiles) // 2)
    )


def _of_weights(ledger: Ledger) -> Iterator[Remedy]:
    state = ADAM_COPIES * ledger.trained
    if 2 * ledger.trained > ledger.weights:
        action = "Freeze weights, or train adapters such as LoRA in their place."
        yield Remedy(action, 0, ledger.gradients + state)
    action = (
        "Use an optimiser that keeps less, such as Adafactor, or SGD with no momentum."
    )
    yield Remedy(action, 0, state)
    half = ledger.frozen_float32 // 2
    yield Remedy("Load the frozen weights in bfloat16.", half, half)

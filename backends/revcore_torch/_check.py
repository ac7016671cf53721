"""One measured forward and backward, for `revcore.check`."""

import weakref
from typing import Any

import torch
from torch import Tensor

from revcore._base.state import Streams
from revcore._check import cotangent
from revcore._engine import Measurement
from revcore._program.program import Program

from . import _arrays, _private
from ._arrays import flatten, graph_behind, is_inexact, leaves_of, trainable
from ._budget.meter import Meter
from ._context.trial import trial
from ._execute import execute


def measure_gradients(program: Program, state: Streams) -> Measurement:
    state = state.map(trainable)
    with trial(program.steps, state), Meter() as meter:
        found, outputs, is_exact = _differentiate(program, state)
    # Each strategy's graph has its own order, and leaves that the steps made have gone.
    places = {id(x): i for i, x in enumerate(state)}
    kept = {id(leaf()): gradient for leaf, gradient in found if leaf() is not None}
    order = sorted(kept, key=lambda key: (places.get(key, len(places)), key))
    peak = meter.peak_of_what_was_freed()
    return Measurement(
        [kept[key] for key in order], peak, outputs, has_exact_sums=is_exact
    )


def _differentiate(
    program: Program, state: Streams
) -> tuple[list[tuple[weakref.ref[Tensor], Tensor]], list[Tensor], bool]:
    """Each leaf with its gradient, the outputs, and whether any sum was exact."""
    start = _private.next_node_number()
    outcome = execute(program, state)
    found = [*outcome.state, *flatten(outcome.stacked_aux(_arrays))[0]]
    outputs = [x for x in found if isinstance(x, Tensor) and is_inexact(x)]
    total: Any = sum(torch.sum(x * cotangent(_arrays, x)).real for x in outputs)
    outputs = [x.detach() for x in outputs]
    nodes = graph_behind([total])
    # What the steps close over may have a graph, which is not ours to free.
    older = any(_private.node_number(node) < start for node in nodes)
    leaves = leaves_of(nodes)
    gradients = torch.autograd.grad(total, leaves, None, older, materialize_grads=True)
    pairs = zip(map(weakref.ref, leaves), gradients, strict=True)
    return list(pairs), outputs, outcome.has_exact_sums

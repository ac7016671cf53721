"""One measured forward and backward, for `revcore.check`."""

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
        gradients, outputs = _differentiate(program, state)
    return Measurement(gradients, meter.peak_of_what_was_freed(), outputs)


def _differentiate(
    program: Program, state: Streams
) -> tuple[list[Tensor], list[Tensor]]:
    start = _private.next_node_number()
    outcome = execute(program, state)
    found = [*outcome.state, *flatten(outcome.stacked_aux(_arrays))[0]]
    outputs = [x for x in found if isinstance(x, Tensor) and is_inexact(x)]
    total: Any = sum(torch.sum(x * cotangent(_arrays, x)).real for x in outputs)
    outputs = [x.detach() for x in outputs]
    nodes = graph_behind([total])
    # What the steps close over may have a graph, which is not ours to free.
    older = any(_private.node_number(node) < start for node in nodes)
    gradients = torch.autograd.grad(
        total, leaves_of(nodes), None, older, materialize_grads=True
    )
    return list(gradients), outputs

"""One measured forward and backward, for `revcore.check`."""

from typing import Any

import torch
from torch import Tensor

from revcore._base.state import each, streams
from revcore._base.types import State
from revcore._check import cotangent
from revcore._engine import Measurement
from revcore._program.program import Program

from . import _arrays, _private
from ._arrays import graph_behind, leaves_of
from ._budget.meter import Meter
from ._context.sandbox import sandbox
from ._execute import execute


def measure_gradients(program: Program, state: State) -> Measurement:
    state = each(lambda x: x.detach().requires_grad_(), state)
    with sandbox(program.steps, state), Meter() as meter:
        gradients = _differentiate(program, state)
    return Measurement(gradients, meter.peak_of_what_was_freed())


def _differentiate(program: Program, state: State) -> list[Tensor]:
    start = _private.next_node_number()
    outputs = streams(execute(program, state).state)
    total: Any = sum(torch.sum(x * cotangent(_arrays, x)) for x in outputs)
    del outputs
    nodes = graph_behind([total])
    # What the steps close over may have a graph, which is not ours to free.
    older = any(_private.node_number(node) < start for node in nodes)
    return list(
        torch.autograd.grad(
            total, leaves_of(nodes), None, older, materialize_grads=True
        )
    )

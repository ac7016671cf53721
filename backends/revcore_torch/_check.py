"""One measured forward and backward, for `revcore.check`."""

from typing import Any

import torch
from torch import Tensor

from revcore._base.state import each, streams
from revcore._base.types import State
from revcore._check import Measurement, cotangent
from revcore._program.program import Program

from . import _private
from ._budget.meter import Meter
from ._context.sandbox import sandbox
from ._execute import execute


def measure_gradients(program: Program, state: State) -> Measurement:
    state = each(lambda x: x.detach().requires_grad_(), state)
    gradients: list[Tensor] = []

    def work() -> None:
        start = _private.next_node_number()
        outputs = [x for x in streams(execute(program, state).state) if x.requires_grad]
        leaves, older = _leaves(outputs, start)
        total: Any = sum(torch.sum(x * cotangent("torch", x)) for x in outputs)
        del outputs
        # What the steps close over may have a graph, which is not ours to free.
        gradients[:] = torch.autograd.grad(
            total, leaves, retain_graph=older, materialize_grads=True
        )

    with sandbox(program.steps, state), Meter() as meter:
        work()
    return Measurement(gradients, meter.peak_of_what_was_freed())


def _leaves(outputs: list[Tensor], start: int) -> tuple[list[Tensor], bool]:
    """The leaves of a graph, and whether it has nodes numbered below `start`."""
    leaves, older = [], False
    pending = [torch.autograd.graph.get_gradient_edge(x).node for x in outputs]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        older |= _private.node_number(node) < start
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
    return leaves, older

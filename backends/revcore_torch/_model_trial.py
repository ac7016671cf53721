"""One measured step of a wrapped model, for `revcore.check` and `revcore.plan`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn

from revcore._base.backend import Backend
from revcore._base.callables import name_of
from revcore._base.errors import Label
from revcore._check import cotangent
from revcore._engine import Measurement, TrialStep
from revcore._numerics.guard import Guard
from revcore._program.spans import Strategy

from . import _arrays
from ._arrays import is_inexact, trainable
from ._budget.meter import Meter
from ._context.settings import Autocast
from ._context.trial import trial
from ._wrap.arguments import Template, tensors_in
from ._wrap.classes import role_of
from ._wrap.layer_call import LayerCall, streams
from ._wrap.run import LayerRun
from ._wrap.setup import Setup


def trial_of(
    model: nn.Module, inputs: Any, memory: Strategy | None
) -> "ModelTrial | None":
    """`None` if nothing in `model` is wrapped."""
    setups = dict.fromkeys(r.setup for m in model.modules() if (r := role_of(m)))
    return ModelTrial(model, inputs, list(setups), memory) if setups else None


@final
class ModelTrial:
    """A `revcore._engine.WrappedModel`."""

    backend: Backend = _arrays

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        setups: list[Setup],
        memory: Strategy | None,
    ) -> None:
        self._model = model
        self._setups = setups
        self._given = memory
        self.memory = memory or setups[0].memory
        args = inputs if type(inputs) is tuple else (inputs,)
        is_named = isinstance(inputs, Mapping)
        self._inputs = Template(((), dict(inputs)) if is_named else (args, {}))
        self._tensors = self._inputs.take_tensors()
        self._tensors = [trainable(x) if x.requires_grad else x for x in self._tensors]

    def measure_gradients(self, memory: Strategy, guard: Guard) -> Measurement:
        with self._under(memory, guard), Meter() as meter:
            outputs = self._forward()
            gradients = self._backward(outputs)
        dtypes = Autocast(self._tensors).dtypes.values()
        eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
        outputs = [x.detach() for x in outputs]
        return Measurement(gradients, meter.peak_of_what_was_freed(), outputs, eps)

    def try_step(self) -> TrialStep:
        calls: list[tuple[LayerCall, LayerRun, int]] = []
        costs: list[int] = []
        replayed: list[int] = []

        def log(call: LayerCall, run: LayerRun) -> None:
            calls.append((call, run, len(run.sizes) - 1))
            costs.append(meter.cost - sum(costs))
            call.on_replay = partial(replayed.append, costs[-1])

        with self._under(self.memory, self.memory.guard, log), Meter() as meter:
            outputs = self._forward()
            forward = meter.cost or 1
            layers = [_row(*entry) for entry in calls]
            calls.clear()
            gradients = self._backward(outputs)
        del gradients
        timeline = [(cost / forward, size) for cost, size in meter.timeline()]
        return TrialStep(layers, sum(replayed) / forward, timeline)

    @contextlib.contextmanager
    def _under(
        self, memory: Strategy, guard: Guard, log: Callable[..., None] | None = None
    ) -> Iterator[None]:
        try:
            for setup in self._setups:
                own = (
                    setup.memory
                    if memory is self.memory and not self._given
                    else memory
                )
                setup.local.trial = (own, guard)
                setup.local.log = log
                setup.local.forward = None
            tensors = streams([*self._tensors, *self._model.parameters()])
            with trial(self._model, tensors):
                yield
        finally:
            for setup in self._setups:
                local = setup.local
                local.trial = local.log = local.forward = None

    def _forward(self) -> list[Tensor]:
        """The losses; or with none, each output's rows times a vector, as a head allows."""
        args, kwargs = self._inputs.fill(self._tensors)
        outputs = tensors_in(self._model(*args, **kwargs))
        outputs = [x for x in outputs if is_inexact(x) and x.requires_grad]
        if not outputs:
            raise ValueError(
                f"{name_of(self._model)} gave no output that requires a gradient, so there "
                "is no backward to try. Unfreeze some weights."
            )
        return [x for x in outputs if not x.ndim] or [
            (x * cotangent(_arrays, x.new_empty(x.shape[-1]))).sum(-1) for x in outputs
        ]

    def _backward(self, outputs: list[Tensor]) -> list[Tensor]:
        total: Any = sum(torch.sum(x * cotangent(_arrays, x)).real for x in outputs)
        leaves = [
            x for x in (*self._tensors, *self._model.parameters()) if x.requires_grad
        ]
        return list(torch.autograd.grad(total, leaves, materialize_grads=True))


def _row(call: LayerCall, run: LayerRun, index: int) -> tuple[Label, str, int]:
    back = index - run.start_of(index)
    sizes = run.sizes[index]
    kept = 0 if back or run.is_offloaded else sizes.state
    if index in run.retained:
        how = "stored"
        kept += sizes.saved
    else:
        how = f"recomputed from {f'{back} back' if back else 'its input'}"
    return call.label, f"{how}, tiled" if call.is_tiled else how, kept

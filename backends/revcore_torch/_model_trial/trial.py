"""Running one step of a wrapped model, and leaving no trace of it."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn

from revcore._base.backend import Backend
from revcore._base.callables import name_of
from revcore._base.errors import Label
from revcore._check import cotangent
from revcore._engine import Ledger, Measurement, StackRuns, TrialStep
from revcore._numerics.guard import Guard
from revcore._program.spans import Strategy
from revcore._strategies.keeping import Sizes

from .. import _arrays
from .._arrays import is_inexact, trainable
from .._budget.meter import Meter
from .._context.settings import Autocast
from .._context.trial import trial
from .._wrap.arguments import Template, tensors_in
from .._wrap.layer_call import LayerCall, streams
from .._wrap.run import LayerRun
from .._wrap.setup import LayerRole, Setup, role_of
from .ledger import allocations, nbytes_of
from .recorder import Recorder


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
            outputs = _reduced(self._forward())
            gradients = list(
                torch.autograd.grad(
                    _total(outputs), self._leaves(), materialize_grads=True
                )
            )
        dtypes = Autocast(self._tensors).dtypes.values()
        eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
        outputs = [x.detach() for x in outputs]
        return Measurement(gradients, meter.peak_of_what_was_freed(), outputs, eps)

    def try_step(self) -> TrialStep:
        calls: list[tuple[LayerCall, LayerRun, int]] = []
        replayed: list[int] = []
        ends = [0]

        def log(call: LayerCall, run: LayerRun) -> None:
            calls.append((call, run, len(run.sizes) - 1))
            call.on_replay = partial(replay, call.module, recorder.cost - ends[-1])
            ends.append(recorder.cost)

        def replay(layer: nn.Module, cost: int) -> None:
            recorder.sites.start_replay(layer)
            replayed.append(cost)

        with self._under(self.memory, self.memory.guard, log):
            with (recorder := Recorder(self._model)):
                outputs = self._forward()
                recorder.sites.start_loss()
                has_loss = not all(x.ndim for x in outputs)
                outputs = _reduced(outputs)
                loss = _total(outputs)
                forward = recorder.cost or 1
                layers = [_row(*entry) for entry in calls]
                stacks = _stacks(calls)
                calls.clear()
                gradients = self._recorded_backward(loss, recorder)
            weights = list(self._model.parameters())
            nbytes = partial(nbytes_of, device=loss.device)
            frozen = [p for p in weights if not p.requires_grad]
            ledger = Ledger(
                allocations(recorder, self._model, loss.device),
                [cost / forward for cost in recorder.costs],
                stacks,
                weights=nbytes([*weights, *self._model.buffers()]),
                frozen_float32=nbytes(p for p in frozen if p.dtype == torch.float32),
                gradients=nbytes(gradients.values()),
                trained=nbytes(p for p in weights if p in gradients),
                examples=next((len(x) for x in self._tensors if x.ndim), 1),
                has_loss=has_loss,
                has_compiled=recorder.sites.has_compiled,
                is_on_host=loss.is_cpu,
                is_whole=any(setup.is_whole for setup in self._setups),
                obstacle=_obstacle(self._setups),
            )
        return TrialStep(layers, sum(replayed) / forward, ledger)

    def _recorded_backward(
        self, loss: Tensor, recorder: Recorder
    ) -> dict[Tensor, Tensor]:
        """The gradient of each weight that gets one."""
        leaves = self._leaves()
        with recorder.following(loss):
            found = torch.autograd.grad(loss, leaves, allow_unused=True)
        inputs = set(self._tensors)
        pairs = zip(leaves, found, strict=True)
        gradients = {x: g for x, g in pairs if g is not None and x not in inputs}
        for weight, gradient in gradients.items():
            recorder.accumulate(weight, gradient)
        return gradients

    @contextlib.contextmanager
    def _under(
        self, memory: Strategy, guard: Guard, log: Callable[..., None] | None = None
    ) -> Iterator[None]:
        # The handle must go on describing the latest real step.
        before = [dict(setup.notes) for setup in self._setups]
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
            for setup, notes in zip(self._setups, before, strict=True):
                setup.notes.clear()
                setup.notes.update(notes)
                local = setup.local
                local.trial = local.log = local.forward = None

    def _forward(self) -> list[Tensor]:
        """The outputs that require a gradient."""
        args, kwargs = self._inputs.fill(self._tensors)
        outputs = tensors_in(self._model(*args, **kwargs))
        outputs = [x for x in outputs if is_inexact(x) and x.requires_grad]
        if not outputs:
            raise ValueError(
                f"{name_of(self._model)} gave no output that requires a gradient, so there "
                "is no backward to try. Unfreeze some weights."
            )
        return outputs

    def _leaves(self) -> list[Tensor]:
        return [
            x for x in (*self._tensors, *self._model.parameters()) if x.requires_grad
        ]


def _reduced(outputs: list[Tensor]) -> list[Tensor]:
    """The losses; or with none, each output's rows times a vector, as a head allows."""
    return [x for x in outputs if not x.ndim] or [
        (x * cotangent(_arrays, x.new_empty(x.shape[-1]))).sum(-1) for x in outputs
    ]


def _total(outputs: list[Tensor]) -> Any:
    return sum(torch.sum(x * cotangent(_arrays, x)).real for x in outputs)


def _obstacle(setups: Sequence[Setup]) -> str | None:
    """The operation that the handle blames for whole logits, if any."""
    notes = " ".join(setup.notes.get("head", "") for setup in setups)
    found = re.search("whole for `(.+?)`", notes)
    return found[1] if found else None


def _stacks(calls: Sequence[tuple[LayerCall, LayerRun, int]]) -> list[StackRuns]:
    """A run that goes on through several stacks counts in each for its calls there."""
    found: dict[str, dict[LayerRun, list[Sizes]]] = {}
    for call, run, index in calls:
        if isinstance(role := role_of(call.module), LayerRole):
            found.setdefault(role.stack, {}).setdefault(run, []).append(
                run.sizes[index]
            )
    return [
        StackRuns(
            name,
            list(map(len, runs.values())),
            max(one.state for sizes in runs.values() for one in sizes),
        )
        for name, runs in found.items()
    ]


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

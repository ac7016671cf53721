"""revcore's lowering to PyTorch. This package is an `Engine`. Start at `_execute.py`."""

# ruff: noqa: F401
from ._blocks import freeze, jacobian, report, root, while_loop
from ._check import measure_gradients
from ._chunked import as_module
from ._compile import execute, may_have_backward, over_slices
from ._loops import (
    announce,
    as_carry,
    as_outputs,
    is_stepwise,
    try_out,
    unless_stopped,
    without_effects,
    zero_after,
)
from ._model_trial import trial_of
from ._plan import profile_steps
from ._tape.recording import TorchRecording as record

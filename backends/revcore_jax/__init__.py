"""revcore's lowering to JAX. This package is an `Engine`. Start at `_execute.py`."""

# ruff: noqa: F401
from ._blocks import freeze, jacobian, report, root, while_loop
from ._check import measure_gradients
from ._chunked import over_slices
from ._execute import execute, may_have_backward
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
from ._plan import profile_steps
from ._tape.recording import JaxRecording as record

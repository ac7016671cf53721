"""Backends are loaded by name, so only this file shows mypy that they conform."""

import revcore_jax
import revcore_torch
from revcore._base.backend import Backend
from revcore._engine import Engine
from revcore._loops.carry import Loops
from revcore._rule.call import Rules
from revcore_jax import _arrays as jax_arrays
from revcore_jax._rule import lowering as jax_rules
from revcore_torch import _arrays as torch_arrays
from revcore_torch._rule import lowering as torch_rules

arrays: list[Backend] = [torch_arrays, jax_arrays]
engines: list[Engine] = [revcore_torch, revcore_jax]
rules: list[Rules] = [torch_rules, jax_rules]
loops: list[Loops] = [revcore_torch, revcore_jax]

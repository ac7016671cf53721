"""What the guard needs to know of traced code."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from revcore._base.state import Spec
from revcore._numerics.guard import Noise, coarsest

from .. import _arrays
from . import analysis
from .jaxpr import TracedFunction

_FOREIGN = {
    "pure_callback",
    "io_callback",
    "ffi_call",
    "buffer_callback",
    "rng_uniform",
}
_PRODUCTS = {"dot_general", "conv_general_dilated"}


def may_differ(*calls: TracedFunction | None) -> bool:
    """Whether they run code that XLA does not see. All else repeats itself."""
    return any(e.primitive.name in _FOREIGN for e in _equations(calls))


def is_fragile(call: TracedFunction) -> bool:
    """Whether an input that makes no sense could hang it, or have it call back."""
    risks = {"while", "quietly", *_FOREIGN}
    return any(e.primitive.name in risks for e in analysis.equations(call.jaxpr))


def noise_of(*calls: TracedFunction | None) -> Noise:
    """That of one step, which makes these calls."""
    noise = Noise(depth=1)
    for equation in _equations(calls):
        made = [v.aval for v in equation.outvars if hasattr(v.aval, "dtype")]
        made = [aval for aval in made if not getattr(aval, "weak_type", False)]
        if equation.primitive.name in _PRODUCTS and made[0].dtype == jnp.float32:
            made.append(Spec((), _rounded_to(equation.params["precision"])))
        noise.eps = max(noise.eps, coarsest(_arrays, made))
    return noise


def _equations(calls: tuple[TracedFunction | None, ...]) -> Iterator[Any]:
    for call in filter(None, calls):
        yield from analysis.equations(call.jaxpr)


def _rounded_to(precision: Any) -> Any:
    """A dtype with as many digits as a float32 product keeps of its operands."""
    name, platform = str(precision), jax.default_backend()
    if name.endswith("TF32_TF32_F32") or name.startswith("F16"):
        return jnp.float16
    if name.endswith(("BF16_BF16_F32", "BF16_BF16_BF16")):
        return jnp.bfloat16
    is_default = precision is None or "DEFAULT" in name
    if platform == "gpu" and (is_default or "HIGH," in name):
        return jnp.float16  # TF32.
    return jnp.bfloat16 if platform == "tpu" and is_default else jnp.float32

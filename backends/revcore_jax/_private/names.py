"""How the other files read private names, so that each can go by itself.

They take JAX's internal modules from here. See `revcore/_base/private.py`.
"""

from typing import TYPE_CHECKING

from revcore._base.private import Framework

JAX = Framework("jax", tested="0.10.2 to 0.12.2")
FLAX = Framework("flax", tested="0.12.7 to 0.12.12")

if TYPE_CHECKING:
    from jax import core as jax_core
    from jax._src import core as source_core
    from jax.extend import core, source_info_util
    from jax.extend import random as prng
    from jax.interpreters import ad, batching, mlir, partial_eval
else:
    jax_core, source_core = JAX.view("jax.core"), JAX.view("jax._src.core")
    core, prng = JAX.view("jax.extend.core"), JAX.view("jax.extend.random")
    source_info_util = JAX.view("jax.extend.source_info_util")
    ad = JAX.view("jax.interpreters.ad")
    batching = JAX.view("jax.interpreters.batching")
    mlir = JAX.view("jax.interpreters.mlir")
    partial_eval = JAX.view("jax.interpreters.partial_eval")

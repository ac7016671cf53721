"""Outside `jit`, a loop whose trace is as it was before is not compiled again.

It is traced each time, so a function that has changed what it closes over is never stale.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from revcore._base.types import Function, Tree

from . import _private
from ._trace.graph import HiddenInput, flatten

_MOST = 32
_PROGRAMS: dict[Hashable, Function] = {}


def run_cached(
    bodies: Sequence[Any], options: Hashable, fn: Function, *args: Tree
) -> Tree:
    """`fn(*args)`, which is made of these jaxprs and depends on `options`."""
    if _private.is_traced(jnp.zeros(()) + 0) or any(body.effects for body in bodies):
        return fn(*args)
    try:
        # The text of a jaxpr leaves out its custom rules, and the constants of its calls.
        parts = tuple(flatten(body, []).key for body in bodies)
    except HiddenInput:
        return fn(*args)
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, constants = _private.without_constants(closed)
    key = options, parts, str(jaxpr), tuple(closed.in_avals)
    if key not in _PROGRAMS:
        if len(_PROGRAMS) >= _MOST:
            del _PROGRAMS[next(iter(_PROGRAMS))]
        _PROGRAMS[key] = jax.jit(functools.partial(_private.evaluate, jaxpr))
    results = _PROGRAMS[key](constants, jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)

"""Outside `jit`, a loop whose trace is as it was the last time is not compiled again.

It is traced each time, so a function that has changed what it closes over is never stale.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from revcore._base.types import Function, Tree

from . import _private

_MOST = 16  # Programs for each of the user's functions.
_PROGRAMS = weakref.WeakKeyDictionary[Any, dict[Hashable, Function]]()


def run_cached(code: object, options: Hashable, fn: Function, *args: Tree) -> Tree:
    """`fn(*args)`, which is made of the user's `code` and depends on `options`."""
    if _private.is_traced(jnp.zeros(()) + 0):
        return fn(*args)
    try:
        programs = _PROGRAMS.setdefault(getattr(code, "__self__", code), {})
    except (
        TypeError
    ):  # It has no hash or no weak reference, so the next call is another.
        return fn(*args)
    leaves = jax.tree.leaves(args)
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, constants = _private.without_constants(closed)
    key = getattr(code, "__func__", None), options, str(jaxpr), tuple(closed.in_avals)
    if key not in programs:
        if len(programs) >= _MOST:
            del programs[next(iter(programs))]
        programs[key] = jax.jit(functools.partial(_private.evaluate, jaxpr))
    return jax.tree.unflatten(
        jax.tree.structure(shapes), programs[key](constants, leaves)
    )

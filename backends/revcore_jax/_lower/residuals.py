"""What traced nodes would save for a backward, in bytes."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from revcore._base.state import Streams
from revcore._base.types import Tree

from .._arrays import is_inexact
from .._replay.loops.scan import Scan
from .._replay.step import TracedNode, inputs_of, outputs_of, run
from .._trace import analysis
from .._trace.variables import Env
from .._views import views, with_views


def linearized(nodes: Sequence[TracedNode], state: Streams) -> tuple[Any, int]:
    """The jaxpr of a forward that saves its residuals, and their bytes."""

    def residuals(weights: Env, others: Env, state: Streams) -> Any:
        def function(weights: Env, streams: Streams) -> Tree:
            env = weights | others
            last = views(run(nodes, env, with_views(state, streams)))
            return last, [env[var] for var in outputs_of(nodes) if is_inexact(var.aval)]

        return jax.vjp(function, weights, views(state))

    given = types_by_kind(inputs_of(nodes))
    closed, (output, _) = jax.make_jaxpr(residuals, return_shape=True)(*given, state)
    saved = analysis.new_results(
        closed, skip=len(jax.tree.leaves(output)), given=sum(map(len, given))
    )
    return closed, nbytes(saved)


def pass_bytes(scan: Scan) -> tuple[int, int]:
    """Of what one pass hands to the next, and of what it needs in a group.

    That is what it saves, and a copy of its slices and of their cotangents.
    """
    carried = nbytes([kept(scan.state), [var.aval for var in scan.carried]])
    slices = 2 * nbytes([var.aval for var in scan.sliced])
    try:
        return carried, slices + linearized([scan], scan.state)[1] // scan.length
    except (ValueError, TypeError, NotImplementedError):
        # Some input has no derivative, which is an error only once that one is asked for.
        return carried, slices + carried


def types_by_kind(vars_: Sequence[Any]) -> tuple[Env, Env]:
    """The types of the vars that have derivatives, and of the rest."""
    weights = {var: var.aval for var in vars_ if is_inexact(var.aval)}
    return weights, {var: var.aval for var in vars_ if var not in weights}


def kept(state: Streams) -> Tree:
    return [getattr(stream, "planes", stream) for stream in state]


def nbytes(types: Tree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(types))

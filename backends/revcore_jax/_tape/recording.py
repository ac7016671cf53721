"""A tape on JAX: the pullback of `jax.vjp`, with its residuals put away."""

import zlib
from collections.abc import Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from revcore._base.trees import Place, Skeleton
from revcore._base.types import Array, Function, Tree
from revcore._offload.destination import Destination, no_folder, weight_changed

from .. import _private
from .._arrays import flatten, is_array, is_inexact
from .._offload import is_movable
from .._trace.lift import adapter
from .store import OffloadStore


@final
class JaxRecording:
    """A `revcore._engine.Recording`."""

    def __init__(
        self, fn: Function, args: tuple[Tree, ...], destination: Destination | None
    ) -> None:
        call = _PureCall(fn, args)
        # Under `jit`, even an array made from a constant is a tracer.
        traced = any(map(_private.is_traced, [jax.device_put(0), *call.given]))
        if traced:
            _refuse_folder(destination)
        # Residuals that were alive before the forward, or are its output, stay put.
        before = [] if traced else jax.live_arrays()
        run = call.hoisted if traced and destination else call.vjp
        outputs, pull, (others, changes) = run()
        if call.nnx:
            call.nnx.commit(fn, args, changes)
        self._structure: Any = call.structure
        self._arguments = call.rebuild, len(call.given)
        residuals, rebuild = flatten(pull)
        outside = set(
            map(
                id,
                [
                    *before,
                    *call.alive,
                    *call.given,
                    *outputs.values(),
                    *others.values(),
                ],
            )
        )
        own = {id(x): x for x in residuals if id(x) not in outside}
        own = {key: x for key, x in own.items() if is_movable(x)}
        if any(map(_private.is_traced, own.values())):
            _refuse_folder(destination)
        self.nbytes = sum(x.size * x.dtype.itemsize for x in own.values())
        places = {key: Place(i) for i, key in enumerate(own)}
        self._pull = Skeleton([places.get(id(x), x) for x in residuals], rebuild)
        self._sums = list(map(_checksum, self._pull.objects()))
        self._store = OffloadStore(destination, list(own.values()))
        outputs = self._store.tie(outputs)
        arrays = outputs | others
        leaves = [arrays.get(i, x) for i, x in enumerate(call.static)]
        self.output = jax.tree.unflatten(call.structure, leaves)
        self.leaves = [outputs.get(i) for i in range(len(leaves))]

    def match(self, cotangent: Tree) -> list[Any]:
        return list(self._structure.flatten_up_to(cotangent))

    def backward(self, cotangents: Sequence[Array | None], keep: bool) -> Tree:
        self._check()
        given = self._store.tie(
            {
                i: jnp.zeros_like(leaf) if x is None else x
                for i, (x, leaf) in enumerate(zip(cotangents, self.leaves, strict=True))
                if leaf is not None
            }
        )
        (found,) = self._pull.fill(self._store.fetch())(given)
        rebuild, count = self._arguments
        return rebuild([found.get(i) for i in range(count)])

    def close(self) -> None:
        self._store.close()
        del self._pull

    def _check(self) -> None:
        for x, checksum in zip(self._pull.objects(), self._sums, strict=True):
            if _checksum(x) != checksum:
                raise weight_changed(x.shape)
            if (
                isinstance(x, jax.Array)
                and not _private.is_traced(x)
                and x.is_deleted()
            ):
                raise RuntimeError(
                    f"A weight, input or output of shape {x.shape} that the backward "
                    "needs has been donated or deleted since the forward. Run the "
                    "backward before the optimiser's step, or do not donate it."
                )


@final
class _PureCall:
    """`fn(*args)` as a pure function of the arrays that have derivatives.

    Attributes:
        given: The leaves of the arguments.
        alive: Other arrays that were there before the forward.
        static: The leaves of the output, with `None` for each array.
    """

    def __init__(self, fn: Function, args: tuple[Tree, ...]) -> None:
        self._fn = fn
        self.given, self.rebuild = flatten(args)
        # A NumPy array is copied, because the caller may write to it.
        self._primals = {
            i: x if isinstance(x, jax.Array) else jnp.array(x)
            for i, x in enumerate(self.given)
            if is_array(x) and is_inexact(x)
        }
        self.alive: list[Array] = list(self._primals.values())
        self.nnx: Any = adapter("nnx")

    def vjp(self) -> Any:
        return jax.vjp(self._pure, self._primals, has_aux=True)

    def hoisted(self) -> Any:
        """`vjp`, and find the tracers that `fn` closes over, as nothing else lists them."""
        closed, shapes = jax.make_jaxpr(self.vjp, return_shape=True)()
        jaxpr, constants = _private.without_constants(closed)
        self.alive += constants
        return flatten(shapes)[1](_private.evaluate(jaxpr, constants, []))

    def _pure(self, primals: dict[int, Array]) -> Any:
        args = self.rebuild([primals.get(i, x) for i, x in enumerate(self.given)])
        if self.nnx:
            result, changes = self.nnx.call_and_collect(self._fn, args)
        else:
            result = self._fn(*args)
            changes = []
        leaves, self.structure = jax.tree.flatten(result)
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
        self.static = [None if i in arrays else x for i, x in enumerate(leaves)]
        outputs = {i: arrays.pop(i) for i, x in list(arrays.items()) if is_inexact(x)}
        return outputs, (arrays, changes)


def _refuse_folder(destination: Destination | None) -> None:
    if destination is not None and destination.folder is not None:
        raise no_folder(
            "under `jit` or another JAX transformation",
            "call `record(jax.jit(fn), ...)` outside it",
        )


def _checksum(x: object) -> int | None:
    """The checksum of a closed-over NumPy array. JAX's own cannot be written to."""
    return zlib.crc32(x.tobytes()) if isinstance(x, np.ndarray) else None

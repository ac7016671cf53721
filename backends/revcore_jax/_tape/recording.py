"""A tape on JAX: the pullback of `jax.vjp`, with its residuals put away."""

import sys
import zlib
from collections.abc import Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from revcore._base.callables import find, substitute
from revcore._base.types import Array, Function, Tree
from revcore._offload.destination import Destination, no_folder, weight_changed
from revcore_jax import _private
from revcore_jax._arrays import flatten, is_array, is_inexact
from revcore_jax._offload import is_movable

from .store import OffloadStore


@final
class Recording:
    """A `revcore._tape.Recording`."""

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
        call.commit(changes)
        arrays = outputs | others
        leaves = [arrays.get(i, x) for i, x in enumerate(call.static)]
        self._structure: Any = call.structure
        self.output = jax.tree.unflatten(call.structure, leaves)
        self.leaves = [outputs.get(i) for i in range(len(leaves))]
        self._arguments = call.rebuild, len(call.given)
        self._residuals, self._pull = flatten(pull)
        outside = set(map(id, [*before, *call.alive, *call.given, *leaves]))
        own = {id(x): x for x in self._residuals if id(x) not in outside}
        own = {key: x for key, x in own.items() if is_movable(x)}
        if any(map(_private.is_traced, own.values())):
            _refuse_folder(destination)
        self.nbytes = sum(x.size * x.dtype.itemsize for x in own.values())
        places = {key: _Place(i) for i, key in enumerate(own)}
        self._residuals = [places.get(id(x), x) for x in self._residuals]
        self._sums = list(map(_checksum, self._residuals))
        self._store = OffloadStore(destination, list(own.values()))

    def match(self, cotangent: Tree) -> list[Any]:
        return list(self._structure.flatten_up_to(cotangent))

    def backward(self, cotangents: Sequence[Array | None], keep: bool) -> Tree:
        self._check()
        own = self._store.fetch()
        pull = self._pull([own[x] if type(x) is _Place else x for x in self._residuals])
        (found,) = pull(
            {
                i: jnp.zeros_like(leaf) if x is None else x
                for i, (x, leaf) in enumerate(zip(cotangents, self.leaves, strict=True))
                if leaf is not None
            }
        )
        rebuild, count = self._arguments
        return rebuild([found.get(i) for i in range(count)])

    def close(self) -> None:
        self._store.close()
        self._residuals = []

    def _check(self) -> None:
        for x, checksum in zip(self._residuals, self._sums, strict=True):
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
                    "backward before the optimizer's step, or do not donate it."
                )


@final
class _Place(int):
    """Stands for the residual at this index of the store."""


@final
class _PureCall:
    """`fn(*args)` as a pure function of the arrays that have derivatives.

    Attributes:
        given: The leaves of the arguments.
        alive: Other arrays that were there before the forward.
        static: The leaves of the output, with `None` for each array.
    """

    def __init__(self, fn: Function, args: tuple[Tree, ...]) -> None:
        self._fn, self._args = fn, args
        self.given, self.rebuild = flatten(args)
        # A NumPy array is copied, because the caller may write to it.
        self._primals = {
            i: x if isinstance(x, jax.Array) else jnp.array(x)
            for i, x in enumerate(self.given)
            if is_array(x) and is_inexact(x)
        }
        self.alive: list[Array] = list(self._primals.values())
        self._nnx: Any = sys.modules.get("flax.nnx")

    def vjp(self) -> Any:
        return jax.vjp(self._pure, self._primals, has_aux=True)

    def hoisted(self) -> Any:
        """`vjp`, and find the tracers that `fn` closes over, as nothing else lists them."""
        closed, shapes = jax.make_jaxpr(self.vjp, return_shape=True)()
        jaxpr, constants = _private.without_constants(closed)
        self.alive += constants
        return flatten(shapes)[1](_private.evaluate(jaxpr, constants, []))

    def commit(self, changes: list[dict[Any, Any]]) -> None:
        """Give NNX modules the statistics and RNG counts that their copies ended with."""
        modules = self._modules(self._fn, self._args)
        for module, changed in zip(modules, changes, strict=True):
            if changed:
                self._nnx.update(module, self._nnx.from_flat_state(changed))

    def _pure(self, primals: dict[int, Array]) -> Any:
        args = self.rebuild([primals.get(i, x) for i, x in enumerate(self.given)])
        fn = self._fn
        if self._nnx:
            originals = find(fn, self._nnx.Module)
            twins = dict(
                zip(map(id, originals), self._nnx.clone(originals), strict=True)
            )
            fn = substitute(fn, self._nnx.Module, lambda module: twins[id(module)])
        modules = self._modules(fn, args)
        before = [
            {path: x.get_raw_value() for path, x in self._variables(module)}
            for module in modules
        ]
        leaves, self.structure = jax.tree.flatten(fn(*args))
        changes = [
            {
                path: x
                for path, x in self._variables(module)
                if x.get_raw_value() is not values.get(path)
            }
            for module, values in zip(modules, before, strict=True)
        ]
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
        self.static = [None if i in arrays else x for i, x in enumerate(leaves)]
        outputs = {i: arrays.pop(i) for i, x in list(arrays.items()) if is_inexact(x)}
        return outputs, (arrays, changes)

    def _modules(self, fn: Function, args: Tree) -> list[Any]:
        if not self._nnx:
            return []
        kind = self._nnx.Module
        leaves = jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, kind))
        return find(fn, kind) + [x for x in leaves if isinstance(x, kind)]

    def _variables(self, module: Any) -> list[tuple[Any, Any]]:
        nodes = self._nnx.iter_graph(module, graph=True)
        return [(path, x) for path, x in nodes if isinstance(x, self._nnx.Variable)]


def _refuse_folder(destination: Destination | None) -> None:
    if destination is not None and destination.folder is not None:
        raise no_folder(
            "under `jit` or another JAX transformation",
            "call `record(jax.jit(fn), ...)` outside it",
        )


def _checksum(x: object) -> int | None:
    """Of a NumPy array that `fn` closed over. JAX's own cannot be written to."""
    return zlib.crc32(x.tobytes()) if isinstance(x, np.ndarray) else None

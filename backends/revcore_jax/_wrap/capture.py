"""Tracing one call of any function.

The call's arguments are closed over, and not passed in. So the function gets the very
objects that it would get, and the arrays that it uses become the trace's constants.
"""

import importlib
import sys
from collections.abc import Sequence
from typing import Any, final

import jax

from revcore._base.callables import name_of, reachable
from revcore._base.types import Array, Function, Tree

from .. import _private
from .._arrays import is_array
from .._trace.lift import adapter

_OUTPUT = object()  # Stands for a tracer, which must not outlive its trace.
_DEPTH = 6  # How far inside the arguments and the closure modules are looked for.


@final
class Capture:
    """The trace of one call. It must be `finish`ed or `discard`ed.

    Attributes:
        jaxpr: From `inputs` to the arrays among the results, and then to the modules' new
            state.
        results: How many of its outputs are results.
    """

    def __init__(self, fn: Function, args: Tree, kwargs: dict[str, Any]) -> None:
        self._name, self._kinds = name_of(fn), getattr(adapter("nnx"), "KINDS", ())
        self._borrowed: Any = None
        if self._kinds:
            borrow = importlib.import_module("revcore_jax._flax.borrow")
            holders = [fn, *args, *kwargs.values()]
            roots = reachable(holders, self._kinds, _DEPTH, opaque=is_array)
            self._borrowed = borrow.Borrowed(roots)
        try:
            closed = jax.make_jaxpr(lambda: self._call(fn, args, kwargs))()
        except BaseException as error:
            self.discard()
            if advice := _advice(error):
                error.add_note(f"revcore.jax.wrap traces {self._name}, {advice}")
            raise
        self.jaxpr, self.inputs = _private.without_constants(closed)

    def _call(self, fn: Function, args: Tree, kwargs: dict[str, Any]) -> list[Array]:
        if self._borrowed:
            self._borrowed.lend()
        result = fn(*args, **kwargs)
        leaves = self._leaves_of(result)[0]
        self.results = sum(map(_private.is_traced, leaves))
        modules = [x for x in leaves if isinstance(x, self._kinds)]
        for x in leaves:
            if not is_array(x) and not isinstance(x, self._kinds) and _hides_tracer(x):
                raise TypeError(
                    f"revcore.jax.wrap: {self._name} returned arrays inside a "
                    f"{type(x).__name__}, which is not a pytree. Return a tuple or a dict, "
                    "or register the class, as `jax.tree_util.register_dataclass` does."
                )
        changes = self._borrowed.take_changes(modules) if self._borrowed else None
        leaves, self._structure = self._leaves_of((result, changes))
        self._leaves = [_OUTPUT if _private.is_traced(x) else x for x in leaves]
        return list(filter(_private.is_traced, leaves))

    def _leaves_of(self, tree: Tree) -> tuple[list[Any], Any]:
        return jax.tree.flatten(tree, lambda x: isinstance(x, self._kinds))

    def finish(self, outputs: Sequence[Array]) -> Tree:
        """Update the modules, and give the function's result."""
        arrays = iter(outputs)
        leaves = (next(arrays) if x is _OUTPUT else x for x in self._leaves)
        result, changes = self._structure.unflatten(leaves)
        if self._borrowed:
            self._borrowed.take_back(changes)
        return result

    def discard(self) -> None:
        """Leave the modules as they were before the call."""
        if self._borrowed:
            self._borrowed.take_back(None)


def _hides_tracer(x: object) -> bool:
    return not callable(x) and any(map(_private.is_traced, reachable(x, jax.Array)))


def _advice(error: BaseException) -> str | None:
    errors = sys.modules.get("flax.errors")
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            "even outside `jit`, so Python cannot look at the values of its arrays. Use "
            "`jax.numpy.where` or `jax.lax.cond`, or do that part outside the wrapped "
            "function."
        )
    if errors and isinstance(error, errors.TraceContextError):
        return (
            "which changed an NNX module that is not among its arguments. Pass the module "
            "as an argument."
        )
    if errors and isinstance(error, errors.JaxTransformError):
        return (
            "which used a Linen module that was bound outside it. Wrap the function that "
            "calls `apply`."
        )
    return None

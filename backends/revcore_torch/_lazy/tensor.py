"""A tensor that holds a recipe for its rows, and no data.

The rules:

1. An operation that `operations.py` knows gives another lazy tensor, or is evaluated in
   tiles. Any other gets the real tensor, which from then on serves every operation.
2. A view's real tensor is a view of its base's, so that a write reaches both. A call
   that only reads a small view gets a copy of that.
3. Autograd functions and C++ go round `__torch_function__`. So a lazy tensor has a true
   node in the graph, and `__torch_dispatch__` gives them the data.
4. Nothing is evaluated from an operand that has changed.
"""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, final

import torch
from torch import Tensor

from revcore._base.callables import find, substitute
from revcore._base.types import Function

from .. import _private
from .._arrays import is_inexact, without_autocast
from .recipe import (
    Formula,
    Operand,
    Recipe,
    example_of,
    operands_of,
    tensors_of,
    with_operands,
)
from .source import Source
from .tiles import Job, pull_back

_DESCRIPTIONS = frozenset(
    """shape dtype device ndim layout requires_grad grad_fn is_leaf output_nr names size
    dim ndimension numel nelement element_size itemsize nbytes stride is_contiguous
    is_floating_point is_complex is_cpu is_cuda is_meta is_mps is_xla is_xpu is_nested
    is_sparse is_quantized is_mkldnn is_inference is_conj is_neg get_device _version _base
    _is_view __len__ __hash__""".split()
)
_OF_THE_GRAPH = (
    "grad_fn",
    "is_leaf",
    "output_nr",
    "_version",
    "_base",
    "_is_view",
    "__hash__",
)
_OF_THE_GRADIENT = "retain_grad", "register_hook", "grad"
_OF_THE_MEMORY = (
    "data_ptr",
    "storage",
    "numpy",
    "__array__",
    "__dlpack__",
    "__cuda_array_interface__",
    "__set__",
)
_ASSIGNMENTS = frozenset(
    f"__{name}__"
    for name in """setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor
    ilshift irshift""".split()
)


@final
class Lazy(Tensor):
    """See the module's rules.

    Attributes:
        recipe: For its rows, which lie along `axis`.
        real_tensor: Once something has needed it (rule 1).
        origin: For a view, its base and the function that takes the view (rule 2).
        views: Its own, weakly.
        node: The `grad_fn` that agrees with its recipe.
        bypassed: Whether a gradient can reach its operands without passing through it.
        is_copy: Whether it is a `clone`, which is made real when it is detached.
    """

    operations: ClassVar[dict[str, Function]] = {}

    source: Source
    recipe: Recipe
    axis: int
    real_tensor: Tensor | None
    origin: "tuple[Lazy, Callable[[Tensor], Tensor]] | None"
    views: "weakref.WeakValueDictionary[int, Lazy]"
    bypassed: bool
    node: object
    is_copy = False

    @staticmethod
    def of(source: Source, recipe: Recipe, like: Tensor, axis: int) -> "Lazy":
        """One with the shape and strides of `like`, which is on the meta device."""
        example = example_of(recipe)
        with torch.inference_mode(False):  # It needs a version counter.
            x: Lazy = _private.wrapper(Lazy, like, example.dtype, example.device)
        x.source, x.axis, x.real_tensor, x.origin = source, axis, None, None
        x.views, x.bypassed = weakref.WeakValueDictionary(), False
        source.tensors[id(x)] = x
        x.become(recipe)
        _private.set_version(x, 0)
        return x

    def become(self, recipe: Recipe) -> None:
        """Stand for `recipe` from now on, in the graph too (rule 3)."""
        if not torch.is_grad_enabled():
            recipe = detached(recipe)
        self.recipe, tensors = recipe, [x.tensor for x in operands_of(recipe)]
        if is_inexact(self) and any(x.requires_grad for x in tensors):
            _Link.apply(self, (self.source, recipe, self.axis), *tensors)
        self.node = self.grad_fn

    def _follow_graph(self) -> None:
        """Become real, if an autograd function has made this its own output (rule 3)."""
        if self.grad_fn is not self.node:
            data = self._data("an autograd function").detach()
            self.node, self.origin = self.grad_fn, None
            with torch.enable_grad():
                self.real_tensor = _Unlink.apply(self, [data])

    @property
    def rows(self) -> tuple[int, ...]:
        """Its shape without `axis`."""
        return (*self.shape[: self.axis], *self.shape[self.axis + 1 :])

    def root(self) -> "Lazy":
        return self if self.origin is None else self.origin[0].root()

    def is_lazy(self) -> bool:
        return self.root().real_tensor is None

    def made(self, cause: str) -> Tensor:
        """The real tensor (rules 1 and 2)."""
        with _private.without_subclasses():
            self._follow_graph()
        if self.real_tensor is None:
            with (
                self.source.at_home(),
                without_autocast(self.device),
                _private.without_overrides(),
            ):
                if self.origin is not None:
                    self.real_tensor = self.origin[1](self.origin[0].made(cause))
                else:
                    self.real_tensor = self.evaluated(cause)
        return self.real_tensor

    def evaluated(self, cause: str) -> Tensor:
        """A new tensor with its values."""
        self.source.check(self.recipe)
        with without_autocast(self.device):
            matrix = self.source.whole(self.recipe, cause)
        return self.source.finished(self._shaped(matrix))

    def _shaped(self, matrix: Tensor) -> Tensor:
        x = matrix.reshape(*self.rows, self.shape[self.axis])
        if self.axis == self.ndim - 1:
            return x
        x = x.movedim(-1, self.axis)
        return x.contiguous() if self.is_contiguous() else x

    def _relink(self) -> None:
        """Follow a write to the real tensor."""
        if self.requires_grad or self.made("a write").requires_grad:
            with torch.enable_grad():
                rows = self.made("a write").movedim(self.axis, -1)
                self.become(Operand(rows, by_row=True))
        for view in list(self.views.values()):
            view._relink()

    @classmethod
    @_private.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _private.without_subclasses():
            name, kwargs = name_of(func), kwargs or {}
            lazies = lazy_among(args, kwargs)
            if name in _DESCRIPTIONS:
                if name not in _OF_THE_GRAPH and lazies[0].real_tensor is not None:
                    args = substitute(
                        args, Lazy, lambda x: x.made(name)
                    )  # As of `t_()`.
                return func(*args, **kwargs)
            for x in lazies:
                x._follow_graph()
            if (
                (operation := cls.operations.get(name))
                and "out" not in kwargs
                and any(x.is_lazy() and x.source.is_at_home() for x in lazies)
                and not _private.in_func_transform()
                and (result := _lazily(operation, func, args, kwargs))
                is not NotImplemented
            ):
                return result
            if name in _OF_THE_GRADIENT and func.__name__ != "__get__":
                _refuse_if_bypassed(name, lazy_among(args[name == "grad" :], kwargs))
            if (
                result := _with_slices(func, name, lazies, args, kwargs)
            ) is not NotImplemented:
                return result
            return _with_real_tensors(func, name, lazies, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def data(x: Lazy) -> Tensor:
            if _private.writes_argument(func) and args[0] is x and x.is_lazy():
                raise RuntimeError(
                    f"`{func}` would write to a lazy output of a wrapped model from where "
                    "revcore cannot follow. Pass it a real copy: `x.as_subclass(Tensor)`."
                )
            return x._data(str(func))

        with _private.without_subclasses():
            args, kwargs = substitute((args, kwargs or {}), Lazy, data)
            return func(*args, **kwargs)

    def _data(self, cause: str) -> Tensor:
        """The values, below autograd, where the real tensor could get no graph."""
        if self.real_tensor is not None:
            return self.real_tensor
        if self.origin is not None:
            return self.origin[1](self.origin[0]._data(cause))
        with torch.no_grad():
            return self.evaluated(cause)

    def as_subclass(self, cls: Any) -> Any:
        with _private.without_subclasses():
            return self.made("as_subclass").as_subclass(cls)

    def __repr__(self) -> str:  # type: ignore[override]
        with contextlib.suppress(RuntimeError), _private.without_subclasses():
            if not self.is_lazy():
                return repr(self.made("repr"))
        return f"lazy tensor(size={tuple(self.shape)}, dtype={self.dtype})"


def name_of(func: Any) -> str:
    """That of a function or a method, or of the attribute that is being read."""
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def lazy_among(*trees: Any) -> list[Lazy]:
    found: list[Lazy] = []
    for tree in trees:
        for x in tree.values() if isinstance(tree, dict) else tree:
            if type(x) is Lazy:
                found.append(x)
            elif isinstance(x, list | tuple):
                found += lazy_among(x)
    return found


def detached(recipe: Recipe) -> Recipe:
    return with_operands(recipe, lambda x: x.with_tensor(x.tensor.detach()))


def writes(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a call may change its first argument, or its `out`."""
    if name.startswith("__"):
        return name in _ASSIGNMENTS
    # FSDP asks for a weight's storage in order to free it.
    in_place = name.endswith("_") or name == "untyped_storage"
    return in_place or "out" in kwargs or bool(kwargs.get("inplace"))


def _lazily(operation: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operation, if it takes the arguments once they have their usual names."""
    kwargs = {_ALIASES.get(name, name): value for name, value in kwargs.items()}
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    try:
        _signature(operation).bind(func, *args, **kwargs)
    except TypeError:
        return NotImplemented
    return operation(func, *args, **kwargs)


_ALIASES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
}
_signature = functools.cache(inspect.signature)


def _with_slices(
    func: Any, name: str, lazies: list[Lazy], args: Any, kwargs: Any
) -> Any:
    """A call that only reads a small part of a head does not need all of it (rule 2)."""
    if (
        not lazies
        or writes(name, kwargs)
        or name in (*_OF_THE_GRADIENT, *_OF_THE_MEMORY)
    ):
        return NotImplemented
    for x in lazies:
        is_small = 2 * x.numel() <= x.root().numel()
        if not (
            is_small and x.is_lazy() and x.source.lasting and x.source.is_at_home()
        ):
            return NotImplemented
    copies = {id(x): x.evaluated(name) for x in lazies}
    args, kwargs = substitute((args, kwargs), Lazy, lambda x: copies[id(x)])
    result = func(*args, **kwargs)
    pairs = itertools.product(find(result, Tensor), copies.values())
    is_view = any(itertools.starmap(_private.share_storage, pairs))
    return NotImplemented if is_view else result


def _with_real_tensors(
    func: Any, name: str, lazies: list[Lazy], args: Any, kwargs: Any
) -> Any:
    args, kwargs = substitute((args, kwargs), Lazy, lambda x: x.made(name))
    reals = [x.made(name) for x in lazies]
    versions = _private.versions(reals)
    with _private.with_subclasses():  # A backward may replay layers with lazy parts.
        result = func(*args, **kwargs)
    for x, real, version in zip(lazies, reals, versions, strict=True):
        if _private.version(real) != version:
            x.root()._relink()
    return result


def _refuse_if_bypassed(name: str, lazies: list[Lazy]) -> None:
    if any(x.bypassed for x in lazies):
        raise RuntimeError(
            f"`{name}` asks for the gradient of a tensor that a wrapped model has used a "
            "tile at a time, so that gradient never exists. Ask before the tensor is "
            "used, or wrap only the layers, as in `wrap(model.layers)`."
        )


class _Unlink(torch.autograd.Function):
    """Gives a lazy tensor's data the place that the tensor has in the graph."""

    @staticmethod
    def forward(ctx: Any, x: Lazy, data: list[Tensor]) -> Any:
        return data[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return cotangents[0], None


class _Link(torch.autograd.Function):
    """Gives a lazy tensor its node (rule 3)."""

    @staticmethod
    def forward(ctx: Any, x: Lazy, about: Any, *tensors: Tensor) -> Any:
        ctx.about = about
        ctx.mark_dirty(x)
        ctx.set_materialize_grads(False)
        return x

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (source, recipe, axis), (g,) = ctx.about, cotangents
        operands = operands_of(recipe)
        if g is None:
            return None, None, *[None] * len(operands)
        g = g.movedim(axis, -1)
        if isinstance(recipe, Operand):
            return None, None, g
        source.check(recipe, thorough=False)
        matrix, needs = g.reshape(-1, g.shape[-1]), ctx.needs_input_grad[2:]
        with without_autocast(g.device):
            job = Job(Formula(recipe), len(matrix) or 1)
            found, _ = pull_back(job, tensors_of(recipe), needs, [matrix])
        pairs = zip(found, operands, strict=True)
        return (
            None,
            None,
            *(d if d is None else d.reshape(x.tensor.shape) for d, x in pairs),
        )

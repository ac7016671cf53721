"""What a lazy tensor can do without its data.

An operation along a row extends the recipe. One that selects or rearranges rows is applied
to the operands. `reductions.py` has those that reduce a row. Each takes the function that
was called and its arguments, and gives `NotImplemented` to ask for the real tensor.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from revcore._base.types import Function

from .. import _private
from .._arrays import has_autocast
from .recipe import (
    Operand,
    Recipe,
    applied,
    example_of,
    is_wide,
    operands_of,
    with_operands,
)
from .source import Source
from .tensor import Lazy, detached, lazy_among, name_of

F = TypeVar("F", bound=Function)

_LINEAR = "add sub subtract mul multiply div divide true_divide truediv neg negative"
_ELEMENTWISE = f"""{_LINEAR} abs pow square sqrt rsqrt reciprocal exp expm1 log log1p log2
    tanh sigmoid logsigmoid log_sigmoid erf sin cos relu relu6 leaky_relu elu selu celu
    gelu silu mish softplus softsign hardtanh hardswish hardsigmoid clamp clip clamp_min
    clamp_max maximum minimum where masked_fill nan_to_num lerp addcmul xlogy logaddexp
    sign isnan isinf isfinite eq ne lt le gt ge and or invert logical_not clone""".split()
_CASTS = "to type type_as float double half bfloat16 cpu cuda"


def serves(*names: str) -> Callable[[F], F]:
    def register(operation: F) -> F:
        Lazy.operations.update(dict.fromkeys(names, operation))
        return operation

    return register


def hollow(*shape: int) -> Tensor:
    return _private.hollow(shape, None)


def is_plain(x: object) -> bool:
    return (
        type(x) in (Tensor, nn.Parameter)
        and isinstance(x, Tensor)
        and x.layout == torch.strided
        and not x.is_nested
    )


def is_narrow(x: Lazy) -> bool:
    """Whether `x` is past the wide part of its recipe, so that tiles can save no more."""
    return not (x.source.lasting or is_wide(x.recipe))


def use(x: Lazy) -> Recipe:
    """Its recipe, for an operation whose gradient will not pass through `x`."""
    x.source.check(x.recipe, thorough=False)
    view: Lazy | None = x
    while view is not None and torch.is_grad_enabled():
        view.bypassed, view = True, view.origin and view.origin[0]
    return x.recipe


def _like(x: Lazy, recipe: Recipe) -> Lazy:
    """A new tensor with the rows of `x`."""
    like = hollow(*x.rows, example_of(recipe).shape[-1])
    return Lazy.of(x.source, recipe, like.movedim(-1, x.axis), x.axis)


def operand_for(x: Lazy, other: Tensor) -> Recipe | None:
    """What stands for a tensor that is broadcast against `x`, if that keeps its rows."""
    if type(other) is Lazy:
        alike = (other.rows, other.axis) == (x.rows, x.axis)
        if other.is_lazy() and alike and other.source.lasting == x.source.lasting:
            x.source.join(other.source)
            return use(other)
        other = other.made("an operation on tensors of different rows")
    if not is_plain(other) or other.ndim > x.ndim:
        return None
    if x.source.lasting and not other.requires_grad and 8 * other.numel() <= x.numel():
        other = other.clone()  # Its owner may go on to change it.
    if other.ndim:
        other = other[(None,) * (x.ndim - other.ndim)].movedim(x.axis, -1)
    if math.prod(other.shape[:-1]) == 1:
        whole = other.reshape(-1) if other.ndim else other
        return Operand(whole, by_row=False, lasting=x.source.lasting)
    if any(n not in (1, m) for n, m in zip(other.shape, x.rows, strict=False)):
        return None
    return Operand(other.expand(*x.rows, -1), by_row=True)


def bound(
    x: Lazy, func: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Function, list[Recipe]] | None:
    """`func` as a function of its tensors' rows, and their recipes."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    keys = [key for key, value in given.items() if isinstance(value, Tensor)]
    recipes = [own for key in keys if (own := operand_for(x, given[key])) is not None]
    if len(recipes) < len(keys):
        return None
    rest, count, names = given | dict.fromkeys(keys), len(args), list(kwargs)

    def fn(*tensors: Tensor) -> Any:
        own = rest | dict(zip(keys, tensors, strict=True))
        return func(*map(own.get, range(count)), **{name: own[name] for name in names})

    return fn, recipes


def _first_lazy(args: Any, kwargs: Any) -> Lazy:
    return next(x for x in lazy_among(args, kwargs) if x.is_lazy())


def _extended(func: Function, name: str, args: Any, kwargs: Any) -> Recipe | None:
    x, is_linear = _first_lazy(args, kwargs), name in _LINEAR.split()
    tensors = [t for t in (*args, *kwargs.values()) if isinstance(t, Tensor)]
    # Adapters add their narrow results up. Anything else ends a token-wise part.
    if is_narrow(x) and not (is_linear and all(type(t) is Lazy for t in tensors)):
        return None
    if (name == "where" and len(args) + len(kwargs) == 1) or (
        found := bound(x, func, args, kwargs)
    ) is None:
        return None
    return applied(*found, disposable=is_linear)


def _elementwise(name: str, func: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("inplace", False):
        return _in_place(name, func, *args, **kwargs)
    if name == "clone" and not _first_lazy(args, kwargs).requires_grad:
        return NotImplemented  # A copy to keep, which must outlast the weights.
    if (recipe := _extended(func, name, args, kwargs)) is None:
        return NotImplemented
    result = _like(_first_lazy(args, kwargs), recipe)
    result.is_copy = name == "clone"
    return result


def _in_place(name: str, func: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    """`func` is the operation's form that writes nothing."""
    if type(x) is not Lazy or not x.is_lazy() or x.origin or x.views:
        return NotImplemented
    if x.requires_grad and not torch.is_grad_enabled():
        return NotImplemented
    if (recipe := _extended(func, name, (x, *args), kwargs)) is None:
        return NotImplemented
    if (example_of(recipe).dtype, example_of(recipe).shape[-1]) != (
        x.dtype,
        x.shape[x.axis],
    ):
        return NotImplemented
    x.become(recipe)
    x.bypassed = False
    return x


def _method_in_place(name: str, _: Function, *args: Any, **kwargs: Any) -> Any:
    func = getattr(Tensor, name, None) or getattr(Tensor, f"__{name}__", None)
    return _in_place(name, func, *args, **kwargs) if func else NotImplemented


for _name in _ELEMENTWISE:
    serves(_name, f"__{_name}__", f"__r{_name}__")(partial(_elementwise, _name))
    serves(f"{_name}_", f"__i{_name}__")(partial(_method_in_place, _name))


@serves(*_CASTS.split())
def _cast(func: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Lazy:  # As in `labels.to(logits)`, which reads no data.
        others = [example_of(a.recipe) if type(a) is Lazy else a for a in args]
        return func(x, *others, **kwargs) if not lazy_among(kwargs) else NotImplemented
    if not x.is_lazy() or lazy_among(kwargs):
        return NotImplemented
    example = example_of(x.recipe)
    others = [example_of(a.recipe) if type(a) is Lazy else a for a in args]
    if (result := func(example, *others, **kwargs)) is example:
        return x
    if not isinstance(result, Tensor):
        return result
    if result.device != x.device or (kwargs.get("copy") and not x.requires_grad):
        return NotImplemented
    cast = partial(Tensor.to, dtype=result.dtype, copy=True)
    return _like(x, applied(cast, [use(x)], disposable=True))


@serves("dropout")
def _dropout(
    func: Function, input: Lazy, p: float = 0.5, training: bool = True, **kwargs: Any
) -> Any:
    """Tiles would draw other numbers than the whole does."""
    return NotImplemented if p and kwargs.get("train", training) else input


@serves("softmax", "log_softmax")
def _softmax(
    func: Function, input: Lazy, dim: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not is_axis(input, dim) or is_narrow(input):
        return NotImplemented
    recipe = applied(lambda x: func(x, -1, *args, **kwargs), [use(input)])
    return Lazy.of(input.source, recipe, hollow(*input.shape), input.axis)


@serves("layer_norm", "rms_norm")
def _normalise(
    func: Function, input: Any, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Any:
    x = input
    if type(x) is not Lazy or len(normalized_shape) != 1 or x.axis != x.ndim - 1:
        return NotImplemented
    found = (
        None if is_narrow(x) else bound(x, func, (x, normalized_shape, *args), kwargs)
    )
    return NotImplemented if found is None else _like(x, applied(*found))


def is_axis(x: Any, dim: Any) -> bool:
    """Whether `x` is lazy, and `dim` names the axis along its rows and no other."""
    if isinstance(dim, tuple | list) and len(dim) == 1:
        (dim,) = dim
    if type(x) is not Lazy or type(dim) is not int:
        return False
    return x.is_lazy() and dim in (x.axis, x.axis - x.ndim)


def as_linear(name: str, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
    """The input, weight and bias, if the call is a product with a matrix."""
    if name == "linear":
        given = dict(zip(["input", "weight", "bias"], args, strict=False)) | kwargs
        x, weight, bias = given["input"], given["weight"], given.get("bias")
    elif kwargs or len(args) != 2 + (name == "addmm"):
        return None
    else:
        bias, x, weight = (None, *args)[-3:]
    if not (is_plain(weight) and weight.ndim == 2 and weight.is_floating_point()):
        return None
    weight = weight if name == "linear" else weight.T
    fits = isinstance(x, Tensor) and x.ndim > 1 and x.shape[-1] == weight.shape[1]
    if bias is not None and not (is_plain(bias) and bias.shape == weight.shape[:1]):
        return None
    return (x, weight, bias) if fits else None


def product(source: Source, x: Tensor, weight: Tensor, bias: Tensor | None) -> Lazy:
    """`linear`, with autocast's casts made once for all tiles."""
    first = use(x) if type(x) is Lazy else source.input(x)
    weights, kind = [weight] if bias is None else [weight, bias], x.device.type
    if (
        has_autocast(kind)
        and torch.is_autocast_enabled(kind)
        and x.dtype != torch.float64
    ):
        dtype = torch.get_autocast_dtype(kind)
        weights = [w.to(dtype) for w in weights]
        if x.dtype != dtype:
            first = applied(partial(Tensor.to, dtype=dtype), [first])
    operands = [Operand(w, by_row=False, lasting=source.lasting) for w in weights]
    like = hollow(*x.shape[:-1], len(weight))
    recipe = applied(linear, [first, *operands], disposable=True)
    return Lazy.of(source, recipe, like, x.ndim - 1)


PRODUCTS = "linear", "addmm", "matmul", "__matmul__", "mm"


@serves(*PRODUCTS)
def _product(func: Function, *args: Any, **kwargs: Any) -> Any:
    found = as_linear(name_of(func), args, kwargs)
    if found is None or not is_axis(x := found[0], -1):
        return NotImplemented
    return product(x.source, *found)


def _view(
    x: Lazy, take: Callable[[Tensor], Tensor], recipe: Recipe, axis: int, like: Tensor
) -> Lazy:
    """`take(x)`, whose shape on the meta device is `like`."""
    new = Lazy.of(x.source, recipe, like, axis)
    if _private.viewed(like) is not None:
        tracked = torch.is_grad_enabled()
        new.origin = x, take if tracked else lambda real: take(real).detach()
        x.views[id(new)] = new
    return new


def _meta(x: Lazy) -> Tensor:
    return _private.hollow(x.shape, x.stride())


def _with_rows(x: Lazy, change: Callable[[Tensor], Tensor]) -> Recipe:
    return with_operands(
        use(x), lambda own: own.with_tensor(change(own.tensor)) if own.by_row else own
    )


@serves("detach", "data")
def _detach(func: Function, x: Lazy) -> Any:
    if x.is_copy:
        return NotImplemented
    x.source.check(x.recipe, thorough=False)
    new = _view(x, Tensor.detach, detached(x.recipe), x.axis, _meta(x)[...])
    _private.set_version(new, _private.version(x))
    return new


@serves("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor")
def _new(func: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Lazy or lazy_among(args, kwargs):
        return NotImplemented
    return func(example_of(x.recipe), *args, **kwargs)


@serves("contiguous")
def _contiguous(func: Function, x: Lazy, **kwargs: Any) -> Any:
    if kwargs:
        return NotImplemented
    if x.is_contiguous():
        return x
    if not x.source.lasting:
        return NotImplemented
    return Lazy.of(x.source, use(x), hollow(*x.shape), x.axis)


@serves("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(func: Function, x: Lazy, *args: Any, **kwargs: Any) -> Any:
    if (
        x.axis != x.ndim - 1
        or any(isinstance(a, torch.dtype) for a in args)
        or not x.numel()
    ):
        return NotImplemented
    shape = func(hollow(*x.shape), *args, **kwargs).shape
    if shape[-1:] != x.shape[-1:]:
        return NotImplemented
    recipe = _with_rows(x, lambda rows: rows.reshape(*shape[:-1], rows.shape[-1]))
    take = partial(Tensor.reshape, shape=shape)
    like = take(_meta(x)) if name_of(func) != "view" else _viewed(x, shape)
    return _view(x, take, recipe, len(shape) - 1, like)


def _viewed(x: Lazy, shape: torch.Size) -> Tensor:
    """A view, even where our strides, which need not be the real ones, allow none."""
    return _meta(x).reshape(shape)[...]


@serves("transpose", "swapaxes", "permute", "movedim", "moveaxis", "t", "T", "mT")
def _permute(func: Function, x: Lazy, *args: Any, **kwargs: Any) -> Any:
    def take(real: Tensor) -> Any:
        return func(real, *args, **kwargs)

    labels = hollow(*range(2, x.ndim + 2))
    order = [size - 2 for size in take(labels).shape]
    rows = [i - (i > x.axis) for i in order if i != x.axis]
    recipe = _with_rows(x, lambda own: own.permute(*rows, -1))
    return _view(x, take, recipe, order.index(x.axis), take(_meta(x)))


@serves("__getitem__")
def _index(func: Function, x: Any, index: Any) -> Any:
    if not is_axis(x, -1) or lazy_among([index]):
        return NotImplemented
    rows, columns = (index if type(index) is tuple else (index,)), slice(None)
    if any(isinstance(i, bool) for i in rows):
        return NotImplemented
    if any(isinstance(i, Tensor) and not i.ndim for i in rows):
        if any(isinstance(i, Tensor) and i.dtype == torch.bool for i in rows):
            return NotImplemented
        own = tuple(int(i) if isinstance(i, Tensor) and not i.ndim else i for i in rows)
        return _index(func, x, own)  # Torch takes those for integers, and gives a view.
    is_flat = [type(i) is list and all(type(k) is int for k in i) and i for i in rows]
    rows = tuple(
        torch.tensor(i, device=x.device) if flat else i
        for i, flat in zip(rows, is_flat, strict=True)
    )
    if not all(isinstance(i, int | slice | Tensor | None) or i is ... for i in rows):
        return NotImplemented
    masks = [i for i in rows if isinstance(i, Tensor) and i.dtype == torch.bool]
    named = sum(i is not None and i is not ... for i in rows)
    named += sum(mask.ndim - 1 for mask in masks)
    if named >= x.ndim or any(i is ... for i in rows[:-1]):
        *rows, columns = rows  # type: ignore[assignment]
    if not isinstance(columns, slice):
        return _column(x, rows, columns)
    recipe = _with_rows(x, lambda own: own[(*rows, slice(None))])
    if columns != slice(None):
        recipe = applied(lambda own: own[:, columns], [recipe])
    if any(not isinstance(i, int | slice | None) and i is not ... for i in rows):
        shape = next(iter(_row_shapes(recipe))), example_of(recipe).shape[-1]
        like = hollow(*shape[0], shape[1])
    else:
        like = _meta(x)[index]
    return _view(x, lambda real: real[index], recipe, like.ndim - 1, like)


def _row_shapes(recipe: Recipe) -> list[torch.Size]:
    return [x.tensor.shape[:-1] for x in operands_of(recipe) if x.by_row]


def _column(x: Lazy, rows: Sequence[Any], column: Any) -> Any:
    """Indexing by columns: the same in all rows, or one in each, as `x[range, labels]`."""
    is_basic = all(isinstance(i, slice) or i is ... for i in rows)
    if is_basic and isinstance(column, Tensor) and column.ndim == 1:
        picked, own = (
            _index(Tensor.__getitem__, x, (*rows, slice(None))),
            column.clone(),
        )
        return _like(picked, applied(lambda row: row[:, own], [use(picked)]))
    is_integers = isinstance(column, Tensor) and column.dtype == torch.int64
    if not (is_integers and len(rows) == x.ndim - 1 and x.source.lasting) or not all(
        isinstance(i, Tensor) and i.dtype == torch.int64 for i in rows
    ):
        return NotImplemented
    *rows, column = torch.broadcast_tensors(*rows, column)
    picked = _index(Tensor.__getitem__, x, tuple(rows))
    column = torch.where(column < 0, column + x.shape[-1], column)
    return Lazy.operations["gather"](torch.gather, picked, -1, column[..., None])[
        ..., 0
    ]


@serves("split", "chunk", "tensor_split", "unbind", "__iter__")
def _split(func: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_axis(x, -1) or x.ndim < 2:
        return NotImplemented
    name = name_of(func)
    is_single = name in ("unbind", "__iter__")
    position = 0 if is_single else 1
    dim = kwargs.get("dim", args[position] if len(args) > position else 0) % x.ndim
    before = (slice(None),) * dim
    if is_single:
        if dim == x.axis:
            return NotImplemented
        parts = tuple(_index(func, x, (*before, i)) for i in range(x.shape[dim]))
        return parts if name == "unbind" else iter(parts)
    sizes = [part.shape[dim] for part in func(_meta(x), *args, **kwargs)]
    if sum(sizes) != x.shape[dim]:  # The parts overlap.
        return NotImplemented
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(_index(func, x, (*before, slice(*pair))) for pair in ends)


@serves("register_hook")
def _register_hook(func: Function, x: Lazy, hook: Function) -> Any:
    """FSDP hooks each output to hear that a backward starts, and reads no gradient."""
    if not _private.is_sharding_hook(hook):
        return NotImplemented
    x.source.before_backward.append(hook)
    return func(x, hook)

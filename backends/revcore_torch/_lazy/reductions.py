"""Calls that reduce the rows of a head's scores, and are evaluated a tile at a time.

Each function here takes the one that was called and its arguments. It gives
`NotImplemented` to ask for real tensors.
"""

import functools
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss

from revcore._base.types import Function

from .. import _private
from .layout import resized
from .reads import Wanted, read
from .recipe import Operation
from .recording import Recording
from .tensor import Hollow, is_plain
from .tiles import wide

_OF_ROWS_THEN_OF_ALL = "sum mean amax amin max min any all logsumexp".split()
_FOLDS: dict[str, Function] = {
    "sum": torch.add,
    "mean": torch.add,
    "logsumexp": torch.logaddexp,
}
_MOST_FOLDED = 4


def _axis(x: Any, dim: Any = ...) -> int | None:
    """The axis along the rows of a head's lazy `x`, if `dim` names that and no other."""
    if not (isinstance(x, Hollow) and x.contents.source.lasting):
        return None
    if (window := x.window()) is None or (axis := window.axis) is None:
        return None
    if isinstance(dim, tuple | list) and len(dim) == 1:
        (dim,) = dim
    is_named = type(dim) is int and dim in (axis, axis + x.ndim)
    return axis if is_named or dim is ... else None


def _by_row(fn: Function, tensors: list[Tensor], wanted: Wanted = "rows") -> Any:
    """The results of `fn`, in the kind of tuple that it gives them in."""
    kinds: list[type] = []

    def noted(*matrices: Tensor) -> Any:
        result = fn(*matrices)
        kinds[:] = [type(result)]
        return result

    if (results := read(noted, tensors, wanted)) is None:
        return NotImplemented
    return results[0] if len(results) == 1 else kinds[0](results)


def _reduce(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    name = func.__name__
    if not kwargs.keys() <= {"dtype"}:
        return NotImplemented
    if _axis(input, dim) is not None:
        wanted: Wanted = "rows" if keepdim else "column"
        return _by_row(lambda rows: func(rows, -1, True, **kwargs), [input], wanted)
    if dim is not None and not kwargs:
        return _across_rows(func, input, dim, keepdim)
    is_total = dim is None and not keepdim and name in _OF_ROWS_THEN_OF_ALL
    if not (is_total and _axis(input) and input.numel()):
        return NotImplemented
    if name in ("max", "min", "amax", "amin"):
        return _extreme(func, input)
    if name in ("sum", "mean") and input.is_floating_point():
        dtype = torch.promote_types(kwargs.get("dtype") or input.dtype, torch.float32)
        rows = _by_row(lambda rows: func(rows, -1, True, dtype=dtype), [input])
        result = kwargs.get("dtype") or input.dtype
        return rows if rows is NotImplemented else func(rows).to(result)
    rows = _by_row(lambda rows: func(rows, -1, True, **kwargs), [input])
    return rows if rows is NotImplemented else func(rows)


def _across_rows(func: Function, x: Any, dim: Any, keepdim: bool) -> Any:
    """A reduction of a few stacked tensors, or of the columns of a matrix."""
    name = func.__name__
    dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
    if not (_axis(x) and type(dim) is int and -x.ndim <= dim < x.ndim):
        return NotImplemented
    if name not in _FOLDS or not x.is_floating_point():
        return NotImplemented
    # Autocast may widen it.
    dtype = func(torch.ones(1, dtype=x.dtype, device=x.contents.device), 0).dtype
    if 1 < x.shape[dim] <= _MOST_FOLDED:
        with _private.with_subclasses():
            result = functools.reduce(_FOLDS[name], x.to(wide(x)).unbind(dim))
            result = (result / x.shape[dim] if name == "mean" else result).to(dtype)
            return result.unsqueeze(dim) if keepdim else result
    if name != "logsumexp" or x.ndim != 2 or (found := _of_columns(x)) is None:
        return NotImplemented
    result = (found[0] + found[1].log()).to(dtype)
    return result.unsqueeze(dim) if keepdim else result


def _of_columns(x: Hollow, labels: Tensor | None = None) -> tuple[Tensor, ...] | None:
    """For each column of a matrix: a shift, and with that taken off, the sum of `exp`.

    Then follows its entry in the row that its label names, if there are labels.
    """
    axis = _axis(x)
    assert axis is not None
    with torch.no_grad():
        best = read(lambda rows: rows.amax(0).to(wide(rows)), [x], "greatest", 0)
    if best is None:
        return None
    shift = torch.where(best[0].isinf(), 0, best[0])
    numbers = torch.arange(x.shape[-3 - axis], device=shift.device).unsqueeze(axis)
    labels = None if labels is None else labels.clone()

    def sums(rows: Tensor, own: Tensor) -> Tensor:
        rows = rows - shift
        picked = [] if labels is None else [torch.where(own == labels, rows, 0).sum(0)]
        return torch.stack([rows.exp().sum(0), *picked])

    found = read(sums, [x, numbers], "sums", 3)
    return None if found is None else (shift, *found[0])


def _loss_of_columns(x: Hollow, labels: Tensor, reduction: str, ignored: int) -> Any:
    """`cross_entropy` of a transposed matrix, as in half of a contrastive loss."""
    counts = labels != ignored
    # This raises for a label that is out of range, as the plain loss would.
    labels.new_zeros(x.shape[1]).index_select(0, labels * counts)
    if (found := _of_columns(x, labels)) is None:
        return NotImplemented
    terms = torch.where(counts, found[1].log() - found[2], 0)
    if reduction != "none":
        terms = terms.sum() if reduction == "sum" else _mean(terms.sum(), counts.sum())
    is_cast = torch.is_autocast_enabled(terms.device.type)
    return terms if is_cast else terms.to(x.dtype)


def _mean(total: Tensor, count: Tensor) -> Tensor:
    """With every label ignored, Torch gives NaN and a gradient of zero."""
    return torch.where(count == 0, torch.nan, total / torch.where(count == 0, 1, count))


def _extreme(func: Function, x: Hollow) -> Any:
    """The greatest or least of all elements. Those that tie share its gradient evenly."""
    along = torch.amax if "max" in func.__name__ else torch.amin

    def with_ties(rows: Tensor) -> tuple[Tensor, Tensor]:
        best = along(rows, -1, True)
        return best, (rows == best).sum(-1, keepdim=True)

    if (found := _by_row(with_ties, [x])) is NotImplemented:
        return NotImplemented
    bests, ties = found
    best = func(bests.detach())
    if not bests.requires_grad:
        return best
    ties = ties * (bests == best)
    shares = (ties.to(wide(bests)) / ties.sum()).to(bests.dtype)
    return _Shared.apply(bests, best, shares)


class _Shared(torch.autograd.Function):
    """`value`, whose gradient goes to the elements of `x` in these `shares`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, shares: Tensor) -> Any:
        ctx.save_for_backward(shares)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return cotangents[0] * ctx.saved_tensors[0], None, None


def _topk(
    func: Function, input: Any, k: int, dim: int = -1, *args: Any, **kw: Any
) -> Any:
    if _axis(input, dim) is None:
        return NotImplemented
    return _by_row(lambda rows: func(rows, k, -1, *args, **kw), [input])


def _gather(func: Function, input: Any, dim: int, index: Tensor) -> Any:
    if (axis := _axis(input, dim)) is None or not is_plain(index):
        return NotImplemented
    if index.ndim != input.ndim or resized(index.shape, axis) != resized(
        input.shape, axis
    ):
        return NotImplemented
    return _by_row(lambda x, i: x.gather(-1, i.expand(len(x), -1)), [input, index])


def _take_along(func: Function, input: Any, indices: Tensor, dim: Any = None) -> Any:
    if _axis(input, dim) is None or not is_plain(indices):
        return NotImplemented
    indices = torch.where(indices < 0, indices + input.shape[dim], indices)
    return _gather(func, input, dim, indices)


def _one_of_each_row(func: Function, x: Any, index: Any) -> Any:
    """One entry of each row, as in `x[torch.arange(len(x)), labels]`."""
    if type(index) is not tuple or _axis(x, -1) is None or not 1 < len(index) == x.ndim:
        return NotImplemented
    if not all(is_plain(i) and i.dtype == torch.int64 and i.ndim for i in index):
        return NotImplemented
    *rows, column = (i.contiguous() for i in torch.broadcast_tensors(*index))
    if column.numel() * x.shape[-1] > x.numel():
        return NotImplemented
    with x.contents.source.saving(), Recording("__getitem__"):
        picked = x[tuple(rows)]
    if _axis(picked, -1) is None:
        return NotImplemented
    column = torch.where(column < 0, column + x.shape[-1], column)
    column = column.to(x.contents.device)[..., None]
    return _by_row(
        lambda y, i: y.gather(-1, i.expand(len(y), 1)), [picked, column], "column"
    )


def _loss(func: Function, input: Any, target: Tensor, **options: Any) -> Any:
    x = input
    reduction = options.pop("reduction", "mean")
    if _axis(x) is None or reduction not in ("none", "sum", "mean"):
        return NotImplemented
    if any(options.get(old) is not None for old in ("size_average", "reduce")):
        return NotImplemented
    weight = options.pop("weight", None)
    ignored = options.get("ignore_index", -100)
    is_soft = target.shape == x.shape
    is_hard = is_plain(target) and target.dtype == torch.int64
    if not (is_soft or (is_hard and target.shape == (len(x), *x.shape[2:]))):
        return NotImplemented
    if _axis(x, 1) is None:
        is_bare = weight is None and not (is_soft or options.get("label_smoothing"))
        if not (func is cross_entropy and x.ndim == 2 and is_bare):
            return NotImplemented
        return _loss_of_columns(x, target, reduction, ignored)
    tensors = [x, target if is_soft else target.unsqueeze(1)]
    if weight is not None:
        if not is_plain(weight) or weight.shape != x.shape[1:2] or weight.requires_grad:
            return NotImplemented
        tensors.append(weight.view(-1, *[1] * (x.ndim - 2)))

    def terms(logits: Tensor, own: Tensor, *weights: Tensor) -> Any:
        own = own.expand(len(logits), -1)
        own = own if is_soft else own[:, 0]
        weights = tuple(w[0] for w in weights)
        return func(logits, own, *weights, reduction="none", **options)[:, None]

    if reduction == "none":
        return _by_row(terms, tensors, "column")
    dtype = terms(
        *map(_no_rows, tensors[:2]), *(w.view(1, -1) for w in tensors[2:])
    ).dtype
    fn: Any = lambda *own: (y := terms(*own)).sum(dtype=wide(y))  # noqa: E731
    is_simple = func is cross_entropy and not (
        is_soft or weight is not None or options.get("label_smoothing")
    )
    if is_simple:
        recipe = x.contents.recipe
        disposable = isinstance(recipe, Operation) and recipe.is_disposable
        fn, plain = partial(_summed_cross_entropy, ignored, disposable), fn
        fn.plain = plain
    if (results := read(fn, tensors, "sum", 0 if is_simple else 3)) is None:
        return NotImplemented
    (total,) = results
    if reduction == "mean" and is_soft:
        total = total / (x.numel() // x.shape[1])
    elif reduction == "mean":
        total = _mean(total, _count(target, ignored, weight))
    return total.to(dtype)


def _no_rows(x: Any) -> Tensor:
    device = x.contents.device if isinstance(x, Hollow) else x.device
    return torch.empty((0, x.shape[1]), dtype=x.dtype, device=device)


def _count(labels: Tensor, ignored: int, weight: Tensor | None) -> Tensor:
    """What a mean loss divides by."""
    counts = labels != ignored
    return counts.sum() if weight is None else (weight[labels * counts] * counts).sum()


def _pointwise_loss(func: Function, input: Any, target: Any, **options: Any) -> Any:
    is_swapped = not isinstance(input, Hollow)
    x, target = (target, input) if is_swapped else (input, target)
    reduction = options.pop("reduction", "mean")
    divisors = {"sum": 1, "mean": x.numel(), "batchmean": x.shape[:1].numel()}
    if _axis(x) is None or x.shape != target.shape or reduction not in divisors:
        return NotImplemented
    if any(
        options.get(old) is not None for old in ("size_average", "reduce", "weight")
    ):
        return NotImplemented
    dtypes: list[torch.dtype] = []

    def summed(rows: Tensor, targets: Tensor) -> Any:
        pair = rows, targets.expand_as(rows)
        terms = func(*pair[:: -1 if is_swapped else 1], reduction="none", **options)
        dtypes[:] = [terms.dtype]
        return terms.sum(dtype=wide(terms))

    if (results := read(summed, [x, target], "sum")) is None:
        return NotImplemented
    return (results[0] / divisors[reduction]).to(dtypes[0])


def _summed_cross_entropy(
    ignored: int, disposable: bool, logits: Tensor, labels: Tensor
) -> Any:
    """The loss for a column of labels. Both passes work in `logits`, if `disposable`."""
    return _CrossEntropy.apply(
        logits, labels.expand(len(logits), 1), ignored, disposable
    )


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, ignored: int, disposable: bool
    ) -> Any:
        counts = labels != ignored
        z = logits.detach().to(wide(logits), copy=not disposable)
        z.sub_(z.amax(-1, keepdim=True))
        gap = nll_loss(z, labels[:, 0], reduction="none", ignore_index=ignored)
        labels = torch.where(counts, labels, 0)
        total = z.exp_().sum(-1, keepdim=True)
        ctx.parts = z, labels, counts, total
        return torch.where(counts, total.log() + gap[:, None], 0).sum()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (z, labels, counts, total), ctx.parts = ctx.parts, None
        scale = counts * cotangents[0]
        return z.mul_(scale / total).scatter_add_(-1, labels, -scale), None, None, None


REDUCTIONS: dict[str, Function] = {
    **dict.fromkeys([*_OF_ROWS_THEN_OF_ALL, "argmax", "argmin"], _reduce),
    "topk": _topk,
    "gather": _gather,
    "take_along_dim": _take_along,
    "__getitem__": _one_of_each_row,
    "cross_entropy": _loss,
    "nll_loss": _loss,
    "kl_div": _pointwise_loss,
    "mse_loss": _pointwise_loss,
}
"""The reductions, by the name of the function that each serves."""

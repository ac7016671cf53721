"""Operations that reduce the rows of a lazy tensor, evaluated a tile at a time.

Only a head's are. Inside a layer, the tensor is usually needed again after its reduction.
"""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from revcore._base.types import Function

from .operations import bound, hollow, is_axis, is_plain, operand_for, serves, use
from .recipe import Formula, Operand, Operation, Recipe, applied, tensors_of
from .tensor import Lazy, name_of
from .tiles import Job, over_tiles, summed_cross_entropy

_TWICE = "sum", "mean", "amax", "amin", "max", "min", "any", "all", "logsumexp"


def _evaluated(
    x: Lazy, recipe: Operation, wanted: Literal["rows", "sum"] = "rows", copies: int = 2
) -> list[Tensor]:
    x.source.check(recipe)
    tensors = tensors_of(recipe)
    # Loss scaling must reach a gradient in float16 before that underflows.
    early = (
        wanted == "sum"
        and torch.is_grad_enabled()
        and any(t.requires_grad for t in tensors)
        and all(t.dtype != torch.float16 for t in tensors)
    )
    with x.source.tile_size(recipe, copies) as size:
        job = Job(Formula(recipe), size, "gradients" if early else wanted)
        return list(map(x.source.finished, over_tiles(job, tensors)))


def _by_row(x: Lazy, recipe: Operation, keepdim: bool = True) -> Any:
    """The recipe's results, which are matrices, in the shape of `x`."""
    results = [
        y.reshape(*x.rows, y.shape[-1]).movedim(-1, x.axis)
        for y in _evaluated(x, recipe)
    ]
    results = results if keepdim else [y.squeeze(x.axis) for y in results]
    kind: Any = type(recipe.example)
    return results[0] if kind is Tensor else kind(results)


@serves(*_TWICE, "argmax", "argmin")
def _reduce(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    x = input
    if type(x) is not Lazy or not x.source.lasting or not kwargs.keys() <= {"dtype"}:
        return NotImplemented
    is_total = dim is None and not keepdim and name_of(func) in _TWICE and x.numel()
    if not (is_total or is_axis(x, dim)):
        return NotImplemented
    recipe = applied(lambda rows: func(rows, -1, True, **kwargs), [use(x)])
    if not is_total:
        return _by_row(x, recipe, keepdim)
    if name_of(func) in ("max", "min"):  # Ties share the gradient of a total.
        along = torch.amax if name_of(func) == "max" else torch.amin
        recipe = applied(lambda rows: along(rows, -1, True), [use(x)])
    return func(_by_row(x, recipe))


@serves("topk")
def _topk(
    func: Function, input: Any, k: int, dim: int = -1, *args: Any, **kw: Any
) -> Any:
    if not is_axis(input, dim) or not input.source.lasting:
        return NotImplemented
    return _by_row(input, applied(lambda x: func(x, k, -1, *args, **kw), [use(input)]))


@serves("gather")
def _gather(func: Function, input: Any, dim: int, index: Tensor, **kwargs: Any) -> Any:
    x = input
    if not is_axis(x, dim) or not x.source.lasting or kwargs or not is_plain(index):
        return NotImplemented
    if index.ndim != x.ndim or (index := index.movedim(dim, -1)).shape[:-1] != x.rows:
        return NotImplemented
    operands = [use(x), Operand(index, by_row=True)]
    return _by_row(x, applied(lambda rows, own: rows.gather(-1, own), operands))


@serves("take_along_dim")
def _take_along(func: Function, input: Any, indices: Tensor, dim: Any = None) -> Any:
    if not is_axis(input, dim) or not is_plain(indices):
        return NotImplemented
    indices = torch.where(indices < 0, indices + input.shape[dim], indices)
    return _gather(func, input, dim, indices)


@serves("cross_entropy", "nll_loss")
def _loss(func: Function, input: Any, target: Tensor, **options: Any) -> Any:
    x, reduction = input, options.pop("reduction", "mean")
    if (
        not is_axis(x, 1)
        or not x.source.lasting
        or reduction not in ("none", "sum", "mean")
    ):
        return NotImplemented
    if any(options.get(old) is not None for old in ("size_average", "reduce")):
        return NotImplemented
    weight, ignored = options.pop("weight", None), options.get("ignore_index", -100)
    is_soft = target.shape == x.shape
    if is_soft:
        labels = operand_for(x, target)
    elif is_plain(target) and target.shape == x.rows and target.dtype == torch.int64:
        labels = Operand(target[..., None], by_row=True)
    else:
        return NotImplemented
    if labels is None or (is_soft and x.rows.count(1) == len(x.rows)):
        return NotImplemented
    args: list[Recipe] = [use(x), labels]
    if weight is not None:
        args.append(Operand(weight, by_row=False))

    def terms(logits: Tensor, own: Tensor, *weights: Tensor) -> Any:
        own = own if is_soft else own[:, 0]
        return func(logits, own, *weights, reduction="none", **options)[:, None]

    if reduction == "none":
        return _by_row(x, applied(terms, args), keepdim=False)
    each = applied(terms, args)
    each_row, dtype = each.fn, each.example.dtype
    wide = torch.promote_types(dtype, torch.float32)
    fn: Any = lambda *own: each_row(*own).sum(dtype=wide)  # noqa: E731
    is_simple = func is cross_entropy and not (
        is_soft or weight is not None or options.get("label_smoothing")
    )
    if is_simple:
        disposable = isinstance(args[0], Operation) and args[0].disposable
        fn, plain = partial(summed_cross_entropy, ignored, disposable), fn
        fn.plain = plain
    recipe = Operation(fn, args, each.example.sum(), False)
    (total,) = _evaluated(x, recipe, "sum", 0 if is_simple else 3)
    if reduction == "mean":
        # With every label ignored, Torch gives NaN and a gradient of zero.
        count = _count(x, None if is_soft else target, ignored, weight)
        total = torch.where(
            count == 0, torch.nan, total / torch.where(count == 0, 1, count)
        )
    return total.to(dtype)


def _count(x: Lazy, labels: Tensor | None, ignored: int, weight: Tensor | None) -> Any:
    """What a mean loss divides by."""
    if labels is None:
        return torch.full((), x.numel() // x.shape[x.axis], device=x.device)
    counts = labels != ignored
    return counts.sum() if weight is None else (weight[labels * counts] * counts).sum()


@serves("kl_div", "mse_loss")
def _pointwise_loss(func: Function, input: Any, target: Any, **options: Any) -> Any:
    x, reduction = input, options.pop("reduction", "mean")
    if (
        type(x) is not Lazy
        or not x.is_lazy()
        or not x.source.lasting
        or x.shape != target.shape
    ):
        return NotImplemented
    if any(
        options.get(name) is not None for name in ("size_average", "reduce", "weight")
    ):
        return NotImplemented
    divisors = {"none": 1, "sum": 1, "mean": x.numel(), "batchmean": len(x)}
    found = bound(x, func, (x, target), options | {"reduction": "none"})
    if found is None or reduction not in divisors:
        return NotImplemented
    each = applied(*found)
    if reduction == "none":
        return Lazy.of(x.source, each, hollow(*x.shape), x.axis)
    wide = torch.promote_types(each.example.dtype, torch.float32)
    (total,) = _evaluated(x, applied(partial(torch.sum, dtype=wide), [each]), "sum")
    return (total / divisors[reduction]).to(each.example.dtype)

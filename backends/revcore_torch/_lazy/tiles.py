"""Evaluating and differentiating a formula a tile of rows at a time.

The graph keeps only the operands. The backward evaluates each tile again, unless the
result is a sum: then the forward has taken the gradients already, while it had the tile.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import _private
from .._arrays import is_inexact, without_autocast
from .recipe import Formula

Gradients: TypeAlias = list[Tensor | None]


class Job(NamedTuple):
    """A formula, and how to run it.

    Attributes:
        size: The rows in a tile.
        wanted: The `"rows"` of the result; their `"sum"`; that with its `"gradients"`; or
            `"nothing"` but a graph, and a result of the right shape.
    """

    formula: Formula
    size: int
    wanted: Literal["rows", "sum", "gradients", "nothing"] = "rows"


def over_tiles(job: Job, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The formula's results, differentiable."""
    with without_autocast(tensors[0].device):
        results: tuple[Tensor, ...] = _Tiled.apply(job, *tensors)
    return results


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _tiles(job: Job, tensors: Sequence[Tensor]) -> Iterator[tuple[slice, list[Tensor]]]:
    pairs = list(zip(tensors, job.formula.by_row, strict=True))
    for start in range(0, _count_rows(job, tensors) or 1, job.size):
        rows = slice(start, start + job.size)
        yield rows, [x[rows] if by_row else x for x, by_row in pairs]


def _count_rows(job: Job, tensors: Sequence[Tensor]) -> int:
    return len(tensors[job.formula.by_row.index(True)])


def _evaluate(job: Job, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if job.wanted == "sum":
        terms = [job.formula(own) for _, own in _tiles(job, tensors)]
        return (torch.stack(terms).sum(),)
    count, pairs = (
        _count_rows(job, tensors),
        zip(tensors, job.formula.by_row, strict=True),
    )
    examples = _as_tuple(job.formula([x[:0] if by_row else x for x, by_row in pairs]))
    if job.wanted == "nothing":
        return tuple(y.new_zeros(()).expand(count, *y.shape[1:]) for y in examples)
    results = tuple(y.new_empty((count, *y.shape[1:])) for y in examples)
    for rows, own in _tiles(job, tensors):
        for whole, part in zip(results, _as_tuple(job.formula(own)), strict=True):
            whole[rows] = part
    return results


def pull_back(
    job: Job,
    tensors: Sequence[Tensor],
    needs: Sequence[bool],
    cotangents: Sequence[Tensor | None] | None,
) -> tuple[Gradients, list[Tensor]]:
    """The operands' gradients; with no `cotangents`, of the sum, and then its terms."""
    if torch.is_grad_enabled() or not all(
        g is None or _private.has_storage(g) for g in cotangents or ()
    ):
        assert cotangents is not None
        return _pull_back_whole(job.formula, tensors, needs, cotangents), []
    formula, terms = job.formula, []
    totals: Gradients = [
        torch.zeros_like(x, dtype=x.dtype if by_row else _wide(x)) if need else None
        for x, need, by_row in zip(tensors, needs, formula.by_row, strict=True)
    ]
    products = _products(formula, totals, skip_last=cotangents is not None)
    for rows, own in _tiles(job, tensors):
        own = [x.detach().requires_grad_(n) for x, n in zip(own, needs, strict=True)]
        with torch.enable_grad(), _private.no_saved_tensor_hooks():
            results = _as_tuple(formula(own, products))
        if cotangents is None:
            terms.append(results[0].detach())
            seeds: Sequence[Tensor | None] = [torch.ones_like(results[0])]
        else:
            seeds = [g if g is None or not g.ndim else g[rows] for g in cotangents]
        found = _gradients(results, own, needs, seeds)
        for total, g, by_row in zip(totals, found, formula.by_row, strict=True):
            if total is not None and g is not None:
                (total[rows] if by_row else total).add_(g)
        del results, found
    return totals, terms


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _gradients(
    results: Sequence[Tensor],
    tensors: Sequence[Tensor],
    needs: Sequence[bool],
    seeds: Sequence[Tensor | None],
    again: bool = False,
) -> Gradients:
    pairs = [
        (y, g)
        for y, g in zip(results, seeds, strict=True)
        if g is not None and y.requires_grad
    ]
    if not pairs:
        return [None] * len(tensors)
    outputs, cotangents = zip(*pairs, strict=True)
    inputs = [x for x, need in zip(tensors, needs, strict=True) if need]
    found = iter(
        torch.autograd.grad(
            outputs, inputs, cotangents, create_graph=again, allow_unused=True
        )
    )
    return [next(found) if need else None for need in needs]


def _pull_back_whole(
    formula: Formula,
    tensors: Sequence[Tensor],
    needs: Sequence[bool],
    cotangents: Sequence[Tensor | None],
) -> Gradients:
    """For a second derivative, or a batch of cotangents. Neither can reuse a buffer."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        own = [x.view_as(x) for x in tensors]  # One operand may lead to another.
        results = _as_tuple(formula(own, _plain_lines(formula)))
    return _gradients(results, own, needs, cotangents, again)


def _plain_lines(formula: Formula) -> dict[int, Any]:
    """A function that works in place names its twice differentiable form as `plain`."""
    lines = enumerate(formula.lines)
    return {i: line.fn.plain for i, line in lines if hasattr(line.fn, "plain")}


def _products(
    formula: Formula, totals: Gradients, *, skip_last: bool
) -> dict[int, Any]:
    """What replaces each `linear`, by line. A backward has no use for the last result."""
    return {
        i: partial(
            _product, totals[line.args[1]], skip_last and line is formula.lines[-1]
        )
        for i, line in enumerate(formula.lines)
        if line.fn is linear
    }


def _product(total: Tensor | None, skip: bool, *operands: Tensor) -> Any:
    return _Product.apply(total, skip, *operands)


class _Product(torch.autograd.Function):
    """`linear`, which adds its weight's gradient into `total`, with no temporary."""

    @staticmethod
    def forward(
        ctx: Any,
        total: Tensor | None,
        skip: bool,
        x: Tensor,
        weight: Tensor,
        *bias: Any,
    ) -> Any:
        ctx.total = total
        ctx.save_for_backward(None if total is None else x, weight)
        if skip:
            return x.new_zeros(()).expand(len(x), len(weight))
        return linear(x, weight, *bias)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (g,), (x, weight), total = cotangents, ctx.saved_tensors, ctx.total
        if total is not None and total.dtype == g.dtype:
            total.addmm_(g.T, x)
        elif total is not None:  # No product adds into a wider dtype on every device.
            for part, columns in zip(total.chunk(8), g.T.chunk(8), strict=True):
                part += columns @ x
        need, _, *biases = ctx.needs_input_grad[2:]
        d_biases = [g.sum(0) if wanted else None for wanted in biases]
        return None, None, g @ weight if need else None, None, *d_biases


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Tensor) -> Any:
        ctx.job, ctx.found = job, None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        if job.wanted == "gradients":
            ctx.found, terms = pull_back(job, tensors, ctx.needs_input_grad[1:], None)
            return (torch.stack(terms).sum(),)
        results = _evaluate(job, tensors)
        ctx.mark_non_differentiable(*(y for y in results if not is_inexact(y)))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        tensors, found, ctx.found = ctx.saved_tensors, ctx.found, None
        scale = cotangents[0]
        with without_autocast(tensors[0].device):
            if (
                found is None
                or scale is None
                or torch.is_grad_enabled()
                or not _private.has_storage(scale)
            ):
                del found
                found, _ = pull_back(
                    ctx.job, tensors, ctx.needs_input_grad[1:], cotangents
                )
            else:
                found = [g if g is None else g.to(_wide(g)).mul_(scale) for g in found]
        return None, *found


def summed_cross_entropy(
    ignored: int, disposable: bool, logits: Tensor, labels: Tensor
) -> Any:
    """Of a column of labels. Both passes work in one array: `logits`, if `disposable`."""
    return _CrossEntropy.apply(logits, labels, ignored, disposable)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, ignored: int, disposable: bool
    ) -> Any:
        counts = labels != ignored
        labels = torch.where(counts, labels, 0)
        z = logits.detach().to(_wide(logits), copy=not disposable)
        picked = z.sub_(z.amax(-1, keepdim=True)).gather(-1, labels)
        total = z.exp_().sum(-1, keepdim=True)
        ctx.parts = z, labels, counts, total
        return torch.where(counts, total.log() - picked, 0).sum()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (z, labels, counts, total), ctx.parts = ctx.parts, None
        scale = counts * cotangents[0]
        return z.mul_(scale / total).scatter_add_(-1, labels, -scale), None, None, None

"""The array mechanics that the core's formulas need."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, final

import array_api_compat.torch as xp
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.functional import linear

from revcore._base.types import Function

from . import _private
from ._trees import children, flatten  # noqa: F401

name = "torch"
array_type: Any = Tensor

_BLOCK = 2**16


def is_inexact(x: Any) -> bool:
    return bool(x.dtype.is_floating_point or x.dtype.is_complex)


def detach(x: Tensor) -> Tensor:
    return x.detach()


def attach(
    decode: Function, planes: Sequence[Tensor], terms: Sequence[Tensor]
) -> Tensor:
    node = _TransformableSum if _private.in_func_transform() else _Sum
    view: Tensor = node.apply(decode, len(planes), *planes, *terms)
    return view


class _Sum(torch.autograd.Function):
    """An exact sum: its value comes from the planes, its derivative from the terms."""

    @staticmethod
    def forward(ctx: Any, decode: Function, count: int, *tensors: Tensor) -> Any:
        view = decode(tensors[:count])
        ctx.count, ctx.dtype = count, view.dtype
        ctx.set_materialize_grads(False)
        return view

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        # The engine casts each cotangent to its term's dtype.
        return tuple(cotangents[0] if need else None for need in ctx.needs_input_grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        terms = [t.to(ctx.dtype) for t in tangents[2 + ctx.count :] if t is not None]
        return sum(terms[1:], terms[0].clone())


class _TransformableSum(torch.autograd.Function):
    """`_Sum` in the form that `torch.func` demands, which is slower to call."""

    generate_vmap_rule = True
    backward = staticmethod(_Sum.backward)
    jvp = staticmethod(_Sum.jvp)

    @staticmethod
    def forward(decode: Function, count: int, *tensors: Tensor) -> Any:
        return decode(tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.count, ctx.dtype = inputs[1], output.dtype


def add_into(scratch: Tensor, other: Tensor) -> Tensor:
    # Under vmap, `other` may have a batch axis that `scratch` has no room for.
    return scratch + other if _private.in_func_transform() else scratch.add_(other)


def round_into(scratch: Tensor) -> Tensor:
    return scratch.round_()


def mark_read_only(x: Tensor) -> Tensor:
    """Keep `accumulate` from writing `x`, which someone else holds."""
    x.__dict__["_revcore_read_only"] = True
    return x


def is_read_only(x: Tensor) -> bool:
    return "_revcore_read_only" in x.__dict__ or _private.base(x) is not x


def accumulate(plane: Tensor, steps: Tensor, size: float) -> Tensor:
    if _private.in_func_transform():
        return plane.add(steps, alpha=size)
    if is_read_only(plane):
        # Keep the plane's strides: dropout draws in memory order, so other strides
        # would give another mask.
        widened = torch.empty_like(plane).copy_(steps)
        return torch.add(plane, widened, alpha=size, out=widened)
    if (
        plane.is_cpu
        and plane.numel() > _BLOCK
        and plane.is_contiguous()
        and steps.is_contiguous()
    ):
        # The CPU kernel would first widen all of `steps`. A block stays in the cache.
        for into, block in zip(
            plane.view(-1).split(_BLOCK), steps.view(-1).split(_BLOCK), strict=True
        ):
            into.add_(block, alpha=size)
        return plane
    return plane.add_(steps, alpha=size)


def fuse(formula: Function) -> Function:
    return formula


def most_shards() -> int:
    return 1


def project(x: Tensor, axis: int, probes: Function) -> Tensor:
    make = _cached if _private.holds_data(x) else _cached.__wrapped__
    rows, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    columns = make(probes, width, 1, x.dtype, x.device)
    if not axis:
        return columns.mv(x.flatten())
    # With the thin matrix on the left, the CPU's product is twice as fast.
    products = linear(columns, x.reshape(rows, width))
    weights = make(probes, rows, 0, x.dtype, x.device)
    return products.mul_(weights).sum(1)


@functools.lru_cache(maxsize=64)
def _cached(probes: Function, *arguments: Any) -> Tensor:
    made: Tensor = probes(xp, *arguments)
    return made


def device_of(x: Tensor) -> torch.device:
    return x.device


def prefers_float64(x: Tensor) -> bool:
    # Other devices have no float64, or only some of their models do.
    return x.device.type in ("cpu", "cuda", "meta")


def known(x: Tensor) -> Any:
    return x.tolist() if can_read(x) else None


def matmul(a: Tensor, b: Tensor) -> Tensor:
    with without_autocast(a.device):
        return a @ b


def invert_triangle(matrix: Tensor, *, upper: bool) -> Tensor:
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    inverse: Tensor = torch.linalg.solve_triangular(matrix, identity, upper=upper)
    return inverse


lu = torch.linalg.lu


def key_for(key: Any, index: int) -> Any:
    raise TypeError(
        "chunked: `keys` is for JAX. On Torch each slice draws from the default "
        "generator in turn, so leave `keys` out."
    )


def can_read(x: Tensor) -> bool:
    """Whether the host may look at `x` now."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return _private.holds_data(x) and not _private.in_func_transform()


def anchor(device: torch.device) -> Tensor:
    """An empty input that makes a `Function`'s output require grad."""
    return torch.empty(0, device=device, requires_grad=True)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """A context in which operations compute in the dtypes given."""
    kind = device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


@final
class Watch:
    """Notices writes to tensors, as autograd does for those it saves without hooks."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._versions = [(x, _private.version(x)) for x in tensors]

    def changed(self) -> list[Tensor]:
        return [x for x, version in self._versions if _private.version(x) != version]


def graph_behind(outputs: Iterable[Tensor]) -> list[Any]:
    """The nodes of the graph of `outputs`, in an order that depends on it alone."""
    pending: list[Any] = [get_gradient_edge(x).node for x in outputs if x.requires_grad]
    nodes: dict[Any, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes[node] = None
            pending += [child for child, _ in node.next_functions]
    return list(nodes)


def leaves_of(nodes: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in map(_private.leaf_of, nodes) if leaf is not None]

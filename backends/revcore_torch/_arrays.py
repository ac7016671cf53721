"""The array mechanics that the core's formulas need."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, cast, final

import array_api_compat.torch as xp
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from revcore._base.backend import Number
from revcore._base.types import Function

from . import _private
from ._trees import flatten, open_node  # noqa: F401
from ._update import attach, update_stream  # noqa: F401

name = "torch"
array_type: Any = Tensor


def is_inexact(x: Any) -> bool:
    return bool(x.dtype.is_floating_point or x.dtype.is_complex)


def number(x: Any) -> Number:
    dtype = x.dtype
    if dtype.is_floating_point:
        return "real"
    return (
        "complex" if dtype.is_complex else "bool" if dtype == torch.bool else "integer"
    )


def key_data(x: Tensor) -> Tensor:
    raise AssertionError("Torch has no keys")


detach = Tensor.detach
complex = torch.complex
norm = torch.linalg.vector_norm
count = torch.count_nonzero


def sizes(reals: Tensor) -> Tensor:
    return reals.abs().nan_to_num_(0, 0)


def fuse(formula: Function) -> Function:
    return formula


def bits(x: Tensor) -> Tensor:
    return x.view(torch.int64 if x.dtype == torch.float64 else torch.int32)


def is_sharded(x: Tensor, axis: int) -> bool:
    return False


def ulp(x: Tensor) -> Tensor:
    if not _private.is_exporting():
        return torch.nextafter(x, torch.full_like(x, math.inf)) - x
    # ONNX has no `nextafter`. The margin is above the logarithm's rounding.
    power = torch.floor(torch.log2(x.double()) + 1e-12)
    return (torch.pow(2.0, power) * torch.finfo(x.dtype).eps).to(x.dtype)


def most_shards() -> int:
    return 1


def projector(
    shape: tuple[int, ...], axis: int, dtype: Any, device: Any, probes: Function
) -> Function:
    rows, width = math.prod(shape[:axis]), math.prod(shape[axis:])
    autocasts = has_autocast(kind := device.type)

    @functools.cache
    def matrices() -> tuple[Any, Tensor]:
        weights = probes(xp, rows, 0, dtype, device) if axis else None
        return weights, probes(xp, width, 1, dtype, device).T

    def project(x: Tensor) -> Tensor:
        if autocasts and torch.is_autocast_enabled(kind):
            with without_autocast(device):
                return project(x)
        # What a compiler traces with must not get into the cache, and a CUDA graph must
        # not read what the cache may drop.
        caches = type(x) is Tensor and not (kind == "cuda" and is_captured(x))
        weights, columns = matrices() if caches else matrices.__wrapped__()
        if weights is None:
            return x.reshape(width) @ columns
        return cast(
            Tensor,
            weights.mm(x if len(shape) == 2 else x.reshape(rows, width))
            .mm(columns)
            .diagonal(),
        )

    return project


def device_of(x: Tensor) -> torch.device:
    return x.device


own_device = operator.attrgetter("device")
"""`device_of` with no Python call, for what the compiler need not trace."""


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


def is_captured(x: Tensor) -> bool:
    """Whether operations on `x` now go into a CUDA graph."""
    return (
        x.is_cuda
        and _private.holds_data(x)
        and torch.cuda.is_current_stream_capturing()
    )


def can_read(x: Tensor) -> bool:
    """Whether the host may look at `x` now."""
    return _private.holds_data(x) and not (
        _private.in_func_transform() or is_captured(x)
    )


def anchor(device: torch.device) -> Tensor:
    """An empty input that makes a `Function`'s output require grad."""
    return torch.empty(0, device=device, requires_grad=True)


def has_autocast(kind: str) -> bool:
    """Whether Torch has it for this type of device."""
    if torch.compiler.is_compiling():  # Torch 2.11 cannot trace the question.
        return kind != "meta"
    return torch.amp.is_autocast_available(kind)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """A context in which operations compute in the dtypes given."""
    kind = device.type
    if has_autocast(kind) and torch.is_autocast_enabled(kind):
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


def trainable(x: Tensor) -> Tensor:
    """`x` as a leaf, which requires grad if it can."""
    return x.detach().requires_grad_(is_inexact(x))


def nodes_since(start: int, outputs: Iterable[Tensor]) -> list[Any]:
    """The nodes behind `outputs` from number `start` on, but for those of leaves."""
    found: dict[Any, None] = {}
    pending = [x.grad_fn for x in outputs]
    for node in pending:
        if node is None or node in found or _private.node_number(node) < start:
            continue
        if edges := node.next_functions:
            found[node] = None
            pending += [child for child, _ in edges]
    return list(found)

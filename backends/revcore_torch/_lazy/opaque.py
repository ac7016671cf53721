"""Products that we can call but not look into, such as a quantised layer's.

One joins a recipe only once a trial has shown that it treats its rows independently, draws
no random number, writes nothing that it holds, and has no weight to train.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, final

import torch
from torch import Tensor
from torch.nn.functional import linear

from revcore._base.callables import find
from revcore._base.errors import ReconstructionError
from revcore._base.types import Function

from .. import _private
from .._arrays import can_read, graph_behind, leaves_of, without_autocast
from .._context.settings import Autocast
from .._replay.snapshot import snapshot
from .arguments import is_affordable, rows_of
from .calls import end_parts
from .layout import Layout, resized
from .products import narrows
from .recipe import Operand, Operation, Rows
from .recording import Recording
from .source import Source
from .tensor import Contents, Hollow, is_plain, make_real
from .tiles import gradients

Verdicts: TypeAlias = dict[Any, torch.dtype | None]
"""For each kind of input, the dtype of the result, or `None` if the trial failed."""

_ROWS = 8


class Opaque(NamedTuple):
    """A function from rows of `shape[1]` elements to rows of `shape[0]`.

    Attributes:
        held: The tensors that it reads besides.
        state: Gives its other state, which a call must leave as it is.
    """

    fn: Function
    shape: tuple[int, int]
    held: Sequence[Tensor]
    verdicts: Verdicts
    state: Function = list


def by_a_subclass(
    source: Source, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    """`linear` with a weight that is a subclass, as torchao's are."""
    if is_plain(weight) or isinstance(weight, Hollow) or weight.ndim != 2:
        return None
    if type(weight).__module__.startswith("torch."):  # Sharded, sparse or traced.
        return None
    held = [x for x in (weight, bias) if x is not None]
    verdicts = vars(weight).setdefault("_revcore_verdicts", {})

    def fn(rows: Tensor) -> Tensor:
        return linear(rows, weight, bias)

    return by_rows(
        source, input, Opaque(fn, (len(weight), weight.shape[1]), held, verdicts)
    )


def by_rows(source: Source, x: Tensor, product: Opaque) -> Tensor | None:
    """The lazy result of `product`; `None` if it must be called as it is."""
    end_parts("a quantised product", [x], {})
    is_lazy = isinstance(x, Hollow) and x.is_lazy
    if not is_lazy:
        make_real("a quantised product", [x])
    after, before = product.shape
    if (
        x.ndim < 2
        or x.shape[-1] != before
        or not x.numel()
        or not x.is_floating_point()
    ):
        return None
    if any(y.requires_grad for y in product.held) or not (is_lazy or is_plain(x)):
        return None
    with Recording():
        device = x.device
    if (rows := _rows(source, x, product.shape)) is None:
        return None
    autocast = Autocast([torch.empty(0, device=device)])
    fn = partial(_call, autocast.around(product.fn), x.ndim)
    key = x.dtype, x.ndim, device, tuple(autocast.dtypes.items())
    if key not in product.verdicts:
        product.verdicts[key] = _trial(
            product, fn, torch.empty(0, dtype=x.dtype, device=device)
        )
    if (dtype := product.verdicts[key]) is None:
        return None
    example = torch.empty((0, after), dtype=dtype, device=device)
    fn = partial(_checked, fn, product.held, _private.versions(product.held), example)
    recipe = Operation(fn, [rows], x.numel() // before, example, is_product=True)
    if not is_affordable(recipe):
        return None
    like = _private.hollow(resized(x.shape, -1, after), None)
    contents = Contents(source, recipe, Layout.of(like, -1), narrows(recipe))
    with Recording("a quantised product"):
        own = x.clone() if is_lazy else snapshot(x, source.sharing)
        result: Tensor = _Called.apply(own, fn, partial(source.kind.of, contents, like))
        for operand in recipe.operands() if result.grad_fn else ():
            operand.hand_edge_to(result.grad_fn)
    return result


def _rows(source: Source, x: Tensor, shape: tuple[int, int]) -> Rows | None:
    if isinstance(x, Hollow):
        window = x.window()
        is_ours = x.contents.source is source and window and window.axis == -1
        return rows_of(x, window) if window and is_ours else None
    if not (can_read(x) and source.picks_rows(x, shape)):
        return None
    source.started(operand := Operand(x, -1, source.sharing, source.edge_to(x)))
    return Rows(operand)


def _call(fn: Function, ndim: int, rows: Tensor) -> Any:
    """`fn` of a matrix that has as many axes as its input had."""
    with _private.with_subclasses():
        return fn(rows.reshape(*[1] * (ndim - 2), *rows.shape)).flatten(0, -2)


def _checked(
    fn: Function,
    held: Sequence[Tensor],
    versions: list[int],
    none: Tensor,
    rows: Tensor,
) -> Any:
    if _private.versions(held) != versions:
        raise ReconstructionError(
            "A quantised weight was written before the tiles that use it had been "
            "evaluated. Write it between steps, or wrap only the layers."
        )
    return fn(rows) if len(rows) else none


def _trial(product: Opaque, fn: Function, like: Tensor) -> torch.dtype | None:
    """Loud neighbours must change no bit of a row. Their order or number may round it."""
    after, before = product.shape
    half = _ROWS // 2

    def rows(width: int) -> Tensor:
        return torch.arange(_ROWS * width, device=like.device).sin().view(_ROWS, width)

    def both(change: Function) -> tuple[Tensor, Tensor]:
        x = change(rows(before)).to(like.dtype).requires_grad_()
        with torch.enable_grad():
            y = fn(x)
        if any(leaf is not x for leaf in leaves_of(graph_behind([y]))):
            raise _Unfit
        with torch.no_grad():
            (g,) = gradients([y], [x], [change(rows(after)).to(y.dtype)])
        assert g is not None
        return y.detach(), g

    with (
        _private.no_saved_tensor_hooks(),
        without_autocast(like.device),
        _Refusing(product.held),
    ):
        try:
            quiet = both(torch.clone)
            state = product.state()
            loud = both(lambda x: torch.cat([x[:half], 1000 * x[half:]]))
            turned = both(lambda x: x.flip(0))
            few = both(lambda x: x[:half])
        except (
            Exception
        ):  # It may refuse our input, and must then get the user's as it is.
            return None
    is_fit = list(map(id, state)) == list(map(id, product.state())) and all(
        one[:half].equal(two[:half])
        and _is_near(three.flip(0), one, torch.finfo(one.dtype).eps ** 0.5)
        and _is_near(four, one[:half], 0.02)
        for one, two, three, four in zip(quiet, loud, turned, few, strict=True)
    )
    return quiet[0].dtype if is_fit else None


def _is_near(x: Tensor, y: Tensor, tolerance: float) -> bool:
    return bool((x - y).float().norm() <= tolerance * y.float().norm())


class _Unfit(Exception):
    pass


@final
class _Refusing(_private.LightDispatchMode):
    """Raises before an operation draws, or writes what is `held`."""

    def __init__(self, held: Sequence[Tensor]) -> None:
        super().__init__()
        self._held = held

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        written = [args[i] for i, _ in _private.written_by(func) if i < len(args)]
        targets = find([written, kwargs.get("out")], Tensor)
        if torch.Tag.nondeterministic_seeded in func.tags or any(
            _private.share_storage(x, y) for x in targets for y in self._held
        ):
            raise _Unfit
        return func(*args, **kwargs)


class _Called(torch.autograd.Function):
    """The product's place in the graph. It runs only if tiles do not go round it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, fn: Function, make: Function) -> Any:
        ctx.fn = fn
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return make()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if (g := cotangents[0]) is None:
            return None, None, None
        (x,) = ctx.saved_tensors
        make_real("a quantised product", [x])
        x = x if torch.is_grad_enabled() else x.detach().requires_grad_()
        with torch.enable_grad(), without_autocast(g.device):
            y = ctx.fn(x.flatten(0, -2))
        return *gradients([y], [x], [g.reshape(y.shape)]), None, None

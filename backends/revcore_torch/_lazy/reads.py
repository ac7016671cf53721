"""Real results of lazy tensors, whose gradients are taken in tiles.

The node of such a result has two sets of edges: to the lazy tensors that it read, and to
the operands of their recipes. Its backward uses the second, and then evaluates each tile
again. But if something can observe a gradient on the way, it uses the first.
"""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypeAlias, final

import numpy as np
import torch
from torch import Tensor

from revcore._base.errors import ReconstructionError
from revcore._base.types import Function
from revcore._strategies import tiling

from .. import _private
from .._arrays import is_inexact, without_autocast
from .._context.settings import Autocast
from .._replay.parcel import Parcel
from .._replay.snapshot import edge_to, in_place_of
from .arguments import arguments_for, rows_of
from .grid import Grid, JoinedGrid
from .layout import Window, as_matrix, from_matrix, resized
from .recipe import (
    Argument,
    Operand,
    Operation,
    Rows,
    example_of,
    passes_gradient,
    recipe_of,
)
from .recording import Recording
from .source import Source
from .tensor import Hollow, hollow_among
from .tiles import Backward, as_tuple, cut, each_tile, evaluate, gradients, waste, wide

Wanted: TypeAlias = Literal["rows", "column", "sum", "sums", "greatest"]
"""What a read takes: all rows, or their one column without its axis. Or each tile is
reduced, and it takes the sum of their numbers, or the sums or the greatest of their arrays.
The last has no gradient."""


def _same(x: Tensor) -> Tensor:
    return x


@final
class Read:
    """`fn` of the rows of some tensors, which lie along `axis` of `shape`.

    Attributes:
        direct: For each argument that is lazy and has a gradient, by position, its edge.
        operands: The whole recipe's operands that have one, by the `id` of their edges.
    """

    early: "_Early | None" = None
    is_released = False

    def __init__(
        self,
        fn: Function,
        arguments: Sequence[Argument],
        shape: Sequence[int],
        axis: int,
        wanted: Wanted = "rows",
    ) -> None:
        self.shape = resized(shape, axis)
        self.axis = axis
        self.wanted = wanted
        self.is_sum = wanted in ("sum", "sums")
        self.recipe = Operation(fn, arguments, int(np.prod(self.shape)))
        self.recipe.is_linear = fn is _same
        self.direct: dict[int, Tensor] = {}
        reached = self.recipe.differentiated()
        self.operands = {id(x.edge): x for x in reached if isinstance(x, Operand)}
        self._held = [x.edge for x in self.operands.values()]

    def held(self, _: Tensor) -> list[Tensor]:
        return self.recipe.held()

    def release(self) -> None:
        """Let go of all that its backward would need."""
        if self.early is not None:
            self.early.totals = {}
        vars(self).clear()
        self.is_released = True

    @property
    def form(self) -> Any:
        """What decides the order of its `edges`."""
        operations = self.recipe.operations
        return [
            [
                operations.index(r) if r in operations else None
                for r in map(recipe_of, x.arguments)
            ]
            for x in operations
        ]

    @property
    def edges(self) -> list[Tensor | None]:
        return [*self.direct.values(), *self._held]

    def shaped(self, matrix: Tensor) -> Tensor:
        """A result, as the user's call would give it."""
        x = from_matrix(
            matrix, resized(self.shape, self.axis, matrix.shape[1]), self.axis
        )
        return x.squeeze(self.axis) if self.wanted == "column" else x

    def flattened(self, g: Tensor | None) -> Tensor | None:
        """The inverse of `shaped`, for a cotangent."""
        if g is None or self.is_sum:
            return g
        return as_matrix(
            g.unsqueeze(self.axis) if self.wanted == "column" else g, self.axis
        )

    def unread(self) -> dict[int, Tensor]:
        """The zeros that Torch gives to the parts of a `stack` that nobody reads."""
        return {
            key: x.value.new_zeros((), device=x.device).expand_as(x.value)
            for key, x in self.operands.items()
            if any(
                isinstance(one.tiling.grid, JoinedGrid)
                for one in self.recipe.operations
            )
        }

    def on_edges(self, totals: dict[int, Tensor]) -> list[Tensor | None]:
        """Gradients that are keyed as `Backward` keys them, in the order of `edges`."""
        places: list[Any] = [(i, edge, self.axis) for i, edge in self.direct.items()]
        places += [(key, x.edge, x.axis) for key, x in self.operands.items()]
        return [
            from_matrix(totals[key], edge.shape, axis) if key in totals else None
            for key, edge, axis in places
        ]


@final
class _Early:
    """The gradients of a sum, which its forward took while it had each tile."""

    def __init__(self, totals: dict[int, Tensor]) -> None:
        self.totals = totals


def read(
    fn: Function, tensors: Sequence[Tensor], wanted: Wanted = "rows", copies: int = 2
) -> tuple[Tensor, ...] | None:
    """`fn` of the rows of `tensors`, the first of which is lazy; `None` if tiles lose.

    The lazy ones have one shape, against which the others are broadcast.

    Args:
        copies: How many arrays of a tile's size `fn` takes.
    """
    x = tensors[0]
    assert isinstance(x, Hollow)
    if (window := x.window()) is None or window.axis is None:
        return None
    if not all(y.contents.source.lasting for y in hollow_among(tensors)):
        return None
    in_order = np.arange(window.rows.size).reshape(window.rows.shape)
    arguments = arguments_for(tensors, window._replace(rows=in_order), "for good")
    if arguments is None:
        return None
    autocast = Autocast([example_of(arguments[0])])
    own = Read(autocast.around(fn), arguments, x.shape, window.axis, wanted)
    return _evaluated(x.contents.source, own, tensors, copies)


def copy_of(x: Hollow) -> Tensor | None:
    """A real tensor with the values of `x` and its order of axes; `None` if tiles lose."""
    if (window := x.window()) is None or (own := _identity(x, window)) is None:
        return None
    if (results := _evaluated(x.contents.source, own, [x], 0)) is None:
        return None
    order = np.argsort([-stride for stride in x.stride()], kind="stable")
    if x.is_contiguous() or list(order) == sorted(order):
        return results[0]
    return results[0].permute(*order).contiguous().permute(*np.argsort(order))


def _identity(x: Hollow, window: Window) -> Read | None:
    if (rows := rows_of(x, window)) is None:
        return None
    if window.axis is None:
        return Read(_same, [rows], (*x.shape, 1), -1, "column")
    return Read(_same, [rows], x.shape, window.axis)


def _evaluated(
    source: Source, own: Read, tensors: Sequence[Tensor], copies: int
) -> tuple[Tensor, ...] | None:
    recipe = own.recipe
    early = None
    with source.reading(recipe, copies) as size:
        cut(recipe, size)
        if source.lasting and not _pays(recipe):
            return None
        if own.wanted in ("rows", "column"):
            (matrices,) = evaluate([recipe])
            results = tuple(own.shaped(x).contiguous().detach() for x in matrices)
            for x in results:
                _private.set_version(x, 0)
        elif own.wanted == "sum" and _may_be_early(source, recipe):
            backward = Backward(recipe, is_direct=False)
            results = (torch.stack(backward.add(None)).sum(),)
            source.pending.add(early := _Early(backward.totals))
        else:
            results = ((torch.sum if own.is_sum else torch.amax)(each_tile(recipe), 0),)
    if not (recipe.requires_grad and any(map(is_inexact, results))):
        return results
    recipe.use_arguments()
    grids = {
        one.tiling.grid for one in recipe.differentiated() if isinstance(one, Operation)
    }
    for grid in grids:
        grid.backwards += 1
        grid.reads.add(own)
    own.early = early
    with source.saving(), Recording():
        for i, x in enumerate(tensors):
            if isinstance(x, Hollow) and passes_gradient(recipe.arguments[i]):
                own.direct[i] = edge_to(x)
        results = as_tuple(_Tiled.apply(own, results, *own.edges))
    if any(grid.is_spent for grid in grids):
        own.release()
    return results


def _spend(recipe: Operation) -> None:
    """Free what the plain model's backward would, if it passes the products of `recipe`.

    A metric that nobody differentiates would otherwise keep the hidden states and weights.
    """

    def release(grid: Grid) -> None:
        grid.is_spent = True
        for own in list(grid.reads):
            own.release()

    for one in recipe.operations:
        edges = [getattr(recipe_of(x), "edge", None) for x in one.arguments]
        if one.is_root and any(
            _private.will_run(x.grad_fn) for x in edges if x is not None
        ):
            _private.after_backward(partial(release, one.tiling.grid))


def _pays(recipe: Operation) -> bool:
    """Whether this read, after the earlier ones, still costs less than real tensors."""
    gradient = recipe.gradient_bytes if recipe.requires_grad else 0
    for grid, rows in waste(recipe).items():
        grid.wasted += rows
        size = 4 * grid.height * recipe.widest
        if not tiling.read_pays(
            grid.height, grid.wasted, size, gradient, grid.backwards
        ):
            return False
    return True


def _may_be_early(source: Source, recipe: Operation) -> bool:
    """Only one read may be early, as each holds a weight's gradient until its backward."""
    # Loss scaling must reach a gradient in float16 before that underflows.
    matrices = [*recipe.examples(), *(x.value for x in recipe.operands())]
    return (
        recipe.requires_grad
        and not (source.pending or _is_observed(recipe))
        and all(x.dtype != torch.float16 for x in matrices)
    )


def _observers(recipe: Operation) -> list[Any]:
    found = (getattr(one, "observers", None) for one in recipe.differentiated())
    return list(filter(None, found))


def _is_observed(recipe: Operation) -> bool:
    return any(observers.exist() for observers in _observers(recipe))


def end_part(x: Hollow) -> None:
    """Give contents that are narrow or small a node that works in tiles, and their data.

    The node goes after the one that they have, as that of an in-place operation would.
    Where that cannot be done, this does nothing, and they are made whole when they must.
    """
    contents = x.contents
    source = x.contents.source
    recipe = x.contents.recipe
    if not isinstance(recipe, Operation) or recipe.is_used or _is_observed(recipe):
        return
    if source.is_coasting or not source.under_own_hooks():
        return
    with torch.enable_grad(), Recording():
        family = list(contents.observers.tensors.values())
        bases = [
            y for y in family if _private.viewed(y) is None and y.grad_fn is not None
        ]
    if len(bases) != recipe.requires_grad:
        return
    with torch.enable_grad():
        window = bases[0].window() if bases else None
        own = _identity(bases[0], window) if window else None
    if (bases and own is None) or not source.ends_in_tiles(recipe):
        return
    if source.lasting and not _pays(recipe):
        return
    node = None
    if own is not None:
        contents.observe_anew()
        node = _rebase(own, bases[0], family)
    source.after_part(recipe, node)
    if not source.is_coasting:
        contents.fill_alone()


def _rebase(own: Read, base: Hollow, family: Sequence[Hollow]) -> Any:
    def refresh_views() -> None:
        """A view takes its node anew when it finds that the version has changed."""
        for view in family:
            # One of several from a split cannot, and its gradient is not tiled.
            with contextlib.suppress(RuntimeError):
                view.grad_fn  # noqa: B018

    version = _private.version(base)
    with torch.enable_grad(), base.contents.source.saving(), Recording():
        own.direct[0] = edge_to(base)
        _Tiled.apply(own, None, base, *own.edges[1:])
        refresh_views()
        _private.set_version(base, version)
        refresh_views()
        return base.grad_fn


class _Tiled(torch.autograd.Function):
    """The node of `results`; or if there are none, the new one of the first input."""

    @staticmethod
    def forward(ctx: Any, own: Read, results: Any, *inputs: Tensor) -> Any:
        ctx.observers = _observers(own.recipe)
        ctx.form = own.form
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(Parcel.of(own))
        if results is None:
            ctx.mark_dirty(inputs[0])
            return inputs[0]
        ctx.mark_non_differentiable(*(y for y in results if not is_inexact(y)))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        own = ctx.saved_tensors[0].contents
        if own.is_released:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify "
                "retain_graph=True in the first backward through these logits."
            )
        early, own.early = own.early, None
        if own.recipe.tiling.grid.reads and not _private.graph_is_retained():
            _spend(own.recipe)
        if own.form != ctx.form:
            raise ReconstructionError(
                "A wrapped layer used the inside of a tiled part in another way when it "
                "was replayed. Make it do the same each time, or wrap only the layers."
            )
        given = [g for g in cotangents if g is not None]
        is_observed = any(observers.exist() for observers in ctx.observers)
        # Neither a second derivative nor a batch of cotangents can reuse a buffer.
        is_general = torch.is_grad_enabled() or not all(
            map(_private.has_storage, given)
        )
        if is_observed or is_general:
            early = None
        if not given:
            found = own.on_edges({})
        elif own.recipe.fn is _same and (is_observed or is_general):
            found = [given[0], *own.on_edges({})[1:]]
        elif is_general:
            found = _whole_gradients(own, list(map(own.flattened, cotangents)))
        elif early is not None:
            totals = early.totals.items()
            scaled = {k: g.to(wide(g)).mul_(given[0]) for k, g in totals}
            found = own.on_edges(own.unread() | scaled)
        else:
            backward = Backward(own.recipe, is_direct=is_observed)
            backward.add(list(map(own.flattened, cotangents)), own.is_sum)
            found = own.on_edges(
                ({} if is_observed else own.unread()) | backward.totals
            )
        return None, None, *found


def _whole_gradients(
    own: Read, cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Differentiable gradients of the arguments of `own`, with all rows at once."""
    recipe = own.recipe
    tensors = []
    inputs: dict[int, Tensor] = {}
    with torch.enable_grad(), without_autocast(recipe.examples()[0].device):
        for i, x in enumerate(recipe.arguments):
            source = recipe_of(x)
            if isinstance(source, Operand):
                key, edge, axis = id(source.edge), source.edge, source.axis
                matrix = source.value.to(source.device)
            else:
                key, edge, axis = i, own.direct.get(i), own.axis
                ((matrix,),) = evaluate([Operation(_same, [x], recipe.height)])
            if edge is not None:
                matrix = inputs[key] = in_place_of(as_matrix(edge, axis), matrix.detach)
            if (
                isinstance(source, Operand)
                and isinstance(x, Rows)
                and x.rows is not None
            ):
                matrix = matrix[torch.from_numpy(x.rows)]
            tensors.append(matrix)
        # A function that works in place names its twice differentiable form as `plain`.
        results = as_tuple(getattr(recipe.fn, "plain", recipe.fn)(*tensors))
    found = gradients(results, list(inputs.values()), cotangents)
    return own.on_edges(
        {k: g for k, g in zip(inputs, found, strict=True) if g is not None}
    )

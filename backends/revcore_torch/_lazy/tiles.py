"""Evaluating and differentiating a recipe a tile at a time."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeAlias, final

import torch
from torch import Tensor

from revcore._strategies import tiling

from .. import _private
from .._arrays import without_autocast
from .grid import ABSENT, Grid, Picks, Place, compact, index_for
from .recipe import (
    Argument,
    Batch,
    Operand,
    Operation,
    Rows,
    example_of,
    passes_gradient,
    product,
    recipe_of,
)

Piece: TypeAlias = tuple[Operation, int]
"""One tile of one operation's result."""

Plan: TypeAlias = dict[Piece, list[Place]]
"""Pieces in an order in which they can be computed, and where their arguments are."""

_ALL = slice(None)
_NOWHERE = Place([], slice(0))


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def cut(recipe: Operation, size: int) -> None:
    """Give tiles of `size` rows to the grids of `recipe` that have none yet."""
    for grid in (one.tiling.grid for one in recipe.operations):
        grid.size = grid.size or max(size, 1)


def least_rows(recipe: Operation) -> int:
    """How many rows a tile needs to keep its device busy. A CPU needs few."""
    if recipe.examples()[0].is_cpu:
        return 0
    weights = moved = 0
    for one in filter(attrgetter("is_product"), recipe.operations):
        size = example_of(one.arguments[0]).shape[-1] * one.example.shape[-1]
        is_trained = any(
            x.requires_grad for x in one.arguments if isinstance(x, Operand)
        )
        weights += size
        moved += size * (8 if is_trained else one.example.element_size())  # In float32.
    return tiling.device_rows(len(recipe.operations), recipe.inner, weights, moved)


def waste(recipe: Operation) -> dict[Grid, int]:
    """How many more rows of each product its tiles compute than it has itself."""
    computed = Counter[Grid]()
    for tile in recipe.tiling.tiles():
        for one, own in _plan([(recipe, tile)]):
            if one.is_root:
                computed[one.tiling.grid] += len(one.tiling.rows(own))
    return {grid: max(rows - recipe.height, 0) for grid, rows in computed.items()}


def evaluate(recipes: Sequence[Operation]) -> list[tuple[Tensor, ...]]:
    """All rows of each recipe's results. No piece is computed twice."""
    tiles = {recipe: recipe.tiling.tiles() for recipe in recipes}
    pieces = [(recipe, tile) for recipe in recipes for tile in tiles[recipe]]
    wholes: dict[Operation, tuple[Tensor, ...]] = {}
    with _plainly(recipes[-1]):
        for (recipe, tile), result in _Pass().run(sorted(pieces, key=lambda p: p[1])):
            parts = as_tuple(result)
            if len(tiles[recipe]) == 1:
                wholes[recipe] = parts
                continue
            if recipe not in wholes:
                shapes = [(recipe.height, x.shape[1]) for x in parts]
                wholes[recipe] = tuple(map(Tensor.new_empty, parts, shapes))
            rows = index_for(parts[0], compact(recipe.tiling.rows(tile)))
            for whole, part in zip(wholes[recipe], parts, strict=True):
                whole[rows] = part
            del result, parts, part
    return [wholes[recipe] for recipe in recipes]


def each_tile(recipe: Operation) -> Tensor:
    """The tiles' results, stacked, for a recipe that reduces the rows of each."""
    pieces = [(recipe, tile) for tile in recipe.tiling.tiles()]
    with _plainly(recipe):
        return torch.stack([term for _, term in _Pass().run(pieces)])


@contextlib.contextmanager
def _plainly(recipe: Operation) -> Iterator[None]:
    """A block that nothing of the caller's reaches: the recipe has its own casts."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        _private.without_overrides(),
        _private.no_saved_tensor_hooks(),
        contextlib.ExitStack() as stack,
    ):
        for device in {x.device for x in recipe.examples()}:
            stack.enter_context(without_autocast(device))
        yield


def _plan(wanted: Iterable[Piece], plan: Plan | None = None) -> Plan:
    plan = {} if plan is None else plan
    for piece in wanted:
        if piece not in plan:
            places = [_place(*piece, x) for x in piece[0].arguments]
            _plan(_needs(piece[0], places), plan)
            plan[piece] = places
    return plan


def _place(recipe: Operation, tile: int, x: Argument) -> Place:
    if isinstance(x, Operand):
        return Place([], _ALL)
    if isinstance(x, Batch):
        first, last = recipe.tiling.rows(tile)[[0, -1]] // x.period
        return Place([], slice(int(first) * x.length, int(last + 1) * x.length))
    if x.rows is None and getattr(x.recipe, "tiling", None) is recipe.tiling:
        return Place([tile], _ALL)
    rows = recipe.tiling.rows(tile)
    rows = rows if x.rows is None else x.rows[rows]
    if len(rows) and rows[0] == ABSENT:
        return _NOWHERE
    if isinstance(x.recipe, Operand):
        return Place([], compact(rows))
    return x.recipe.tiling.place(rows)


def _is_all(picks: Picks, height: int) -> bool:
    """Even a slice of all rows would copy their gradient."""
    return isinstance(picks, slice) and picks.indices(height) == (0, height, 1)


def _needs(recipe: Operation, places: list[Place]) -> list[Piece]:
    sources: list[Any] = list(map(recipe_of, recipe.arguments))
    pairs = zip(sources, places, strict=True)
    return [(source, tile) for source, place in pairs for tile in place.tiles]


class _Pass:
    """Computes pieces, and frees each after its last use."""

    def __init__(self) -> None:
        self._values: dict[Piece, Any] = {}
        self._operands: dict[Operand, Tensor] = {}

    def run(self, wanted: Collection[Piece]) -> Iterator[tuple[Piece, Any]]:
        plan = _plan(wanted)
        values = self._values
        given = set(wanted)
        uses = Counter(need for (x, _), own in plan.items() for need in _needs(x, own))
        for piece, places in plan.items():
            recipe = piece[0]
            pairs = zip(recipe.arguments, places, strict=True)
            tensors = [self._argument(recipe, x, place) for x, place in pairs]
            for need in _needs(recipe, places):
                uses[need] -= 1
                if not uses[need]:
                    del values[need]
            with contextlib.ExitStack() as stack:
                if recipe.switches is not None:
                    recipe.switches.restore(stack)
                values[piece] = self._apply(piece, tensors)
            del tensors
            if piece in given:
                yield piece, values[piece] if uses[piece] else values.pop(piece)

    def _argument(self, recipe: Operation, x: Argument, place: Place) -> Any:
        if place is _NOWHERE:
            return None
        source = recipe_of(x)
        if isinstance(source, Operand):
            value = self._operand(recipe, source, place.picks)
        else:
            tiles = [self._values[source, tile] for tile in place.tiles]
            value = tiles[0] if len(tiles) == 1 else torch.cat(tiles)
            if not _is_all(place.picks, len(value)):
                value = value[index_for(value, place.picks)]
        if not isinstance(x, Rows):
            return value
        value = value.detach() if x.is_detached else value
        return value if x.columns == _ALL else value[:, x.columns]

    def _operand(self, recipe: Operation, x: Operand, picks: Picks) -> Tensor:
        value = self._value(x)
        return value if picks is _ALL else value[index_for(value, picks)]

    def _value(self, x: Operand) -> Tensor:
        if x not in self._operands:
            self._operands[x] = x.value.to(x.device)
        return self._operands[x]

    def _apply(self, piece: Piece, tensors: list[Tensor]) -> Any:
        return piece[0].fn(*tensors)


@final
class Backward(_Pass):
    """Adds up the gradients of a recipe, in `totals`.

    Args:
        is_direct: Whether those are of its own arguments, by their positions. Otherwise
            they are of all its operands, by the `id` of the edge of each.
    """

    def __init__(self, recipe: Operation, *, is_direct: bool) -> None:
        super().__init__()
        self._recipe = recipe
        self._is_direct = is_direct
        self._leaves: list[tuple[Tensor, Tensor, Picks]] = []
        self._reached = {recipe} if is_direct else set(recipe.differentiated())
        self._unread: set[Operation] = set()
        self._terms = _terms(recipe)
        self.totals: dict[int, Tensor] = {}

    def add(
        self, cotangents: Sequence[Tensor | None] | None, is_sum: bool = False
    ) -> list[Tensor]:
        """With no `cotangents`, differentiate the results' sum, and give its terms.

        Args:
            is_sum: Whether they are of the sum over the tiles, and not of each row.
        """
        recipe = self._recipe
        terms = []
        if cotangents is not None:
            self._unread = _unread(recipe)
        with _plainly(recipe):
            for tile in recipe.tiling.tiles():
                with torch.set_grad_enabled(not self._is_direct):
                    ((_, result),) = self.run([(recipe, tile)])
                results = as_tuple(result)
                if cotangents is None:
                    terms.append(results[0].detach())
                    seeds: Sequence[Tensor | None] = [torch.ones_like(results[0])]
                elif is_sum:
                    seeds = cotangents
                else:
                    rows = index_for(results[0], compact(recipe.tiling.rows(tile)))
                    seeds = [g if g is None else g[rows] for g in cotangents]
                self._add_tile(results, seeds)
                del result, results, seeds
        return terms

    def _add_tile(
        self, results: Sequence[Tensor], seeds: Sequence[Tensor | None]
    ) -> None:
        leaves, self._leaves = self._leaves, []
        found = gradients(results, [leaf for leaf, _, _ in leaves], seeds)
        for g, (_, total, picks) in zip(found, leaves, strict=True):
            if g is None:
                continue
            if picks is _ALL:
                total += g
            elif isinstance(index := index_for(total, picks), slice):
                total[index].add_(g)
            else:
                total.index_add_(0, index, g.to(total.dtype))

    def _leaf(self, value: Tensor, total: Tensor, picks: Picks) -> Tensor:
        leaf = value.detach().requires_grad_()
        self._leaves.append((leaf, total, picks))
        return leaf

    def _total(self, key: int, like: Tensor, whole: Tensor, terms: int) -> Tensor:
        """It has the strides of `whole`, as the gradient of a plain product has."""
        if key not in self.totals:
            dtype = wide(like) if terms > 1 else like.dtype
            self.totals[key] = torch.zeros_like(whole, dtype=dtype, device=like.device)
        return self.totals[key]

    def _operand(self, recipe: Operation, x: Operand, picks: Picks) -> Tensor:
        with torch.no_grad():
            value = super()._operand(recipe, x, picks)
        if x.edge is None or recipe not in self._reached:
            return value
        total = self._total(id(x.edge), value, x.value, self._terms[x])
        return self._leaf(value, total, picks)

    def _apply(self, piece: Piece, tensors: list[Tensor]) -> Any:
        recipe, tile = piece
        if recipe.fn is product:
            weight: Any = recipe.arguments[1]
            saved = tensors[1] if weight.saved is None else weight.saved
            total = self.totals[id(weight.edge)] if tensors[1].requires_grad else None
            return _Product.apply(total, recipe in self._unread, saved, *tensors)
        if self._is_direct and recipe is self._recipe:
            picks = compact(recipe.tiling.rows(tile))
            for i, x in enumerate(recipe.arguments):
                if isinstance(recipe_of(x), Operation) and passes_gradient(x):
                    whole = _private.hollow((recipe.height, tensors[i].shape[1]), None)
                    total = self._total(i, tensors[i], whole, 1)
                    tensors[i] = self._leaf(tensors[i], total, picks)
            with torch.enable_grad():
                return recipe.fn(*tensors)
        return recipe.fn(*tensors)


def _terms(recipe: Operation) -> Counter[Operand]:
    """About how many tiles add to each element of each operand's gradient."""
    terms = Counter[Operand]()
    for one in recipe.operations:
        tiles = len(one.tiling.tiles())
        for x in one.arguments:
            if isinstance(operand := recipe_of(x), Operand):
                if isinstance(x, Operand):
                    shared = one.height
                else:
                    length = x.length if isinstance(x, Batch) else 1
                    shared = one.height * length // max(len(operand.value), 1)
                own = min(-(-shared * tiles // max(one.height, 1)), tiles)
                terms[operand] = max(terms[operand], own)
    return terms


def _unread(recipe: Operation) -> set[Operation]:
    """The operations whose values do not bear on the gradients, given a cotangent."""
    read: set[object] = set()
    for one in reversed(recipe.operations):
        if one in read or not one.is_linear:
            read.update(map(recipe_of, one.arguments))
    return set(recipe.operations) - read


def gradients(
    results: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, which allows any of these to have no gradient."""
    pairs = zip(results, seeds, strict=True)
    kept = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
    if not (kept and inputs):
        return [None] * len(inputs)
    outputs, cotangents = zip(*kept, strict=True)
    again = torch.is_grad_enabled()
    with _private.with_subclasses():  # A quantised weight's backward counts on its own.
        return torch.autograd.grad(
            outputs, inputs, cotangents, create_graph=again, allow_unused=True
        )


@functools.cache
def _adds_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a kernel adds a product in 16 bits to such a sum. Meta counts as having one.

    That depends on the card and on Torch's version, so one small product finds out.
    """
    if device.type != "cuda":
        return device.type == "meta"
    x = torch.ones(8, 8, dtype=dtype, device=device)
    total = x.float()
    try:
        torch.addmm(total, x, x, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return torch.cuda.is_current_stream_capturing() or bool((total == 9).all())


class _Product(torch.autograd.Function):
    """`product`, which adds its weight's gradient into `total`, with no temporary."""

    @staticmethod
    def forward(
        ctx: Any,
        total: Tensor | None,
        is_unread: bool,
        saved: Tensor,
        *operands: Tensor,
    ) -> Any:
        x, weight, *_ = operands
        ctx.total = total
        ctx.save_for_backward(None if total is None else x, saved)
        if is_unread:
            return x.new_zeros(()).expand(len(x), len(weight))
        return product(*operands)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (g,) = cotangents
        x, weight = ctx.saved_tensors
        total = ctx.total
        if total is not None and total.dtype == g.dtype:
            total.addmm_(g.T, x)
        elif total is not None and _adds_into_float32(g.device, g.dtype):
            torch.addmm(total, g.T, x, out_dtype=total.dtype, out=total)
        elif total is not None:
            for part, columns in zip(total.chunk(8), g.T.chunk(8), strict=True):
                part += columns @ x
        need, _, *biases = ctx.needs_input_grad[3:]
        d_biases = [g.sum(0, keepdim=True) if wanted else None for wanted in biases]
        return None, None, None, g @ weight if need else None, None, *d_biases

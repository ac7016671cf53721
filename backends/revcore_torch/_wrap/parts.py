"""The token-wise parts of one call of a layer, such as its MLP.

A product that widens the layer's stream is lazy. If the layer's own code narrows it again
by operations along rows alone, that proves the part token-wise, and it runs in tiles.
Attention's scores are such a product, whose rows are the queries.
"""

import contextlib
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast, final

from torch import Tensor, nn

from revcore._base.types import Function
from revcore._strategies import tiling

from .. import _private
from .._lazy.attention import Reusing
from .._lazy.recipe import Operand, Operation, Recipe, Rows
from .._lazy.source import Source
from .._lazy.tensor import Hollow
from .._lazy.tiles import cut, least_rows
from .._replay.frame import running_residuals
from .._replay.snapshot import is_costly

TOKEN_WISE, ATTENTION = "token-wise parts tiled", "attention tiled"


class Tiled(NamedTuple):
    """A part that ran in tiles.

    Attributes:
        inputs: What it took, and `node` is that of its result.
        residuals: How many tensors the layer had saved by its end.
    """

    inputs: list[Tensor]
    node: Any
    residuals: int


class Choices(NamedTuple):
    """What one call did. Its wide products are counted from one, in the order made.

    Attributes:
        lazy: The products that were lazy.
        tiled: For each tiled part, the latest product before its end.
        inside: The products in the tiled parts.
        aside: Which tensors of its result stay lazy.
        settled: Its other choices, in order.
    """

    lazy: list[int]
    tiled: list[int]
    inside: set[int]
    aside: set[int]
    settled: list[Any]


@final
class Parts(Source):
    """Tiles the token-wise parts of one call of a layer.

    Args:
        width: The width of the layer's stream.
        before: For a replay, the choices of the forward, which it must repeat. A hook may
            have kept the forward from tiling a part, and do nothing now.
        stop: The part, counted from one, from which on results are left lazy.
        futile: The products that gained nothing from being lazy in a call like this one.
        results: Where the forward keeps its attention's results for the replay, if it does.

    Attributes:
        last: The latest part that was tiled.
        spared: The bytes that the layer does not save, thanks to tiles.
        work: The most bytes that a tile's backward takes.
        obstacle: The operation that needed a wide tensor whole, if one did.
        kinds: What has been tiled, in the words of the report.
        attended: The inputs of the attention whose `results` are kept, for the guard.
        attention_cost: The operations of its fused attention.
    """

    def __init__(
        self,
        width: int,
        before: Choices | None,
        stop: int | None,
        futile: Collection[Any],
        results: list[Any] | None,
    ) -> None:
        super().__init__()
        self._width = width
        self._before = before
        self._stop = stop
        self._futile = futile
        self._results = results if before is None or results is None else iter(results)
        self._shapes: dict[int, tuple[int, int]] = {}
        self._remade: set[int] = set()
        self._made_whole: set[tuple[bool, int]] = set()  # Whether batched, and rows.
        self._products = self.spared = self.work = self.attention_cost = 0
        self.kinds: set[str] = set()
        self.attended: list[Tensor] = []
        self.choices = Choices([], [], set(), set(before.aside if before else ()), [])
        self._settled = iter(before.settled if before else ())
        self._numbers = weakref.WeakKeyDictionary[Operand, int]()
        self.last: Tiled | None = None
        self.obstacle: str | None = None

    def picks(self, x: Tensor, weight: Tensor, shape: tuple[int, int]) -> bool:
        def pays() -> bool:
            rows = x.numel() // shape[1]
            return not is_costly(weight, self.sharing) or tiling.copy_pays(
                rows, shape[1]
            )

        return self._widens(shape) and self._picks_next(shape, pays)

    def picks_rows(self, x: Tensor, shape: tuple[int, int]) -> bool:
        return self._widens(shape) and self._picks_next(shape)

    def picks_scores(self, queries: Tensor, keys: Tensor) -> bool:
        count, before, after = keys.shape
        nbytes = count * queries.shape[1] * after * queries.element_size()
        # A batch of weights may be swapped and put back, which only one matrix follows.
        is_weight = isinstance(_private.base(keys), nn.Parameter)
        pays = tiling.scores_pay(before, after, nbytes) and not is_weight
        return pays and self._picks_next((after, before))

    def _widens(self, shape: tuple[int, int]) -> bool:
        return tiling.widens(max(shape[1], self._width), shape[0])

    def _picks_next(
        self, shape: tuple[int, int], pays: Function = lambda: True
    ) -> bool:
        self._products += 1
        if self._before is not None:
            return self._products in self._before.lazy
        if (self._products, shape) in self._futile or not pays():
            return False
        self.choices.lazy.append(self._products)
        self._shapes[self._products] = shape
        return True

    @property
    def futile(self) -> set[Any]:
        """Those that it was given, and its own products that were made whole after all."""
        own = (set(self.choices.lazy) - self.choices.inside) | self._remade
        return {
            *self._futile,
            *((n, self._shapes[n]) for n in own if n in self._shapes),
        }

    def settled(self, choose: Function) -> Any:
        if self._before is not None:
            return next(self._settled, None)
        self.choices.settled.append(choice := choose())
        return choice

    def after_mask(self, nbytes: int) -> None:
        self.spared += nbytes
        self.kinds.add(ATTENTION)

    def attend(self, call: Function, inputs: Sequence[Tensor]) -> Tensor:
        queries, keys, _ = inputs
        self.attention_cost += 4 * queries.numel() * keys.shape[-2]
        # Only a result that its backward reads is sure not to be written.
        if self._results is None or not any(x.requires_grad for x in inputs):
            return cast(Tensor, call())
        self.attended += map(Tensor.detach, inputs)
        with Reusing(self._results):
            return cast(Tensor, call())

    def started(self, operand: Operand) -> None:
        self._numbers[operand] = self._products

    def _products_in(self, recipe: Recipe) -> set[int]:
        operands = recipe.operands() if isinstance(recipe, Operation) else ()
        return {self._numbers[x] for x in operands if x in self._numbers}

    def must_stay_lazy(self, recipe: Recipe) -> bool:
        inside = self._before.inside if self._before else ()
        return not self._products_in(recipe).isdisjoint(inside)

    def reading(self, read: Operation, copies: int) -> contextlib.nullcontext[int]:
        return contextlib.nullcontext(read.tiling.grid.height)

    def before_whole(self, recipe: Operation, cause: str) -> int:
        if tiling.widens(recipe.given, recipe.example.shape[-1]):
            self.before_observed(recipe, cause)
            self._remade |= self._products_in(recipe) & self.choices.inside
        return recipe.tiling.grid.height

    def before_observed(self, recipe: Operation, cause: str) -> None:
        self.obstacle = cause
        self._made_whole.add((recipe.is_batched, recipe.height))

    def ends_in_tiles(self, recipe: Operation) -> bool:
        if self._before is not None and self._products not in self._before.tiled:
            return False
        rows = recipe.height
        inner = recipe.inner
        gradients = recipe.gradient_bytes
        outer = recipe.example.shape[-1] * recipe.example.element_size()
        tiles = tiling.part_tiles(
            rows, inner, outer or 1, gradients, least_rows(recipe)
        )
        grids = [one.tiling.grid for one in recipe.operations]
        # What has been read once may not be read in the replay, which must tile alike.
        is_read = any(grid.size >= grid.height for grid in grids) or (
            (recipe.is_batched, rows) in self._made_whole
            and _takes_a_wide_tensor(recipe)
        )
        if self._before is None and (tiles == 1 or is_read):
            return False
        cut(recipe, -(-rows // tiles))
        self.spared += rows * inner
        biases = (x for x in recipe.operands() if x.is_borrowed and x.requires_grad)
        gradients += sum(x.value.nbytes for x in biases)
        self.work = max(self.work, gradients + rows * recipe.working // tiles)
        return True

    def after_part(self, recipe: Operation, node: Any) -> None:
        self.kinds.add(ATTENTION if recipe.is_batched else TOKEN_WISE)
        self.choices.tiled.append(self._products)
        self.choices.inside.update(self._products_in(recipe))
        self.last = Tiled(recipe.inputs(), node, len(running_residuals()))
        self.is_coasting = len(self.choices.tiled) == self._stop

    def set_aside(self, results: Sequence[Tensor]) -> set[int]:
        """Many layers return the weights of their attention, and few models read them."""
        for i, x in enumerate(results if self._before is None else ()):
            recipe = x.contents.recipe if isinstance(x, Hollow) else None
            if not (isinstance(recipe, Operation) and recipe.is_batched):
                continue
            if self._products_in(recipe) & self.choices.inside:
                self.choices.aside.add(i)
        return self.choices.aside

    def close(self) -> None:
        """What has left the layer by a side door, such as a hook, is evaluated if read."""
        self.is_open = False
        self.last = self.hooks = self._results = None
        self.attended = []


def _takes_a_wide_tensor(recipe: Operation) -> bool:
    return any(
        tiling.widens(recipe.given, x.recipe.value.shape[-1])
        for one in recipe.operations
        for x in one.arguments
        if isinstance(x, Rows) and isinstance(x.recipe, Operand)
    )

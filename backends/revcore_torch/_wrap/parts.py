"""The token-wise parts of one call of a layer, such as its MLP.

A product that widens the layer's stream is lazy. If the layer's own code narrows it again
by operations along rows alone, that proves the part token-wise, and it runs in tiles.
"""

from typing import NamedTuple, final

from torch import Tensor

from revcore._strategies import online

from .._lazy.recipe import Formula, Recipe, example_of, is_wide, tensors_of
from .._lazy.source import Source
from .._lazy.tiles import Job, over_tiles
from .._replay.frame import count_residuals


class Finished(Exception):
    """Ends a replay that has saved all that its forward did."""


class Tiled(NamedTuple):
    """A part that ran in tiles.

    Attributes:
        inputs: Its operands that have rows, and `result` what it gave.
        residuals: How many tensors the layer had saved by its end.
    """

    inputs: list[Tensor]
    result: Tensor
    residuals: int


@final
class Parts(Source):
    """Tiles them.

    Args:
        width: Of the layer's stream.
        stop: Raise `Finished` at this part, counted from one, without evaluating it.

    Attributes:
        tiled: So many were, and `last` is the latest.
        spared: The bytes that the layer does not save, thanks to tiles.
        work: The most bytes that a tile's backward takes.
        obstacle: The operation that needed a wide tensor whole, if one did.
    """

    def __init__(self, width: int, stop: int | None = None) -> None:
        super().__init__()
        self._width, self._stop = width, stop
        self.tiled = self.spared = self.work = 0
        self.last: Tiled | None = None
        self.obstacle: str | None = None

    def weight_for(self, x: Tensor, weight: Tensor) -> Tensor | None:
        wide = online.widens(max(x.shape[-1], self._width), len(weight))
        return weight if wide else None

    def whole(self, recipe: Recipe, cause: str) -> Tensor:
        formula, tensors, example = (
            Formula(recipe),
            tensors_of(recipe),
            example_of(recipe),
        )
        if is_wide(recipe):
            self.obstacle = cause
            return formula(tensors)  # type: ignore[no-any-return]
        pairs = list(zip(tensors, formula.by_row, strict=True))
        inputs = [x for x, by_row in pairs if by_row]
        rows, outer = len(inputs[0]), example.shape[-1] * example.element_size()
        gradients = sum(
            4 * x.numel() for x, by_row in pairs if x.requires_grad > by_row
        )
        tiles = online.part_tiles(rows, formula.inner, outer or 1, gradients)
        if tiles == 1 or not self.is_open:
            return formula(tensors)  # type: ignore[no-any-return]
        self.tiled += 1
        self.spared += rows * formula.inner
        self.work = max(self.work, gradients + 2 * rows * formula.inner // tiles)
        stops = self.tiled == self._stop
        job = Job(formula, -(-rows // tiles), "nothing" if stops else "rows")
        (result,) = over_tiles(job, tensors)
        self.last = Tiled(inputs, result, count_residuals())
        if stops:
            raise Finished
        return result

    def close(self) -> None:
        """Evaluate what has left the layer by a side door, such as a hook."""
        self.is_open, self.last = False, None
        for x in list(self.tensors.values()):
            x.made("a hook")

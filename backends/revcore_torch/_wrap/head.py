"""A model's head: the product that gives a score for each word."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import final

import torch
from torch import Tensor, nn

from revcore._base.errors import warn
from revcore._base.sizes import format_size
from revcore._strategies import online

from .. import _private
from .._lazy.recipe import Formula, Recipe, example_of, operands_of, tensors_of
from .._lazy.source import Source
from .._lazy.tiles import Job, over_tiles
from .keeping import Ledger
from .setup import Notes


def is_head(words: int, hidden: int, tables: Sequence[nn.Embedding]) -> bool:
    return online.is_head(words, hidden, [table.num_embeddings for table in tables])


@final
class Head(Source):
    """Makes the logits of one forward lazy.

    Args:
        tables: The model's embeddings.
        is_sharded: Whether FSDP may free a weight before the loss is taken.
    """

    lasting = True

    def __init__(
        self,
        tables: Sequence[nn.Embedding],
        is_sharded: bool,
        notes: Notes,
        ledger: Ledger | None,
    ) -> None:
        super().__init__()
        self._tables, self._is_sharded = tables, is_sharded
        self._notes, self._ledger = notes, ledger
        self._words: set[int] = set()
        self._rows = 0
        self.counter: object = None

    def weight_for(self, x: Tensor, weight: Tensor) -> Tensor | None:
        (words, hidden), rows = weight.shape, x.numel() // x.shape[-1]
        if not (words in self._words or is_head(words, hidden, self._tables)):
            return None
        is_narrow = weight.element_size() < 4 or torch.is_autocast_enabled(
            x.device.type
        )
        copies = self._is_sharded + (weight.requires_grad and is_narrow)
        if not online.head_pays(rows, hidden, copies):
            self._notes["head"] = f"whole: {rows} rows are too few to gain from tiles"
            return None
        self._words.add(words)
        self._rows = max(self._rows, rows)
        self._notes["head"] = f"{words:,} scores for each token, never made whole"
        is_tied = any(_private.share_storage(weight, t.weight) for t in self._tables)
        if self._ledger is not None and weight.requires_grad and is_tied:
            self._ledger.reserved = weight.nbytes  # It waits for the embedding's.
            self._ledger.require_alone(
                weight.nbytes, "a tied embedding's two gradients"
            )
        return weight.clone() if self._is_sharded else weight

    def whole(self, recipe: Recipe, cause: str) -> Tensor:
        formula, tensors, example = (
            Formula(recipe),
            tensors_of(recipe),
            example_of(recipe),
        )
        rows = len(tensors[formula.by_row.index(True)])
        size = rows * example.shape[-1] * example.element_size()
        if 2 * example.shape[-1] <= formula.widest:  # A few words' scores.
            with self.tile_size(recipe, 0) as tile:
                return over_tiles(Job(formula, tile), tensors)[0]
        if 2 * rows > self._rows:
            self._notes["head"] = f"made whole for `{cause}`"
            if size >= 2**20:
                warn(
                    f"`{cause}` needs a wrapped model's logits whole, so they are made: "
                    f"{format_size(size)}. The results are right. To save that memory, "
                    "reduce or slice them first."
                )
        if self._ledger is not None:
            self._ledger.require(
                lambda: 3 * size, f"the whole logits that `{cause}` needs"
            )
        return formula(tensors)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def tile_size(self, recipe: Recipe, copies: int) -> Iterator[int]:
        formula, operands = Formula(recipe), operands_of(recipe)
        inputs = [x.tensor for x in operands if x.by_row]
        rows = inputs[0].numel() // max(inputs[0].shape[-1], 1)
        size = max(online.head_rows(rows, inputs[0].shape[-1], formula.widest), 1)
        if (ledger := self._ledger) is not None:
            each = formula.inner + copies * 4 * formula.widest
            each += formula.inner if len(formula.lines) > 2 else 0
            fixed = sum(
                4 * x.tensor.numel() for x in operands if x.tensor.requires_grad
            )
            fixed -= min(fixed, ledger.reserved)
            ledger.make_room(lambda: fixed + size * each)
            ledger.require(lambda: fixed + each, "the head")
            size = min(size, max((ledger.room - fixed) // each, 1))
            for run in ledger.runs()[-1:]:
                ledger.thin(run)
        with _private.lifted(self.counter):
            yield size

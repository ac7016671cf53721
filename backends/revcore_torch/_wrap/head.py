"""A model's head: the product that gives a score for each word."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import final

import torch
from torch import Tensor, nn

from revcore._base.errors import warn
from revcore._base.sizes import format_size
from revcore._strategies import tiling

from .. import _private
from .._arrays import is_captured
from .._budget.storages import StorageBudget
from .._lazy.recipe import Operation
from .._lazy.source import Source
from .._lazy.tiles import cut, least_rows
from .._replay.snapshot import is_costly
from .lookups import Lookup
from .setup import Setup


def is_head(
    words: int, hidden: int, tables: Sequence[nn.Embedding], nbytes: float = math.inf
) -> bool:
    return tiling.is_head(words, hidden, [t.num_embeddings for t in tables], nbytes)


@final
class Head(Source):
    """Makes the logits of one forward lazy.

    Args:
        tables: The model's embeddings.

    Attributes:
        lookups: Those that its embeddings have made since the latest layer.
    """

    lasting = True

    def __init__(
        self,
        tables: Sequence[nn.Embedding],
        setup: Setup,
        budget: StorageBudget | None,
    ) -> None:
        super().__init__()
        self._tables = tables
        self._notes = setup.notes
        self.pending = setup.pending
        self._budget = budget
        self._words: set[int] = set()
        self._has_lost = False
        self.counter: object = None
        self.lookups: list[Lookup] = []

    def looked_up(self, rows: Tensor) -> None:
        if type(rows) is Tensor and rows.grad_fn is not None:
            self.lookups.append(Lookup(rows.grad_fn))

    def picks(self, x: Tensor, weight: Tensor, shape: tuple[int, int]) -> bool:
        words, hidden = shape
        rows = x.numel() // x.shape[-1]
        if not (words in self._words or is_head(words, hidden, self._tables)):
            return False
        nbytes = rows * words * x.element_size()
        # A replay of a CUDA graph would not fill them.
        if not self.has_graph and (
            is_captured(x) or not tiling.teacher_pays(x.shape[-2], nbytes)
        ):
            return False
        if not (words in self._words or is_head(words, hidden, self._tables, nbytes)):
            self._note("whole: too small to gain from tiles")
            return False
        is_narrow = weight.element_size() < 4 or torch.is_autocast_enabled(
            x.device.type
        )
        is_copied = is_costly(weight, self.sharing)
        # A second loss has a gradient of its own, and an update leaves the old weight.
        is_large = weight.requires_grad and weight.nbytes >= 2**18
        is_summed = weight.requires_grad and is_narrow and self.has_graph
        copies = max(is_copied + is_summed, is_large)
        if not tiling.head_pays(rows, hidden, copies):
            self._note(f"whole: {rows} rows are too few to gain from tiles")
            return False
        note = f"{words:,} scores for each token, never made whole"
        if is_copied:
            note += "; the weight is copied, as something else holds its memory"
        self._words.add(words)
        if not self._has_lost:
            self._notes["head"] = note
        if (budget := self._budget) is not None:
            is_tied = any(
                _private.share_storage(weight, t.weight) for t in self._tables
            )
            if weight.requires_grad and is_tied:
                budget.reserved = weight.nbytes  # It waits for the embedding's.
                budget.require_alone(weight.nbytes, "a tied embedding's two gradients")
            budget.make_room(lambda: is_copied * weight.nbytes)
        return True

    def _note(self, note: str) -> None:
        """Say why a product is not lazy, unless another one is."""
        if self.has_graph and not self._words:
            self._notes["head"] = note

    def before_whole(self, recipe: Operation, cause: str) -> int:
        size = _nbytes(recipe)
        self._lose(
            f"made whole for `{cause}`", size, f"`{cause}` needs", "they are made"
        )
        if self._budget is not None:
            self._budget.require(
                lambda: 3 * size, f"the whole logits that `{cause}` needs", 2 * size
            )
        return _tile_rows(recipe) if self.has_graph else recipe.tiling.grid.height

    def before_observed(self, recipe: Operation, cause: str) -> None:
        self._lose(
            f"its gradient is made whole for `{cause}`",
            _nbytes(recipe),
            f"`{cause}` needs the gradient of",
            "it is made",
        )

    def _lose(self, note: str, size: int, needs: str, outcome: str) -> None:
        """Say that the saving is lost, and give the first cause."""
        if self._has_lost:
            return
        self._has_lost = True
        self._notes["head"] = note
        if size >= 2**20 and self.has_graph:
            warn(
                f"{needs} a wrapped model's logits whole, so {outcome}: "
                f"{format_size(size)}. The results are right. To save that memory, "
                "reduce or slice the logits first."
            )

    def ends_in_tiles(self, recipe: Operation) -> bool:
        with self.reading(recipe, 0) as size:
            cut(recipe, size)
        return True

    @contextlib.contextmanager
    def reading(self, read: Operation, copies: int) -> Iterator[int]:
        size = read.tiling.grid.size or _tile_rows(read)
        if (budget := self._budget) is not None:
            each = read.inner + copies * 4 * read.widest
            each += read.inner if len(read.earlier) > 1 else 0
            fixed = sum(4 * x.value.numel() for x in read.operands() if x.requires_grad)
            fixed -= min(fixed, budget.reserved)
            if not budget.make_room(lambda: fixed + size * each):
                # Later reads must use the same tiles, and may take more for each row.
                most = max(each, 5 * 4 * read.widest)
                size = read.tiling.grid.size or max((budget.room - fixed) // most, 1)
                need = fixed + size * each
                budget.require(lambda: need, "the head", doubt=need // 2)
            for run in budget.runs()[-1:]:
                budget.thin(run)
        with _private.lifted(self.counter):
            yield size


def _nbytes(recipe: Operation) -> int:
    example: Tensor = recipe.example
    return recipe.height * example.shape[-1] * example.element_size()


def _tile_rows(recipe: Operation) -> int:
    rows = recipe.tiling.grid.height
    return tiling.head_rows(rows, recipe.given, recipe.widest, least_rows(recipe))


def tile_bytes(head: nn.Linear, x: Tensor) -> int:
    """About what a tile of a loss will take, if `head` is given a tensor like `x`."""
    words, hidden = head.out_features, head.in_features
    size = x.element_size()
    moved = words * hidden * (8 if head.weight.requires_grad else size)
    least = (
        0 if x.is_cpu else tiling.device_rows(2, words * size, words * hidden, moved)
    )
    rows = tiling.head_rows(x.numel() // x.shape[-1], hidden, words, least)
    return rows * words * max(size + 4 * (size < 4), 4)


def tables_in(model: nn.Module) -> list[nn.Embedding]:
    return [m for m in model.modules() if isinstance(m, nn.Embedding)]


def heads_in(model: nn.Module, layers: Sequence[nn.Module]) -> dict[str, nn.Linear]:
    """The `Linear` modules outside `layers` that have a head's shape, by name."""
    tables = tables_in(model)
    inside = {m for layer in layers for m in layer.modules()}
    return {
        name: m
        for name, m in model.named_modules()
        if isinstance(m, nn.Linear)
        and m not in inside
        and is_head(m.out_features, m.in_features, tables)
    }

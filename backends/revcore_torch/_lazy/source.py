"""What the lazy tensors of one layer's call, or of one model's head, have in common."""

import contextlib
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from revcore._base.types import Function

from .. import _private
from .._replay.snapshot import Sharing, edge_to
from .recipe import Operand, Operation, Recipe


class Source:
    """Decides which products are lazy, and how large their tiles are.

    Attributes:
        lasting: Whether its tensors are meant to outlive the call that makes them.
        is_open: Whether that call is still running.
        is_coasting: Whether that call is a replay that has saved all that it must, and
            now runs on only for its side effects.
        has_graph: Whether that call records gradients.
        hooks: The saved-tensor hooks of that call.
        kind: The class of its lazy tensors.
        pending: The gradients that its model's losses have taken ahead of their backward.
    """

    lasting = is_coasting = False
    kind: Any
    pending: weakref.WeakSet[Any]

    def __init__(self) -> None:
        self.is_open = True
        self.has_graph = torch.is_grad_enabled()
        self.hooks = _private.saved_tensor_hooks()
        self._edges = weakref.WeakValueDictionary[Any, Tensor]()

    @property
    def sharing(self) -> Sharing:
        return "for good" if self.lasting else "for a call"

    def picks(self, x: Tensor, weight: Tensor, shape: tuple[int, int]) -> bool:
        """Whether their product is to be lazy. `shape` is the weight's, as for `linear`."""
        raise NotImplementedError

    def picks_scores(self, queries: Tensor, keys: Tensor) -> bool:
        """Whether the product of these two batches of matrices is to be lazy."""
        return False

    def picks_rows(self, x: Tensor, shape: tuple[int, int]) -> bool:
        """`picks`, for a product that we can call but not look into."""
        return False

    def looked_up(self, rows: Tensor) -> None:
        """An embedding has given these rows of its table."""

    def settled(self, choose: Function) -> Any:
        """`choose()`; or in a replay, what it gave at this point of the forward."""
        return choose()

    def after_mask(self, nbytes: int) -> None:
        """Attention will run in slices, which spares a copy of its mask of this size."""

    def attend(self, call: Function, inputs: Sequence[Tensor]) -> Tensor:
        """Make a `call` of fused attention, on these queries, keys and values."""
        raise NotImplementedError

    def reading(self, read: Operation, copies: int) -> AbstractContextManager[int]:
        """A block in which to evaluate `read`, and how many rows to take at once.

        Args:
            copies: How many arrays of a tile's size the last operation takes.
        """
        raise NotImplementedError

    def before_whole(self, recipe: Operation, cause: str) -> int:
        """`cause` needs all of a wide tensor. Gives how many rows to take at once."""
        raise NotImplementedError

    def before_observed(self, recipe: Operation, cause: str) -> None:
        """`cause` needs all of a tensor's gradient."""

    def ends_in_tiles(self, recipe: Operation) -> bool:
        """Whether to tile a part that has become narrow again. If so, `cut` its grids."""
        raise NotImplementedError

    def started(self, operand: Operand) -> None:
        """The product that it has just picked takes its rows from `operand`."""

    def must_stay_lazy(self, recipe: Recipe) -> bool:
        """Whether this is a replay, whose forward went on to tile `recipe`."""
        return False

    def after_part(self, recipe: Operation, node: Any) -> None:
        """A tiled part has been given its `node` in the graph, and has no data yet."""

    def edge_to(self, x: Tensor) -> Tensor | None:
        """One edge for all products of `x`, so that tiles add up one gradient for it."""
        if not x.requires_grad:
            return None
        key = tuple(get_gradient_edge(x)[:2])
        if (edge := self._edges.get(key)) is None:
            edge = self._edges[key] = edge_to(x)
        return edge

    def under_own_hooks(self) -> bool:
        """Whether our hooks would get what autograd saves now.

        They would not inside a checkpoint of the user's, whose replay is not lazy. A call
        with no graph has none, which matters where its code turns gradients on.
        """
        hooks = _private.saved_tensor_hooks()
        if self.lasting:
            return hooks in (None, self.hooks)
        may_save = torch.is_grad_enabled() and not self.has_graph
        return self.is_open and hooks == self.hooks and not may_save

    def saving(self) -> AbstractContextManager[None]:
        """A block in which autograd saves lazy tensors. Only a layer's hooks know those."""
        if self.lasting:
            return _private.no_saved_tensor_hooks()
        return contextlib.nullcontext()

"""How to compute any rows of a matrix from rows of others.

Every function in a recipe takes and gives matrices, treats their rows independently, and
draws no random number: a dropout's mask is an operand. So tiles are right by construction.
A recipe never changes.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from revcore._base.types import Function

from .. import _private
from .._context.settings import Switches
from .._replay.snapshot import Sharing, edge_to, snapshot
from .grid import Grid, Tiling
from .layout import Indices, as_matrix


@final
class Observers:
    """Whether anything can see the gradient of the tensors that share some contents.

    Attributes:
        tensors: The tensors that are still lazy, weakly.
    """

    def __init__(self) -> None:
        self.tensors = weakref.WeakValueDictionary[int, Any]()
        self.are_known = False

    def exist(self) -> bool:
        # Before Torch 2.12, `backward(inputs=)` leaves no other sign.
        with _private.without_overrides():
            return self.are_known or any(x.retains_grad for x in self.tensors.values())


@final
class Operand:
    """A real tensor in a recipe, as a matrix whose rows lie along its `axis`.

    Attributes:
        value: A snapshot, which may have been moved to the host since.
        saved: For the weight of a product, what the backward multiplies by, if not `value`.
        is_borrowed: Whether it is of a mask or a bias, which many rows share.
    """

    is_borrowed = False
    saved: Tensor | None = None

    def __init__(
        self, x: Tensor, axis: int, sharing: Sharing, edge: Tensor | None = None
    ) -> None:
        self.axis = axis
        self.device = x.device
        self.requires_grad = x.requires_grad and torch.is_grad_enabled()
        self.edge = edge_to(x) if self.requires_grad and edge is None else edge
        with torch.no_grad():
            self.value = as_matrix(snapshot(x, sharing), axis).detach()
        self._is_copy = _private.address(self.value) != _private.address(x)

    @property
    def lives_anyway(self) -> bool:
        """A permuted bias is copied, and a trained one may be the layer's own making."""
        return self.is_borrowed and not (self._is_copy or self.requires_grad)

    @property
    def edge(self) -> Tensor | None:
        """Takes its gradient, if it needs one and any tensor could still ask for that."""
        edge = self._edge
        return edge() if isinstance(edge, weakref.ref) else edge

    @edge.setter
    def edge(self, edge: Tensor | None) -> None:
        self._edge: Tensor | weakref.ref[Tensor] | None = edge

    def hand_edge_to(self, node: Any) -> None:
        """Let the graph hold it, so that a detached lazy tensor holds no graph."""
        if isinstance(edge := self._edge, Tensor):
            node.metadata.setdefault("revcore", []).append(edge)
            self._edge = weakref.ref(edge)


class Rows(NamedTuple):
    """An argument that has a row for each of the result's.

    Attributes:
        rows: Which of the recipe's those are, unless they are all, in order.
    """

    recipe: "Recipe"
    rows: Indices | None = None
    columns: slice = slice(None)
    is_detached: bool = False


class Batch(NamedTuple):
    """An argument that has a matrix of `length` rows for each `period` of the result's."""

    recipe: Operand
    period: int
    length: int


Argument: TypeAlias = Rows | Batch | Operand
"""An `Operand` on its own serves all rows."""


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, weight, bias if bias is None else bias[0])


@final
class Operation:
    """`fn` of the same rows of each argument.

    Attributes:
        example: A result with no rows. An operation that only a read evaluates has none.
        earlier: The operations that it depends on, each after those that it takes.
        requires_grad: Whether a gradient passes through it.
        is_product: Whether it multiplies by a matrix, which may change the rows' width.
        is_linear: Whether its backward reads none of its arguments' values.
        is_disposable: Whether no backward reads its result, which may then be written.
        is_used: Whether another operation passes a gradient through it.
        contents: What it is the recipe of, weakly, and `observers` those of that.
    """

    is_linear = is_disposable = is_used = False
    contents: Any = None
    observers: Observers | None = None

    def __init__(
        self,
        fn: Function,
        arguments: Sequence[Argument],
        height: int,
        example: Any = None,
        *,
        is_product: bool = False,
        tiling: Tiling | None = None,
    ) -> None:
        self.fn = fn
        self.arguments = tuple(arguments)
        self.height = height
        self.example = example
        self.is_product = is_product
        self.switches = Switches.now() if is_product else None
        taken = [
            (x.recipe, x.rows)
            for x in arguments
            if isinstance(x, Rows) and isinstance(x.recipe, Operation)
        ]
        self.earlier: tuple[Operation, ...] = tuple(
            dict.fromkeys(one for x, _ in taken for one in (*x.earlier, x))
        )
        self.is_root = not taken
        if tiling is not None:
            self.tiling = tiling
        elif taken:
            leader, rows = taken[0]
            self.tiling = leader.tiling.of(rows)
        else:
            periods = [x.period for x in arguments if isinstance(x, Batch)]
            self.tiling = Tiling(Grid(height, *periods), np.arange(height))
        self.requires_grad: bool = any(map(passes_gradient, arguments)) and (
            example is None or example.is_floating_point() or example.is_complex()
        )

    @property
    def operations(self) -> list["Operation"]:
        return [*self.earlier, self]

    def operands(self) -> list[Operand]:
        found = (recipe_of(x) for one in self.operations for x in one.arguments)
        return list(dict.fromkeys(x for x in found if isinstance(x, Operand)))

    def differentiated(self) -> list["Recipe"]:
        """The operations and operands that its gradient reaches, itself among them."""
        found: dict[Recipe, None] = {self: None} if self.requires_grad else {}
        for one in reversed(self.operations):
            if one in found:
                reached = map(recipe_of, filter(passes_gradient, one.arguments))
                found.update(dict.fromkeys(reached))
        return list(found)

    def inputs(self) -> list[Tensor]:
        """The values of the operands from which its first operations take their rows."""
        found = {
            id(x.recipe if x.recipe.edge is None else x.recipe.edge): x.recipe.value
            for one in self.operations
            for x in one.arguments
            if one.is_root and isinstance(x, Rows) and isinstance(x.recipe, Operand)
        }
        return list(found.values())

    def held(self) -> list[Tensor]:
        """The values of all its operands that grow with the batch."""
        found = (x for one in self.operations for x in one.arguments)
        own = (x.recipe for x in found if not isinstance(x, Operand))
        operands = (x for x in own if isinstance(x, Operand))
        return [x.value for x in operands if not x.lives_anyway]

    @property
    def is_batched(self) -> bool:
        """Whether it has a product of two batches of matrices, as attention has."""
        return any(
            isinstance(x, Batch) for one in self.operations for x in one.arguments
        )

    def weights(self) -> list[Operand]:
        """The operands that serve all rows."""
        found = (x for one in self.operations for x in one.arguments)
        return [x for x in found if isinstance(x, Operand)]

    def examples(self) -> list[Tensor]:
        return [one.example for one in self.operations if one.example is not None]

    @property
    def given(self) -> int:
        """The most elements in a row of its `inputs`."""
        return max(x.shape[-1] for x in self.inputs())

    @property
    def widest(self) -> int:
        """The most elements in a row of any of its operations' results."""
        return max(x.shape[-1] for x in self.examples())

    @property
    def inner(self) -> int:
        """The bytes of one row of all of those."""
        return sum(x.shape[-1] * x.element_size() for x in self.examples())

    @property
    def working(self) -> int:
        """The bytes of one row in a backward: what is read again, and three more arrays."""
        own: dict[Any, int] = {
            x: x.example.shape[-1] * x.example.element_size() for x in self.operations
        }
        read = {recipe_of(x) for one in own if not one.is_linear for x in one.arguments}
        return sum(own[x] for x in own if x in read) + 3 * max(own.values())

    @property
    def largest(self) -> int:
        """The most elements in any of those."""
        known = [one for one in self.operations if one.example is not None]
        return max(math.prod((one.height, one.example.shape[-1])) for one in known)

    @property
    def gradient_bytes(self) -> int:
        """What the gradients of its weights take while tiles add them up."""
        return sum(4 * x.value.numel() for x in self.weights() if x.requires_grad)

    def use_arguments(self) -> None:
        for x in filter(passes_gradient, self.arguments) if self.requires_grad else ():
            if isinstance(recipe := recipe_of(x), Operation):
                recipe.is_used = True


Recipe: TypeAlias = Operand | Operation


def recipe_of(x: Argument) -> Recipe:
    return x if isinstance(x, Operand) else x.recipe


def passes_gradient(x: Argument) -> bool:
    return recipe_of(x).requires_grad and not (isinstance(x, Rows) and x.is_detached)


def example_of(x: Argument) -> Tensor:
    """What `x` gives its operation for no rows."""
    if isinstance(x, Operand):
        return x.value
    if isinstance(x, Batch):
        return x.recipe.value[: x.length]
    if isinstance(x.recipe, Operand):
        return x.recipe.value[:0, x.columns]
    example: Tensor = x.recipe.example
    return example[:, x.columns]

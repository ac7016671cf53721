"""How to compute any rows of a tensor from the same rows of others.

Every function in a recipe takes and gives matrices, treats their rows independently, and
draws no random number. So tiles are right by construction.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, final

import torch
from torch import Tensor
from torch.nn.functional import linear

from revcore._base.types import Function
from revcore._strategies.online import widens

from .. import _private
from .._context.settings import Autocast

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@final
class Operand:
    """A real tensor in a recipe.

    Args:
        by_row: Whether it has a row for each of the result's, or serves them all.
        lasting: Whether it may be read after an optimiser's step. A fused one counts no
            version, so the elements are summed too.
    """

    def __init__(self, tensor: Tensor, *, by_row: bool, lasting: bool = False) -> None:
        self.tensor, self.by_row = tensor, by_row
        self._version, self._shape = _private.version(tensor), tensor.shape
        self._sums = _sums(tensor) if lasting and not by_row else None

    def with_tensor(self, tensor: Tensor) -> "Operand":
        """This operand, detached or with other rows."""
        new = Operand(tensor, by_row=self.by_row)
        new._sums = self._sums
        return new

    def has_changed(self, *, thorough: bool) -> bool:
        x = self.tensor
        if (_private.version(x), x.shape) != (self._version, self._shape):
            return True
        if x.numel() and not x.untyped_storage().nbytes():
            return True
        return thorough and self._sums is not None and not self._sums.equal(_sums(x))


def _sums(x: Tensor) -> Tensor:
    integers = _INTEGERS[min(x.element_size(), 8)]
    return x.detach().view(integers).sum(-1, dtype=integers)


@final
class Operation:
    """`fn` of the same rows of each argument.

    Attributes:
        example: A result with no rows.
        disposable: Whether its result is new and no backward reads it, so may be written.
    """

    def __init__(
        self, fn: Function, args: Sequence["Recipe"], example: Tensor, disposable: bool
    ) -> None:
        self.fn, self.args = fn, tuple(args)
        self.example, self.disposable = example, disposable


Recipe: TypeAlias = Operand | Operation


def applied(
    fn: Function, args: Sequence[Recipe], disposable: bool = False
) -> Operation:
    """`fn`, as it would run now. Running it on no rows finds its dtype and its errors."""
    examples = list(map(example_of, args))
    if (autocast := Autocast(examples)).dtypes and fn is not linear:
        fn = _under(autocast, fn)
    with torch.no_grad():
        return Operation(fn, args, fn(*examples), disposable)


def _under(autocast: Autocast, fn: Function) -> Function:
    def run(*args: Tensor) -> Any:
        with contextlib.ExitStack() as stack:
            autocast.restore(stack, cache=False)
            return fn(*args)

    return run


def example_of(recipe: Recipe) -> Tensor:
    if isinstance(recipe, Operation):
        return recipe.example
    x = recipe.tensor
    return x.new_empty((0, x.shape[-1])) if recipe.by_row else x


def parts_of(recipe: Recipe) -> list[Recipe]:
    """Each once, and after those that it takes."""
    found: dict[Recipe, None] = {}
    pending = [recipe]
    while pending:
        new = [x for x in getattr(pending[-1], "args", ()) if x not in found]
        pending += new[:1]
        if not new:
            found[pending.pop()] = None
    return list(found)


def operands_of(recipe: Recipe) -> list[Operand]:
    return [x for x in parts_of(recipe) if isinstance(x, Operand)]


def is_wide(recipe: Recipe) -> bool:
    """Whether its rows are much longer than those that it is made from."""
    given = max(x.tensor.shape[-1] for x in operands_of(recipe) if x.by_row)
    return widens(given, example_of(recipe).shape[-1])


def with_operands(recipe: Recipe, change: Callable[[Operand], Operand]) -> Recipe:
    new: dict[Recipe, Recipe] = {}
    for x in parts_of(recipe):
        if isinstance(x, Operand):
            new[x] = change(x)
        else:
            new[x] = Operation(x.fn, [new[a] for a in x.args], x.example, x.disposable)
    return new[recipe]


class Line(NamedTuple):
    """One operation of a formula, the places of its arguments, and those it reads last."""

    fn: Function
    args: list[int]
    frees: list[int]


@final
class Formula:
    """A recipe without its tensors, so that a graph may hold it.

    Attributes:
        by_row: For each of the tensors that it takes.
        inner: The bytes of one row of all its operations' results.
        widest: The most elements in a row of any of them.
    """

    def __init__(self, recipe: Recipe) -> None:
        parts = parts_of(recipe)
        operands = [x for x in parts if isinstance(x, Operand)]
        operations = [x for x in parts if isinstance(x, Operation)]
        places = {x: i for i, x in enumerate([*operands, *operations])}
        last = {arg: x for x in operations for arg in x.args}
        self.by_row = [x.by_row for x in operands]
        self.lines = [
            Line(
                x.fn,
                [places[arg] for arg in x.args],
                [places[arg] for arg in x.args if last[arg] is x],
            )
            for x in operations
        ]
        rows = [x.example for x in operations if isinstance(x.example, Tensor)]
        self.inner = sum(x.shape[-1] * x.element_size() for x in rows if x.ndim)
        self.widest = max((x.shape[-1] for x in rows if x.ndim), default=0)

    def __call__(
        self, tensors: Sequence[Tensor], instead: Mapping[int, Function] | None = None
    ) -> Any:
        """The result for these rows, with some lines' functions replaced."""
        values: list[Any] = list(tensors)
        for i, (fn, args, frees) in enumerate(self.lines):
            values.append((instead or {}).get(i, fn)(*[values[a] for a in args]))
            for place in frees:
                values[place] = None
        return values[-1]


def tensors_of(recipe: Recipe) -> list[Tensor]:
    """What its `Formula` takes, for all rows."""
    return [
        x.tensor.reshape(-1, x.tensor.shape[-1]) if x.by_row else x.tensor
        for x in operands_of(recipe)
    ]

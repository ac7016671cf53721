"""What the lazy tensors of one layer's call, or of one model's head, have in common."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .. import _private
from .recipe import Operand, Recipe, operands_of


class Source:
    """Decides which products are lazy, and how their recipes are evaluated.

    Attributes:
        lasting: Whether its tensors outlive the call that makes them.
        is_open: Whether that call is still running.
        hooks: The saved-tensor hooks of that call.
        before_backward: FSDP's hooks, which each real result must carry.
    """

    lasting = False

    def __init__(self) -> None:
        self.is_open, self.hooks = True, _private.saved_tensor_hooks()
        self.tensors = weakref.WeakValueDictionary[int, Any]()
        self.before_backward: list[Callable[..., Any]] = []
        self._inputs = weakref.WeakValueDictionary[int, Operand]()

    def weight_for(self, x: Tensor, weight: Tensor) -> Tensor | None:
        """The weight to hold if `linear(x, weight)` is to be lazy."""
        raise NotImplementedError

    def whole(self, recipe: Recipe, cause: str) -> Tensor:
        """All rows of `recipe`, differentiable, because `cause` needs them."""
        raise NotImplementedError

    def tile_size(self, recipe: Recipe, copies: int) -> AbstractContextManager[int]:
        """A block in which to reduce `recipe`, and how many rows to take at once.

        Args:
            copies: How many arrays of a tile's size the reduction itself takes.
        """
        raise NotImplementedError

    def input(self, x: Tensor) -> Operand:
        """One operand for all products of `x`, so that it has one gradient."""
        known = self._inputs.get(id(x))
        if known is None or known.has_changed(thorough=False):
            known = self._inputs[id(x)] = Operand(x, by_row=True)
        return known

    def join(self, other: "Source") -> None:
        """Take on the duties of one whose tensor has entered a recipe of ours."""
        self.is_open &= other.is_open
        self.before_backward += set(other.before_backward) - set(self.before_backward)

    def is_at_home(self) -> bool:
        """False inside a checkpoint of the user's, whose replay would not be lazy."""
        return _private.saved_tensor_hooks() in (None, self.hooks)

    @contextlib.contextmanager
    def at_home(self) -> Iterator[None]:
        """Build a graph as the call that made the tensor would have."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if not self.is_at_home():
                stack.enter_context(_private.no_saved_tensor_hooks())
                if self.is_open and self.hooks:
                    hooks = torch.autograd.graph.saved_tensors_hooks(*self.hooks)
                    stack.enter_context(hooks)
            yield

    def check(self, recipe: Recipe, *, thorough: bool = True) -> None:
        """Refuse to evaluate `recipe` from other values than the forward's."""
        thorough = thorough and not self.is_open
        for operand in operands_of(recipe):
            if operand.has_changed(thorough=thorough):
                raise RuntimeError(
                    "This output of a wrapped model is computed when it is read, but a "
                    f"tensor of shape {tuple(operand.tensor.shape)} that it comes from has "
                    "been modified or freed since the forward. Read what you need of "
                    "it before the optimiser's step, as in `logits.argmax(-1)` or "
                    "`logits.detach().clone()`."
                )

    def finished(self, result: Tensor) -> Tensor:
        """`result`, which has just been computed from a recipe."""
        for hook in self.before_backward if result.requires_grad else ():
            result.register_hook(hook)
        return result

"""A tensor with no data, and how it comes by some.

C++ goes round `__torch_function__`. But it asks where a tensor lives before it touches the
data, and here that question reaches Python, which fills the tensor before it answers.
"""

import copy
import weakref
from functools import partial, partialmethod
from typing import Any, final

import torch
from torch import Tensor

from revcore._base.callables import substitute
from revcore._strategies import tiling

from .. import _private
from .layout import Layout, Window
from .recipe import Observers, Operand, Operation, Recipe, Rows, example_of
from .source import Source
from .tiles import cut, evaluate

UNFILLED = weakref.WeakSet["Contents"]()


@final
class Contents:
    """What a lazy tensor shares with its views, in place of a storage.

    Attributes:
        recipe: How to make its matrix, until the contents are filled into `storage`.
        is_narrow: Whether a product has narrowed its rows again, which ends a part.
    """

    recipe: Any
    storage: torch.UntypedStorage | None = None
    has_real_tensors = False

    def __init__(
        self, source: Source, recipe: Recipe, layout: Layout, is_narrow: bool = False
    ) -> None:
        example = example_of(Rows(recipe))
        self.dtype = example.dtype
        self.device = example.device
        self.source = source
        self.layout = layout
        self.is_narrow = is_narrow
        self.observers = Observers()
        self.follow(recipe)
        UNFILLED.add(self)

    def follow(self, recipe: Recipe) -> None:
        """Stand for `recipe`, from the start or after a write."""
        self.recipe = recipe
        if isinstance(recipe, Operation):
            recipe.contents = weakref.ref(self)
            recipe.observers = self.observers
            recipe.use_arguments()

    def observe_anew(self) -> None:
        """Its tensors have a new node. What observes that does not see the old one."""
        old, self.observers = self.observers, Observers()
        old.tensors, self.observers.tensors = self.observers.tensors, old.tensors

    @property
    def nbytes(self) -> int:
        return self.layout.height * self.layout.width * self.dtype.itemsize

    def held(self, x: Tensor) -> list[Tensor]:
        """The activations that `x`, which has these contents, keeps alive."""
        if isinstance(self.recipe, Operand):
            return [self.recipe.value]
        return [x.detach()] if self.recipe is None else self.recipe.held()

    def is_small(self, elements: int | None = None) -> bool:
        """Whether all of it, or so many elements, are a small part of a head's scores."""
        if not (self.source.lasting and isinstance(self.recipe, Operation)):
            return False
        own = self.layout.height * self.layout.width
        return tiling.is_small(
            own if elements is None else elements, self.recipe.largest
        )

    def make_whole(self, cause: str) -> None:
        """Fill it, and with it the lazy tensors that the backward would have to fill."""
        recipe = self.recipe
        if not isinstance(recipe, Operation) or self.is_small():
            self.fill_alone()
            return
        cut(recipe, self.source.before_whole(recipe, cause))
        has_backward = recipe.requires_grad and not self.source.is_coasting
        others = map(_unfilled_contents, recipe.earlier if has_backward else ())
        _fill([*filter(None, others), self])

    def fill_alone(self) -> None:
        if isinstance(self.recipe, Operand):
            self._take(self.recipe.value)  # Only a backward has it, and only to read.
        elif self.recipe is not None:
            with self.source.reading(self.recipe, 0) as size:
                cut(self.recipe, size)
                _fill([self])

    def _take(self, matrix: Tensor) -> None:
        self.storage = self.layout.stored(matrix).untyped_storage()
        self.recipe = None
        UNFILLED.discard(self)


def _fill(every: list[Contents]) -> None:
    matrices = evaluate([contents.recipe for contents in every])
    while every:
        every.pop()._take(*matrices.pop())


def _unfilled_contents(recipe: Operation) -> Contents | None:
    contents: Contents | None = recipe.contents and recipe.contents()
    return contents if contents is not None and contents.recipe is recipe else None


class Hollow(Tensor):
    """A tensor whose `contents` may have no data. It becomes a `Real` when it must."""

    __torch_function__ = _private.no_torch_function  # type: ignore[assignment]

    contents: Contents

    @classmethod
    def of(cls, contents: Contents, like: Tensor) -> "Hollow":
        """A lazy tensor with the shape, strides and offset of `like`."""
        x: Hollow = _private.wrapper(cls, like, contents.dtype, contents.device)
        x.contents = contents
        contents.observers.tensors[id(x)] = x
        return x

    @property
    def is_lazy(self) -> bool:
        return self.contents.storage is None

    def window(self) -> Window | None:
        return self.contents.layout.window(self) if self.is_lazy else None

    @classmethod
    @_private.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default and args[0].is_lazy:
            with _private.without_overrides():  # Autograd is unpacking a saved tensor.
                return cls.of(args[0].contents, args[0])
        cause = (
            "native code" if func is _private.DEVICE else func.__name__.split(".")[0]
        )
        make_real(cause, args, kwargs or {})
        return Real.__torch_dispatch__(func, types, args, kwargs)


@final
class Real(Tensor):
    """A lazy tensor that has been given its data. What is computed from it is plain."""

    __torch_function__ = _private.no_torch_function  # type: ignore[assignment]

    @classmethod
    @_private.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _private.DEVICE:
            return _private.device_of_storage(args[0])
        kwargs = kwargs or {}
        make_real(func.__name__.split(".")[0], args, kwargs)
        if all(issubclass(kind, Real | Hollow) for kind in types):
            with _private.without_dispatch():
                return func(*args, **kwargs)
        # The call is left to another subclass, which would not know ours.
        args, kwargs = substitute((args, kwargs), Real, Tensor.detach)
        return func(*args, **kwargs)

    def plain(self) -> Tensor:
        """A view of all of it, which is an ordinary tensor."""
        with torch.set_grad_enabled(self.requires_grad):
            return self[...]

    def _twin(self) -> Tensor:
        """An ordinary tensor with its data, which is a leaf if this one is."""
        if not self.is_leaf:
            return self.plain()
        twin = self.detach().requires_grad_(self.requires_grad)
        twin.grad = self.grad
        return twin

    # Torch refuses these for a subclass, or would name the subclass.

    def numpy(self, *, force: bool = False) -> Any:
        return self._twin().numpy(force=force)

    def tolist(self) -> Any:
        return self._twin().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return printed(self.detach(), self)

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec) if spec or not self.ndim else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._twin().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._twin(), memo)

    def _reshaped(self, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        """Change the shape in place, by becoming a view of what it was.

        Autograd differentiates a subclass's views by repeating the calls that took them,
        and so would miss a change of shape.
        """
        if self.is_leaf or not torch.is_grad_enabled():
            return getattr(Tensor, f"{name}_")(self, *args, **kwargs)  # type: ignore[no-any-return]
        if self.retains_grad:
            raise RuntimeError(
                f"`{name}_` cannot reshape a wrapped model's tensor after `retain_grad`. "
                f"Call `{name}`, or call `retain_grad` afterwards."
            )
        _private.swap(self, getattr(self, name)(*args, **kwargs))
        return self

    squeeze_ = partialmethod(_reshaped, "squeeze")
    unsqueeze_ = partialmethod(_reshaped, "unsqueeze")
    t_ = partialmethod(_reshaped, "t")
    transpose_ = partialmethod(_reshaped, "transpose")
    swapaxes_ = swapdims_ = transpose_


def make_real(cause: str, *trees: Any) -> None:
    """Turn each `Hollow` in `trees` into a `Real`, because `cause` needs its data.

    From then on we do not see what is done with it, so it counts as observed.
    """
    with _private.without_overrides(), _private.outside_func_transforms():
        families: dict[Contents, list[Hollow]] = {}
        for x in hollow_among(*trees):
            families.setdefault(x.contents, []).append(x)
        for contents, given in families.items():
            contents.make_whole(cause)
            contents.observers.are_known |= any(x.requires_grad for x in given)
            family = contents.observers.tensors
            if not contents.has_real_tensors:
                contents.has_real_tensors = True
                given += [x for x in family.values() if not x.requires_grad]
            for key, x in {id(x): x for x in given}.items():
                del family[key], x.contents
                x.__class__ = Real  # type: ignore[assignment]
                _private.give_storage(x, contents.storage)


def printed(values: Tensor, x: Tensor) -> str:
    """What Torch would print for `x`, which has these `values`."""
    if x.grad_fn is None:
        return repr(values.requires_grad_(x.requires_grad))
    return f"{repr(values)[:-1]}, grad_fn=<{type(x.grad_fn).__name__}>)"


def hollow_among(*trees: Any) -> list[Hollow]:
    found: list[Hollow] = []
    for tree in trees:
        for x in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(x, Hollow):
                found.append(x)
            elif isinstance(x, list | tuple | dict):
                found += hollow_among(x)
    return found


def is_plain(x: Any) -> bool:
    """Whether `x` is an ordinary, dense tensor."""
    return (
        type(x) in (Tensor, torch.nn.Parameter, Real)
        and x.layout == torch.strided
        and not (x.is_nested or x.is_quantized)
    )


# `x.data = y` asks nothing of `y`, and would copy its null pointer.
_ASSIGNMENTS = _private.on_data_assignment(partial(make_real, "data"))

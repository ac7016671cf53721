"""Taking the arrays out of a pytree, and putting them back."""

from collections.abc import Callable, Sequence
from typing import Any, final

from .backend import Backend, framework_of
from .types import Array, Tree


@final
class Place:
    """Stands for the array of that index in `Skeleton.template`."""

    def __init__(self, index: int) -> None:
        self.index = index


@final
class Skeleton:
    """A pytree with its arrays taken out. The other leaves stay, as they are."""

    def __init__(
        self, leaves: list[Any], rebuild: Callable[[Sequence[Any]], Tree]
    ) -> None:
        self._leaves = leaves
        self._rebuild = rebuild

    def objects(self) -> list[Any]:
        """The leaves that are not arrays."""
        return [leaf for leaf in self._leaves if not isinstance(leaf, Place)]

    def template(self) -> Tree:
        """The tree, with a `Place` for each array."""
        return self._rebuild(self._leaves)

    def fill(self, arrays: Sequence[Any]) -> Tree:
        """The tree, holding `arrays`."""
        return self._rebuild(
            [arrays[x.index] if isinstance(x, Place) else x for x in self._leaves]
        )

    def mirror(self, values: Sequence[Any], other: object) -> Tree:
        """The tree, with `values` for its arrays and `other` for every other leaf."""
        return self._rebuild(
            [values[x.index] if isinstance(x, Place) else other for x in self._leaves]
        )


def partition(
    backend: Backend, tree: Tree, is_array: Callable[[Any], object] = framework_of
) -> tuple[list[Array], Skeleton]:
    """The arrays of `tree`, and the rest of it."""
    leaves, rebuild = backend.flatten(tree)
    arrays: list[Array] = []
    rest = []
    for leaf in leaves:
        if is_array(leaf):
            rest.append(Place(len(arrays)))
            arrays.append(leaf)
        else:
            rest.append(leaf)
    return arrays, Skeleton(rest, rebuild)


def merge(
    backend: Backend, fn: Callable[[Sequence[Any]], Any], trees: Sequence[Tree]
) -> Tree:
    """One tree from several alike. `fn` makes each leaf from theirs."""
    leaves, rebuilds = zip(*map(backend.flatten, trees), strict=True)
    return rebuilds[0](list(map(fn, zip(*leaves, strict=True))))

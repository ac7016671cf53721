"""The state: any pytree of arrays to the user, and a flat tuple of streams inside."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast, final

from .backend import Backend, describe, framework_of
from .types import State, Tree


class Spec(NamedTuple):
    """What a stream looks like, without its data."""

    shape: tuple[int, ...]
    dtype: Any


@final
@dataclass(frozen=True)
class Structure:
    """A pytree without its arrays.

    Attributes:
        rebuild: Makes the node from its children. It is `None` for one array.
        keys: Each child's index, key or field name.
        ordered: Whether children have positions. Frameworks order a dict differently.
        cache: What steps have worked out about this structure.
        paths: The way to each array. A tuple, a list and a named tuple have the same.
        is_flat: Whether it is a tuple of arrays.
    """

    rebuild: Callable[[list[Any]], Tree] | None = None
    children: tuple["Structure", ...] = ()
    keys: tuple[Hashable, ...] = ()
    ordered: bool = True
    cache: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    paths: tuple[tuple[Hashable, ...], ...] = field(
        init=False, compare=False, repr=False
    )

    is_flat: bool = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        is_flat = self.rebuild is tuple and not any(x.rebuild for x in self.children)
        object.__setattr__(self, "is_flat", is_flat)
        keys = range(len(self.keys)) if self.ordered else self.keys
        pairs = zip(keys, self.children, strict=True)
        paths = [(key, *path) for key, child in pairs for path in child.paths]
        object.__setattr__(
            self, "paths", ((),) if self.rebuild is None else tuple(paths)
        )

    def build(self, streams: Iterator[Any]) -> Tree:
        """The pytree, with the next of `streams` for its arrays."""
        if self.rebuild is None:
            return next(streams)
        return self.rebuild([child.build(streams) for child in self.children])

    def packer(self) -> Callable[[Sequence[Any]], Tree]:
        """`build` from the first items of a sequence. This is fast."""
        if self.rebuild is None:
            return operator.itemgetter(0)
        if self.is_flat and len(self.children) > 1:
            return operator.itemgetter(*range(len(self.children)))
        return lambda streams: self.build(iter(streams))

    def take(self, node: Tree, leaves: list[Any]) -> bool:
        """Add the leaves of `node`, if it is plainly of this structure. This is fast."""
        if self.rebuild is None:
            leaves.append(node)
            return True
        if self.is_flat and type(node) is tuple:
            leaves += node
            return len(node) == len(self.children)
        if not self.children:
            return node is None and self is _NONE
        if self.ordered and isinstance(node, tuple | list):
            parts: Any = node
        elif type(node) is dict and node.keys() == set(self.keys):
            parts = list(map(node.__getitem__, self.keys))
        else:
            return False
        if len(parts) != len(self.children):
            return False
        for child, part in zip(self.children, parts, strict=True):
            if child.rebuild is None:
                leaves.append(part)
            elif not child.take(part, leaves):
                return False
        return True

    def position(self, key: Hashable) -> int | None:
        """Which child `key` names, if any."""
        if key in self.keys:
            return self.keys.index(key)
        fits = self.ordered and isinstance(key, int) and key < len(self.keys)
        return cast(int, key) if fits else None

    def indices(self, position: int) -> tuple[int, ...]:
        """The indices of the streams in one child."""
        start = sum(len(child.paths) for child in self.children[:position])
        return tuple(range(start, start + len(self.children[position].paths)))

    def name(self, index: int) -> str:
        """What an error calls a stream, such as `1` or `'E'.0`."""
        names = []
        node = self
        for key in self.paths[index]:
            position = cast(int, key) if node.ordered else node.keys.index(key)
            names.append(repr(node.keys[position]))
            node = node.children[position]
        return ".".join(names) or "0"


@final
class Streams(tuple[Any, ...]):
    """The arrays of a state, or what stands for each, and the `structure` they had."""

    structure: Structure

    @classmethod
    def of(cls, streams: Iterable[Any], structure: Structure) -> "Streams":
        new = cls(streams)
        new.structure = structure
        return new

    def map(self, fn: Callable[..., Any], *others: Sequence[Any]) -> "Streams":
        return Streams.of(map(fn, self, *others), self.structure)

    def put(self, indices: Sequence[int], streams: Iterable[Any]) -> "Streams":
        """These streams, with those at `indices` replaced."""
        new = list(self)
        for index, stream in zip(indices, streams, strict=True):
            new[index] = stream
        return Streams.of(new, self.structure)

    def tree(self) -> State:
        """The state as the user sees it."""
        return self.structure.build(iter(self))

    def specs(self) -> "Streams":
        return self.map(lambda x: Spec(tuple(x.shape), x.dtype))

    def arranged_as(self, structure: Structure) -> "Streams | None":
        """The same streams in `structure`, if that has the same keys."""
        by_path = dict(zip(self.structure.paths, self, strict=True))
        if by_path.keys() != set(structure.paths):
            return None
        return Streams.of(map(by_path.get, structure.paths), structure)


ONE_ARRAY = Structure()
_NONE = Structure(lambda _: None)


def _new_tuple(count: int) -> Structure:
    return Structure(tuple, (ONE_ARRAY,) * count, tuple(range(count)))


# A table, since Torch's compiler traces this far, and warns of a cached function.
_TUPLES = tuple(map(_new_tuple, range(16)))


def flat_tuple(count: int) -> Structure:
    return _TUPLES[count] if count < len(_TUPLES) else _new_tuple(count)


def _take_apart(backend: Backend, node: Tree, leaves: list[Any]) -> Structure:
    if node is None:
        return _NONE
    if type(node) in (tuple, list):
        keys = range(len(node))
        children = node
        rebuild = type(node)
    elif framework_of(node) or (opened := backend.open_node(node)) is None:
        leaves.append(node)
        return ONE_ARRAY
    else:
        keys, children, rebuild = opened  # type: ignore[assignment]
    parts = tuple([_take_apart(backend, child, leaves) for child in children])
    if rebuild is tuple and all(part is ONE_ARRAY for part in parts):
        return flat_tuple(len(parts))
    return Structure(rebuild, parts, tuple(keys), not isinstance(node, Mapping))


def streams_of(backend: Backend, tree: Tree) -> Streams:
    """The leaves of `tree`, whatever they are."""
    leaves: list[Any] = []
    structure = _take_apart(backend, tree, leaves)
    return Streams.of(leaves, structure)


def checked(backend: Backend, candidate: object, origin: Callable[[], str]) -> Streams:
    """The streams of `candidate`, if it is a pytree of the backend's arrays.

    Args:
        candidate: What the user passed, or a step returned.
        origin: Says where it came from, as the subject of a sentence.
    """
    state = streams_of(backend, candidate)
    for index, stream in enumerate(state):
        if (found := framework_of(stream)) != backend.name:
            name = state.structure.name(index)
            place = "is" if stream is candidate else f"has, as stream {name},"
            advice = (
                _NOT_A_STATE
                if found is None
                else (
                    f"The other arrays belong to {backend.name}, and one call cannot mix "
                    "frameworks. Convert them all to one."
                )
            )
            raise TypeError(f"{origin()} {place} {describe(stream)}. {advice}")
    if not state:
        raise no_streams(origin(), candidate)
    return state


def no_streams(origin: str, candidate: object) -> Exception:
    """The error for a state in which there is no array."""
    if isinstance(candidate, tuple | list | dict) and not candidate:
        return ValueError(f"{origin} is empty. A state needs at least one stream.")
    return TypeError(
        f"{origin} is {describe(candidate)}, with no stream in it. {_NOT_A_STATE}"
    )


_NOT_A_STATE = (
    "A state is made of torch.Tensor or jax.Array, in tuples, lists, dicts, named "
    "tuples and classes that the framework has registered as pytrees. Convert a number "
    "or a NumPy array with `torch.as_tensor` or `jax.numpy.asarray`."
)

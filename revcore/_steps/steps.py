"""The steps that describe a computation. They are values, and run nothing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias, final

from .._base.arguments import natural, require_callable
from .._base.callables import Transparent, name_of
from .._base.pickles import stored_as
from .._base.types import Array, Function, State, Tree
from .combine import Combine, add


@stored_as("revcore._steps")
@final
@dataclass(frozen=True)
class Coupling(Transparent):
    """`state[update] = combine(state[update], branch(*read))`.

    The branch need not be invertible. The backward calls it once more.

    Args:
        branch: A module, a partial or a closure. Whatever it uses gets its gradient.
            It must not write its inputs.
        combine: How the branch's value enters the stream.
        update: The entry of the state to update: its index, key or field name. If that
            entry is a pytree, `add` takes a value of the same structure.
        reads: The entries that the branch takes. By default, all the others, in order.
            A dict has no order, so name them if there are several.
        has_aux: Whether the branch returns `(value, aux)`. `run` hands `aux` back.

    Examples:
        >>> Coupling(abs, update=0, reads=[2]).reads
        (2,)
    """

    branch: Function
    # Torch's compiler cannot trace a plain default that is an object.
    combine: Combine = field(default_factory=lambda: add)
    _: KW_ONLY
    update: int | str
    reads: Sequence[int | str] | None = None
    has_aux: bool = False

    def __post_init__(self) -> None:
        require_callable("Coupling", branch=self.branch)
        owner = f"Coupling({name_of(self.branch)})"
        if not isinstance(self.combine, Combine):
            raise TypeError(
                f"{owner}: `combine` must be `add`, `affine` or a `Combine`, but got "
                f"{type(self.combine).__name__}. A coupling has one branch; for two, "
                "use `alternate([f, g])`."
            )
        object.__setattr__(self, "update", _entry(owner, "update", self.update))
        if self.reads is None:
            return
        if isinstance(self.reads, str) or not isinstance(self.reads, Iterable):
            raise TypeError(
                f"{owner}: `reads` must list stream indices or names, but got "
                f"{self.reads!r}. Write `reads=[{self.reads!r}]`."
            )
        reads = tuple(_entry(owner, "reads", index) for index in self.reads)
        if self.update in reads:
            raise ValueError(
                f"{owner} reads stream {self.update!r}, which it also updates, so it "
                f"could not be undone. Take {self.update!r} out of `reads`, or use a "
                "`Layer`."
            )
        object.__setattr__(self, "reads", reads)


def _entry(owner: str, name: str, key: Any) -> int | str:
    return key if isinstance(key, str) else natural(owner, name, key)


@stored_as("revcore._steps")
def alternate(branches: Iterable[Function], combine: Combine = add) -> list[Coupling]:
    """Couple two streams in turn: `a += f(b)`, then `b += g(a)`, and so on.

    Args:
        branches: Each maps one stream to a value for the other.
        combine: How each value enters its stream.

    Examples:
        >>> [step.update for step in alternate([abs, abs, abs])]
        [0, 1, 0]
    """
    if not isinstance(branches, Iterable):
        raise TypeError(
            f"`alternate` takes a list of branches, but got {name_of(branches)}. "
            "Write `alternate([f, g])`."
        )
    return [Coupling(f, combine, update=i % 2) for i, f in enumerate(branches)]


@stored_as("revcore._steps")
@final
@dataclass(frozen=True)
class Rearrange(Transparent):
    """A step that only moves elements: a permutation, squeeze, split or join.

    It keeps a segment exact, because it is applied to the accumulators too. Both
    functions must therefore accept any dtype, integers included, and do no arithmetic.

    Args:
        forward: `state -> state`.
        inverse: Puts every element back.

    Examples:
        >>> swap = Rearrange(lambda s: s[::-1], lambda s: s[::-1])
    """

    forward: Callable[[State], State]
    inverse: Callable[[State], State]

    def __post_init__(self) -> None:
        require_callable("Rearrange", forward=self.forward, inverse=self.inverse)


@stored_as("revcore._steps")
@final
@dataclass(frozen=True)
class Bijection(Transparent):
    """Any other invertible map of the state, inverted in floating point.

    The backward calls `inverse` once and `forward` once more.

    Args:
        forward: `state -> state`.
        inverse: Its inverse.
        log_det: Takes the input of `forward`, and gives log |det| of its Jacobian. The
            leading axes are the batch axes, and `run` sums any others. A scalar counts
            for every example.
        has_aux: Whether `forward` returns `(state, aux)`. `run` hands `aux` back. The
            inverse returns only a state, so `run(inverse=True)` calls both.

    Examples:
        >>> double = Bijection(lambda x: 2 * x, lambda y: y / 2)
    """

    forward: Callable[[State], State]
    inverse: Callable[[State], State]
    _: KW_ONLY
    log_det: Callable[[State], Array] | None = None
    has_aux: bool = False

    def __post_init__(self) -> None:
        require_callable("Bijection", forward=self.forward, inverse=self.inverse)
        if self.log_det is not None:
            require_callable("Bijection", log_det=self.log_det)


@stored_as("revcore._steps")
@final
@dataclass(frozen=True)
class Layer(Transparent):
    """An ordinary step with no inverse. `Reverse` keeps its input and replays it.

    Args:
        fn: `state -> state`.
        has_aux: Whether it returns `(state, aux)`. `run` hands `aux` back.

    Examples:
        >>> merge = Layer(lambda streams: streams[0] + streams[1])
    """

    fn: Callable[[State], State]
    _: KW_ONLY
    has_aux: bool = False

    def __post_init__(self) -> None:
        require_callable("Layer", fn=self.fn)


@stored_as("revcore._steps")
@final
@dataclass(frozen=True, eq=False)
class Repeat(Transparent):
    """The same steps many times over. On JAX it is a `lax.scan`, and compiles once.

    Args:
        body: Takes slice `i` of `xs` and returns the steps of pass `i`. It should only
            build steps: what it computes is kept for the backward on Torch. Each
            `alternate` starts at stream 0, so give it an even number of branches.
        xs: A pytree whose arrays are stacked along their first axis, or `None` for
            tied weights. Leaves that are not arrays reach every pass as they are. A
            list is a pytree too, so stack a list of each layer's weights first.
        length: The number of passes, needed when `xs` holds no array.

    Examples:
        >>> tied = Repeat(lambda _: alternate([abs, abs]), length=1000)
    """

    body: Callable[[Tree], "Steps"]
    xs: Tree = None
    _: KW_ONLY
    length: int | None = None

    def __post_init__(self) -> None:
        require_callable("Repeat", body=self.body)
        if self.length is not None:
            object.__setattr__(self, "length", natural("Repeat", "length", self.length))
        elif self.xs is None:
            raise ValueError(
                "Repeat needs to know how many passes to make. Pass stacked arrays as "
                "`xs`, or `length=`."
            )


Step: TypeAlias = Coupling | Rearrange | Bijection | Layer | Repeat
Steps: TypeAlias = Step | Iterable["Steps"]

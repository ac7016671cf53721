"""From the user's nested steps to a flat list of bound ones, cut into segments."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias, cast, final

from .._base.backend import Backend, describe, framework_of
from .._base.callables import name_of
from .._base.errors import Label
from .._base.state import Streams
from .._base.trees import merge
from .._base.types import Array, Tree
from .._numerics.checks import DeferredCheck
from .._numerics.guard import Guard
from .._steps.loop import Loop, Transition
from .._steps.steps import Bijection, Coupling, Layer, Rearrange, Repeat, Step, Steps
from .coupling import BoundCoupling
from .rearrange import BoundRearrange
from .spans import Kind, Strategy
from .steps import BoundBijection, BoundLayer, BoundStep, BoundTransition, Node, Update

_BOUND: dict[type, Callable[..., BoundStep]] = {
    Coupling: BoundCoupling,
    Rearrange: BoundRearrange,
    Bijection: BoundBijection,
    Layer: BoundLayer,
    Transition: BoundTransition,
}

Expand: TypeAlias = Callable[["Program", Label, Repeat], Iterable[Node]]
"""How a backend turns a `Repeat` into nodes: unrolled, or as one `BoundRepeat`."""


@final
@dataclass(frozen=True)
class Program:
    """One call of `run`, less its state."""

    steps: Steps
    backend: Backend
    memory: Strategy
    exact: bool | float
    backwards: bool
    batch_dims: int | None
    guard: Guard
    loop: Loop = field(default_factory=Loop)

    def nodes(self, expand: Expand) -> list[Node]:
        """Everything to run, in order, with the ends of the exact segments marked."""
        return self.mark_segments(self.parse(self.steps, expand))

    def parse(
        self, steps: Steps, expand: Expand, within: Label | None = None
    ) -> list[Node]:
        """The nodes of `steps`, which are the whole list or one pass `within` it."""
        path, passes = (within.path, within.passes) if within else ((), ())
        groups = []
        for position, step in enumerate(flatten_steps(steps)):
            label = Label((*path, position), name_of_step(step), passes)
            if isinstance(step, Repeat):
                groups.append(list(expand(self, label, step)))
            else:
                groups.append([self._bind(label, step)])
        return list(itertools.chain(*(groups[::-1] if self.backwards else groups)))

    def unroll(
        self, label: Label, repeat: Repeat, slices: Sequence[Tree], expand: Expand
    ) -> Iterator[Node]:
        """The nodes of every pass of `repeat`, one pass for each of `slices`."""
        order = range(len(slices))
        for i in reversed(order) if self.backwards != self.loop.reverse else order:
            within = replace(label, passes=(*label.passes, i))
            steps = build_pass(label, repeat.body, slices[i])
            yield from self.parse(steps, expand, within)

    def mark_segments(self, nodes: Sequence[Node]) -> list[Node]:
        """`nodes`, with the first and the last of each exact segment marked."""
        marked: list[Node] = []
        outlines = [node.outline for node in nodes]
        are_opaque = [one.kind is Kind.OPAQUE for one in outlines]
        rows = zip(nodes, outlines, are_opaque, strict=True)
        for _, group in itertools.groupby(rows, key=operator.itemgetter(2)):
            segment, own, _ = map(list, zip(*group, strict=True))
            # A segment that only moves elements is exact without a grid.
            if self.exact and max([one.kind for one in own]) is Kind.ADDS:
                segment[0] = replace(segment[0], enters=self.exact)
                segment[-1] = replace(segment[-1], leaves=True)
            marked += segment
        return marked

    def _bind(self, label: Label, step: Any) -> Node:
        bound = _BOUND.get(type(step)) or next(
            (b for kind, b in _BOUND.items() if isinstance(step, kind)), None
        )
        if bound is None:
            raise not_a_step(label, step)
        if bound is BoundLayer and self.backwards:
            raise ValueError(
                f"{label} is a Layer, which has no inverse. Describe it as a "
                "`Bijection`, or invert only the steps after it."
            )
        return bound(
            label,
            self.backend,
            step,
            backwards=self.backwards,
            batch_dims=self.batch_dims,
        )


def not_a_step(label: Label, item: object) -> TypeError:
    """The error for something else in a list of steps."""
    if getattr(item, "_is_container", False):
        advice = "Call it, or pass the steps that it was made from: on Torch, `.steps`."
    elif callable(item):
        advice = (
            "Wrap it: `Coupling(f, update=0)` or `alternate([f, g])` for branches, "
            "`Layer(f)` for an ordinary layer."
        )
    else:
        advice = (
            "Use a Coupling, Rearrange, Bijection, Layer or Repeat, or a list of them."
        )
    return TypeError(f"{label} is {describe(item)}, not a step. {advice}")


def flatten_steps(steps: object) -> Iterator[object]:
    """The items of a nested sequence, in order, however deep the nesting."""
    stack: list[tuple[object, Iterator[object]]] = [(None, iter([steps]))]
    while stack:
        for item in stack[-1][1]:
            if (
                type(item) not in _BOUND
                and isinstance(item, Sequence | Iterator)
                and not isinstance(item, str)
            ):
                # A cycle meets its own halfway point, as in Floyd's method. Torch 2.11
                # cannot trace `is` on lists, so ordinary depths do not ask.
                if len(stack) > 16 and item is stack[len(stack) // 2][0]:
                    raise ValueError(
                        "A list of steps contains itself, so it has no end. To add one "
                        "list's steps to another, append a copy, or use `Repeat`."
                    )
                stack.append((item, iter(item)))
                break
            yield item
        else:
            stack.pop()


def name_of_step(step: object) -> str:
    """The name of a step's main function."""
    if type(step) not in _BOUND and not isinstance(step, Step):
        return name_of(step)
    return name_of(getattr(step, fields(cast(Any, step))[0].name))


def build_pass(label: Label, body: Callable[[Tree], Steps], x: Tree) -> Steps:
    """The steps of one pass of a `Repeat`."""
    try:
        return body(x)
    except TypeError as error:
        error.add_note(
            f"{label}: `body` takes one slice of `xs`, and returns steps. It does not "
            "see the state."
        )
        raise


def count_passes(label: Label, repeat: Repeat, stacked: Sequence[Array]) -> int:
    """The length of `repeat`, given the arrays in its `xs`."""
    lengths = {x.shape[0] if x.ndim else None for x in stacked}
    if repeat.length is not None:
        lengths.add(repeat.length)
    if len(lengths) != 1 or None in lengths:
        shapes = sorted({tuple(x.shape) for x in stacked})
        raise ValueError(
            f"{label}: the arrays in `xs` must be stacked along a first axis of one "
            f"length, but their shapes are {shapes} and `length` is {repeat.length}. "
            "Stack each pass's arrays, and close over those that all passes share."
        )
    return int(lengths.pop() or 0)


@final
@dataclass
class Outcome:
    """What running some steps has given so far.

    Attributes:
        state: The current state.
        log_det: The sum of the steps' log-determinants; `None` while it is zero.
        has_log_det: Whether every step's is known.
        aux: The side outputs, by path and then by pass.
        checks: The checks still to be made.
        has_exact_sums: Whether any segment was exact.
    """

    state: Streams
    log_det: Array | None = None
    has_log_det: bool = True
    aux: dict[tuple[int, ...], dict[tuple[int, ...], Tree]] = field(
        default_factory=dict
    )
    checks: list[DeferredCheck] = field(default_factory=list)
    has_exact_sums: bool = False

    def take(self, step: BoundStep, update: Update, aux: Tree) -> None:
        """Account for one step."""
        self.state = update.state
        if update.checks or update.log_det is not None:
            self._follow(update)
        if not step.has_log_det:
            self.has_log_det = False
        if step.has_aux:
            self.add_aux(step.label, aux)

    def enter(self, node: Node) -> None:
        """Start an exact segment, if one starts with `node`."""
        if node.enters:
            self.has_exact_sums = True
            self._follow(node.enter(self.state))

    def leave(self, node: Node) -> None:
        """End an exact segment, if one ends with `node`."""
        if node.leaves:
            self._follow(node.leave(self.state))

    def _follow(self, update: Update) -> None:
        self.state = update.state
        self.checks += update.checks
        if update.log_det is not None:
            self.add_log_det(update.log_det)

    def add_log_det(self, term: Array) -> None:
        self.log_det = term if self.log_det is None else self.log_det + term

    def add_aux(self, label: Label, aux: Tree) -> None:
        self.aux.setdefault(label.path, {})[label.passes] = aux

    def stacked_aux(self, backend: Backend) -> tuple[Tree, ...]:
        """One side output per step, in the list's order, its passes stacked."""
        return tuple(_stack(backend, self.aux[path]) for path in sorted(self.aux))


def _stack(backend: Backend, by_pass: dict[tuple[int, ...], Tree]) -> Tree:
    if () in by_pass:
        return by_pass[()]
    rows = [
        _stack(backend, {key[1:]: by_pass[key] for key in keys})
        for _, keys in itertools.groupby(sorted(by_pass), key=lambda passes: passes[0])
    ]
    xp = backend.xp
    return merge(
        backend,
        lambda c: xp.stack([x if framework_of(x) else xp.asarray(x) for x in c]),
        rows,
    )

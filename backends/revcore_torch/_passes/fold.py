"""Folding a group of passes into one node, so that a long loop does not keep its graph.

The forward builds the group's real graph. If nothing can reach into that, it gives way to
one node. A replay builds the graph again, and the node's backward runs it.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from revcore._base.callables import substitute

from .. import _private
from .._context.watch import ALIASES, NESTS, SCALARS, Watch, kind_of
from .._replay.parcel import Parcel, has_contents
from .._replay.snapshot import edge_to

_MOST_SEARCHED = 8


class Closure:
    """Tells what a body makes from what it closes over.

    Attributes:
        older: The latter, if they have gradients, by id and in the order of their use.
    """

    def __init__(self) -> None:
        self.older: dict[int, Tensor] = {}
        self.known: set[int] = set()
        self.made: list[weakref.ref[Tensor]] = []

    def meet(self, args: Any, kwargs: Any) -> None:
        for x in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(x, list | tuple):
                self.meet(x, None)
            elif id(x) not in self.known:
                self.known.add(id(x))
                if isinstance(x, Tensor) and not _private.is_wrapped(x):
                    with _private.without_subclasses():
                        # A wrapped layer makes its lazy tensors out of a mode's sight.
                        if x.requires_grad and not has_contents(x):
                            self.older[id(x)] = x

    def own(self, results: Any) -> None:
        """The body has made these."""
        for x in results if isinstance(results, list | tuple) else (results,):
            if isinstance(x, Tensor):
                while _private.is_wrapped(x):
                    x = _private.unwrapped(x)
                self.known.add(id(x))
                self.made.append(weakref.ref(x))

    def has_leaked(self) -> bool:
        """Whether Python still holds a tensor of the graph, as a list of losses does."""
        if not self._is_held():
            return False
        gc.collect(1)  # Torch's own pytrees leave tensors in cycles.
        return self._is_held()

    def _is_held(self) -> bool:
        for reference in self.made:
            if (x := reference()) is not None and x.requires_grad:
                references = sys.getrefcount(x) - 2  # Less `x`, and the argument.
                if id(x) not in self.older and _private.is_held(x, references):
                    return True
        return False


@final
class Tracing(Watch):
    """Watches a group's forward, and finds its `closure`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.closure = Closure()

    @_private.never_traced
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling() or self.journal is None:
            return func(*args, **(kwargs or {}))
        closure = self.closure
        kind = kind_of(func)
        read = self.read
        is_quiet = not (kwargs or kind) or (
            kind == ALIASES and not kwargs and id(args[0]) in self._made
        )
        # Most calls take only what has been met before, and have nothing new to tell.
        for x in args if is_quiet else ():
            if type(x) is Tensor and id(x) in closure.known:
                read.add(id(x))
            elif type(x) in NESTS:
                is_quiet = is_quiet and SCALARS.issuperset(map(type, x))
            elif type(x) not in SCALARS:
                is_quiet = is_quiet and id(x) in closure.older and id(x) in read
        if is_quiet:
            result = func(*args)
            if not args or result is not args[0]:
                self._made.add(id(result))
        else:
            closure.meet(args, kwargs)
            result = Watch.__torch_function__(self, func, types, args, kwargs)
        if type(result) is Tensor and not _private.in_func_transform():
            closure.known.add(id(result))
            closure.made.append(weakref.ref(result))
        else:
            closure.own(result)
        return result


@final
class Cutting(TorchFunctionMode):
    """Gives a replay leaves in place of the older tensors that have a graph or hooks.

    Args:
        trusted: The ids of the forward's older tensors, if they can all serve as they are.

    Attributes:
        cuts: The leaves, by the ids of the tensors that they stand for.
        is_done: Whether it has met all the trusted ones, so that no name was rebound.
    """

    def __init__(self, trusted: list[int] | None) -> None:
        self._trusted = trusted
        self.is_done = trusted == []
        self.closure = Closure()
        self.cuts: dict[int, Tensor] = {}
        self._count = 0

    @_private.never_traced
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        closure = self.closure
        cuts = self.cuts
        known = closure.known
        if kwargs or not (
            known.issuperset(map(id, args)) and NESTS.isdisjoint(map(type, args))
        ):
            closure.meet(args, kwargs)
            if len(closure.older) > self._count:
                self._cut()
            if cuts:
                args, kwargs = substitute((args, kwargs), Tensor, self._leaf)
        elif cuts:
            args = map(cuts.get, map(id, args), args)
        result = func(*args, **kwargs) if kwargs else func(*args)
        if type(result) is Tensor and not _private.in_func_transform():
            known.add(id(result))
        else:
            closure.own(result)
        return result

    def _cut(self) -> None:
        older = list(self.closure.older.values())
        trusted = (self._trusted or [])[: len(older)]
        if trusted != list(self.closure.older):
            self._trusted = None
            with _private.outside_func_transforms():
                for x in filter(needs_cut, older[self._count :]):
                    self.cuts[id(x)] = x.detach().requires_grad_()
        self._count = len(older)
        self.is_done = self._trusted is not None and len(self._trusted) == self._count

    def _leaf(self, x: Tensor) -> Tensor:
        return self.cuts.get(id(x), x)

    def inputs(self) -> list[Tensor]:
        return list(map(self._leaf, self.closure.older.values()))


def needs_cut(x: Tensor) -> bool:
    """Whether a backward that stops at `x` may do more than give its gradient."""
    return not x.is_leaf or is_observed(x)


def is_observed(x: Tensor) -> bool:
    return x.retains_grad or bool(_private.tensor_hooks(x))


def edges_of(tensors: Iterable[Tensor]) -> list[GradientEdge | None]:
    return [get_gradient_edge(x) if x.requires_grad else None for x in tensors]


def ends_of(
    outputs: Sequence[GradientEdge | None], stops: set[Any], start: int
) -> set[Any] | None:
    """The leaves' nodes and the `stops` that a graph reaches, if all of it can be folded.

    It cannot if it has a node from before number `start`, or a custom one. Those may hold
    tensors that nobody has seen, or speak to other processes.
    """
    nodes: list[Any] = [edge.node for edge in outputs if edge is not None]
    seen = {None, *nodes}
    ends = set()
    end = _private.next_node_number()
    for node in nodes:
        if node in stops or not (edges := node.next_functions):
            ends.add(node)
        elif start <= _private.node_number(node) < end:
            for child, _ in edges:
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)
        else:
            return None
    kinds = set(map(type, seen - ends))
    return None if any(issubclass(kind, BackwardCFunction) for kind in kinds) else ends


@final
class Ancestry:
    """Knows whether one of a loop's closed-over tensors is computed from another."""

    def __init__(self) -> None:
        self._behind: dict[Any, set[Any]] = {}

    def has_relatives(self, nodes: Sequence[Any]) -> bool:
        if len(nodes) < 2:
            return False
        inner = [node for node in nodes if node.next_functions]
        if len(inner) > _MOST_SEARCHED:
            return True
        self._behind = {x: self._behind.get(x) or _ancestors(x) for x in inner}
        return any(not found.isdisjoint(nodes) for found in self._behind.values())


def _ancestors(node: Any) -> set[Any]:
    found = set[Any]()
    pending = [node]
    for one in pending:
        new = {child for child, _ in one.next_functions} - found - {None}
        found |= new
        pending += new
    return found


class Graph(NamedTuple):
    """What a folded node runs in its backward.

    Attributes:
        is_shared: Whether another node may run a part of it too.
        on_unused: Is called if some input gets no gradient, while the graph is there.
    """

    outputs: Sequence[GradientEdge | None]
    inputs: Sequence[GradientEdge | None]
    is_shared: bool = False
    on_unused: Callable[[], None] = bool  # type: ignore[assignment]


def fold(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], graph: Graph | None
) -> tuple[Tensor, ...]:
    """The values of `outputs`, as results of one node. A replay may supply its `graph`."""
    values = [x.detach() for x in outputs]
    is_real = graph is None or graph.is_shared
    constants = [y for x, y in zip(outputs, values, strict=True) if not x.requires_grad]
    # Only a second derivative needs these, and a replay's node is never differentiated.
    edges = [edge_to(x) if x.requires_grad and is_real else None for x in inputs]
    results: tuple[Tensor, ...] = _Fold.apply(
        graph, (values, constants, edges), *inputs
    )
    return results


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph | None, box: Any, *inputs: Tensor) -> Any:
        values, constants, ctx.edges = box
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*constants)
        ctx.save_for_backward(Parcel.of(graph))
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        parcel = ctx.saved_tensors[0]
        needs = ctx.needs_input_grad[2:]
        if not isinstance(parcel, Parcel):  # The replay has diverged.
            nan = [x if x is None else torch.full_like(x, torch.nan) for x in ctx.edges]
            return None, None, *nan
        graph: Graph = parcel.contents
        given = [
            i for i, g in enumerate(cotangents) if g is not None and graph.outputs[i]
        ]
        wanted = [i for i, edge in enumerate(graph.inputs) if edge and needs[i]]
        found: list[Tensor | None] = [None] * len(needs)
        if not (given and wanted):
            return None, None, *found
        again = torch.is_grad_enabled()
        seeds = [cotangents[i] for i in given]
        own = [
            g.detach().requires_grad_() if again and g.requires_grad else g
            for g in seeds
        ]
        gradients = torch.autograd.grad(
            [graph.outputs[i] for i in given],  # type: ignore[arg-type]
            [graph.inputs[i] for i in wanted],  # type: ignore[arg-type]
            own,
            retain_graph=again or graph.is_shared,
            create_graph=again,
            allow_unused=True,
        )
        if any(g is None for g in gradients):
            graph.on_unused()
        places = [i for i, g in zip(wanted, gradients, strict=True) if g is not None]
        tensors = [g for g in gradients if g is not None]
        if again and any(g.requires_grad for g in tensors):
            # They depend on the replay's graph, and must depend on the real one.
            pairs = zip(graph.inputs, ctx.edges, strict=True)
            inner, outer = zip(
                *[pair for pair in pairs if pair[1] is not None], strict=True
            )
            derived = Graph(edges_of(tensors), [*inner, *edges_of(own)], is_shared=True)
            tensors = list(fold(tensors, [*outer, *seeds], derived))
        for i, g in zip(places, tensors, strict=True):
            found[i] = g
        return None, None, *found

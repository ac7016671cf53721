"""Finding the parts of a graph whose arrays are far wider than what enters and leaves."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, final

from revcore._strategies import tiling

from .._trace.graph import Graph, Op, Role, Value

_PRODUCTS = "dot_general", "conv_general_dilated"
# With more than these, a region is a stack of layers, which is better cut than tiled.
_MOST_PRODUCTS, _MOST_OPS = 8, 400
_MOST_WIDENINGS = 4


class Region(NamedTuple):
    """The operations that make or read some connected `wide` values, and all between.

    Attributes:
        own: Those operations, as a set.
        graph: Those operations, with the masks and the views of weights that they need.
    """

    ops: list[Op]
    own: set[Op]
    wide: set[Value]
    graph: Graph

    @property
    def widest(self) -> Value:
        own = (v for op in self.ops for v in op.outputs if v in self.wide)
        return max(own, key=lambda value: (value.size, value.nbytes))

    @property
    def entering(self) -> list[Value]:
        """Its activations. With no product, a large argument is one too, and no weight."""
        has_weights = any(op.name in _PRODUCTS for op in self.ops)
        return [
            v for v in self.graph.inputs if v.role is Role.ACTIVE or not has_weights
        ]

    @property
    def boundary(self) -> int:
        """The elements of the largest activation that enters, or of all that leave."""
        leaving = sum(value.size for value in self.graph.outputs)
        return max([leaving, *(value.size for value in self.entering)])


def with_regions_replaced(
    graph: Graph,
    role: Role,
    replace: Callable[[list[Region]], tuple[Region, Op] | None],
) -> Graph:
    """Offer `replace` the regions around each large value of a role, best first.

    It may choose one, and give an operation that does the same.
    """
    finder = _Finder(graph, role)
    seeds = [
        v for v in graph.makers if v.role is role and v.nbytes > tiling.LEAST_BYTES
    ]
    for seed in sorted(seeds, key=lambda value: -value.size):
        if seed not in finder.seen and (chosen := replace(finder.around(seed))):
            finder.put(*chosen)
    return Graph(graph.inputs, list(filter(None, finder.ops)), graph.outputs).pruned()


@final
class _Finder:
    """A graph that is being changed. Operations that have gone leave gaps in `ops`."""

    def __init__(self, graph: Graph, role: Role) -> None:
        self._graph, self._role = graph, role
        self.ops: list[Op | None] = list(graph.ops)
        self.seen = set[Value]()
        self._makers = graph.makers
        self._results = set(graph.outputs)
        self._places = {op: i for i, op in enumerate(graph.ops)}
        self._readers = defaultdict[Value, set[Op]](set)
        for op in graph.ops:
            for value in op.inputs:
                self._readers[value].add(op)

    def around(self, seed: Value) -> list[Region]:
        """Each takes in the edge of the one after it, and has a clearly narrower one."""
        regions: list[Region] = []
        least = seed.size // 2 + 1
        for attempt in range(_MOST_WIDENINGS):
            wide, ops = self._grown(seed, least)
            if not attempt:
                self.seen |= wide
            if ops is None or (region := self._closed(wide, ops)) is None:
                break
            if not regions or region.boundary <= 0.7 * regions[-1].boundary:
                regions.append(region)
            edge = [v.size for v in (*region.entering, *region.graph.outputs)]
            least = max((size for size in edge if size < least), default=0)
            if not least:
                break
        return regions[::-1]

    def _grown(self, seed: Value, least: int) -> tuple[set[Value], set[Op] | None]:
        wide, ops, pending, products = {seed}, set[Op](), [seed], 0
        while pending:
            value = pending.pop()
            for op in sorted(
                {self._makers[value], *self._readers[value]} - ops,
                key=self._places.__getitem__,
            ):
                ops.add(op)
                products += op.name in _PRODUCTS
                for other in *op.inputs, *op.outputs:
                    is_wide = other.role is self._role and other.size >= least
                    if is_wide and other in self._makers and other not in wide:
                        wide.add(other)
                        pending.append(other)
            if products > _MOST_PRODUCTS or len(ops) > _MOST_OPS:
                return wide, None
        return wide, ops

    def _between(self, ops: set[Op] | list[Op]) -> tuple[int, int, list[Op]]:
        places = [self._places[op] for op in ops]
        start, stop = min(places), max(places) + 1
        return start, stop, list(filter(None, self.ops[start:stop]))

    def _closed(self, wide: set[Value], ops: set[Op]) -> Region | None:
        """With each operation that lies on a path from one of `ops` to another."""
        stretch = self._between(ops)[2]
        later, wanted, own = set(_from(ops, stretch)), set[Value](), []
        for op in reversed(stretch):
            if op in ops or (op in later and not wanted.isdisjoint(op.outputs)):
                wanted.update(op.inputs)
                own.append(op)
        # Moving the region to one place could change the order of two effects.
        if sum(op.happens_once for op in stretch) > 1:
            return None
        if any(op.role is not self._role or op.work for op in own):
            return None
        inside = set(own)
        outputs = [
            value
            for op in reversed(own)
            for value in op.outputs
            if value in self._results or not self._readers[value] <= inside
        ]
        return Region(own[::-1], inside, wide, self._graph.part(own[::-1], outputs))

    def put(self, region: Region, new: Op) -> None:
        start, stop, stretch = self._between(region.ops)
        gone, later = region.own, set(_from(region.own, stretch))
        ops = [op for op in stretch if op not in later]
        ops += [new, *(op for op in stretch if op in later and op not in gone)]
        self.ops[start:stop] = [*ops, *[None] * (stop - start - len(ops))]
        self._places.update((op, i) for i, op in enumerate(ops, start))
        for op in gone:
            self.seen.update(op.outputs)
            for value in op.inputs:
                self._readers[value].discard(op)
        for value in new.inputs:
            self._readers[value].add(new)
        self._makers.update(dict.fromkeys(new.outputs, new))


def _from(sources: set[Op], ops: list[Op]) -> Iterator[Op]:
    """Those of `ops` that are among the `sources`, or depend on one."""
    made = set[Value]()
    for op in ops:
        if op in sources or not made.isdisjoint(op.inputs):
            made.update(op.outputs)
            yield op

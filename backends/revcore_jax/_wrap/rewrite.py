"""Rewriting a graph: enter its loops and branches, tile its wide regions, and cut it."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp

from revcore._base.sizes import format_size
from revcore._base.types import Array, Function
from revcore._loops.scan import scan
from revcore._program.spans import Strategy
from revcore._strategies import tiling
from revcore._strategies.loops import LONG
from revcore._strategies.strategies import Checkpoint

from .. import _private
from .._trace import analysis
from .._trace.graph import CUSTOM, Graph, Op, Role, flatten, has_loop, runner, traced
from .pieces import Cutter, Piece, work_of
from .regions import Region, with_regions_replaced
from .tiles import NoTiles, in_tiles

_ENTERED = "cond", "jit", "remat2", "scan", "shard_map"
# What JAX raises for a type that it cannot slice, such as one with an uneven sharding.
_REFUSALS = TypeError, ValueError, NotImplementedError, _private.ShardingTypeError
# A pass is recomputed already, so its pieces would run a third time.
_GAIN_IN_A_LOOP = 3


class Settings(NamedTuple):
    """How far to go.

    Attributes:
        memory: Its `slots` and its options hold for pieces and for loops.
        longest: If given, the strategy of a loop that is most of the work.
        spare: The bytes of activations that the last pieces may keep.
        shrink: How many times smaller than usual the tiles are.
    """

    memory: Checkpoint
    longest: Strategy | None = None
    spare: int = 0
    shrink: int = 1


class Note(NamedTuple):
    """One line of the report, which stands for all equal ones."""

    text: str
    changed: bool = True


@final
class Rewriter:
    """Equal regions and equal loops are rewritten once."""

    def __init__(self, settings: Settings) -> None:
        self.notes: list[Note] = []
        self._settings = settings
        self._cutter = Cutter(settings.memory.slots, settings.memory.destination)
        self._done: dict[Hashable, tuple[Any, list[Note]]] = {}

    def rewrite(
        self, graph: Graph, spare: int | None, gain: int = 1
    ) -> tuple[Graph, list[Piece]]:
        """The same function, and its pieces. The options are those of `Cutter.cut`."""
        total = sum(op.cost for op in graph.ops)

        def is_main(op: Op) -> bool:
            return 3 * op.cost >= total and op.name != "tiles" and _holds_loop(op)

        def stands_alone(op: Op) -> bool:
            return op.happens_once or op.name == "remat2" or is_main(op)

        ops = [self._entered(op, is_main(op)) for op in graph.ops]
        graph = Graph(graph.inputs, ops, graph.outputs)
        for role in Role.ACTIVE, Role.FREE:
            graph = with_regions_replaced(graph, role, self._tiled)
        graph, pieces = self._cutter.cut(graph, stands_alone, spare, gain)
        if again := [piece for piece in pieces if piece.is_recomputed]:
            kept = format_size(sum(piece.kept for piece in again))
            count = f"{len(again)} of {len(pieces)} pieces"
            self.notes.append(Note(f"Recomputed {count}, from {kept} of inputs"))
        return graph, pieces

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key in self._done:
            self.notes += self._done[key][1]
        else:
            start = len(self.notes)
            self._done[key] = make(), self.notes[start:]
        return self._done[key][0]

    def _leave(self, what: str, why: object) -> None:
        reason = str(why).strip().partition("\n")[0]
        self.notes.append(Note(f"Left {what}: {reason}", changed=False))

    def _tiled(self, regions: list[Region]) -> tuple[Region, Op] | None:
        start = len(self.notes)
        for region in regions:
            del self.notes[start:]  # Only the last reason is worth telling.
            key = region.graph.key, len(region.ops)
            if found := self._once(key, partial(self._tile, region)):
                places, op = found
                inputs = [region.graph.inputs[i] for i in places]
                return region, replace(op, inputs=inputs, outputs=region.graph.outputs)
        return None

    def _tile(self, region: Region) -> tuple[list[int], Op] | None:
        """Which of its inputs it reads, and its operation."""
        graph, widest = region.graph, region.widest
        equations = [op.equation for op in (graph.makers[widest], *region.ops)]
        source = next(filter(_private.source_of, equations), equations[0])
        what = f"{widest.aval.str_short(short_dtypes=True)} at {_private.source_of(source)}"
        if not tiling.is_wide(widest.size, region.boundary):
            entering = max((value.size for value in region.entering), default=0)
            if region.wide & set(graph.outputs) and tiling.is_wide(
                widest.size, entering
            ):
                self._leave(f"{what} whole", "it is among the results")
            return None
        try:
            tiled, loops = in_tiles(region, self._settings.shrink)
            tiled = Graph.of(tiled.ops, tiled.outputs)
            run = runner(traced(tiled, tiled.inputs))
        except (NoTiles, *_REFUSALS) as error:
            self._leave(f"{what} whole", error)
            return None
        sizes = " and ".join(
            f"{t.count} tiles of {t.size}" for t in (x.tile for x in loops)
        )
        self.notes.append(Note(f"Tiled {what}: {sizes}"))
        cost = sum(op.cost for op in region.ops)
        work = 3 * widest.nbytes // loops[0].tile.count
        op = Op("tiles", [], [], run, lambda: run, source, work, cost, extra=cost)
        return [graph.inputs.index(value) for value in tiled.inputs], op

    def _entered(self, op: Op, is_main: bool) -> Op:
        """`op`, with the code inside it rewritten."""
        if op.role is not Role.ACTIVE or not analysis.called(op.equation):
            return op
        if op.name not in _ENTERED or op.params.get("branches_platforms"):
            if is_main:
                why = (
                    "it has a custom rule"
                    if op.name in CUSTOM
                    else "its length is unknown"
                )
                self._leave(f"the loop at {_private.source_of(op.equation)}", why)
            return op
        key = op.key, is_main, *((value.aval, value.role) for value in op.inputs)
        return replace(op, **self._once(key, partial(self._enter, op, is_main)))

    def _enter(self, op: Op, is_main: bool) -> dict[str, Any]:
        """What changes in `op`."""
        start, inside = len(self.notes), list[tuple[Graph, list[Piece]]]()
        where = f"at {_private.source_of(op.equation)}"
        length = op.params["length"] if op.name == "scan" else 1
        is_scheduled = op.name == "scan" and not (
            op.happens_once
            or (length < LONG and analysis.has(op.equation, _has_policy))
        )
        spare, gain = (0 if is_main and op.name != "scan" else None), 1
        if is_scheduled or op.name == "remat2":
            spare, gain = 0, _GAIN_IN_A_LOOP

        def rewritten(jaxpr: Any, constants: Sequence[Array]) -> Graph:
            graph = flatten(jaxpr, constants, _roles_inside(op))
            inside.append(self.rewrite(graph, spare, gain))
            return inside[-1][0]

        def work() -> int:
            return max(sum(work_of(graph).values()) for graph, _ in inside)

        def run(*operands: Array) -> list[Array]:
            if not is_scheduled:
                return _rebuilt(op, rewritten, list(operands))
            body = rewritten(*_private.without_constants(op.params["jaxpr"]))
            carry = [v for v in body.inputs if v.role is Role.ACTIVE]
            saved = length * (work() + sum(value.nbytes for value in carry))
            if length < 2 or saved <= tiling.LEAST_BYTES:
                return _rebuilt(op, lambda *_: body, list(operands))
            self.notes.append(Note(f"Rescheduled the loop {where}: {length} steps"))
            memory = (is_main and self._settings.longest) or self._settings.memory
            return _rescheduled(op, body, memory, operands)

        try:
            new = runner(traced(run, op.inputs))
        except _REFUSALS as error:
            del self.notes[start:]
            self._leave(f"the {op.name} {where}", error)
            return {}
        if op.name == "scan" and op.happens_once:
            self._leave(
                f"the schedule of the loop {where}", "its effects must happen once"
            )
        if not any(note.changed for note in self.notes[start:]):
            return {"work": length * work()}
        extra = length * sum(piece.extra for _, own in inside for piece in own)
        count = _private.scan_sizes(op.equation)[1] if op.name == "scan" else 0
        carry = sum(v.nbytes for v in op.outputs[:count])
        return {
            "run": new,
            "identify": lambda: new,
            "work": min(length, 8 * math.isqrt(length)) * carry + work(),
            "extra": extra + is_scheduled * op.cost,
        }


def _holds_loop(op: Op) -> bool:
    return op.equation is not None and has_loop(op.equation)


def _has_policy(equation: Any) -> bool:
    return equation.primitive.name == "remat2" and equation.params["policy"] is not None


def _roles_inside(op: Op) -> list[Role]:
    roles = [value.role for value in op.inputs[op.name == "cond" :]]
    if op.name == "scan":
        start, count = _private.scan_sizes(op.equation)
        roles[start : start + count] = [Role.ACTIVE] * count
    return roles


def _rebuilt(op: Op, rewritten: Function, operands: list[Array]) -> list[Array]:
    """`op`, with `rewritten(jaxpr, constants)` for the code inside it."""
    params = op.params
    if op.name == "jit":
        body = rewritten(*_private.without_constants(params["jaxpr"]))
        return list(op.run(*operands, jaxpr=traced(body, op.inputs)))
    if op.name == "shard_map":
        mapped = jax.shard_map(
            lambda *arrays: tuple(rewritten(params["jaxpr"], [])(*arrays)),
            mesh=params["mesh"],
            in_specs=params["in_specs"],
            out_specs=params["out_specs"],
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        return list(mapped(*operands))

    def inner(jaxpr: Any, constants: Sequence[Array], given: list[Array]) -> Any:
        return rewritten(jaxpr, constants)(*given), None

    return list(analysis.with_inner(op.equation, inner, operands)[0])


def _rescheduled(
    op: Op, body: Graph, memory: Strategy, operands: Sequence[Array]
) -> list[Array]:
    params, arrays = op.params, list(map(jnp.asarray, operands))
    start, count = _private.scan_sizes(op.equation)

    def step(carry: list[Array], x: tuple[list[Array], Array]) -> Any:
        results = body(*arrays[:start], *carry, *x[0])
        return list(map(jnp.asarray, results[:count])), results[count:]

    # An empty array tells `scan` its length and its framework.
    xs = arrays[start + count :], jnp.zeros((params["length"], 0), bool)
    how = {name: params[name] for name in ("reverse", "unroll")}
    last, ys = scan(step, arrays[start:][:count], xs, memory=memory, **how)
    return [*last, *ys]

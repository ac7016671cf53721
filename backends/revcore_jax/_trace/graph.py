"""A jaxpr as a flat list of operations, which can be regrouped, compared and run."""

import enum
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, final

import jax
import numpy as np

from revcore._base.types import Array, Function
from revcore._strategies import tiling
from revcore._strategies.costs import ELEMENT_COST

from .. import _private
from .._arrays import is_inexact
from . import analysis

_VIEWS = frozenset(
    "convert_element_type copy reshape squeeze stop_gradient transpose".split()
)
_LOOKUPS = frozenset("dynamic_slice gather pvary slice split unstack".split())
_UNREPEATABLE = frozenset("buffer_callback pure_callback rng_uniform".split())
_DEEPEST_FREE = 24
CUSTOM = "custom_jvp_call", "custom_vjp_call"


class Role(enum.Enum):
    """Where a value comes from.

    A `FREE` one is cheaply made from integers and keys, as masks and dropout are. A
    `WEIGHT` is an argument, or a view or a part of one. All others are `ACTIVE`.
    """

    FREE = enum.auto()
    WEIGHT = enum.auto()
    ACTIVE = enum.auto()


@final
@dataclass(eq=False, slots=True)
class Value:
    """One array.

    Attributes:
        literal: Its value, if no operation makes it and nobody passes it in.
        depth: For a free one, how many large arrays in a row it would take to remake it.
    """

    aval: Any
    role: Role
    literal: Any = None
    depth: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return nbytes(self.aval)


@final
@dataclass(frozen=True, eq=False)
class Op:
    """One equation, or something that stands for several.

    Attributes:
        run: From its inputs' arrays to a list of its outputs'.
        identify: Gives what it shares with exactly those that compute the same.
        equation: The one that it runs, or stands for.
        work: The bytes that its backward needs, besides its inputs.
        cost: About how many operations it takes, and `extra` how many its replays take.
    """

    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    run: Function
    identify: Callable[[], Hashable]
    equation: Any = None
    work: int = 0
    cost: float = 0.0
    extra: float = 0.0

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.equation.params)

    @property
    def role(self) -> Role:
        return self.outputs[0].role if self.outputs else Role.ACTIVE

    @property
    def is_remade(self) -> bool:
        """Whether each reader makes its result anew: a weight's view, or a large mask."""
        if self.role is Role.FREE:
            return tiling.is_large(self.outputs[0].nbytes)
        return self.role is Role.WEIGHT and self.name in _VIEWS

    @cached_property
    def key(self) -> Hashable:
        return self.identify()

    @cached_property
    def happens_once(self) -> bool:
        """Whether it has an effect, or calls out to what may have one."""
        return self.equation is not None and _happens_once(self.equation)


@final
@dataclass(frozen=True, eq=False)
class Graph:
    """A function of arrays."""

    inputs: Sequence[Value]
    ops: Sequence[Op]
    outputs: Sequence[Value]

    @classmethod
    def of(cls, ops: Sequence[Op], outputs: Sequence[Value]) -> "Graph":
        """These operations alone. What they read from others becomes the inputs."""
        made = {value for op in ops for value in op.outputs}
        read = (
            v for op in ops for v in op.inputs if v not in made and v.literal is None
        )
        return cls(list(dict.fromkeys(read)), ops, outputs)

    def __call__(self, *arrays: Array) -> list[Array]:
        env = dict(zip(self.inputs, arrays, strict=True))
        for op in self.ops:
            results = op.run(*(env.get(value, value.literal) for value in op.inputs))
            env.update(zip(op.outputs, results, strict=True))
        return [env.get(value, value.literal) for value in self.outputs]

    @cached_property
    def makers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    @cached_property
    def key(self) -> Hashable:
        """Equal for graphs that compute the same from inputs of the same types."""
        numbers = {v: i for i, v in enumerate([*self.inputs, *self.makers])}

        def names(values: Iterable[Value]) -> Hashable:
            return tuple(numbers[v] if v in numbers else _literal(v) for v in values)

        types = tuple((value.aval, value.role) for value in self.inputs)
        return (
            types,
            *((op.key, names(op.inputs)) for op in self.ops),
            names(self.outputs),
        )

    def pruned(self) -> "Graph":
        """Without the operations that nothing needs."""
        wanted, ops = set(self.outputs), []
        for op in reversed(self.ops):
            if not wanted.isdisjoint(op.outputs) or op.happens_once:
                wanted.update(op.inputs)
                ops.append(op)
        return replace(self, ops=ops[::-1])

    def part(self, ops: Sequence[Op], outputs: Sequence[Value]) -> "Graph":
        """Some of its operations, after those that they had better repeat than read."""
        seen, ordered = set(ops), []

        def sources(op: Op) -> Iterator[Op]:
            makers = (self.makers.get(value) for value in op.inputs)
            return (m for m in makers if m and m not in seen and m.is_remade)

        path = [(op, sources(op)) for op in reversed(ops)]
        while path:
            if (source := next(path[-1][1], None)) is None:
                ordered.append(path.pop()[0])
            else:
                seen.add(source)
                path.append((source, sources(source)))
        return Graph.of(ordered, outputs)


def nbytes(aval: Any) -> int:
    is_array = isinstance(aval, jax.core.ShapedArray)
    return int(aval.size * aval.dtype.itemsize) if is_array else 0


def traced(fn: Function, values: Iterable[Value]) -> Any:
    """The closed jaxpr of `fn`, for arrays like these."""
    return jax.make_jaxpr(lambda *arrays: fn(*arrays))(*(v.aval for v in values))


def runner(closed: Any) -> Function:
    jaxpr, constants = _private.without_constants(closed)
    return lambda *arrays: _private.evaluate(jaxpr, constants, arrays)


def flatten(
    jaxpr: Any,
    constants: Sequence[Array],
    roles: Sequence[Role] | None = None,
    *,
    with_rules: bool = True,
) -> Graph:
    """The code from `without_constants`, with the calls inlined that only call.

    Args:
        roles: Of its arguments, which are weights by default.
        with_rules: Whether keys tell apart custom rules that have the same forward.
    """
    ops: list[Op] = []

    def inline(
        jaxpr: Any, constants: Sequence[Array], given: list[Value]
    ) -> list[Value]:
        known = [Value(jax.typeof(x), Role.FREE, x) for x in constants]
        env = dict(zip(_private.parameters(jaxpr), known + given, strict=True))

        def read(atom: Any) -> Value:
            is_literal = _private.is_literal(atom)
            return Value(atom.aval, Role.FREE, atom.val) if is_literal else env[atom]

        for equation in jaxpr.eqns:
            inputs = list(map(read, equation.invars))
            if inner := _plain_call(equation):
                outputs = inline(*inner[:2], inputs[inner[2] :])
            else:
                role, depth = _role(equation, inputs)
                outputs = [Value(v.aval, role, depth=depth) for v in equation.outvars]
                run = partial(_private.bind, equation)
                identify = partial(_identify, equation, with_rules)
                name = equation.primitive.name
                cost, _ = analysis.effort([equation], ELEMENT_COST)
                ops.append(Op(name, inputs, outputs, run, identify, equation, 0, cost))
            env.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    avals = [var.aval for var in _private.parameters(jaxpr)[len(constants) :]]
    inputs = [
        Value(aval, role if is_inexact(aval) else Role.FREE)
        for aval, role in zip(avals, roles or [Role.WEIGHT] * len(avals), strict=True)
    ]
    return Graph(inputs, ops, inline(jaxpr, constants, inputs)).pruned()


def _plain_call(equation: Any) -> tuple[Any, list[Array], int] | None:
    """Its code and constants, and how many of its first operands that does not take."""
    name, params = equation.primitive.name, equation.params
    if inner := analysis.inlinable(equation):
        return *inner, 0
    if name == "remat2" and params["policy"] is None and not _happens_once(equation):
        is_open = not analysis.has(equation, lambda e: e.primitive.name == "while")
        return (params["jaxpr"], [], 0) if is_open else None
    if name == "cond" and params.get("branches_platforms") == (("mosaic",), None):
        return *_private.without_constants(params["branches"][1]), 1  # `jnp.diagonal`
    return None


def _role(equation: Any, inputs: list[Value]) -> tuple[Role, int]:
    """That of its results, and their depth."""
    name, roles = equation.primitive.name, {value.role for value in inputs}
    if Role.ACTIVE in roles or not equation.outvars or _happens_once(equation):
        return Role.ACTIVE, 0
    size = nbytes(equation.outvars[0].aval)
    if Role.WEIGHT in roles:
        is_part = name in _LOOKUPS and size <= inputs[0].nbytes
        return Role.WEIGHT if name in _VIEWS or is_part else Role.ACTIVE, 0
    if not tiling.is_large(size):
        return Role.FREE, 0
    depth = 1 + max((value.depth for value in inputs), default=0)
    is_costly = depth > _DEEPEST_FREE or has_loop(equation)
    return (Role.ACTIVE, 0) if is_costly else (Role.FREE, depth)


def _happens_once(equation: Any) -> bool:
    def is_unrepeatable(equation: Any) -> bool:
        return equation.primitive.name in _UNREPEATABLE

    return (
        _private.has_effects(equation)
        or is_unrepeatable(equation)
        or analysis.has(equation, is_unrepeatable)
    )


def has_loop(equation: Any) -> bool:
    def is_loop(equation: Any) -> bool:
        return equation.primitive.name in ("scan", "while")

    return is_loop(equation) or analysis.has(equation, is_loop)


class HiddenInput(Exception):
    """A custom rule closes over a traced array, and so works only in the trace it is in."""


def derivative(equation: Any) -> Any:
    """The closed jaxpr of a custom rule, or `None` if that raises.

    It takes the operands, and then either the tangents of those that have any, or the
    cotangents of such results. It gives the others.
    """
    types = [atom.aval for atom in equation.invars]
    hoisted = equation.params["num_consts"]
    moving = [i for i, t in enumerate(types) if is_inexact(t) and i >= hoisted]
    is_forward = equation.primitive.name == "custom_jvp_call"

    def rule(operands: list[Array], vectors: list[Array]) -> Any:
        def floats(*own: Array) -> list[Array]:
            given = dict(enumerate(operands)) | dict(zip(moving, own, strict=True))
            return list(filter(is_inexact, _private.bind(equation, *given.values())))

        at = [operands[i] for i in moving]
        if is_forward:
            return jax.jvp(floats, at, vectors)[1]
        return jax.vjp(floats, *at)[1](vectors)

    results = [var.aval for var in equation.outvars if is_inexact(var.aval)]
    vectors = [types[i] for i in moving] if is_forward else results
    try:
        closed = jax.make_jaxpr(rule)(types, vectors)
    except jax.errors.UnexpectedTracerError as error:
        raise HiddenInput from error
    except Exception:  # A rule that is never used may be anything.
        return None
    if any(map(_private.is_traced, closed.consts)):
        raise HiddenInput
    return closed


@final
@dataclass(frozen=True, eq=False)
class _Same:
    """Equal only for one and the same object, which it keeps alive."""

    thing: object

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def _literal(value: Value) -> Hashable:
    x = value.literal
    is_key = jax.dtypes.issubdtype(value.aval.dtype, jax.dtypes.extended)
    if isinstance(x, jax.Array) and (
        is_key or value.size > 64 or _private.is_traced(x)
    ):
        return _Same(x)
    return value.aval, hashlib.blake2b(np.asarray(x).tobytes()).digest()


def _identify(equation: Any, with_rules: bool) -> Hashable:
    def frozen(x: Any) -> Hashable:
        if _private.is_closed_jaxpr(x):
            return flatten(*_private.without_constants(x), with_rules=with_rules).key
        if _private.is_jaxpr(x):
            return flatten(x, [], with_rules=with_rules).key
        return tuple(map(frozen, x)) if isinstance(x, tuple | list) else x

    params = dict(equation.params)
    if equation.primitive.name in CUSTOM:
        params = {name: params[name] for name in ("call_jaxpr", "num_consts")}
        if with_rules:
            if (rule := derivative(equation)) is None:
                return _Same(equation)
            code = _private.without_constants(rule)
            params["rule"] = flatten(*code, with_rules=False).key
    key = equation.primitive, equation.ctx, frozen(sorted(params.items()))
    try:
        hash(key)
    except TypeError:
        return _Same(equation)
    return key

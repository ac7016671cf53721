"""Reading, running and cutting jaxprs."""

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from revcore._base.types import Array

from .names import (
    JAX,
    core,
    jax_core,
    partial_eval,
    source_info_util,
)


@JAX.explained()
def without_constants(closed: Any) -> tuple[Any, list[Array]]:
    """What `make_jaxpr` gave, as code that holds no array, and those arrays."""
    # From JAX 0.11 on a jaxpr holds its constants, so they become its first arguments.
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=[], invars=parameters(jaxpr)), list(closed.consts)


def evaluate(jaxpr: Any, constants: Sequence[Array], arguments: Sequence[Array]) -> Any:
    """Run the code from `without_constants`."""
    return jax_core.eval_jaxpr(jaxpr, [], *constants, *arguments)


def bind(equation: Any, *operands: Array, **changes: Any) -> list[Array]:
    """Run one equation as `evaluate` would, with these of its parameters changed."""
    primitive, source = equation.primitive, equation.source_info
    params = primitive.get_bind_params(equation.params | changes)
    names = source_info_util.current_name_stack() + source.name_stack
    context = source_info_util.user_context(source.traceback, name_stack=names)
    with context, equation.ctx.manager:
        results = primitive.bind(*operands, **params)
    return list(results) if primitive.multiple_results else [results]


def source_of(equation: Any) -> str:
    """The file and the line of the user's code that made it, if JAX knows them."""
    place = source_info_util.summarize(equation.source_info).rpartition(" (")[0]
    return os.path.basename(place).rpartition(":")[0]


@JAX.explained()
def rewired(
    jaxpr: Any, arguments: Sequence[int], results: Sequence[int] | None = None
) -> Any:
    """The code from `without_constants`, with only these arguments and results."""
    return jaxpr.replace(
        invars=[jaxpr.invars[i] for i in arguments],
        outvars=jaxpr.outvars
        if results is None
        else [jaxpr.outvars[i] for i in results],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )


@JAX.explained()
def scan_sizes(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_carry" in (params := equation.params):  # Before JAX 0.11.
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = SimpleNamespace(**params).ft_in.unpack()
    return len(constants), len(carry)


def parameters(jaxpr: Any) -> list[Any]:
    """The variables of a jaxpr's constants, and then of its arguments."""
    return [*jaxpr.constvars, *jaxpr.invars]


@JAX.explained()
def cut(jaxpr: Any, groups: Sequence[Sequence[Any]]) -> list[Any]:
    """A jaxpr for each group of `jaxpr`'s equations, which gives what later ones read."""
    parts, wanted = [], set(variables(jaxpr.outvars))
    for group in reversed(groups):
        made = dict.fromkeys(v for equation in group for v in equation.outvars)
        read = dict.fromkeys(
            v for e in group for v in variables(e.invars) if v not in made
        )
        outputs = [v for v in made if v in wanted]
        effects = frozenset().union(*(equation.effects for equation in group))
        debug = jaxpr.debug_info.with_unknown_names()
        parts.append(core.Jaxpr([], list(read), outputs, list(group), effects, debug))
        wanted.update(read)
    return parts[::-1]


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not is_literal(atom)]


def is_literal(atom: object) -> bool:
    return isinstance(atom, core.Literal)


def is_jaxpr(x: object) -> bool:
    return isinstance(x, core.Jaxpr)


def is_closed_jaxpr(x: object) -> bool:
    return isinstance(x, core.ClosedJaxpr)


def jaxprs_in(params: dict[str, Any]) -> list[Any]:
    return list(core.jaxprs_in_params(params))


def needed(closed: Any, wanted: Sequence[bool]) -> list[bool]:
    """Which arguments these results need. It follows a scan's carry."""
    return list(partial_eval.dce_jaxpr_consts(closed.jaxpr, list(wanted))[2])


def does_io(jaxpr: Any) -> bool:
    """Whether it has an `io_callback`. JAX exports no name for that effect."""
    return any(type(effect).__name__.endswith("IOEffect") for effect in jaxpr.effects)


def has_effects(equation: Any) -> bool:
    """Whether it does more than give its results. JAX counts a collective too."""
    return any(
        type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects
    )

"""What the frameworks' `Sequential` containers share."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast, final

from ._base.backend import backend_of, describe, framework_of
from ._base.callables import find, substitute
from ._base.errors import Label, warn
from ._base.types import Array, Exact, Function, State
from ._chunked import Chunked
from ._program.program import flatten_steps, name_of_step, not_a_step
from ._program.spans import Strategy
from ._run import Result, forward, inverse, run
from ._steps.steps import Bijection, Coupling, Layer, Repeat, Step, Steps

Templates: TypeAlias = tuple[Step, ...]


@final
@dataclass(frozen=True)
class Part:
    """Stands in a step for a module or an array that the container owns.

    Its attributes make the part's name in a checkpoint, so they must never change.

    Attributes:
        position: The step's, in the flattened list.
        field: The step's argument that holds the part.
        index: Which of the parts in that argument it is; `None` if it is the argument.
    """

    position: int
    field: str
    index: int | None

    def __call__(self, *_: Any) -> Any:
        raise AssertionError("A template is filled in before it runs")


def take_apart(steps: Steps, kind: Any) -> tuple[Templates, dict[Part, Any]]:
    """The steps with a `Part` for each instance of `kind` in them, and those."""
    templates = []
    parts = {}
    for position, step in enumerate(flatten_steps(steps)):
        if not isinstance(step, Step):
            raise not_a_step(Label((position,), name_of_step(step)), step)
        changes = {}
        for field in dataclasses.fields(step):
            held = getattr(step, field.name)
            changes[field.name], own = _hollow(held, kind, position, field.name)
            parts.update(own)
        templates.append(dataclasses.replace(step, **changes))
    return tuple(templates), parts


def _hollow(
    held: Any, kind: Any, position: int, field: str
) -> tuple[Any, dict[Part, Any]]:
    parts: dict[Part, Any] = {}

    def stand_in(item: Any) -> Any:
        if _is_building_us(item):
            return item
        known = (part for part, other in parts.items() if other is item)
        part = next(known, Part(position, field, None if item is held else len(parts)))
        parts[part] = item
        return part

    return substitute(held, kind, stand_in), parts


def _is_building_us(module: object) -> bool:
    """Whether one of the module's methods is running, as a parent's `__init__` is.

    A step may use the container's parent, but to own that would be a cycle.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if (
            frame.f_code.co_varnames[:1] == ("self",)
            and frame.f_locals.get("self") is module
        ):
            return True
        frame = frame.f_back
    return False


def warn_of_unowned(
    templates: Templates, kind: Any, holds_us: Callable[[Any], bool]
) -> None:
    """Warn of each module that was taken for the container's parent, and is not."""
    for module in find(templates, kind):
        if not (holds_us(module) or _is_building_us(module)):
            warn(
                f"This Sequential was built inside a method of {type(module).__name__}, "
                "and so does not own that module, whose weights are neither among its "
                "parameters nor saved with it. Build it outside that module's methods."
            )


def put_together(templates: Templates, fetch: Callable[[Part], Any]) -> list[Step]:
    """The steps, with the parts that the container holds now."""
    return [substitute(step, Part, fetch) for step in templates]


class Container:
    """What the frameworks' modules of steps have in common."""

    _is_container = True
    memory: Strategy
    exact: Exact
    split_axis: int | None

    def inverse(self, *state: State, **keywords: Any) -> State:
        """As `revcore.inverse`."""
        return self._invoke(inverse, state, keywords)

    def run(
        self, *state: State, inverse: bool = False, batch_dims: int = 1, **keywords: Any
    ) -> Result:
        """As `revcore.run`."""
        entry = partial(run, inverse=inverse, batch_dims=batch_dims)
        return cast(Result, self._invoke(entry, state, keywords))

    def __len__(self) -> int:
        return len(self._steps())

    def __iter__(self) -> Iterator[Step]:
        """The steps, flattened. A `Repeat` is one."""
        return iter(self._steps())

    def __getitem__(self, index: int | slice) -> Any:
        """One step; or for a slice a container of steps, which shares their modules."""
        if not isinstance(index, slice):
            return self._steps()[index]
        maker: Any = type(self)
        return maker(
            self._steps()[index],
            memory=self.memory,
            exact=self.exact,
            split_axis=self.split_axis,
        )

    def __bool__(self) -> bool:
        return True  # Like any module, even with no steps.

    def _steps(self) -> list[Step]:
        """The steps, with the modules and arrays that the container holds now."""
        raise NotImplementedError

    def _invoke(self, entry: Function, args: Any, keywords: dict[str, Any]) -> Any:
        """`Invocation.call`, with the steps that the container holds now."""
        raise NotImplementedError


@final
@dataclass(frozen=True)
class Invocation:
    """One call of a container.

    Attributes:
        code_of: Gives the function whose signature is that of calling a module.
        keywords: The keyword arguments, for the functions that take them.
    """

    container: Container
    code_of: Callable[[Function], Function]
    keywords: Mapping[str, Any]

    def call(self, entry: Function, steps: list[Step], args: tuple[Any, ...]) -> Any:
        """Run `forward`, `inverse` or `run`."""
        state = self._split(args[0] if len(args) == 1 else args)
        own = self.container
        unused = set(self.keywords)
        steps = [self._route(step, unused) for step in steps]
        # What a Repeat's steps take is known only once its body has run.
        if not any(isinstance(step, Repeat) for step in steps):
            _refuse(unused)
        result = entry(steps, state, memory=own.memory, exact=own.exact)
        _refuse(unused)
        if entry in (forward, inverse):
            return self._join(result)
        return result._replace(state=self._join(result.state))

    def _route(self, step: Any, unused: set[str]) -> Any:
        """`step`, with each keyword bound to those of its functions that take it."""
        if not self.keywords:
            return step
        if isinstance(step, Repeat):

            def body(x: Any) -> Steps:
                return [self._route(one, unused) for one in flatten_steps(step.body(x))]

            return dataclasses.replace(step, body=body)
        names = {
            Coupling: ["branch"],
            Layer: ["fn"],
            Bijection: ["forward", "inverse", "log_det"],
        }
        changes = {}
        for name in names.get(type(step), []):
            if (fn := getattr(step, name)) is not None and (
                taken := self._taken_by(fn)
            ):
                changes[name] = partial(fn, **taken)
                unused.difference_update(taken)
        return dataclasses.replace(step, **changes) if changes else step

    def _taken_by(self, fn: Function) -> dict[str, Any]:
        bound = fn if isinstance(fn, partial) else partial(fn)
        inner = bound.func.fn if isinstance(bound.func, Chunked) else bound.func
        code = partial(self.code_of(inner), *bound.args, **bound.keywords)
        try:
            _, *parameters = everything = inspect.signature(code).parameters.values()
        except ValueError:  # Built in, or takes nothing.
            return {}
        if any(p.kind is p.VAR_KEYWORD for p in everything):
            return dict(self.keywords)
        # The first parameter is the stream.
        named = {
            p.name
            for p in parameters
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        return {name: value for name, value in self.keywords.items() if name in named}

    def _split(self, x: Array) -> State:
        axis = self.container.split_axis
        if axis is None:
            return x
        if not framework_of(x) or not -x.ndim <= axis < x.ndim or x.shape[axis] % 2:
            raise ValueError(
                f"Sequential(split_axis={axis}) halves one array along that axis, but "
                f"got {describe(x)}. Pass one array of even size there, or leave "
                "`split_axis` out and pass the streams."
            )
        half = x.shape[axis] // 2
        before = (slice(None),) * (axis % x.ndim)
        return x[(*before, slice(half))], x[(*before, slice(half, None))]

    def _join(self, state: State) -> State:
        if (axis := self.container.split_axis) is None or not isinstance(
            state, tuple | list
        ):
            return state
        return backend_of(state[0]).xp.concat(state, axis=axis)


def _refuse(unused: set[str]) -> None:
    if unused:
        raise TypeError(
            f"Sequential got the keyword {', '.join(map(repr, sorted(unused)))}, which "
            "none of its steps takes. Check the spelling, or add it to the signature "
            "of the branches that need it."
        )

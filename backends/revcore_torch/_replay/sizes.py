"""Measuring a step as it runs, for a `Budget` or for `plan`. It runs only once."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from revcore._base.callables import find, parts_of
from revcore._base.state import Streams
from revcore._numerics.grid import is_exact, read
from revcore._program.steps import BoundStep
from revcore._strategies import online
from revcore._strategies.keeping import Keeping, Sizes

from .._budget.meter import Meter, by_address, state_bytes
from .._context.tracker import LongContainer
from .frame import Frame
from .parcel import held_by

T = TypeVar("T")

_MOST_KINDS = 1024


class Subject(NamedTuple):
    """What is known of a step before it runs.

    Attributes:
        kind: The same for steps that allocate alike.
        given: The tensors that it takes.
        besides: The bytes that its replay needs and does not allocate, such as its input.
        is_wrapped: Whether it is a wrapped layer, which no estimate may refuse a budget.
    """

    kind: Hashable
    given: Sequence[Tensor]
    besides: int
    is_wrapped: bool = False


def subject_of(step: BoundStep, state: Streams) -> Subject:
    views = list(map(read, state))
    shapes = tuple((x.shape, x.dtype, x.requires_grad) for x in views)
    # An accumulator has its planes beside its view.
    besides = state_bytes(state) + is_exact(state) * state_bytes(state, views=True)
    return Subject((type(step), shapes, _outline(step.holder, 1)), views, besides)


def _outline(holder: object, depth: int) -> Hashable:
    """The code and the shapes in plain sight. A large model takes no longer."""
    found: list[Any] = []
    for x in find(holder, (Tensor, nn.Module, FunctionType, int, LongContainer)):
        if isinstance(x, Tensor):
            found.append(() if nn.parameter.is_lazy(x) or x.is_nested else x.shape)
        elif isinstance(x, nn.Module):
            weights = list(itertools.islice(x.parameters(), 65))
            is_known = 0 < len(weights) < 65
            found.append((type(x), _outline(weights[:8], 0), len(weights)))
            found.append(sum(p.numel() for p in weights if not nn.parameter.is_lazy(p)))
            found.append(None if is_known else id(x))
        elif isinstance(x, FunctionType):
            found.append((x.__code__, depth and _outline(parts_of(x)[:8], depth - 1)))
        else:
            found.append(x if isinstance(x, int) else id(x))
    return tuple(found)


def measured(
    record: Callable[[], T],
    frame: Frame,
    state: Streams,
    subject: Subject,
    keeping: Keeping,
    known: dict[Hashable, Sizes],
) -> tuple[T, Sizes]:
    """What `record` gives, which leaves `frame` its residuals, and the step's sizes.

    Only the first step of a kind is watched as it allocates.
    """
    size, meter = state_bytes(state), None
    if (like := known.get(subject.kind)) is not None:
        need = like.work + size
        keeping.make_room(lambda: need)
        result = record()
    else:
        spare = subject.besides

        def watch(alive: int, new: int) -> None:
            keeping.make_room(lambda: spare + alive + 2 * new)

        with Meter(watch) as meter:
            result = record()
    saved, held = count_residuals(frame, subject.given, keeping)
    keeping.note(frame.context.held())
    if like is None:
        assert meter is not None
        step: Any = frame.step
        weight = max((x.nbytes for x in frame.weights()), default=0)
        work = subject.besides + online.layer_work(
            state_bytes(state, views=True),
            saved,
            meter.peak,
            meter.largest,
            weight,
            getattr(step, "tile_work", 0),
        )
        if len(known) >= _MOST_KINDS:
            known.clear()
        doubt = max(work - meter.peak, 0) * subject.is_wrapped
        like = Sizes(size, saved, held, work, meter.cost + 1.0, doubt)
        known[subject.kind] = like
    # What a step saves may depend on the data, as a routed layer's does.
    work = like.work - like.saved + saved
    return result, like._replace(state=size, saved=saved, held=held, work=work)


def count_residuals(
    frame: Frame, given: Sequence[Tensor], keeping: Keeping
) -> tuple[int, int]:
    """The bytes that only the step's graph holds, without its inputs and with them."""
    inputs = by_address(given)
    older = by_address(frame.context.modules.watched, frame.outside())
    found = by_address([held_by(residual.tensor) for residual in frame.residuals()])
    own = {k: group for k, group in found.items() if k in inputs or k not in older}
    for key, group in own.items():
        keeping.note_shared([*inputs.get(key, ()), *group])
    sizes = {key: group[0].nbytes() for key, group in own.items()}
    return sum(n for key, n in sizes.items() if key not in inputs), sum(sizes.values())

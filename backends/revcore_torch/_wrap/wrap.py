"""`wrap`: a strategy for the layers of a model that runs its own loop."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, final

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from revcore._base.backend import describe
from revcore._base.callables import name_of
from revcore._base.errors import Label, warn
from revcore._program.spans import Kind, Outline, Schedule, Span, Strategy
from revcore._run import check_strategy
from revcore._strategies.costs import Profile
from revcore._strategies.strategies import Budget, Checkpoint

from .. import _private
from .._budget import cache
from .._budget.profiling import Profiler
from .._context.settings import Settings
from .._execute import can_replay, warn_of_duals
from .._replay.modes import new_runner
from .._replay.options import CallOptions
from .._replay.span import SpanRunner
from .layer_call import LayerCall

_CHECKPOINT = Checkpoint()


class Visit(NamedTuple):
    """A layer's position, and how often this forward has called it before."""

    position: int
    earlier: int


def wrap(layers: Iterable[nn.Module], *, memory: Strategy = _CHECKPOINT) -> "Wrapping":
    """Save memory in a model that calls `layers` in a loop of its own.

    The layers stay the objects that they are, with the same `state_dict` keys, and may
    take and return any pytrees. Where a layer's input is not the previous one's output,
    it is kept. Copies and pickles of the model are not wrapped.

    Args:
        layers: A `ModuleList`, or any modules, in the order in which they run.
        memory: `Checkpoint()`, `Checkpoint(slots)` or `Budget(size)`. Since nothing can
            be inverted, `Reverse()` keeps each layer's input.

    Returns:
        A handle. Its `remove()` undoes this, as does leaving it as a context manager.

    Raises:
        TypeError: In the forward, if a layer changes an argument such as a key-value
            cache, which a replay would change again.
    """
    check_strategy(memory)
    modules = list(layers) if isinstance(layers, Iterable) else []
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError(
            f"`wrap` takes the layers that a model loops over, but got {describe(layers)}. "
            "Pass a list of modules, such as `model.transformer.h`."
        )
    for position, module in enumerate(modules):
        if isinstance(getattr(_private.call_override(module), "__self__", None), _Hook):
            raise ValueError(
                f"Layer {position} ({name_of(module)}) is wrapped already. Call "
                "`remove()` on the handle that `wrap` returned first."
            )
    return Wrapping(modules, memory)


@final
class Wrapping:
    """What `wrap` returns."""

    def __init__(self, layers: Sequence[nn.Module], memory: Strategy) -> None:
        self.layers, self.memory = layers, memory
        self.token = object()  # Equal layers may run in different loops.
        self._local = threading.local()
        positions = {module: layers.index(module) for module in layers}
        seen: Counter[int] = Counter()
        self.visits: list[Visit] = []
        for module in layers:
            self.visits.append(Visit(positions[module], seen[positions[module]]))
            seen[positions[module]] += 1
        self._hooks = [_Hook(self, module, i) for module, i in positions.items()]

    def remove(self) -> None:
        """Leave the layers as they were. Forwards already made can still go backward."""
        while self._hooks:
            self._hooks.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @_private.never_compiled
    def _call(self, hook: "_Hook", args: Any, kwargs: Any) -> Any:
        if not can_replay(self.memory):
            warn_of_duals(self.memory, result := hook.inner(*args, **kwargs))
            return result
        label = Label((hook.position,), name_of(hook.module))
        forward: _Forward | None = getattr(self._local, "forward", None)
        call = LayerCall(
            label,
            hook.module,
            hook.inner,
            args,
            kwargs,
            forward.outputs if forward else [],
        )
        if forward is None or not (call.follows or hook.position > forward.position):
            self._local.forward = None
            if forward is not None:
                forward.end()
            forward = self._local.forward = _Forward(self, call)
        return forward.run(hook.position, call)


@final
class _Hook:
    """Takes the calls of one layer, outside its own hooks."""

    def __init__(self, wrapping: Wrapping, module: nn.Module, position: int) -> None:
        self._wrapping, self.module, self.position = wrapping, module, position
        self._previous = _private.call_override(module)
        self.inner = self._previous or _private.own_call(module)
        _private.set_call_override(module, self.call)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapping._call(self, args, kwargs)

    def remove(self) -> None:
        _private.set_call_override(self.module, self._previous)


@final
class _Forward:
    """How far one forward of the model has come. It holds no tensor alive."""

    def __init__(self, wrapping: Wrapping, first: LayerCall) -> None:
        self.outputs: list[tuple[weakref.ref[Tensor], int]] = []
        self.position = -1
        self._wrapping, self._memory = wrapping, wrapping.memory
        self._options = CallOptions(self._memory.guard, self._memory, first.state)
        self._seen: Counter[int] = Counter()
        self._visits: list[Visit] = []
        self._runner: Any = lambda: None
        self._span: Span | None = None
        self._key: Hashable = None
        self._learn: Callable[[tuple[Profile, ...]], None]
        self._held: dict[StorageWeakRef, int] = {}
        self._expected: dict[Visit, Profile] = {}
        if isinstance(self._memory, Budget):
            self._key = (
                wrapping.token,
                cache.cache_key(self._options, wrapping.layers, first.arguments),
            )
        self._spans = self._plan()

    def run(self, position: int, call: LayerCall) -> Any:
        visit = Visit(position, self._seen[position])
        self._seen[position] += 1
        self.position, self.outputs = position, []
        runner = (
            self._profiler(visit, call)
            if self._spans is None
            else self._runner_for(visit, call)
        )
        self._held = call.held()
        if runner is None:
            self.outputs = call.outputs_of(result := call.directly())
        else:
            runner.settings = Settings(call.state, self._memory.replay_context)
            self._runner = weakref.ref(runner)
            result, self.outputs = call.through(runner)
            runner.settings.forget_casts()
        if visit == self._wrapping.visits[-1]:
            if isinstance(runner, Profiler):
                runner.review()
            self._options.settle()
        return result

    def end(self) -> None:
        """Another forward starts, perhaps before this one's backward."""
        if isinstance(runner := self._runner(), Profiler) and not runner.is_over:
            self._learn(runner.profiles())

    def _plan(self) -> dict[Visit, Span] | None:
        """Each expected call's span, or `None` if the layers must be measured first."""
        visits: Sequence[Visit] = self._wrapping.visits
        spans: Sequence[Span]
        if isinstance(self._memory, Schedule):
            spans = self._memory.spans([Outline(Kind.OPAQUE)] * len(visits))
            # The loop may go round again, so only a lone last layer is safe to keep.
            last = spans[-1]
            if last.mode == "keep" and not 0 < last.start == last.stop - 1:
                spans = [*spans[:-1], last._replace(mode="recompute")]
        elif isinstance(self._memory, Budget) and (known := cache.recall(self._key)):
            self._expected = known
            visits, spans = list(known), self._memory.spans(tuple(known.values()))
        else:
            return None
        return {
            visit: span for span in spans for visit in visits[span.start : span.stop]
        }

    def _runner_for(self, visit: Visit, call: LayerCall) -> SpanRunner | None:
        assert self._spans is not None
        previous, self._span = self._span, self._spans.get(visit)
        expected = self._expected.get(visit)
        cut_short = self._span is previous and not call.follows
        if self._expected and (
            expected is None
            or (cut_short and expected.follows and previous and previous.mode != "keep")
        ):
            self._expected = {}
            cache.remember(self._key, None)
            warn(
                f"{call.label}: this forward takes another course than the one that its "
                "Budget was planned for, and may exceed it. The next is planned afresh."
            )
        span = self._span or Span("recompute", 0, 1)
        if span.mode == "keep":
            return None
        if call.follows and span is previous and (runner := self._runner()):
            return runner  # type: ignore[no-any-return]
        return new_runner(self._options, span, call.restart())

    def _profiler(self, visit: Visit, call: LayerCall) -> Profiler:
        assert isinstance(self._memory, Budget)
        profiler: Profiler | None = self._runner()
        fresh = profiler is None or profiler.is_over
        if profiler is None or fresh:
            self._visits = []
            self._learn = partial(
                _learn, self._key, self._wrapping.visits, self._visits
            )
            profiler = Profiler(self._options, self._memory, self._learn)
        # An argument that the last call did not have is kept whatever the plan.
        new = sum(size for key, size in call.held().items() if key not in self._held)
        if fresh or new or not call.follows:
            profiler.start(call.restart(), new)
        self._visits.append(visit)
        return profiler


def _learn(
    key: Hashable,
    expected: Sequence[Visit],
    seen: Sequence[Visit],
    profiles: Sequence[Profile],
) -> None:
    """Remember the profiles. A layer that was skipped counts as the largest of them."""
    known = dict(zip(seen, profiles, strict=True))
    if known.keys() <= set(expected):
        largest = max(profiles, key=lambda p: (p.saved, p.follows))
        known = {visit: known.get(visit, largest) for visit in expected}
    cache.remember(key, known)

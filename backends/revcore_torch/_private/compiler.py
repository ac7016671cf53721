"""Entering, leaving and questioning `torch.compile`, without importing it."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch

from revcore._base.private import is_gone

from .names import explained, found, internals

F = TypeVar("F", bound=Callable[..., Any])
compiler_is_loaded = functools.partial(sys.modules.__contains__, "torch._dynamo")
"""Whether anything can have been compiled. Importing the compiler takes seconds."""


def has_compiled() -> bool:
    """Whether the compiler has been given any frame since it was last reset."""
    return (
        getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0
    )


def _ways_out() -> tuple[Any, ...]:
    """All that keeps the compiler out of revcore's own code."""
    frames: Any = internals._C._dynamo.eval_frame
    return (
        frames.get_eval_frame_callback,
        frames.set_code_exec_strategy,
        frames._FrameExecStrategy,
        frames._FrameAction.SKIP,
        frames._FrameAction.DEFAULT,
        internals._compile._disable_dynamo,
    )


def _refuse_the_compiler() -> None:
    if has_compiled():
        with explained():
            _ways_out()


_CAN_LEAVE = not is_gone(found(_ways_out))
compiler_callback = _ways_out()[0] if _CAN_LEAVE else _refuse_the_compiler
"""What `torch.compile` hands new frames to, or `None` outside it.

If a way out of the compiler has gone, this raises once anything has been compiled.
"""


def _skip(fn: Callable[..., Any], *, callees: Literal["SKIP", "DEFAULT"]) -> None:
    """Have the compiler pass over the frames of `fn`."""
    if _CAN_LEAVE:
        frames: Any = internals._C._dynamo.eval_frame
        actions = frames._FrameAction.SKIP, getattr(frames._FrameAction, callees)
        frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(*actions))


def _hidden(fn: Callable[..., Any]) -> Any:
    """`fn`, with the compiler turned off while it runs."""
    return internals._compile._disable_dynamo(fn) if _CAN_LEAVE else found(_ways_out)


def callback_of(compiled: Any) -> Any:
    """The `compiler_callback` under which a function from `torch.compile` runs."""
    context = inspect.getclosurevars(compiled).nonlocals
    return context.get("callback")


def compiled_by(
    callback: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`fn`'s result, under the `torch.compile` that had this `compiler_callback`."""
    switch = internals._C._dynamo.eval_frame.set_eval_frame
    previous = switch(callback)
    try:
        return fn(*args, **kwargs)
    finally:
        switch(previous)


def compiled_source(fn: object) -> Any:
    """What `torch.compile` made `fn` from, or `None`."""
    return getattr(fn, "_torchdynamo_orig_callable", None)


def as_compiled(call: F, source: object) -> F:
    """`call`, with `source` for its `compiled_source`."""
    call._torchdynamo_orig_callable = source  # type: ignore[attr-defined]
    return call


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` wrapped in `module`, or `module`."""
    return getattr(module, "_orig_mod", module)


def never_traced(fn: F) -> F:
    """`never_compiled` at no cost, for a function that only Torch's own C++ calls."""
    _skip(fn, callees="SKIP")
    return fn


def never_compiled(fn: F) -> F:
    """`fn`, run eagerly even under `torch.compile`. Compiled branches stay compiled."""
    hidden = _hidden(fn)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or compiler_callback() is not None:
            return hidden(*args, **kwargs)
        return fn(*args, **kwargs)

    return cast(F, call)


def outside_graph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`never_compiled`, but `fn` first takes the `compiler_callback` that it has left."""
    hidden = _hidden(fn)

    def call(*args: Any) -> Any:
        callback = compiler_callback()
        return fn(None, *args) if callback is None else hidden(callback or None, *args)

    _skip(call, callees="DEFAULT")
    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    return call


def run_while_tracing(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def is_exporting() -> bool:
    """Torch 2.11 traces `torch.compiler.is_exporting()` as true under `torch.compile`."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else bool(flag)


@explained()
def must_trace_whole() -> bool:
    """Whether the compiler, which is tracing, may not break its graph."""
    tracer = internals._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


@explained()
def traced_checkpoint() -> tuple[torch.fx.Node, torch.fx.Graph]:
    """The checkpoint that the compiler has just traced, and the graph inside it."""
    output = (
        internals._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    )
    target = torch.ops.higher_order.tag_activation_checkpoint
    node: Any = next(x for x in reversed(output.graph.nodes) if x.target is target)
    return node, output.nn_modules[node.args[0].target].graph


@explained()
def leave_unchecked(node: torch.fx.Node) -> None:
    """Make a `traced_checkpoint` an ordinary call."""
    node.target = torch.ops.higher_order.wrap
    node.kwargs = {}


def with_side_effects(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`fn`'s result. A checkpoint that is being traced would refuse its side effects."""
    allow = (
        internals._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    )
    return allow(fn, *args, **kwargs)

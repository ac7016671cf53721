"""The engine, the graph's nodes, and saved-tensor hooks."""

import contextlib
import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, cast

import torch
from torch import Tensor

from .names import explained, found, internals, needs


def backward_id() -> int | None:
    """Which backward pass is running in this thread. `checkpoint` asks the same."""
    task = internals._C._current_graph_task_id()
    return None if task == -1 else task


graph_is_retained = found(lambda: torch._C._autograd._get_current_graph_task_keep_graph)
"""Whether another backward may follow this one. True outside any backward."""


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward ends, as DDP and FSDP have it do."""
    with explained():
        torch.autograd.Variable._execution_engine.queue_callback(callback)


will_run = found(lambda: torch._C._will_engine_execute_node)
"""Whether the running backward needs a node, which must not be a leaf's."""
next_node_number = found(lambda: torch.autograd._get_sequence_nr)
"""Graph nodes are numbered as this thread makes them."""
node_number: Callable[[Any], int] = needs(
    lambda: torch.autograd.graph.Node._sequence_nr
)(operator.methodcaller("_sequence_nr"))


def renumber(node: Any, number: int) -> None:
    """Of the nodes that are ready, the engine runs the one with the highest number."""
    with explained():
        node._set_sequence_nr(number)


def leaf_of(node: object) -> Tensor | None:
    """The tensor whose `.grad` a node of the graph accumulates into, if any."""
    kind = internals._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    leaf: Tensor | None = node.variable if isinstance(node, kind) else None
    return leaf


tensor_hooks = operator.attrgetter("_backward_hooks")
"""A tensor's hooks from `register_hook`, if any."""
grad_hooks = operator.attrgetter("_post_accumulate_grad_hooks")
"""A tensor's hooks from `register_post_accumulate_grad_hook`, if any."""
set_grad_enabled = found(lambda: torch._C._set_grad_enabled)


def in_dual_level() -> bool:
    """Whether `forward_ad.dual_level` is entered."""
    return internals.autograd.forward_ad._current_level >= 0


def in_custom_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running, which turns forward mode off."""
    return not (
        internals._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def outside_custom_forward() -> AbstractContextManager[None]:
    """A block in which `in_custom_forward` is false."""
    return internals.autograd.forward_ad._set_fwd_grad_enabled(True)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python around it that serves `torch.func`."""
    return cast(Any, super(torch.autograd.Function, function)).apply  # type: ignore[no-any-return]


@functools.cache
def with_own_weights(kind: Any) -> Any:
    """A subclass of a custom node, whose `saved_tensors` has the very leaves.

    Under saved-tensor hooks, Torch hands out a new tensor that lacks their attributes.
    """

    def itself(x: Tensor | None) -> Tensor | None:
        if x is None or not (x.requires_grad and x.is_leaf):
            return x
        return leaf_of(torch.autograd.graph.get_gradient_edge(x).node)

    def saved_tensors(node: Any) -> tuple[Tensor | None, ...]:
        return tuple(map(itself, kind.saved_tensors.__get__(node)))

    members = {"saved_tensors": property(saved_tensors), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


push_hooks = found(lambda: torch._C._autograd._push_saved_tensors_default_hooks)
pop_hooks = found(lambda: torch._C._autograd._pop_saved_tensors_default_hooks)
"""What entering and leaving `saved_tensors_hooks` do."""


def saved_tensor_hooks() -> (
    tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None
):
    """The innermost pack and unpack hooks, which decide what a backward gets back."""
    return internals._C._autograd._top_saved_tensors_default_hooks(True)


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """A block in which autograd saves tensors as it does by default."""
    lifted = []
    while (hooks := saved_tensor_hooks()) is not None:
        lifted.append(hooks)
        pop_hooks()
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            push_hooks(*hooks)


references = sys.getrefcount
# From Torch 2.14 on `apply` has no frame, so the code that names it stands in. A step
# runs under a function mode, from whose own frame every other operation is called.
_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)


def saver(references: int) -> Literal["argument", "custom", "internal"]:
    """Where a constant comes from. A pack hook asks, with its `references` to it.

    The hook must count them itself, at once: a call adds one or two, if compilers listen.
    Python has no reference to what a kernel has made for itself, but for the hook's own.
    """
    code = sys._getframe(2).f_code
    if code is _APPLY if _APPLY else "apply" in code.co_names:
        return "custom"
    return "argument" if references > _least_references() else "internal"


def is_custom_save() -> bool:
    """Whether an `autograd.Function` may have called the pack hook that asks.

    Code can call `apply` by another name. But a function mode is off the stack while it
    passes on any other operation, so a mode that is still there gives that call away.
    """
    code = sys._getframe(2).f_code
    if _APPLY:
        return code is _APPLY
    return "apply" in code.co_names or internals._C._len_torch_function_stack() > 0


@functools.cache
def _least_references() -> int:
    """What `saver` counts for the indices of a maximum."""
    counts: list[int] = []

    def pack(x: Tensor) -> None:
        counts.append(references(x))

    with (
        internals._C.DisableTorchFunction(),
        internals.utils._python_dispatch._disable_current_modes(),
        torch.autograd.graph.saved_tensors_hooks(pack, torch.clone),
        torch.enable_grad(),
    ):
        torch.ones(1, device="cpu", requires_grad=True).max(0)
    return counts[0]


def reduced_axes(node: Any, ndim: int) -> set[int]:
    """Those of a reduction's node, which gives a negative one as an unsigned number."""
    return {ctypes.c_int64(axis).value % ndim for axis in saved_by(node, "dim")}


def saved_by(node: Any, name: str) -> Any:
    """What one of Torch's own nodes has saved under that name, as its hooks packed it."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    return getattr(node, f"_saved_{name}", None) if raw is None else raw.data

"""Every use of Torch's private interface. `tests/torch/test_private.py` pins each."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.utils._pytree as pytree
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., Any])

# The registry that Torch and the libraries around it put their containers in.
tree_flatten = pytree.tree_flatten
tree_unflatten = pytree.tree_unflatten


def backward_id() -> int | None:
    """Which backward pass is running in this thread. `checkpoint` asks the same."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def graph_is_retained() -> bool:
    """Whether another backward may follow this one. True outside any backward."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward ends, as DDP and FSDP have it do."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_func_transform() -> bool:
    """Whether we are under `torch.func`, whose transforms refuse saved-tensor hooks."""
    return torch._C._are_functorch_transforms_active()


def holds_data(x: Tensor) -> bool:
    """Whether `x` is neither a meta tensor nor one that a compiler traces with."""
    return not (x.is_meta or isinstance(x, torch._subclasses.FakeTensor))


def version(x: Tensor) -> int:
    """Counts writes to `x`. Saved-tensor hooks turn off autograd's own check of it."""
    return 0 if x.is_inference() else x._version


def base(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or `x`."""
    return x if x._base is None else x._base


def parameters(module: nn.Module) -> dict[str, Any]:
    """The table of a module's own parameters, which `functional_call` writes too."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    """The table of a module's own buffers."""
    return module._buffers


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether FSDP swaps this module's parameters as it gathers and frees them."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def global_pre_hooks() -> dict[Any, Callable[..., Any]]:
    """The hooks of `register_module_forward_pre_hook`.

    That function files a hook under a new key each time, and the compiler, which
    guards on the keys, would compile a branch again at every call.
    """
    return torch.nn.modules.module._global_forward_pre_hooks


def compiler_is_loaded() -> bool:
    """Whether anything can have been compiled. Importing the compiler takes seconds."""
    return "torch._dynamo" in sys.modules


def compiled_source(fn: object) -> Any:
    """What `torch.compile` made `fn` from, or `None`."""
    return getattr(fn, "_torchdynamo_orig_callable", None)


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` wrapped in `module`, or `module`."""
    return getattr(module, "_orig_mod", module)


def next_node_number() -> int:
    """Graph nodes are numbered as this thread makes them."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined, no-any-return]


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def allocations(
    work: Callable[[], None], device: torch.device
) -> list[tuple[int, int]]:
    """The address and signed size of each allocation and release that `work` makes.

    The profiler's public events have no address.
    """
    with torch.autograd.profiler.profile(
        profile_memory=True, use_kineto=True
    ) as profiler:
        work()
    assert profiler.kineto_results is not None
    events, pending = [], list(profiler.kineto_results.experimental_event_tree())
    while pending:
        event: Any = pending.pop()
        pending += event.children
        if (
            hasattr(fields := event.extra_fields, "alloc_size")
            and fields.device == device
        ):
            events.append((event.start_time_ns, fields.ptr, fields.alloc_size))
    return [(address, size) for _, address, size in sorted(events)]


def never_compiled(fn: F) -> F:
    """`fn`, run eagerly even under `torch.compile`. Compiled branches stay compiled."""
    hidden = torch._compile._disable_dynamo(fn)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or compiler_is_loaded():
            return hidden(*args, **kwargs)
        return fn(*args, **kwargs)

    return cast(F, call)

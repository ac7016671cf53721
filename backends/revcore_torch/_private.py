"""Every use of Torch's private interface. `tests/torch/test_private.py` pins each."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.utils._pytree as pytree
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]  # The documented way to see every operation.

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
    """Whether we are under `torch.func`, whose transforms refuse saved-tensor hooks.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_functorch/vmap.py#L47
    """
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


def has_grad_hooks(x: Tensor) -> bool:
    """Whether `register_post_accumulate_grad_hook` has been used on it."""
    return bool(x._post_accumulate_grad_hooks)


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
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py#L245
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
    return torch.autograd._get_sequence_nr()


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def call_override(module: nn.Module) -> Any:
    """What `module(...)` runs in place of its hooks and forward, as `compile()` sets."""
    return module._compiled_call_impl


def set_call_override(module: nn.Module, call: Any) -> None:
    """Copies and pickles of the module do not inherit it."""
    module._compiled_call_impl = call


def own_call(module: nn.Module) -> Any:
    """The module's hooks and forward."""
    return module._call_impl


def never_compiled(fn: F) -> F:
    """`fn`, run eagerly even under `torch.compile`. Compiled branches stay compiled."""
    hidden = torch._compile._disable_dynamo(fn)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or compiler_is_loaded():
            return hidden(*args, **kwargs)
        return fn(*args, **kwargs)

    return cast(F, call)


def open_node(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """One level of a pytree and how to make its like, or `None` for a leaf.

    This is the registry that Torch's containers are in. Its own `tree_flatten` leaves a
    reference cycle behind at each call.
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/_pytree.py#L1471
    """
    kind = pytree.SUPPORTED_NODES.get(pytree._get_node_type(node))
    if kind is None:
        return None
    parts, context = kind.flatten_fn(node)
    return list(parts), lambda new: kind.unflatten_fn(new, context)


def owners(x: Tensor) -> int:
    """How many C++ references there are to `x`: the engine's, `.grad`, its views."""
    return int(x._use_count())  # type: ignore[attr-defined]


def storage_owners(storage: UntypedStorage) -> int:
    """How many tensors use `storage`, plus one for its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def share_storage(a: Tensor, b: Tensor) -> bool:
    """False for tensors that have no storage, where `untyped_storage` would raise."""
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def has_storage(x: Tensor) -> bool:
    """False for sparse tensors, and for the cotangents of `is_grads_batched`."""
    return torch._C._has_storage(x)


def saved_tensor_hooks() -> (
    tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None
):
    """The innermost pack and unpack hooks, which decide what a backward gets back."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_abandoned(storage: UntypedStorage) -> bool:
    """Whether no tensor uses `storage`, so that nothing can write to it any more."""
    return storage_owners(storage) == 1


def version_watcher(x: Tensor) -> Tensor:
    """A tensor that shares the version counter of `x`, but not its memory."""
    watcher = x.detach()
    watcher.data = x.new_empty(0)
    return watcher


def negated_view(x: Tensor) -> Tensor:
    """`-x` with no copy, as the imaginary part of a conjugate is."""
    return torch._neg_view(x)


def is_virtual_zero(x: Tensor) -> bool:
    """Whether `x` is zeros by a flag, with no memory behind its storage."""
    return x._is_zerotensor()


def leaf_of(node: object) -> Tensor | None:
    """The tensor whose `.grad` a node of the graph accumulates into, if any."""
    kind = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    leaf: Tensor | None = node.variable if isinstance(node, kind) else None
    return leaf

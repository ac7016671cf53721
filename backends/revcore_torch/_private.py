"""Every use of Torch's private interface. `tests/torch/test_private.py` pins each."""

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar, cast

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


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward ends, as DDP and FSDP have it do."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


will_run = torch._C._will_engine_execute_node
"""Whether the running backward needs a node, which must not be a leaf's."""


def holds_data(x: Tensor) -> bool:
    """Whether `x` is neither a meta tensor nor one that a compiler traces with."""
    return not (x.is_meta or isinstance(x, torch._subclasses.FakeTensor))


def version(x: Tensor) -> int:
    """Counts writes to `x`. Saved-tensor hooks turn off autograd's own check of it."""
    try:
        return x._version
    except RuntimeError:  # An inference tensor has no counter.
        return 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """`version` of each."""
    try:
        return list(map(counter, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def set_version(x: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((x,), (version,))


def saver(references: int) -> Literal["argument", "custom", "internal"]:
    """Where a constant comes from. A pack hook asks, with its `references` to it.

    The hook must count them itself, at once: a call adds one or two, if compilers listen.
    Python has no reference to what a kernel has made for itself, but for the hook's own.
    """
    if is_custom_save(3):
        return "custom"
    return "argument" if references > _least_references() else "internal"


def is_custom_save(depth: int = 2) -> bool:
    """Whether an `autograd.Function` has called the pack hook that asks.

    Under a function mode, any other operation is called from the mode's own frame.
    """
    code = sys._getframe(depth).f_code
    return code is _APPLY if _APPLY else "apply" in code.co_names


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


# From Torch 2.14 on `apply` has no frame, so the code that names it stands in.
references = sys.getrefcount
_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)


@functools.cache
def _least_references() -> int:
    """What `saver` counts for the indices of a maximum."""
    counts: list[int] = []

    def pack(x: Tensor) -> None:
        counts.append(references(x))

    with (
        torch._C.DisableTorchFunction(),
        torch.utils._python_dispatch._disable_current_modes(),
        torch.autograd.graph.saved_tensors_hooks(pack, torch.clone),
        torch.enable_grad(),
    ):
        torch.ones(1, device="cpu", requires_grad=True).max(0)
    return counts[0]


def base(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or `x`."""
    return x if x._base is None else x._base


# These run many times in each step, and so are not Python functions.
counter = operator.attrgetter("_version")
"""`version`, for a tensor that autograd has saved, which is no inference tensor."""
viewed = operator.attrgetter("_base")
"""The tensor that a view is of, or `None`."""
push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
"""What entering and leaving `saved_tensors_hooks` do."""
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
"""Whether another backward may follow this one. True outside any backward."""
in_func_transform = torch._C._are_functorch_transforms_active
"""Whether we are under `torch.func`, whose transforms refuse saved-tensor hooks.

https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_functorch/vmap.py#L47
"""
parameters = operator.attrgetter("_parameters")
"""The table of a module's own parameters, which `functional_call` writes too."""
buffers = operator.attrgetter("_buffers")
tables = operator.attrgetter("_parameters", "_buffers")
hook_tables = operator.attrgetter(
    "_forward_pre_hooks",
    "_forward_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
"""A module's forward hooks by their handles' ids, and then the options of those."""
children = operator.attrgetter("_modules")
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
"""Whether a tensor is one of a `torch.func` transform, around the `unwrapped` one."""
unwrapped = torch._C._functorch.get_unwrapped
tensor_hooks = operator.attrgetter("_backward_hooks")
"""Those of `register_hook`, if any."""
grad_hooks = operator.attrgetter("_post_accumulate_grad_hooks")
"""Those of `register_post_accumulate_grad_hook`, if any."""
set_grad_enabled = torch._C._set_grad_enabled
count_function_modes = torch._C._len_torch_function_stack
function_modes = torch.overrides._get_current_function_mode_stack
"""From the outermost. A default device is one."""
_SWITCHES = (
    [
        (
            getattr(torch._C, f"_get_{getter}"),
            getattr(torch._C, f"_set_{setter or getter}"),
        )
        for getter, setter in {
            "math_sdp_enabled": "sdp_use_math",
            "flash_sdp_enabled": "sdp_use_flash",
            "mem_efficient_sdp_enabled": "sdp_use_mem_efficient",
            "cudnn_sdp_enabled": "sdp_use_cudnn",
            "sdp_priority_order": None,
            "cudnn_enabled": None,
            "cudnn_benchmark": None,
            "cudnn_deterministic": None,
        }.items()
    ]
    + [
        (
            functools.partial(torch._C._get_fp32_precision_getter, *kernel),
            functools.partial(torch._C._set_fp32_precision_setter, *kernel),
        )
        for kernel in itertools.product(["cuda", "mkldnn"], ["matmul", "conv", "rnn"])
    ]
    + [
        (
            torch._C._get_deterministic_algorithms,
            lambda on: torch._C._set_deterministic_algorithms(on, warn_only=True),
        )
    ]
)
switch_readers, switch_writers = zip(*_SWITCHES, strict=True)
"""What chooses kernels: `sdpa_kernel`, `cudnn.flags`, and whether products use TF32."""


def older_switches() -> list[Callable[[], object]]:
    """What sets again the older twins of those. Torch raises where the two disagree."""
    found: list[Callable[[], object]] = [
        functools.partial(
            torch._C._set_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
    ]
    for name in "float32_matmul_precision", "cudnn_allow_tf32":
        with contextlib.suppress(RuntimeError):  # Only the newer switch is in use.
            value = getattr(torch._C, f"_get_{name}")()
            found.append(functools.partial(getattr(torch._C, f"_set_{name}"), value))
    return found


def float32_precision(device: torch.device, kernel: str) -> str:
    """That of `"matmul"` or `"conv"` there, such as `"tf32"`."""
    return torch._C._get_fp32_precision_getter(
        "cuda" if device.type == "cuda" else "mkldnn", kernel
    )


push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack


def set_function_modes(modes: Sequence[Any]) -> None:
    """Make these the active ones, without entering or leaving any."""
    while count_function_modes():
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


count_dispatch_modes = torch._C._len_torch_dispatch_stack
push_dispatch_mode = torch._C._push_on_torch_dispatch_stack
"""Unlike entering the mode, this sets no flag for the whole process."""


def pop_dispatch_modes(left: int) -> None:
    while count_dispatch_modes() > left:
        torch._C._pop_torch_dispatch_stack(None)


def thread_state() -> Callable[[], None]:
    """What puts back this thread's modes, saved-tensor hooks and switches of autograd."""
    dispatch = torch.utils._python_dispatch
    functions = function_modes() if count_function_modes() else []
    modes = dispatch._get_current_dispatch_mode_stack()
    hooks = saved_tensor_hooks()
    grad, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
    keys = torch._C._dispatch_tls_local_exclude_set()

    def restore() -> None:
        set_function_modes(functions)
        while (top := dispatch._get_current_dispatch_mode()) and top not in modes:
            try:
                top.__exit__(None, None, None)
            except IndexError:  # It was half entered, or half left.
                pop_dispatch_modes(count_dispatch_modes() - 1)
        for mode in modes[count_dispatch_modes() :]:
            dispatch._push_mode(mode)
        while saved_tensor_hooks() not in (hooks, None):
            pop_hooks()
        if hooks != saved_tensor_hooks():
            push_hooks(*cast(Any, hooks))
        set_grad_enabled(grad)
        torch._C._set_fwd_grad_enabled(forward)
        for device in "cpu", "cuda":
            key = getattr(torch._C.DispatchKey, f"Autocast{device.upper()}")
            torch.set_autocast_enabled(device, not keys.has(key))

    return restore


def allowing_draws() -> AbstractContextManager[object]:
    """The `vmap` of `is_grads_batched` refuses them, though a replay is not batched."""
    keys: Any = torch._C
    mode = keys.DispatchKeySet(keys._parse_dispatch_key("VmapMode"))
    return cast(AbstractContextManager[object], keys._ExcludeDispatchKeyGuard(mode))


def in_dual_level() -> bool:
    """Whether `forward_ad.dual_level` is entered."""
    return torch.autograd.forward_ad._current_level >= 0


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether FSDP swaps this module's parameters as it gathers and frees them."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def reshard(module: Any) -> None:
    """Free the weights that FSDP2 gathered for a replay, unless a backward is using them.

    It leaves them gathered after any forward that runs inside a backward.
    """
    state = getattr(type(module), "_get_fsdp_state", None)
    if state and state(module)._training_state.name != "PRE_BACKWARD":
        module.reshard()


def collectives_made() -> dict[Any, int]:
    """How many operations each process group has started, if its backend counts them."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    counts = {}
    for group in torch.distributed.distributed_c10d._world.pg_map:
        with contextlib.suppress(RuntimeError):
            counts[group] = group._get_sequence_number_for_group()
    return counts


def local(x: Tensor) -> Tensor:
    """This process's part of a `DTensor`, or else `x`."""
    return getattr(x, "_local_tensor", x)


GLOBAL_PRE_HOOKS: dict[Any, Any] = torch.nn.modules.module._global_forward_pre_hooks
"""The hooks of `register_module_forward_pre_hook`.

That function files a hook under a new key each time, and the compiler, which guards on the
keys, would compile a branch again at every call.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py#L245
"""
GLOBAL_FORWARD_HOOKS: dict[Any, Any] = torch.nn.modules.module._global_forward_hooks
GLOBAL_BUFFER_HOOKS: dict[Any, Any] = (
    torch.nn.modules.module._global_buffer_registration_hooks
)


compiler_is_loaded = functools.partial(sys.modules.__contains__, "torch._dynamo")
"""Whether anything can have been compiled. Importing the compiler takes seconds."""


def has_compiled() -> bool:
    """Whether the compiler has been given any frame since it was last reset."""
    return (
        getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0
    )


def compiled_source(fn: object) -> Any:
    """What `torch.compile` made `fn` from, or `None`."""
    return getattr(fn, "_torchdynamo_orig_callable", None)


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` wrapped in `module`, or `module`."""
    return getattr(module, "_orig_mod", module)


next_node_number = torch.autograd._get_sequence_nr
"""Graph nodes are numbered as this thread makes them."""


node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


CALL_OVERRIDE = "_compiled_call_impl"


call_override = operator.attrgetter(CALL_OVERRIDE)
"""What `module(...)` runs in place of its hooks and forward, as `compile()` sets."""


def set_call_override(module: nn.Module, call: Any) -> None:
    """Copies and pickles of the module do not inherit it."""
    module._compiled_call_impl = call


_compiler_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback


def never_traced(fn: F) -> F:
    """`never_compiled` at no cost, for a function that only Torch's own C++ calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python around it that serves `torch.func`."""
    return cast(Any, super(torch.autograd.Function, function)).apply  # type: ignore[no-any-return]


def never_compiled(fn: F) -> F:
    """`fn`, run eagerly even under `torch.compile`. Compiled branches stay compiled."""
    hidden = torch._compile._disable_dynamo(fn)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _compiler_hook() is not None:
            return hidden(*args, **kwargs)
        return fn(*args, **kwargs)

    return cast(F, call)


def node_kind(node: Any) -> Any:
    """How Torch's pytrees take `node` apart, or `None` for a leaf.

    Their own `tree_flatten` leaves a reference cycle behind at each call.
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/_pytree.py#L1471
    """
    return pytree.SUPPORTED_NODES.get(pytree._get_node_type(node))


def owners(x: Tensor) -> int:
    """How many C++ references there are to `x`: the engine's, `.grad`, its views."""
    return int(x._use_count())  # type: ignore[attr-defined]


def is_held(x: Tensor, references: int) -> bool:
    """Whether Python holds `x`, which has so many `references` besides the caller's.

    While C++ has a tensor too, as a graph does, that holds one reference to its object.
    """
    return references > (owners(x) > 1)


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


def is_recorded() -> bool:
    """Whether a tracer or a transform must see each operation, and would miss a kernel."""
    proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return proxy is not None or in_func_transform() or torch._C._is_tracing()


def cuda_devices_in_use() -> list[torch.device]:
    """Those on which this process has a context. Asking makes none."""
    if not torch.cuda.is_initialized():
        return []
    has_context = cast(
        Any, torch._C
    )._cuda_hasPrimaryContext  # Only CUDA builds have it.
    used = filter(has_context, range(torch.cuda.device_count()))
    return [torch.device("cuda", index) for index in used]


without_overrides = torch._C.DisableTorchFunction
"""A block in which no `__torch_function__` is called, of a tensor or of a mode."""

with_subclasses = torch._C._EnableTorchFunction
"""A block that undoes `without_subclasses`."""

without_subclasses = torch._C.DisableTorchFunctionSubclass
"""A block in which no tensor's `__torch_function__` is called. Modes still are."""


outside_func_transforms = torch._C._DisableFuncTorch
"""A block whose operations `torch.func` does not see."""

without_dispatch = torch._C._DisableTorchDispatch
"""A block in which no `__torch_dispatch__` is called, of a tensor or of a mode."""

no_torch_function = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a subclass that wants none."""

DEVICE = torch.ops.prim.device.default
"""The operator as which C++ asks a `wrapper` for its device."""


class LightDispatchMode(TorchDispatchMode):
    """A mode that is entered only outside the compiler, and so need not import that."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def wrapper(cls: type[Tensor], like: Tensor, dtype: Any, device: Any) -> Any:
    """A tensor of a subclass that has the shape, strides and offset of `like`, and no data.

    It dispatches `DEVICE`, and raises where it would hand out its null pointer.
    """
    x = Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=dtype,
        device=device,
        dispatch_device=True,
    )
    torch._C._set_throw_on_mutable_data_ptr(x)
    return x


def empty_wrapper(cls: type[Tensor]) -> Any:
    """A tensor of a subclass that has no elements."""
    host = torch.device("cpu")
    return Tensor._make_wrapper_subclass(cls, (0,), dtype=torch.uint8, device=host)


def give_storage(x: Tensor, storage: Any) -> None:
    """Give a `wrapper` data, unseen by autograd and by its version counter."""
    vars(x)["_device"] = storage.device
    with without_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        x.set_(storage, x.storage_offset(), x.shape, x.stride())


exchange = torch._C._swap_tensor_impl
"""Exchange what two objects stand for. The graph keeps the tensors that it has."""
identity = operator.attrgetter("_cdata")
"""Tells apart what two objects stand for."""


def swap(x: Tensor, y: Tensor) -> None:
    """`exchange`, for a `wrapper` that has been given a storage."""
    exchange(x, y)
    x.__class__, y.__class__ = type(y), type(x)
    vars(y)["_device"] = vars(x).pop("_device")


def device_of_storage(x: Tensor) -> torch.device:
    """That of a `wrapper` that has been given a storage."""
    return cast(torch.device, vars(x)["_device"])


def on_data_assignment(callback: Callable[[Sequence[Tensor]], None]) -> object:
    """Call back with both sides of `x.data = y`, while the result of this is alive.

    The key is one that only tensors with a `__torch_dispatch__` have.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(*tensors: Tensor) -> Any:
        callback(tensors)
        return check._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *tensors)

    library = torch.library.Library("aten", "IMPL")
    library.impl(check, kernel, "PythonTLSSnapshot")
    return library


def copy_on_write(x: Tensor) -> Tensor | None:
    """A clone that shares memory until either is written; `None` if that is not Torch's."""
    if x.is_cuda:
        # The allocator ignores this request for shared memory, so make it now.
        x.record_stream(torch.cuda.current_stream(x.device))
    try:
        with without_dispatch():  # Or a mode would take it for an allocation.
            clone = torch._lazy_clone(x)
    except RuntimeError:
        return None
    storage = x.untyped_storage()
    vars(storage)["resize_"] = functools.partial(_resize_alone, weakref.ref(storage))
    return clone


def _resize_alone(reference: Callable[[], Any], size: int) -> Any:
    """Torch 2.13 breaks a storage that is resized while it is shared, so end that first."""
    storage = reference()
    storage.data_ptr()
    return type(storage).resize_(storage, size)


def address(x: Tensor) -> int:
    """That of its storage. `data_ptr` would end the sharing of `copy_on_write`."""
    return int(torch._C._data_address(x))  # type: ignore[attr-defined]


def in_custom_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running, which turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def outside_custom_forward() -> AbstractContextManager[None]:
    """A block in which `in_custom_forward` is false."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def writes_argument(operator: Any) -> bool:
    """Whether an operator that is being dispatched works in place."""
    return bool(operator._schema.is_mutable)


OWN_NAMESPACES = "aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "fsdp"
"""Those whose operators say in their tags whether they draw random numbers."""


def overloads(func: object, name: str) -> list[Any]:
    """Those of an operator, or else of the ATen operator that has this name."""
    if isinstance(func, torch._ops.OpOverload):
        return [func]
    is_packet = isinstance(func, torch._ops.OpOverloadPacket)
    packet: Any = func if is_packet else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, own) for own in packet.overloads()]


def written_by(func: object) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator writes. `out` is apart."""
    if not isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return []
    schemas = [op._schema for op in overloads(func, "")]
    found = (
        (i, x.name)
        for schema in schemas
        for i, x in enumerate(schema.arguments)
        if x.is_write and not x.is_out
    )
    return list(dict.fromkeys(found))


@functools.cache
def with_generator(operator: Any) -> Any:
    """The overload that takes the same arguments, and a generator by name, if any."""

    def signature(op: Any) -> list[Any]:
        arguments = op._schema.arguments
        return [(x.name, str(x.type)) for x in arguments if x.name != "generator"]

    for op in overloads(operator.overloadpacket, ""):
        takes = any(
            x.name == "generator" and x.kwarg_only for x in op._schema.arguments
        )
        if takes and signature(op) == signature(operator):
            return op
    return None


def without_write(operator: Any) -> Any:
    """The operator that returns what this one writes in place, if there is one."""
    name = operator.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    return getattr(packet, operator._overloadname, None)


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


@contextlib.contextmanager
def lifted(mode: object) -> Iterator[None]:
    """A block that a function mode does not see, nor the innermost dispatch mode."""
    dispatch = torch.utils._python_dispatch
    if mode is not None and dispatch._get_current_dispatch_mode() is mode:
        with dispatch._pop_mode_temporarily():
            yield
    elif mode in (modes := function_modes()):
        set_function_modes([other for other in modes if other is not mode])
        try:
            yield
        finally:
            set_function_modes(modes)
    else:
        yield


def is_sharding_hook(hook: object) -> bool:
    """Whether FSDP has put `hook` on an output, to gather weights for the backward."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")


OWN_CALL = "_call_impl"
"""The method that runs a module's hooks and forward. Every way to call it leads there."""

compiler_callback = _compiler_hook
"""What `torch.compile` hands new frames to, or `None` outside it."""


def must_trace_whole() -> bool:
    """Whether the compiler, which is tracing, may not break its graph."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


def traced_checkpoint() -> tuple[torch.fx.Node, torch.fx.Graph]:
    """The checkpoint that the compiler has just traced, and the graph inside it."""
    output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    target = torch.ops.higher_order.tag_activation_checkpoint
    node: Any = next(x for x in reversed(output.graph.nodes) if x.target is target)
    return node, output.nn_modules[node.args[0].target].graph


def leave_unchecked(node: torch.fx.Node) -> None:
    """Make a `traced_checkpoint` an ordinary call."""
    node.target, node.kwargs = torch.ops.higher_order.wrap, {}


def run_while_tracing(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def is_exporting() -> bool:
    """Torch 2.11 traces `torch.compiler.is_exporting()` as true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def outside_graph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`never_compiled`, but `fn` first takes the `compiler_callback` that it has left."""
    hidden = torch._compile._disable_dynamo(fn)

    def call(*args: Any) -> Any:
        callback = _compiler_hook()
        return fn(None, *args) if callback is None else hidden(callback or None, *args)

    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(call.__code__, frames._FrameExecStrategy(*actions))
    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    return call


def compiled_by(
    callback: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`fn`'s result, under the `torch.compile` that had this `compiler_callback`."""
    switch = torch._C._dynamo.eval_frame.set_eval_frame
    previous = switch(callback)
    try:
        return fn(*args, **kwargs)
    finally:
        switch(previous)


def hollow(shape: Sequence[int], strides: Sequence[int] | None) -> Tensor:
    """A tensor on the meta device, which no dispatch mode takes for an allocation."""
    with without_dispatch():
        if strides is None:
            return torch.empty(shape, device="meta")
        return torch.empty_strided(shape, strides, device="meta")


def callback_of(compiled: Any) -> Any:
    """The `compiler_callback` under which a function from `torch.compile` runs."""
    context = inspect.getclosurevars(compiled).nonlocals
    return context.get("callback")


def as_compiled(call: F, source: object) -> F:
    """`call`, with `source` for its `compiled_source`."""
    call._torchdynamo_orig_callable = source  # type: ignore[attr-defined]
    return call


def with_side_effects(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`fn`'s result. A checkpoint that is being traced would refuse its side effects."""
    allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return allow(fn, *args, **kwargs)

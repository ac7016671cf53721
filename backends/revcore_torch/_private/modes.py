"""Function modes, dispatch modes and `torch.func` transforms."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import TYPE_CHECKING, Any, cast

import torch

from .autograd import pop_hooks, push_hooks, saved_tensor_hooks, set_grad_enabled
from .names import found, internals

count_function_modes = found(lambda: torch._C._len_torch_function_stack)
function_modes = found(lambda: torch.overrides._get_current_function_mode_stack)
"""The active function modes, from the outermost. A default device is one."""
push_function_mode = found(lambda: torch._C._push_on_torch_function_stack)
pop_function_mode = found(lambda: torch._C._pop_torch_function_stack)


def set_function_modes(modes: Sequence[Any]) -> None:
    """Make `modes` the active function modes, without entering or leaving any."""
    while count_function_modes():
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


count_dispatch_modes = found(lambda: torch._C._len_torch_dispatch_stack)
push_dispatch_mode = found(lambda: torch._C._push_on_torch_dispatch_stack)
"""Unlike entering the mode, this sets no flag for the whole process."""


def pop_dispatch_modes(left: int) -> None:
    while count_dispatch_modes() > left:
        internals._C._pop_torch_dispatch_stack(None)


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = found(lambda: torch.utils._python_dispatch.TorchDispatchMode)


class LightDispatchMode(TorchDispatchMode):
    """A mode that is entered only outside the compiler, and so need not import that."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextlib.contextmanager
def lifted(mode: object) -> Iterator[None]:
    """A block that a function mode does not see, nor the innermost dispatch mode."""
    dispatch = internals.utils._python_dispatch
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


def thread_state() -> Callable[[], None]:
    """What puts back this thread's modes, saved-tensor hooks and switches of autograd."""
    dispatch = internals.utils._python_dispatch
    functions = function_modes() if count_function_modes() else []
    modes = dispatch._get_current_dispatch_mode_stack()
    hooks = saved_tensor_hooks()
    grad = torch.is_grad_enabled()
    forward = internals._C._is_fwd_grad_enabled()
    keys = internals._C._dispatch_tls_local_exclude_set()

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
        internals._C._set_fwd_grad_enabled(forward)
        for device in "cpu", "cuda":
            key = getattr(internals._C.DispatchKey, f"Autocast{device.upper()}")
            torch.set_autocast_enabled(device, not keys.has(key))

    return restore


without_overrides = found(lambda: torch._C.DisableTorchFunction)
"""A block in which no `__torch_function__` is called, of a tensor or of a mode."""
without_subclasses = found(lambda: torch._C.DisableTorchFunctionSubclass)
"""A block in which no tensor's `__torch_function__` is called. Modes still are."""
with_subclasses = found(lambda: torch._C._EnableTorchFunction)
"""A block that undoes `without_subclasses`."""
without_dispatch = found(lambda: torch._C._DisableTorchDispatch)
"""A block in which no `__torch_dispatch__` is called, of a tensor or of a mode."""
in_func_transform = found(lambda: torch._C._are_functorch_transforms_active)
"""Whether we are under `torch.func`, whose transforms refuse saved-tensor hooks.

https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_functorch/vmap.py#L47
"""
is_wrapped = found(lambda: torch._C._functorch.is_functorch_wrapped_tensor)
"""Whether a tensor is one of a `torch.func` transform, around the `unwrapped` one."""
unwrapped = found(lambda: torch._C._functorch.get_unwrapped)
outside_func_transforms = found(lambda: torch._C._DisableFuncTorch)
"""A block whose operations `torch.func` does not see."""


@functools.cache
def looked_into(fn: Any) -> Callable[..., Any]:
    """One of Torch's Python functions, which runs its own code even under a mode."""
    scope = fn.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(
        fn.__code__, scope, fn.__name__, fn.__defaults__, fn.__closure__
    )


def untransformed(fn: Callable[..., object], *args: Any) -> None:
    """`fn(*args)`, as if no `torch.func` transform were running."""
    with internals._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        fn(*args)


def allowing_draws() -> AbstractContextManager[object]:
    """The `vmap` of `is_grads_batched` refuses them, though a replay is not batched."""
    keys: Any = internals._C
    mode = keys.DispatchKeySet(keys._parse_dispatch_key("VmapMode"))
    return cast(AbstractContextManager[object], keys._ExcludeDispatchKeyGuard(mode))


def is_recorded() -> bool:
    """Whether a tracer or a transform must see each operation, and would miss a kernel."""
    proxy = internals._C._get_dispatch_mode(internals._C._TorchDispatchModeKey.PROXY)
    return proxy is not None or in_func_transform() or internals._C._is_tracing()

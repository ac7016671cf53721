"""Taking a module's calls, by giving it a subclass of its own class.

Unlike an attribute, a class serves copies and DataParallel's replicas as themselves, and
the compiler cannot go round it. There is one for each class, so that layers share their
compiled code. Pickles name the original class.
"""

import copy
import copyreg
import functools
import types
from typing import Any

import torch
from torch import nn

from revcore._base.errors import warn
from revcore._base.types import Function
from revcore._strategies.strategies import Store

from .. import _private
from . import cache, checkpointing
from .forward import call_layer, call_model, call_without_graph
from .quantised import call_product
from .setup import ROLE, LayerRole, ModelRole, ProductRole, Role, role_of
from .traced import checkpointed

_COMPILED = "_revcore_compiled"
_ORIGINAL = "_revcore_original"
_TAKEN = "_revcore_taken"


def assign(module: nn.Module, role: Role) -> None:
    release(module)
    vars(module)[ROLE] = role
    has_own = isinstance(role, LayerRole) and checkpointing.has_own(module)
    kinds: list[Any] = [type(module), type(role), has_own]
    object.__setattr__(module, "__class__", _subclass(*kinds))
    if (becomes := getattr(module, "cls_to_become", None)) is not None:  # It is lazy.
        vars(module)["cls_to_become"] = _subclass(becomes, *kinds[1:])
    if isinstance(role, ModelRole) and "forward" in vars(module):
        vars(module)["forward"] = _taking_own(module, vars(module)["forward"])
    # What `module.compile()` has made would go round the class, so it moves inside.
    if (compiled := _private.call_override(module)) is not None:
        vars(module)[_COMPILED] = id(module), compiled
        _private.set_call_override(module, None)


def release(module: nn.Module) -> None:
    """A class that FSDP has derived from ours stays, and passes calls through."""
    vars(module).pop(ROLE, None)
    if (original := vars(type(module)).get(_ORIGINAL)) is not None:
        object.__setattr__(module, "__class__", original)
    if (compiled := _compiled(module)) is not None:
        _private.set_call_override(module, compiled)
    vars(module).pop(_COMPILED, None)
    if (forward := _given_back(vars(module).get("forward"))) is not None:
        vars(module)["forward"] = forward
    if hasattr(vars(module).get("cls_to_become"), _ORIGINAL):
        del vars(module)["cls_to_become"]


def _compiled(module: nn.Module) -> Function | None:
    owner, compiled = vars(module).get(_COMPILED, (None, None))
    return compiled if owner == id(module) else None


@functools.cache
def _subclass(base: Any, kind: type, checkpoints: bool) -> Any:
    methods: dict[str, Any] = {}
    if checkpoints:
        methods[checkpointing.NAME] = checkpointing.Bypass()
    if kind is ProductRole:
        methods["forward"] = _by_rows(base.forward)
    else:
        methods[_private.OWN_CALL] = _taking(
            getattr(base, _private.OWN_CALL), kind, True
        )
    if kind is ModelRole:  # Wrappers such as PEFT's call `forward` itself.
        methods["forward"] = _taking(base.forward, kind, False)
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = names | {"__doc__": base.__doc__, _ORIGINAL: base}
    new = type(base)(base.__name__, (base,), members)
    methods["__reduce_ex__"] = _reduce
    if not hasattr(base, "__deepcopy__"):
        methods["__deepcopy__"] = _deep_copy
    for name, method in methods.items():
        setattr(new, name, method)
    return new


def _taking(own: Function, kind: type, is_call: bool) -> Function:
    """What stands in for the method `own`."""

    def traceable(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return own(self, *args, **kwargs)

    traceable = _with_own_code(traceable)

    @functools.wraps(own)
    @_with_own_code
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        role = getattr(self, ROLE, None)
        if role is None or isinstance(role, ModelRole) != (kind is ModelRole):
            return own(self, *args, **kwargs)
        if kind is ModelRole:
            cache.refuse_no_cache(args, kwargs)
            is_step = self.training and torch.is_grad_enabled()
            if is_step and cache.may_leave_out(self, role.arguments, args, kwargs):
                return cache.marked(
                    self, method(self, *args, **kwargs | {"use_cache": False})
                )
        if torch.compiler.is_compiling():
            if not torch.is_grad_enabled() or _private.is_exporting():
                return own(self, *args, **kwargs)
            if _must_trace_whole(kind is ModelRole):
                if kind is ModelRole or isinstance(role.setup.memory, Store):
                    return own(self, *args, **kwargs)
                inner = functools.partial(
                    _private.with_side_effects, traceable, self, **kwargs
                )
                return checkpointed(inner, args)
        return _take(self, traceable, is_call, args, kwargs)

    return method


def _taking_own(module: nn.Module, forward: Any) -> Function:
    """What stands in for a `forward` that was set on the instance, as libraries set it.

    They may call it directly, and later take it apart, so it keeps its form.
    """
    is_method = isinstance(forward, types.MethodType)
    if is_method:
        own, owner = forward.__func__, forward.__self__
    elif isinstance(forward, functools.partial) and len(forward.args) == 1:
        own, owner = functools.partial(forward.func, **forward.keywords), *forward.args
    else:
        return forward  # type: ignore[no-any-return]
    if owner is not module:
        return forward  # type: ignore[no-any-return]
    method = _taking(own, ModelRole, False)
    if is_method:
        setattr(method, _TAKEN, (method, own))
        return types.MethodType(method, module)
    new = functools.partial(method, module)
    vars(new).update(vars(forward) | {_TAKEN: (method, forward)})
    return new


def _given_back(forward: Any) -> Any:
    """The `forward` that this one stands in for, if it is one of `_taking_own`'s."""
    if not hasattr(forward, _TAKEN):
        return None
    method, own = getattr(forward, _TAKEN)
    if isinstance(forward, types.MethodType) and forward.__func__ is method:
        return types.MethodType(own, forward.__self__)
    is_ours = isinstance(forward, functools.partial) and forward.func is method
    return own if is_ours else None


def _by_rows(own: Function) -> Function:
    @functools.wraps(own)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        role = getattr(self, ROLE, None)
        if torch.compiler.is_compiling() or role is None or kwargs or len(args) != 1:
            return own(self, *args, **kwargs)
        return call_product(role, self, own, *args)

    return method


def _with_own_code(fn: Any) -> Any:
    """The compiler files its graphs by code object, and allows only a few for each."""
    fn.__code__ = fn.__code__.replace()
    return fn


@_private.outside_graph
def _take(
    callback: Any, module: Any, own: Function, is_call: bool, args: Any, kwargs: Any
) -> Any:
    role = role_of(module)
    inner = types.MethodType(own, module)
    compiled = _compiled(module) if is_call else None
    if not torch.is_grad_enabled() and not _private.in_dual_level():
        if callback and not compiled:
            return _private.compiled_by(callback, inner, *args, **kwargs)
        if isinstance(role, ProductRole | None) or compiled:
            return (compiled or inner)(*args, **kwargs)
        return call_without_graph(role, module, inner, args, kwargs)
    if isinstance(role, ModelRole):
        callback = callback or (compiled and _private.callback_of(compiled))
        return call_model(role, module, inner, args, kwargs, callback)
    assert isinstance(role, LayerRole)
    return call_layer(
        role, module, compiled or inner, args, kwargs, callback, bool(compiled)
    )


@_private.run_while_tracing
def _must_trace_whole(is_model: bool) -> bool:
    if (whole := _private.must_trace_whole()) and is_model:
        warn(
            "Under `fullgraph=True`, a wrapped model keeps each layer's input, whatever "
            "its strategy, and makes its logits whole. Leave `fullgraph` out to have the "
            "layers compiled one by one, and the full saving."
        )
    return whole


def _reduce(self: nn.Module, protocol: int) -> Any:
    plain: Any = object.__new__(type(self))
    original = getattr(type(self), _ORIGINAL)
    vars(plain).update(vars(self))
    release(plain)
    object.__setattr__(plain, "__class__", original)
    maker, arguments, *rest = plain.__reduce_ex__(max(protocol, 2))
    if maker is copyreg.__newobj__:  # type: ignore[attr-defined]
        # Pickle insists that this maker is given the object's own class.
        return copyreg._reconstructor, (original, object, None), *rest  # type: ignore[attr-defined]
    return maker, arguments, *rest


def _deep_copy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
    memo[id(self)] = new = object.__new__(type(self))
    state = {k: x for k, x in self.__getstate__().items() if k != _COMPILED}
    new.__setstate__(copy.deepcopy(state, memo))
    return new

"""What becomes of each call that is given a lazy tensor.

It is recorded in a recipe, or evaluated in tiles, or given a copy of a small part. Any call
that this file does not know gets real tensors.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from revcore._base.callables import find, substitute
from revcore._base.types import Function
from revcore._strategies import tiling

from .. import _private
from .reads import copy_of, end_part
from .recipe import Operation
from .recording import Recording
from .reductions import REDUCTIONS
from .source import Source
from .tensor import Hollow, Real, hollow_among, is_plain, make_real, printed


def _names(text: str) -> frozenset[str]:
    """The names in `text`, as functions, as operators and in place."""
    forms = "{}", "{}_", "__{}__", "__r{}__", "__i{}__"
    return frozenset(form.format(name) for name in text.split() for form in forms)


PRODUCTS = frozenset("linear addmm matmul __matmul__ mm".split())
BATCHED = frozenset("bmm baddbmm einsum".split())
_DESCRIPTIONS = frozenset(
    """shape dtype device ndim layout requires_grad is_leaf output_nr names size dim
    ndimension numel nelement element_size itemsize nbytes stride storage_offset
    is_contiguous is_floating_point is_complex is_cpu is_cuda is_meta is_mps is_xla is_xpu
    is_nested is_sparse is_quantized is_mkldnn is_inference is_conj is_neg get_device
    .grad retains_grad _version _base _is_view __len__ __hash__ __dir__""".split()
)
_OBSERVATIONS = frozenset("grad_fn register_hook retain_grad".split())
_VIEWS = frozenset(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose
    swapaxes swapdims permute movedim moveaxis t T mT narrow select split split_with_sizes
    chunk tensor_split unbind expand expand_as broadcast_to broadcast_tensors detach data
    __iter__ __getitem__""".split()
)
_COPIES = frozenset(
    """to type type_as float double half bfloat16 cpu cuda contiguous clone new_zeros
    new_ones new_full new_empty new_tensor zeros_like ones_like full_like
    empty_like""".split()
)
_LINEAR = _names(
    "add sub subtract mul multiply div divide true_divide truediv neg negative"
)
_ALONG_ROWS = _names(
    """abs pow square sqrt rsqrt reciprocal exp expm1 log log1p log2 tanh sigmoid erf sin
    cos relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign hardtanh
    hardswish hardsigmoid logsigmoid log_sigmoid clamp clip clamp_min clamp_max maximum
    minimum where masked_fill nan_to_num lerp addcmul xlogy logaddexp sign isnan isinf
    isfinite eq ne lt le gt ge and or invert logical_not softmax log_softmax layer_norm
    rms_norm dropout native_dropout kl_div mse_loss cat concat concatenate stack fill
    zero copy setitem"""
)
_RECORDED = PRODUCTS | BATCHED | _VIEWS | _COPIES | _LINEAR | _ALONG_ROWS
_EXPORTS = frozenset("numpy __array__ __dlpack__ __reduce_ex__ __deepcopy__".split())
_OF_THE_TENSOR_ITSELF = _EXPORTS | frozenset(
    """data_ptr const_data_ptr storage untyped_storage is_set_to record_stream backward
    grad __cuda_array_interface__ __set__ __delete__""".split()
)
_ALIASES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
}
_signature = functools.cache(inspect.signature)


@final
class Lazy(Hollow):
    """A tensor of a wrapped model that is computed only when it is read."""

    @classmethod
    @_private.never_compiled
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = call_name(func)
        kwargs = kwargs or {}
        with _private.without_subclasses():
            if name in _DESCRIPTIONS or not (lazies := hollow_among(args, kwargs)):
                with Recording(name):
                    return func(*args, **kwargs)
            if may_be_lazy() and all(kind in (cls, Tensor) for kind in types):
                with outside_inference_mode():
                    result = _lazily(func, name, args, kwargs)
                if result is not NotImplemented:
                    return result
            make_real(name, lazies)
        if name in vars(Real) and type(args[0]) is Real:
            func = getattr(Real, name)
        return func(*args, **kwargs)


def call_name(func: Any) -> str:
    """The name of a function or a method, or of the attribute that is being read."""
    if func is torch.ops.aten.detach.default:  # A dispatch mode passes autograd's on.
        return "detach"
    name: str = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", name)
        return ".grad" if name == "grad" else name  # Unlike `torch.autograd.grad`.
    return name


def may_be_lazy() -> bool:
    """False where autograd would not build the graph that a recipe stands for."""
    return not (
        _private.in_func_transform()
        or _private.in_dual_level()
        or _private.in_custom_forward()
    )


def outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """Inference mode would hand `Recording` its operations whole, with no counters."""
    stack = contextlib.ExitStack()
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
    return stack


def _lazily(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _OBSERVATIONS and args[0].is_lazy:
        return _observe(func, name, args, kwargs)
    if name == "__repr__" and args[0].is_lazy:
        return _repr(args[0])
    end_parts(name, args, kwargs)
    make_real(name, [x for x in hollow_among(args, kwargs) if not x.is_lazy])
    lazies = hollow_among(args, kwargs)
    if not lazies or "out" in kwargs or not (name == "detach" or _are_followed(lazies)):
        return NotImplemented
    if (result := _reduced(func, name, args, kwargs)) is not NotImplemented:
        return result
    is_known = name in _VIEWS or (name in _RECORDED and all(map(has_rows, lazies)))
    # A head evaluates these in tiles. In a part they are activations or norms.
    source = lazies[0].contents.source
    is_known |= name in ("min", "max", "amax", "mean", "sum") and not source.lasting
    is_known |= _is_write(name, kwargs) and name in _RECORDED and source.lasting
    is_known &= not _is_write(name, kwargs) or bool(hollow_among(args[:1]))
    if is_known and not _leaves_device(func, name, args, kwargs):
        return record(source, func, name, args, kwargs)
    return _with_copies(func, name, lazies, args, kwargs)


def record(
    source: Source,
    func: Function,
    name: str,
    args: Any,
    kwargs: Any,
    *,
    starts: bool = False,
) -> Any:
    """The call's result, which is lazy if Torch resolves it to operations along rows.

    Args:
        starts: Whether a product of two real batches may be lazy too.
    """
    weight = args[1] if name == "linear" and len(args) > 1 else None
    given = [x.contents for x in hollow_among(args, kwargs)]
    with source.saving(), Recording(name, weight, source if starts else None):
        result = func(*args, **kwargs)
        if not (isinstance(result, Hollow) and result.is_lazy):
            return result
        if name in _VIEWS and result.contents in given:
            return result
        node = _private.base(result).grad_fn
        contents = result.contents
    if not isinstance(recipe := contents.recipe, Operation):
        return result
    if node is not None:
        for operand in recipe.operands():
            operand.hand_edge_to(node)
    elif contents.is_small() and contents.nbytes < sum(
        y.nbytes for y in recipe.inputs()
    ):
        end_part(result)  # It takes less than the hidden states that it would keep.
    if contents.is_narrow and recipe.is_batched:
        _end(result, name)  # Its rows are about to be joined, head after head.
    return result


def _are_followed(lazies: Sequence[Hollow]) -> bool:
    """Whether the graph that Torch builds now is the one that their recipes stand for."""
    with Recording():
        # A view that was taken under `no_grad` asks for a gradient, and passes none on.
        is_cut = any(x.requires_grad and x.is_leaf for x in lazies)
    if is_cut and torch.is_grad_enabled():
        return False
    return all(x.contents.source.under_own_hooks() for x in lazies)


def has_rows(x: Hollow) -> bool:
    return (window := x.window()) is not None and window.axis is not None


def _leaves_device(func: Function, name: str, args: Any, kwargs: Any) -> bool:
    """Whether it is moved in order to free its device. A head may go to another card."""
    if name not in ("to", "cpu", "cuda") or not isinstance(x := args[0], Hollow):
        return False
    example = torch.empty([0] * x.ndim, device=x.contents.device)
    with Recording(name):
        target = func(example, *args[1:], **kwargs).device
    is_card = target.type != "cpu" and x.contents.source.lasting
    return bool(target != example.device) and not is_card


def end_parts(name: str, args: Any, kwargs: Any) -> None:
    """End the parts that have become narrow, unless the call only adds them up."""
    lazies = [x for x in hollow_among(args, kwargs) if x.is_lazy]
    narrow = [x for x in lazies if x.contents.is_narrow]
    if not narrow or name in _VIEWS or name in _COPIES:
        return
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if name in _LINEAR and len(tensors) == len(narrow):
        return
    with _private.without_subclasses():
        found = as_linear(name, args, kwargs) if name in PRODUCTS else None
        if found and not tiling.widens(narrow[0].contents.recipe.given, found.shape[0]):
            return  # The second half of an adapter.
        for x in narrow:
            _end(x, name)


def _end(x: Hollow, cause: str) -> None:
    end_part(x)
    if x.is_lazy and not x.contents.source.is_coasting:
        x.contents.make_whole(cause)


def as_plain(x: Tensor, cause: str) -> Tensor:
    """`x`, or if it is or was lazy, an ordinary view of all of it."""
    end_parts(cause, [x], {})
    make_real(cause, [x])
    return x.plain() if isinstance(x, Real) else x


class Product(NamedTuple):
    """`x` times `weight`, which takes rows of `shape[1]` elements to `shape[0]`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    shape: tuple[int, int]


def as_linear(name: str, args: Any, kwargs: Any) -> Product | None:
    """The call's arguments, if it is a product with a matrix."""
    if name == "linear":
        given = dict(zip(["input", "weight", "bias"], args, strict=False)) | kwargs
        x = given["input"]
        weight = given["weight"]
        bias = given.get("bias")
    elif kwargs or len(args) != 2 + (name == "addmm"):
        return None
    else:
        bias, x, weight = (None, *args)[-3:]
    if not (is_plain(weight) and weight.ndim == 2 and weight.is_floating_point()):
        return None
    after, before = weight.shape if name == "linear" else reversed(weight.shape)
    fits = isinstance(x, Tensor) and x.ndim > 1 and x.shape[-1] == before
    if bias is not None and not (is_plain(bias) and bias.shape == (after,)):
        return None
    return Product(x, weight, bias, (after, before)) if fits else None


def _observe(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """A hook needs the whole gradient, but no data."""
    x = args[0]
    if name != "grad_fn" and x.contents.is_narrow:
        end_part(x)
    # A head has a copy of its weight. A part must wait for FSDP to gather its own.
    is_sharding = x.contents.source.lasting and any(
        map(_private.is_sharding_hook, args[1:])
    )
    if x.requires_grad and not (is_sharding or x.contents.observers.are_known):
        x.contents.observers.are_known = True
        if x.is_lazy:
            x.contents.source.before_observed(x.contents.recipe, name)
    with Recording(name):
        return func(*args, **kwargs)


def _repr(x: Hollow) -> Any:
    """Printing changes nothing, since debuggers print all that they see."""
    with torch.no_grad():
        values = copy_of(x) if x.contents.source.lasting else None
    if values is None:
        return NotImplemented
    with Recording():
        return printed(values, x)


def _reduced(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The reduction, if there is one that takes these arguments under their usual names."""
    if (reduction := REDUCTIONS.get(name)) is None:
        return NotImplemented
    kwargs = {_ALIASES.get(key, key): value for key, value in kwargs.items()}
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    try:
        _signature(reduction).bind(func, *args, **kwargs)
    except TypeError:
        return NotImplemented
    return reduction(func, *args, **kwargs)


def _with_copies(
    func: Function, name: str, lazies: list[Hollow], args: Any, kwargs: Any
) -> Any:
    """A call that only reads a small part of a head does not need all of it."""
    for x in lazies:
        if x.contents.is_small():
            end_part(x)
    lazies = [x for x in lazies if x.is_lazy]
    if not lazies or _is_about_itself(name, lazies, args, kwargs):
        return NotImplemented
    if not all(x.contents.is_small(x.numel()) or _is_only_read(x) for x in lazies):
        return NotImplemented
    copies: dict[int, Any] = {id(x): copy_of(x) for x in lazies}
    if any(x is None for x in copies.values()):
        return NotImplemented
    own, named = substitute((args, kwargs), Hollow, lambda x: copies.get(id(x), x))
    with contextlib.ExitStack() as stack:
        given = find((own, named), Tensor)
        if not torch.is_grad_enabled() and any(x.is_inference() for x in given):
            stack.enter_context(torch.inference_mode())  # It may write one of those.
        result = func(*own, **named)
    written = [x for x in lazies if _private.version(copies[id(x)])]
    for x in written:  # By an operator whose name does not say so.
        x.copy_(copies[id(x)])
    pairs = itertools.product(find(result, Tensor), copies.values())
    is_view = any(itertools.starmap(_private.share_storage, pairs))
    return NotImplemented if is_view and not written else result


def _is_about_itself(name: str, lazies: list[Hollow], args: Any, kwargs: Any) -> bool:
    """Whether the call writes a lazy tensor, or wants its memory or its node."""
    if name in _OF_THE_TENSOR_ITSELF:
        return name not in _EXPORTS or not all(map(_is_only_read, lazies))
    return _is_write(name, kwargs) and bool(hollow_among(args[:1] or kwargs))


def _is_write(name: str, kwargs: Any) -> bool:
    is_operator = name.startswith("__i") and name in _RECORDED and name != "__invert__"
    is_method = name.endswith("_") and not name.endswith("__")
    return (
        is_method or is_operator or name == "__setitem__" or bool(kwargs.get("inplace"))
    )


def _is_only_read(x: Hollow) -> bool:
    """Whether a replay looks at what its forward did not, as a logger may."""
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    return not is_tracked and x.contents.source.must_stay_lazy(x.contents.recipe)

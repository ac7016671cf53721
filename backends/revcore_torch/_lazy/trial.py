"""Trying a product that we cannot look into, on a few rows.

It passes if it treats its rows independently, draws no random number, changes nothing that
it holds, and has no weight to train.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, final

import torch
from torch import Tensor

from revcore._base.callables import find
from revcore._base.types import Function

from .. import _private
from .._arrays import graph_behind, leaves_of, without_autocast
from .._context.settings import Autocast
from .tiles import gradients

Verdicts: TypeAlias = dict[Hashable, torch.dtype | None]
"""For each kind of call, the dtype of the result, or `None` if the trial failed."""

_ROWS, _MOST_VERDICTS, _DEPTH = 8, 64, 3


class Opaque(NamedTuple):
    """A function from rows of `shape[1]` elements to rows of `shape[0]`.

    Attributes:
        held: The tensors that it reads besides.
        owner: The object whose attributes decide what it does.
    """

    fn: Function
    shape: tuple[int, int]
    held: Sequence[Tensor]
    owner: object
    verdicts: Verdicts


def verdict(product: Opaque, fn: Function, like: Tensor, ndim: int) -> Any:
    """That of `fn`, which calls `product`. It holds until the owner's attributes change."""
    call = (
        like.dtype,
        like.device,
        ndim,
        product.shape,
        *Autocast([like]).dtypes.items(),
    )
    key = call, _state(product.owner, _private.version)
    if key not in product.verdicts:
        if len(product.verdicts) >= _MOST_VERDICTS:
            product.verdicts.clear()
        before, own = _state(product.owner, id), dict(vars(product.owner))
        found = _trial(product, fn, like)
        if found is None and _has_set_up(product.owner, before, own):
            found = _trial(product, fn, like)
        product.verdicts[key] = found
    return product.verdicts[key]


def _has_set_up(owner: object, before: Hashable, own: dict[str, Any]) -> bool:
    """Whether a first call has only moved what it holds, as that of `Linear8bitLt` does.

    What it has made might come from the trial's rows, as a calibrated scale would.
    """
    after = _state(owner, id)
    is_same = all(own.get(name) is x for name, x in vars(owner).items())
    known = {*_leaves(before), None, True, False}
    return is_same and after != before and known.issuperset(_leaves(after))


def _leaves(state: Hashable) -> Iterator[Hashable]:
    if isinstance(state, tuple):
        for part in state:
            yield from _leaves(part)
    else:
        yield state


def _state(x: Any, mark: Function, depth: int = _DEPTH) -> Hashable:
    """What can be seen of `x`, with a `mark` for each tensor."""
    if isinstance(x, dict):
        parts = list(x.values())
    elif isinstance(x, list | tuple | set):
        parts = list(x)
    elif (hasattr(x, "__dict__") and not callable(x)) or depth == _DEPTH:
        parts = list(vars(x).values())
    else:
        return x if isinstance(x, Hashable) else id(x)
    inner = [_state(part, mark, depth - 1) for part in parts] if depth else [len(parts)]
    state: tuple[Any, ...] = (type(x), isinstance(x, Tensor) and mark(x), *inner)
    return state


def _trial(product: Opaque, fn: Function, like: Tensor) -> torch.dtype | None:
    """Loud neighbours must change no bit of a row. Their order or number may round it."""
    after, before = product.shape
    half = _ROWS // 2

    def rows(width: int) -> Tensor:
        return torch.arange(_ROWS * width, device=like.device).sin().view(_ROWS, width)

    def both(change: Function) -> tuple[Tensor, Tensor]:
        x = change(rows(before)).to(like.dtype).requires_grad_()
        with torch.enable_grad():
            y = fn(x)
        if any(leaf is not x for leaf in leaves_of(graph_behind([y]))):
            raise _Unfit
        with torch.no_grad():
            (g,) = gradients([y], [x], [change(rows(after)).to(y.dtype)])
        assert g is not None
        return y.detach(), g

    state = _state(product.owner, id)
    with (
        _private.no_saved_tensor_hooks(),
        without_autocast(like.device),
        _Refusing(product.held),
    ):
        try:
            quiet = both(torch.clone)
            loud = both(lambda x: torch.cat([x[:half], 1000 * x[half:]]))
            turned = both(lambda x: x.flip(0))
            few = both(lambda x: x[:half])
        except Exception:
            # It may refuse our input, and must then get the user's as it is.
            return None
    is_fit = state == _state(product.owner, id) and all(
        one[:half].equal(two[:half])
        and _is_near(three.flip(0), one, torch.finfo(one.dtype).eps ** 0.5)
        and _is_near(four, one[:half], 0.02)
        for one, two, three, four in zip(quiet, loud, turned, few, strict=True)
    )
    return quiet[0].dtype if is_fit else None


def _is_near(x: Tensor, y: Tensor, tolerance: float) -> bool:
    return bool((x - y).float().norm() <= tolerance * y.float().norm())


class _Unfit(Exception):
    pass


@final
class _Refusing(_private.LightDispatchMode):
    """Raises before an operation draws, or writes what is `held`."""

    def __init__(self, held: Sequence[Tensor]) -> None:
        super().__init__()
        self._held = held

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        written = [args[i] for i, _ in _private.written_by(func) if i < len(args)]
        targets = find([written, kwargs.get("out")], Tensor)
        if torch.Tag.nondeterministic_seeded in func.tags or any(
            _private.share_storage(x, y) for x in targets for y in self._held
        ):
            raise _Unfit
        return func(*args, **kwargs)

"""What each recorded array is for, and what a model holds before its step."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import final

import torch
from torch import Tensor, nn

from revcore._engine import Allocation, Purpose

from .. import _private
from .._wrap.arguments import tensors_in
from .._wrap.head import heads_in
from .._wrap.setup import LayerRole, role_of
from .recorder import Record, Recorder


def allocations(
    recorder: Recorder, model: nn.Module, device: torch.device
) -> list[Allocation]:
    """What was recorded on devices of the type of `device`."""
    records = [one for one in recorder.records if one.device.type == device.type]
    purposes = _Purposes(model, records)
    return [
        Allocation(
            one.nbytes,
            one.start,
            one.stop or len(recorder.costs),
            one.kept_at or one.sighting.site,
            purposes.of(one),
            one.shape,
            str(one.dtype).removeprefix("torch."),
            one.is_grad,
        )
        for one in records
    ]


@final
class _Purposes:
    """Tells what an array is for, from its shape and from where it was made."""

    def __init__(self, model: nn.Module, records: Collection[Record]) -> None:
        modules = dict(model.named_modules())
        layers = [m for m in modules.values() if isinstance(role_of(m), LayerRole)]
        self._words = {x.out_features for x in heads_in(model, layers).values()}
        self._tokens = {_rows(one) for one in records if one.kept_at and one.shape}
        self._weights = {tuple(p.shape) for p in model.parameters() if p.ndim > 1}
        self._weights |= {shape[::-1] for shape in self._weights}
        self._trained = {one.shape for one in records if one.is_grad}
        self._trained |= {shape[::-1] for shape in self._trained}

    def of(self, record: Record) -> Purpose:
        site, is_tiling, _ = record.sighting
        shape = record.shape
        if record.is_grad:
            return "weight gradient"
        if record.kept_at is not None and shape:
            return "kept input"
        # A loss leaves out a token or so of each sequence.
        has_all_tokens = any(0.9 * n <= _rows(record) <= n for n in self._tokens)
        is_sum = is_tiling and record.kernel == "zeros_like"
        if shape in self._weights and not has_all_tokens:
            if shape in self._trained and (is_sum or site.phase == "backward"):
                return "weight gradient"
            if record.kernel in ("_to_copy", "clone"):
                return "weight copy"
        if is_tiling and not (has_all_tokens or is_sum):
            return "tile"
        is_scores = site.layer is None and not self._words.isdisjoint(shape[-1:])
        return "logits" if is_scores and len(shape) > 1 else "activation"


def _rows(record: Record) -> int:
    return math.prod(record.shape[:-1])


def nbytes_of(tensors: Iterable[Tensor], device: torch.device) -> int:
    """The bytes behind `tensors` on devices of the type of `device`, each counted once."""
    parts = [x for tensor in tensors for x in _parts(tensor)]
    held = [x.untyped_storage() for x in parts if x.device.type == device.type]
    return sum({id(storage): storage.nbytes() for storage in held}.values())


def _parts(x: Tensor) -> Iterator[Tensor]:
    """The tensors that hold its data. A quantised weight has its scales beside it."""
    if hasattr(x, "__tensor_flatten__"):
        inner = (getattr(x, name) for name in x.__tensor_flatten__()[0])
        for part in inner:
            yield from _parts(part) if isinstance(part, Tensor) else ()
    elif x.is_sparse:
        x = x.coalesce()
        yield from (x.indices(), x.values())
    elif _private.has_storage(x):
        yield x
        if type(x) not in (Tensor, nn.Parameter):
            own = {k: v for k, v in vars(x).items() if not isinstance(v, nn.Module)}
            yield from filter(_private.has_storage, tensors_in(own))

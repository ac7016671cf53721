"""What `revcore._rule.second` asks of Torch: a forward's derivatives and data flow."""

from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from revcore._rule.flow import Flow, Kind, Operation
from revcore._rule.second import Arrays, Code

from .. import _private
from .._arrays import flatten, is_inexact

_ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside"}
_ROUNDINGS |= {"floor_divide", "floordiv", "rfloordiv"}
_MOVES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "getitem"}
_MOVES |= {"t", "transpose", "permute", "movedim", "get", "contiguous", "clone"}
_MOVES |= {"to", "type", "float", "double", "half", "bfloat16"}
_READS = {"item", "tolist", "numpy", "array", "bool", "int", "float", "complex"}
_READS |= {"index", "allclose", "equal", "is_nonzero"}


def pull(code: Code, at: Arrays, cotangents: Arrays) -> Arrays:
    return list(torch.func.vjp(code, at)[1](cotangents)[0])


def push(code: Code, at: Arrays, tangents: Arrays) -> Arrays | None:
    """By transposing the reverse mode, which more operations have than a forward one."""
    results, backward, *_ = torch.func.vjp(code, at)
    zeros = [torch.zeros_like(y) for y in results]
    try:
        return pull(lambda cotangents: backward(cotangents)[0], zeros, tangents)
    except RuntimeError:
        return None


def flow(code: Callable[[Arrays], tuple[Arrays, Arrays]], at: Arrays) -> Flow:
    found: list[Flow] = []

    def followed(at: Arrays) -> Tensor:
        with _Follower(at) as follower:
            outputs, kept = code(at)
        found.append(follower.flow(outputs, kept))
        return torch.zeros(())

    torch.func.vjp(followed, at)
    return found[0]


@final
class _Follower(TorchFunctionMode):
    """Notes each call that depends on the arguments, with or without a graph."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._operations: list[Operation] = []
        # Each entry holds its tensor, so that no other can get its id.
        self._makers: dict[int, tuple[Tensor, frozenset[int]]] = {
            id(x): (x, frozenset()) for x in arguments
        }
        self._escaped: frozenset[int] | None = None
        self._epsilon = 0.0

    def flow(self, outputs: Sequence[Tensor], kept: Sequence[Tensor]) -> Flow:
        return Flow(
            self._operations,
            [self._reads([y]) or frozenset() for y in outputs],
            [self._reads([x]) or frozenset() for x in kept],
            self._epsilon,
            self._escaped is not None,
        )

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = _tensors((args, kwargs))
        reads = self._reads(given) if given else self._escaped
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        made = _tensors(args[0] if name == "setitem" else result)
        if name.endswith("_like") or name.startswith("new_") or reads is None:
            return result
        if not made:
            if name in _READS:
                reads |= self._escaped or frozenset()
                self._escaped = self._add("stepped", reads)
            return result
        floats = [y for y in made if is_inexact(y)]
        self._epsilon = max(
            [self._epsilon, *(torch.finfo(y.dtype).eps for y in floats)]
        )
        if name in _ROUNDINGS or not floats or (kwargs or {}).get("rounding_mode"):
            reads = self._add("stepped", reads)
        elif not any(y.requires_grad for y in floats):
            reads = self._add("stopped", reads)
        elif name not in _MOVES:
            reads = self._add("smooth", reads)
        for y in made:
            self._makers[id(y)] = y, reads
            if any(y is x for x in given):  # A write, which every view of it shows.
                self._makers[id(_private.base(y))] = _private.base(y), reads
        return result

    def _add(self, kind: Kind, reads: frozenset[int]) -> frozenset[int]:
        self._operations.append(Operation(kind, reads))
        return frozenset([len(self._operations) - 1])

    def _reads(self, tensors: Sequence[Tensor]) -> frozenset[int] | None:
        """The operations that made these, or `None` if no argument has reached them."""
        found = []
        for x in tensors:
            keys = {id(x), id(_private.base(x))} & self._makers.keys()
            found += [self._makers[key][1] for key in keys]
            if not keys and x.requires_grad:  # From an `autograd.Function`.
                found.append(
                    self._add("stopped", frozenset(range(len(self._operations))))
                )
                self._makers[id(x)] = x, found[-1]
            elif not keys and self._escaped is not None:
                found.append(self._escaped)
        return frozenset().union(*found) if found else None


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in flatten(tree)[0] if isinstance(x, Tensor)]

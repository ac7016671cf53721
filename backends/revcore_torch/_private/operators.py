"""What an operator's schema says."""

import functools
from typing import Any

import torch

from .names import internals

OWN_NAMESPACES = "aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "fsdp"
"""The namespaces whose operators say in their tags whether they draw random numbers."""


def overloads(func: object, name: str) -> list[Any]:
    """The overloads of an operator, or else of the ATen operator that has this name."""
    if isinstance(func, internals._ops.OpOverload):
        return [func]
    is_packet = isinstance(func, internals._ops.OpOverloadPacket)
    packet: Any = func if is_packet else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, internals._ops.OpOverloadPacket):
        return []
    return [getattr(packet, own) for own in packet.overloads()]


def writes_argument(operator: Any) -> bool:
    """Whether an operator that is being dispatched works in place."""
    return bool(operator._schema.is_mutable)


def written_by(func: object) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator writes. `out` is apart."""
    if not isinstance(
        func, internals._ops.OpOverload | internals._ops.OpOverloadPacket
    ):
        return []
    schemas = [op._schema for op in overloads(func, "")]
    written = (
        (i, x.name)
        for schema in schemas
        for i, x in enumerate(schema.arguments)
        if x.is_write and not x.is_out
    )
    return list(dict.fromkeys(written))


def without_write(operator: Any) -> Any:
    """The operator that returns what this one writes in place, if there is one."""
    name = operator.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    return getattr(packet, operator._overloadname, None)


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

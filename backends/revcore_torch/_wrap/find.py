"""Finding the stacks of layers in a model, from its structure alone."""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from .. import _private

_LISTS = nn.ModuleList, nn.ModuleDict
_CONTAINERS = (*_LISTS, nn.Sequential)


class LayerStack(NamedTuple):
    """Layers in the order in which they are listed, and the name of what lists them."""

    name: str
    layers: list[nn.Module]


def stacks_in(module: nn.Module, name: str = "") -> Iterator[LayerStack]:
    """The outermost stacks, unless their layers are only stages that hold others."""
    children = _children(module)
    blocks = [child for child in children.values() if _is_block(child)]
    kinds = Counter(map(_kind, blocks))
    if isinstance(module, _LISTS):
        # An adapter that is filed under its name is no layer.
        is_alone = isinstance(module, nn.ModuleDict) and len(blocks) == 1
        layers = [] if is_alone and not _children(blocks[0]) else blocks
    elif isinstance(module, nn.Sequential):
        layers = blocks if max(kinds.values(), default=0) > 1 else []
    else:  # Attributes such as `block1` and `block2`, but not an encoder and a decoder.
        twins = [x for x in blocks if kinds[_kind(x)] > 1 and _children(x)]
        layers = [x for x in twins if not any(stacks_in(x))]
    stages = _stages_among(layers)
    layers = [layer for layer in layers if layer not in stages]
    if layers:
        yield LayerStack(name, layers)
    for key, child in children.items():
        if not any(child is layer for layer in layers):
            yield from stacks_in(child, f"{name}.{key}".lstrip("."))


def is_model(sequence: nn.Sequential, heads: Sequence[nn.Module]) -> bool:
    """Whether it is a whole model, with a head or a module that holds its layers.

    Otherwise it is a list of layers. So it is too if much of it is in no stack.
    """
    found = [layer for stack in stacks_in(sequence) for layer in stack.layers]
    listed = layers_of(sequence)
    kinds = Counter(map(_kind, listed))
    holders = [x for x in listed if kinds[_kind(x)] == 1 and x not in found]
    is_held = any(layer in x.modules() for x in holders for layer in found[:1])
    tables = [x for x in sequence.modules() if isinstance(x, nn.Embedding)]
    inside = count_weights(nn.ModuleList([*found, *heads, *tables]))
    is_whole = is_held or bool(found and heads and tables)
    return is_whole and 2 * inside > count_weights(sequence)


def layers_of(sequence: nn.Sequential) -> list[nn.Module]:
    """The modules of `sequence`, with each stage replaced by its layers."""
    modules: list[nn.Module] = list(map(_private.uncompiled, sequence))
    stages = [x for x in _stages_among(modules) if isinstance(x, nn.Sequential)]
    return [
        layer
        for module in modules
        for layer in (layers_of(module) if module in stages else [module])
    ]


def _stages_among(layers: list[nn.Module]) -> list[nn.Module]:
    """Layers that are all alike are no stages, even if they hold lists of experts."""
    are_alike = len(layers) > 1 and len(set(map(_shapes, layers))) == 1
    return [] if are_alike else list(filter(_is_stage, layers))


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: _private.uncompiled(child)
        for name, child in _private.children(module).items()
        if child is not None
    }


def _kind(module: nn.Module) -> str:
    """FSDP and `wrap` itself give a module another class, under a like name."""
    return type(module).__name__.removeprefix("FSDP")


def has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def _is_block(module: nn.Module) -> bool:
    """Whether it can be called, and may compute more than one operation of Torch's."""
    if not (has_forward(module) and count_weights(module)):
        return False
    is_torchs = str(getattr(module.forward, "__module__", "")).startswith("torch.nn.")
    is_table = isinstance(module, nn.Embedding)
    return not is_table and (not is_torchs or bool(_children(module)))


def _is_stage(module: nn.Module) -> bool:
    """Whether most of it is lists of like blocks, as a level of a U-Net is."""
    lists = [
        x for x in (module, *_children(module).values()) if isinstance(x, _CONTAINERS)
    ]
    inside = 0
    for own in lists[:1] if isinstance(module, _CONTAINERS) else lists:
        blocks = [x for x in _children(own).values() if _is_block(x) and _children(x)]
        if len(blocks) > len(set(map(_kind, blocks))):
            inside += count_weights(own)
    return 2 * inside > count_weights(module)


def _shapes(module: nn.Module) -> tuple[object, ...]:
    return tuple(
        () if nn.parameter.is_lazy(p) else p.shape for p in module.parameters()
    )


def are_operations(layers: Sequence[nn.Module]) -> bool:
    """Whether most are single operations, whose inputs are all that autograd keeps too."""
    single = [
        layer
        for layer in layers
        if type(layer).__module__.startswith("torch.nn.") and not list(layer.children())
        if not isinstance(layer, nn.RNNBase | nn.RNNCellBase)
    ]
    return 2 * len(single) > len(layers)


def count_weights(module: nn.Module) -> int:
    return sum(1 if nn.parameter.is_lazy(p) else p.numel() for p in module.parameters())

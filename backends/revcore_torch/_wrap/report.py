"""What the handle of `wrap` prints."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from revcore._base.callables import name_of
from revcore._strategies.strategies import Reverse

from .. import _private
from .find import LayerStack, count_weights
from .head import heads_in
from .setup import Setup


def title(model: nn.Module | None) -> str:
    return "layers" if model is None else name_of(model)


def report(
    model: nn.Module | None,
    stacks: Sequence[LayerStack],
    setup: Setup,
) -> Iterator[str]:
    """The report's lines. `model` is `None` if only a list of layers was wrapped."""
    memory, notes = setup.memory, setup.notes
    kept = (
        "an input for each group of layers" if setup.is_flat else "each layer's input"
    )
    how = f"keeps {kept}" if isinstance(memory, Reverse) else repr(memory)
    yield f"{title(model)}: {how}"
    for name, layers in stacks:
        kinds = ", ".join(
            f"{n} x {k}" for k, n in Counter(map(name_of, layers)).items()
        )
        parts = (
            "not tiled, as it was wrapped as a list" if model is None else notes[name]
        )
        yield f"  stack {name}: {kinds}; {parts}".replace("stack :", "stack:")
    if model is None:
        return
    layers = [layer for stack in stacks for layer in stack.layers]
    heads = heads_in(model, layers)
    missed = "left alone: the latest forward made no plain product with it"
    note = notes.get("head", "lazy where that saves memory" if heads else "")
    note = note or (missed if heads else "none found")
    yield f"  head {', '.join(heads)}: {note}".replace(" :", ":")

    def left_alone(module: nn.Module, prefix: str) -> Iterator[str]:
        for key, child in _private.uncompiled(module).named_children():
            name = prefix + key
            child = _private.uncompiled(child)
            if name in heads or child in layers or not count_weights(child):
                continue
            if any(f"{n}.".startswith(f"{name}.") for n in (*heads, *dict(stacks))):
                yield from left_alone(child, f"{name}.")
            else:
                yield name

    if alone := ", ".join(left_alone(model, "")):
        yield f"  left alone, as they are in no stack: {alone}"
    if not (stacks or heads):
        yield "  Nothing can be saved."

"""`wrap`: a strategy for a model that runs its own loop."""

from collections.abc import Iterable, Sequence
from typing import Self, final

from torch import nn

from revcore._base.backend import describe
from revcore._base.callables import name_of
from revcore._base.errors import warn
from revcore._program.spans import Strategy
from revcore._run import REVERSE, check_strategy

from .. import _private
from . import classes
from .cache import positional_names
from .find import (
    LayerStack,
    are_operations,
    count_weights,
    has_forward,
    is_model,
    layers_of,
    stacks_in,
)
from .head import heads_in, tables_in
from .quantised import is_quantised
from .report import report, title
from .setup import UNSEEN, LayerRole, ModelRole, ProductRole, Role, Setup, role_of


def wrap(
    layers: nn.Module | Iterable[nn.Module], *, memory: Strategy = REVERSE
) -> "Wrapping":
    """Save memory in a model, which is then called and trained as before.

    Given a model, it recomputes each stack of layers, tiles their token-wise parts, and
    never makes the logits whole. That changes results by rounding only. Given a list of
    layers, it only recomputes those, and changes no bit.

    The modules stay the objects that they are, with the same `state_dict` keys. A deep
    copy is wrapped too, and a pickle is not.

    Args:
        layers: Any `nn.Module`; or a `ModuleList` or a list of modules, in the order in
            which they run. An `nn.Sequential` counts as such a list, unless it has an
            embedding and a head, or a module that holds the layers.
        memory: By default each layer's input is kept, unless the layers are single
            operations. `Checkpoint()` and `Checkpoint(slots)` keep fewer, and
            `Budget(size)` as much as fits.

    Returns:
        A handle, which prints what was found. Its `remove()` undoes this, as does leaving
        it as a context manager.

    Raises:
        TypeError: In the forward, if a layer writes in place to an argument such as a
            static cache, which a replay would write again.
    """
    check_strategy(memory)
    given = _private.uncompiled(layers)
    if isinstance(given, nn.Sequential):
        layers_inside = [x for stack in stacks_in(given) for x in stack.layers]
        heads = list(heads_in(given, layers_inside).values())
        given = given if is_model(given, heads) else layers_of(given)
    if isinstance(given, nn.Module) and not isinstance(given, nn.ModuleList):
        return Wrapping(given, list(stacks_in(given)), memory)
    modules = list(given) if isinstance(given, Iterable) else []
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError(
            f"`wrap` takes a model or its layers, but got {describe(layers)}. Pass an "
            "`nn.Module`, or a list of modules such as `model.transformer.h`."
        )
    return Wrapping(
        None, [LayerStack("", list(map(_private.uncompiled, modules)))], memory
    )


@final
class Wrapping:
    """What `wrap` returns. Print it, best after a training step."""

    def __init__(
        self, model: nn.Module | None, stacks: Sequence[LayerStack], memory: Strategy
    ) -> None:
        self.memory = memory
        self._model = model
        self._stacks = stacks
        self.layers = [layer for stack in stacks for layer in stack.layers]
        self._setup = setup = Setup(
            memory, model is not None, are_operations(self.layers)
        )
        setup.notes.update({stack.name: UNSEEN for stack in stacks})
        roles: dict[nn.Module, Role] = {}
        for name, layers in stacks:
            for i, layer in enumerate(layers):
                role = LayerRole(
                    setup, name, i, len(layers) - 1 - i, count_weights(layer)
                )
                roles.setdefault(layer, role)
        for layer in self.layers if model is not None else ():
            for module in filter(is_quantised, layer.modules()):
                roles.setdefault(module, ProductRole(setup))
        for holder in self._holders():
            heads = list(heads_in(holder, self.layers).values())
            roles[holder] = ModelRole(
                setup, positional_names(holder), tables_in(holder), heads
            )
        for module in (*roles, *(model.modules() if model is not None else ())):
            _refuse_if_wrapped(module)
        for module in model.modules() if model is not None else ():
            classes.release(module)
        for module, own in roles.items():
            classes.assign(module, own)
        self._modules = list(roles)
        if model is not None and not stacks and not heads_in(model, []):
            warn(
                f"`wrap` found no stack of layers and no head in {name_of(model)}, so it "
                "saves nothing. Pass the list of modules that the model loops over."
            )

    def remove(self) -> None:
        """Leave the model as it was. Forwards already made can still go backward."""
        while self._modules:
            classes.release(self._modules.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        if not self._modules:
            return f"{title(self._model)}: no longer wrapped"
        return "\n".join(report(self._model, self._stacks, self._setup))

    def _holders(self) -> list[nn.Module]:
        """The model, and each module in it through which a stack may be called."""
        if self._model is None:
            return []
        names = {
            ".".join(stack.name.split(".")[:length])
            for stack in self._stacks
            for length in range(stack.name.count(".") + 2)
        }
        found = [_private.uncompiled(m) for m in map(self._named, sorted({"", *names}))]
        return list(filter(has_forward, found))

    def _named(self, name: str) -> nn.Module:
        module = self._model
        for key in filter(None, name.split(".")):
            module = _private.children(_private.uncompiled(module))[key]
        assert module is not None
        return module


def _refuse_if_wrapped(module: nn.Module) -> None:
    if (role := role_of(module)) is not None and role.setup.has_handle:
        place = f"Layer {role.position}" if isinstance(role, LayerRole) else "The model"
        raise ValueError(
            f"{place} ({name_of(module)}) is wrapped already. Call `remove()` on the "
            "handle that `wrap` returned first."
        )

"""Which module and operation are running, in the forward, a replay or the backward.

Python's stack tells, where hooks on the modules would change how those are called and
compiled. In the backward, a node stands for the operation that made it.
"""

import bisect
import itertools
import sys
from types import FrameType
from typing import Any, NamedTuple, final

from torch import nn

from revcore._engine import Site

from .. import _offload, _private, _replay
from .._context.watch import operation_name
from .._lazy import tiles
from .._lazy.calls import BATCHED, PRODUCTS
from .._replay.run import Run
from .._wrap.setup import LayerRole, role_of

# By `id`, since a code object is slow to hash.
_CALLS = (
    id(nn.Module.__call__.__code__),
    id(getattr(nn.Module, _private.OWN_CALL).__code__),
)
_KEEP = Run.keep.__code__.co_qualname
_COMPILED = "compiled code"
_PRODUCTS = PRODUCTS | BATCHED | {"scaled_dot_product_attention"}


class _Place(NamedTuple):
    module: str = ""
    layer: str | None = None
    stack: str | None = None


class Sighting(NamedTuple):
    """What the stack shows of one operation.

    Attributes:
        is_tiling: Whether it helps to evaluate a lazy tensor.
        is_keeping: Whether its argument is being kept, as a layer's input.
    """

    site: Site
    is_tiling: bool
    is_keeping: bool


@final
class Sites:
    """Follows one step of `model`.

    Attributes:
        has_compiled: Whether the backward has gone through compiled code.
    """

    def __init__(self, model: nn.Module) -> None:
        self.has_compiled = False
        self._places = _places(model)
        self._numbers: list[int] = []  # The next node's, after each of the `_makers`.
        self._makers: list[Site] = []
        self._node: Site | None = None
        self._replayed = _Place()
        self._operations: dict[tuple[str, Any], str | None] = {}
        self._has_returned = False
        self._products: Site | None = None  # Where the latest lazy products were made.
        self._are_evaluated = False

    def is_due(self) -> bool:
        """Whether the forward has made a node since the last `look`."""
        is_known = self._numbers[-1:] == [_private.next_node_number()]
        return self._node is None and not is_known

    def start_loss(self) -> None:
        """The model has returned, and the trial's own operations follow."""
        self._has_returned = True

    def start_replay(self, layer: nn.Module) -> None:
        """A replay does not go through the layer's `__call__`."""
        self._replayed = self._places.get(id(layer), _Place())

    def enter(self, number: int, name: str) -> None:
        """The backward has reached the node of that number and name."""
        index = min(bisect.bisect_right(self._numbers, number), len(self._makers) - 1)
        node = self._makers[index]._replace(phase="backward")
        if name == "CompiledFunctionBackward":
            self.has_compiled = True
            node = node._replace(operation=_COMPILED)
        self._node = node
        self._replayed = _Place(node.layer or "", node.layer, node.stack)

    def look(self, func: Any) -> Sighting:
        """Where the kernel `func` is being called."""
        place, caller, owners = self._walk(sys._getframe(1))
        is_tiling = tiles.__name__ in owners
        is_keeping = _KEEP in owners
        if place is None and self._node and _replay.__name__ in owners:
            place = self._replayed
        if place is not None or not self._has_returned:
            place = place or _Place()
            operation = self._operation(place.module, func, caller)
            operation = "offloading" if _offload.__name__ in owners else operation
            site = Site("replay" if self._node else "forward", *place, operation)
        elif self._node is None:
            site = Site("forward", *_Place(), "the loss")
        else:
            return Sighting(self._node, is_tiling, is_keeping)
        if is_tiling:
            site = self._of_tiles(site)
        if self.is_due():
            self._numbers.append(_private.next_node_number())
            self._makers.append(site)
        return Sighting(site, is_tiling, is_keeping)

    def _walk(
        self, frame: FrameType | None
    ) -> tuple[_Place | None, FrameType | None, set[str | None]]:
        """The innermost module's place, and what lies between its call and `frame`.

        That is the frame of the function mode that it has called, if any, and the names of
        all the functions, files and packages.
        """
        caller = None
        owners: set[str | None] = set()
        while frame is not None:
            code, names = frame.f_code, frame.f_globals
            if id(code) in _CALLS:
                if place := self._places.get(id(frame.f_locals.get("self"))):
                    return place, caller, owners
            elif code.co_name == "__torch_function__":
                # Any mode beyond a replay has been called for the whole backward.
                caller = caller if self._node and _replay.__name__ in owners else frame
            owners |= {
                code.co_qualname,
                names.get("__name__"),
                names.get("__package__"),
            }
            frame = frame.f_back
        return None, caller, owners

    def _operation(self, module: str, kernel: Any, caller: FrameType | None) -> str:
        """The function that `module` has called, which a function mode's frame holds.

        A replay may have no such mode. It gets the name that its forward had for that
        kernel, unless several functions there ran it.
        """
        if caller is None or caller.f_code.co_argcount < 2:
            return self._operations.get((module, kernel)) or _name(kernel)
        name = _name(caller.f_locals.get(caller.f_code.co_varnames[1], kernel))
        if self._operations.setdefault((module, kernel), name) != name:
            self._operations[module, kernel] = None
        return name

    def note_example(self, site: Site) -> None:
        """An array with no rows was made there, as it is for each lazy operation."""
        if site.operation not in _PRODUCTS:
            return
        earlier = None if self._are_evaluated else self._products
        if earlier is not None and earlier.layer == site.layer:
            site = site._replace(module=_holder(earlier.module, site.module))
        self._products = site
        self._are_evaluated = False

    def _of_tiles(self, reader: Site) -> Site:
        """Tiles belong to the module that holds their products, whoever reads them."""
        self._are_evaluated = True
        if self._products is None or self._products.layer != reader.layer:
            return reader
        if reader.layer is None:  # A head's tiles are known by their loss.
            return reader._replace(module=self._products.module)
        return self._products._replace(phase=reader.phase)


def _name(func: Any) -> str:
    return operation_name(func).strip("_") or _COMPILED


def _holder(one: str, other: str) -> str:
    """The name of the innermost module that holds both of these."""
    pairs = zip(one.split("."), other.split("."), strict=False)
    return ".".join(a for a, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))


def _places(model: nn.Module) -> dict[int, _Place]:
    """Each module's, by its `id`. The wrappers of `torch.compile` add nothing to a name."""
    places: dict[int, _Place] = {}

    def visit(module: nn.Module, place: _Place) -> None:
        if id(module) in places:
            return
        inner = _private.uncompiled(module)
        if isinstance(role := role_of(inner), LayerRole) and place.layer is None:
            place = place._replace(layer=place.module, stack=role.stack)
        places[id(module)] = places[id(inner)] = place
        for key, child in inner.named_children():
            visit(child, place._replace(module=f"{place.module}.{key}".lstrip(".")))

    visit(model, _Place())
    return places

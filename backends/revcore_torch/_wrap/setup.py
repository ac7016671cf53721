"""What `wrap` leaves on a model."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, final

from torch import nn

from revcore._numerics.guard import Guard
from revcore._program.spans import Strategy

Notes: TypeAlias = dict[str, str]
"""What the latest forward did about the `"head"`, and about each stack's parts."""


UNSEEN = "tiles are chosen in the first training step"
"""The note on a stack whose layers no forward has called."""


class _Local(threading.local):
    forward: Any = None
    head: Any = None
    is_in_layer = False
    trial: tuple[Strategy, Guard] | None = None
    log: Callable[..., None] | None = None


@final
class Setup:
    """What the modules of one wrapped model share. It holds none of them.

    Attributes:
        is_whole: Whether a model was wrapped, and not only its layers.
        is_flat: Whether its layers are single operations, so that the default groups them.
        sizes: Under a `Budget`, the sizes of each kind of call that has been seen.
        pending: The gradients that its losses have taken ahead of their backward.
        local: This thread's `forward`, and the mode of its `head`. For `check` and `plan`,
            also a `trial` strategy in place of `memory`, and a `log` to tell of each call.
        has_handle: False for a copy's, which can therefore be wrapped afresh.
    """

    def __init__(
        self, memory: Strategy, is_whole: bool, is_flat: bool, has_handle: bool = True
    ) -> None:
        self.memory = memory
        self.is_whole = is_whole
        self.is_flat = is_flat
        self.has_handle = has_handle
        self.notes: Notes = {}
        self.sizes: dict[Any, Any] = {}
        self.pending = weakref.WeakSet[Any]()
        self.local = _Local()

    def __deepcopy__(self, memo: Any) -> "Setup":
        return Setup(self.memory, self.is_whole, self.is_flat, has_handle=False)

    @property
    def strategy(self) -> Strategy:
        return self.local.trial[0] if self.local.trial else self.memory

    @property
    def guard(self) -> Guard:
        return self.local.trial[1] if self.local.trial else self.memory.guard


@final
@dataclass(eq=False)
class LayerRole:
    """A layer's place.

    Attributes:
        remaining: How many layers of its stack follow it.
        weights: The number of its parameters' elements, which tells kinds of layer apart.
    """

    setup: Setup
    stack: str
    position: int
    remaining: int
    weights: int


@final
@dataclass(eq=False)
class ModelRole:
    """The role of a module that holds stacks.

    Attributes:
        arguments: The names of its positional arguments, if it takes `use_cache`.
        tables: Its embeddings, and `heads` its modules that have a head's shape.
    """

    setup: Setup
    arguments: list[str] | None
    tables: Sequence[nn.Embedding]
    heads: Sequence[nn.Linear]


@final
@dataclass(eq=False)
class ProductRole:
    """The role of a quantised product in a layer.

    Attributes:
        verdicts: What its trials have found.
    """

    setup: Setup
    verdicts: dict[Any, Any] = field(default_factory=dict)


Role: TypeAlias = LayerRole | ModelRole | ProductRole

ROLE = "_revcore_role"


def role_of(module: nn.Module) -> Role | None:
    return module.__dict__.get(ROLE)

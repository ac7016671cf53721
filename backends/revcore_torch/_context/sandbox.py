"""Running steps for a trial, and leaving no trace of it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from revcore._base.callables import find
from revcore._base.state import Streams

from . import discovery
from .draws import Wound
from .modules import isolate
from .settings import Settings
from .undo import Undo


@contextlib.contextmanager
def sandbox(holder: object, state: Streams) -> Iterator[None]:
    """Turn autograd on, and afterwards put back the generators and the modules."""
    seen: set[nn.Module] = set()
    undo = Undo()

    def notice(root: nn.Module, called: bool = True) -> None:
        if root not in seen:
            for module in set(root.modules()) - seen:
                seen.add(module)
                isolate(undo, module)

    try:
        generators = Settings(state).generators
        Wound([(one, one.get_state()) for one in generators]).restore(undo)
        for module in find(holder, nn.Module):
            notice(module)
        with discovery.listening(notice), torch.enable_grad():
            yield
    finally:
        undo.close()

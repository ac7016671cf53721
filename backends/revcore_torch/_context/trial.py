"""Running steps for a trial, and leaving no trace of it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from revcore._base.callables import find
from revcore._base.state import Streams

from . import discovery
from .draws import Wound
from .journal import Journal
from .modules import isolate
from .settings import Settings
from .undo import Undo
from .watch import Watch


@contextlib.contextmanager
def trial(holder: object, state: Streams) -> Iterator[None]:
    """Turn autograd on, and afterwards put back the generators, modules and tensors."""
    seen: set[nn.Module] = set()
    undo = Undo()
    journal = Journal()
    journal.keeps_all = True
    watch = Watch(journal)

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
        undo.callback(_put_back, watch)
        with discovery.listening(notice), watch, torch.enable_grad():
            yield
    finally:
        undo.close()


def _put_back(watch: Watch) -> None:
    if watch.journal is not None:
        watch.journal.put_back(0)
    Wound(list(watch.generators.values())).wind()

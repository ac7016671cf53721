"""Running steps for a trial, and leaving no trace of it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from revcore._base.callables import find
from revcore._base.state import Streams

from . import discovery
from .modules import isolate_buffers
from .settings import RngState, Settings


@contextlib.contextmanager
def sandbox(holder: object, state: Streams) -> Iterator[None]:
    """Turn autograd on, and afterwards put back the generators and all buffers."""
    seen: set[nn.Module] = set()
    with contextlib.ExitStack() as stack:

        def notice(root: nn.Module, called: bool = True) -> None:
            if root not in seen:
                for module in set(root.modules()) - seen:
                    seen.add(module)
                    isolate_buffers(stack, module)

        RngState(Settings(state)).restore(stack)
        for module in find(holder, nn.Module):
            notice(module)
        with discovery.listening(notice), torch.enable_grad():
            yield

"""How the other files read Torch's private names, so that each can go by itself.

A function reads one through `internals`, which stands for `torch`. A module reads one
inside `found(lambda: ...)`. See `revcore/_base/private.py`.
"""

from typing import TYPE_CHECKING

from revcore._base.private import Framework

_TORCH = Framework("torch", tested="2.11 to 2.14")
explained, found, needs = _TORCH.explained, _TORCH.found, _TORCH.needs

if TYPE_CHECKING:
    import torch as internals
else:
    internals = _TORCH.view("torch")

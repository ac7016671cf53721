"""A small language model, as a user might write one."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.harness.on_torch import peak_bytes


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = (
            nn.Linear(width, 4 * width),
            nn.Linear(width, 4 * width, False),
        )
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width, part=Gated):
        super().__init__()
        self.mix, self.norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.drop, self.mlp = nn.Dropout(0.1), part(width)

    def forward(self, x):
        x = x + self.drop(self.mix(x).roll(1, 1)) / 4
        return x + self.mlp(self.norm(x))


class Model(nn.Module):
    def __init__(self, width=8, words=101, depth=3, part=Gated, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(words, width)
        self.layers = nn.ModuleList(Block(width, part) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words)
        self.checkpointed = False
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels=None):
        x = self.embed(ids)
        for layer in self.layers:
            x = (
                checkpoint(layer, x, use_reentrant=False)
                if self.checkpointed
                else layer(x)
            )
        logits = self.head(self.norm(x))
        if labels is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens(batch=3, length=11, words=101):
    return (torch.arange(batch * length) ** 2 * 7 % words).reshape(batch, length)


def gradients(model, loss, **options):
    """The loss, its gradients and the next random number."""
    torch.manual_seed(1)
    value, trained = loss(), [p for p in model.parameters() if p.requires_grad]
    found = torch.autograd.grad(value, trained, materialize_grads=True, **options)
    return value.detach(), found, torch.rand(())


def assert_same(got, want, tolerance=1e-11):
    """By default for float64, where sums in another order differ by about 1e-15."""
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def peak(model, ids, run=None):
    for p in model.parameters():
        p.grad = torch.zeros_like(p) if p.requires_grad else None
    return peak_bytes(lambda: (model if run is None else run)(ids, ids).backward())


class Logits(TorchDispatchMode):
    """Notices an array with a score for each word, and for about so many tokens."""

    def __init__(self, words, rows):
        super().__init__()
        self.words, self.rows, self.were_made = words, rows, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and self.words in x.shape and not x.is_meta:
                rows = x.numel() // self.words * (0 not in x.stride())
                self.were_made |= self.rows <= rows <= self.rows * 3 // 2
        return result


def gradient(model, loss):
    torch.manual_seed(1)
    trained = [p for p in model.parameters() if p.requires_grad]
    found = torch.autograd.grad(loss(), trained, materialize_grads=True)
    return torch.cat([g.flatten().float() for g in found])


def error(got, want):
    return float((got - want).norm() / want.norm())


class Products(TorchDispatchMode):
    """Counts the multiplications in matrix products."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.total += args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))

"""Programs of the things that people do with a tensor, for a plain or a wrapped model.

An instruction is a name and three numbers, which pick its tensors and its constants.
"""

import copy
import pickle

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

WIDTH, WIDE, WORDS, SHAPE = 4, 12, 23, (3, 7)


def pattern(shape, seed=0):
    """Numbers that are the same in each run, and draw from no generator of Torch's."""
    return torch.tensor(np.random.default_rng(seed).normal(size=tuple(shape)))


def indices(shape, below, seed):
    return torch.tensor(np.random.default_rng(seed).integers(below, size=tuple(shape)))


def axis(x, n):
    return -1 if n % 2 else n // 2 % x.ndim


def at(x, n, index):
    return (slice(None),) * (axis(x, n) % x.ndim) + (index,)


def labels(x, n):
    return indices((len(x), *x.shape[2:]), x.shape[1], n)


def as_rows(x):
    return x.reshape(-1, x.shape[-1])


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_dlpack(to_dlpack(x.detach())).tanh() ** 3

    @staticmethod
    def backward(ctx, g):
        y = ctx.saved_tensors[0].tanh()
        return 3 * y**2 * (1 - y**2) * g


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return -g


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return 2 * g


def written_through_data(x):
    """Autograd is told afterwards, or the plain model's gradient could be wrong."""
    x.data.mul_(0.5)
    torch.autograd.graph.increment_version(x)


def unseen(fn):
    return lambda *args: torch.no_grad()(fn)(*args)


# Each takes two tensors and a number, and gives a tensor.
VIEWS = {
    "rows": lambda x, y, n: as_rows(x),
    "view": lambda x, y, n: x.view(1, -1, x.shape[-1]),
    "transpose": lambda x, y, n: x.transpose(axis(x, n), axis(x, n // 3)),
    "slice": lambda x, y, n: x[at(x, n, slice(n % 3, None, 1 + n % 5 // 4))],
    "shift": lambda x, y, n: x[at(x, n, slice(-1))],
    "select": lambda x, y, n: x.select(axis(x, n), -1),
    "chunk": lambda x, y, n: x.chunk(2, axis(x, n))[n % 3 % 2],
    "unsqueeze": lambda x, y, n: x.unsqueeze(axis(x, n)),
    "expand": lambda x, y, n: x[:1].expand_as(x),
    "unflatten": lambda x, y, n: x.unflatten(-1, (2, -1)),
    "detach": lambda x, y, n: x.detach(),
    "data": lambda x, y, n: x.data + 0,  # Torch would miss a write to the alias.
}
OPERATIONS = {
    "scale": lambda x, y, n: x / (1 + n % 3),
    "inverse": lambda x, y, n: torch.div(2, x + 99),
    "tanh": lambda x, y, n: x.tanh(),
    "gelu": lambda x, y, n: F.gelu(x),
    "relu": lambda x, y, n: F.relu(x),
    "add": lambda x, y, n: x + y,
    "multiply": lambda x, y, n: x * y.sigmoid(),
    "neighbours": lambda x, y, n: x[at(x, n, slice(1, None))] - x[at(x, n, slice(-1))],
    "broadcast": lambda x, y, n: pattern(x.shape[n % x.ndim :], n) * x,
    "by row": lambda x, y, n: x * pattern((*x.shape[:-1], 1), n),
    "where": lambda x, y, n: torch.where(x > 0.1, x, 0.5 * y),
    "fill": lambda x, y, n: x.masked_fill(pattern(x.shape, n) > 1, -2),
    "softmax": lambda x, y, n: x.softmax(axis(x, n)),
    "log_softmax": lambda x, y, n: x.log_softmax(axis(x, n)),
    "norm": lambda x, y, n: F.layer_norm(
        x, x.shape[-1:], pattern(x.shape[-1:]), eps=0.1
    ),
    "rms": lambda x, y, n: F.rms_norm(x, x.shape[-1:], eps=0.1),
    "clone": lambda x, y, n: x.clone(),
    "contiguous": lambda x, y, n: x.contiguous(),
    "channels last": lambda x, y, n: x[None].to(memory_format=torch.channels_last),
    "index": lambda x, y, n: x[at(x, n, indices([2], x.shape[axis(x, n)], n))],
    "mask": lambda x, y, n: x[pattern(x.shape[:-1], n) > -0.5],
    "product": lambda x, y, n: x @ pattern((x.shape[-1], 2 + n % 30), n) / 4,
    "einsum": lambda x, y, n: torch.einsum(
        "...d,vd->...v", x, pattern((2 + n % 30, x.shape[-1]), n) / 4
    ),
    "batch": lambda x, y, n: (
        x @ pattern((*x.shape[:-2], x.shape[-1], 1 + n % 9), n) / 4
    ),
    "dropout": lambda x, y, n: F.dropout(x, n % 3 / 4),
    "logsigmoid": lambda x, y, n: F.logsigmoid(x),
    "like": lambda x, y, n: torch.full_like(x, 0.5) * y,
    "cat": lambda x, y, n: torch.cat([x, y], axis(x, n)),
    "stack": lambda x, y, n: torch.stack(
        [x, y, pattern(x.shape, n)][n % 3 // 2 :], n % 2
    ),
    "cumsum": lambda x, y, n: x.cumsum(axis(x, n)) / 4,
    "Function": lambda x, y, n: (Cube, Reversed)[n % 2].apply(x),
    "checkpoint": lambda x, y, n: checkpoint(torch.sin, x, use_reentrant=False),
    "no_grad": unseen(lambda x, y, n: x * 2),
    "leaf": lambda x, y, n: x.detach().requires_grad_(),
}
REDUCTIONS = {
    "sum": lambda x, y, n: x.sum(axis(x, n), keepdim=n % 3 == 0),
    "logsumexp": lambda x, y, n: x.logsumexp(axis(x, n)),
    "total": lambda x, y, n: (torch.mean, torch.max, torch.amin)[n % 3](x),
    "max": lambda x, y, n: x.max(axis(x, n)).values,
    "topk": lambda x, y, n: x.topk(1, axis(x, n))[0],
    "gather": lambda x, y, n: x.gather(-1, indices((*x.shape[:-1], 2), x.shape[-1], n)),
    "picked": lambda x, y, n: (z := as_rows(x))[torch.arange(len(z)), labels(z, n)],
    "entropy": lambda x, y, n: F.cross_entropy(z := as_rows(x), labels(z, n)),
    "each entropy": lambda x, y, n: F.cross_entropy(x, labels(x, n), reduction="none"),
    "soft": lambda x, y, n: F.cross_entropy(as_rows(x), as_rows(y).softmax(-1)),
    "columns": lambda x, y, n: F.cross_entropy(z := as_rows(x).T, labels(z, n)),
    "reverse KL": lambda x, y, n: F.kl_div(
        y.detach().sin(), x.log_softmax(-1), reduction="batchmean", log_target=True
    ),
    "categorical": lambda x, y, n: torch.distributions.Categorical(logits=x).entropy(),
    "mse": lambda x, y, n: F.mse_loss(
        x, y.view(x.shape), reduction=("sum", "none")[n % 2]
    ),
}
WRITES = {
    "mul_": lambda x, y, n: x.mul_(0.5),
    "add_": lambda x, y, n: x.add_(y),
    "relu_": lambda x, y, n: F.relu(x, inplace=True),
    "fill_": lambda x, y, n: x.masked_fill_(pattern(x.shape[-1:], n) > 1, -1),
    "assign": lambda x, y, n: x.__setitem__(at(x, n, 0), 0.25),
    "ban": lambda x, y, n: x.__setitem__((..., ([0, -1], slice(1, 3))[n % 2]), -2.0),
    "scale some": lambda x, y, n: x[at(x, n, slice(1, None))].div_(2),
    "copy_": lambda x, y, n: x[at(x, n, slice(1))].copy_(pattern(x.shape[-1:], n)[:1]),
    "dropout_": lambda x, y, n: F.dropout(x, 0.25, inplace=True),
    "through data": lambda x, y, n: written_through_data(x),
    "unseen write": unseen(lambda x, y, n: x.add_(1)),
    "dirty": lambda x, y, n: Doubled.apply(x),
    "detach_": lambda x, y, n: x.detach_(),
    "unsqueeze_": lambda x, y, n: x.retains_grad or x.unsqueeze_(0),
}
# Each gives a value that is compared.
READS = {
    "values": lambda x: x.detach().clone() + torch.zeros(()),
    "numpy": lambda x: torch.tensor(x.detach().cpu().numpy()),
    "list": lambda x: torch.tensor(x.tolist(), dtype=x.dtype),
    "dlpack": lambda x: torch.from_dlpack(to_dlpack(x.detach())).clone(),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "inference": lambda x: torch.inference_mode()(lambda: x.sin().amax(-1))().clone(),
    "form": lambda x: torch.tensor(
        [
            *x.shape,
            *(
                stride
                for size, stride in zip(x.shape, x.stride(), strict=True)
                if size > 1
            ),
            *(x.is_contiguous(), x.requires_grad, x.is_leaf),
        ]
    ),
}
FUNCTIONS = VIEWS | OPERATIONS | REDUCTIONS | WRITES
HOOKS = ["hook", "node hook", "multi hook", "retain"]
IN_A_LAYER = [*FUNCTIONS, *READS, *HOOKS, "loss", "buffer", "refill", "bias", "swap"]
ON_LOGITS = [*IN_A_LAYER[:-1], "grad", "inputs", "backward", "second", "step"]


class Machine:
    """Runs instructions on a growing list of tensors, and logs all that it can see."""

    def __init__(self, first, module):
        self.tensors, self.module = [first], module
        self.log, self.calls, self.losses, self.retained = [], [], [], []
        self.buffers = []

    def run(self, program):
        for self.position, (name, i, j, n) in enumerate(program):
            x, y = (self.tensors[-1 - k % len(self.tensors)] for k in (i, j))
            if name in FUNCTIONS:
                result = FUNCTIONS[name](x, y if y.shape == x.shape else x, n)
                if name not in WRITES:
                    self.tensors.append(result)
                if name in REDUCTIONS:
                    self.loss(result, n)
            elif name in READS:
                self.log.append(READS[name](x))
            else:
                getattr(self, name.replace(" ", "_"))(x, n)

    def loss(self, x, n):
        if x.requires_grad:
            self.losses.append((x * pattern(x.shape, n)).sum())

    def noted(self, g):
        self.calls.append(g if g is None else g.detach().clone())

    def hook(self, x, n):
        # Torch crashes on a view whose base has been written, unless this comes first.
        self.log.append(x.is_leaf)
        x.register_hook(lambda g: self.noted(g) or (g if g is None else 0.5 * g))

    def node_hook(self, x, n):
        if not x._is_view():  # A view's node is remade whenever its base is written.
            x.grad_fn.register_prehook(lambda gs: self.noted(gs[x.output_nr]))

    def multi_hook(self, x, n):
        torch.autograd.graph.register_multi_grad_hook([x], lambda gs: self.noted(gs[0]))

    def retain(self, x, n):
        x.retain_grad()
        self.retained.append(x)

    def buffer(self, x, n):
        self.buffers.append(buffer := pattern(x.shape[n % 2 :], n))
        self.tensors.append(x + buffer)

    def refill(self, x, n):
        for buffer in self.buffers:
            if n % 2 and buffer.is_cpu:
                buffer.numpy()[...] = n
            else:
                buffer.fill_(n)

    def bias(self, x, n):
        """It changes a bias, and later puts that back, as a layer must for its replay."""
        self.module.bias.data.neg_()

    def swap(self, x, n):
        weight = self.module.weight
        if n % 2:
            weight.data.neg_()
        else:
            weight.data = -weight.data

    def total(self):
        return sum(self.losses) if self.losses else None

    def grad(self, x, n):
        self.log += torch.autograd.grad(self.total(), x, retain_graph=True)

    def inputs(self, x, n):
        self.total().backward(inputs=[x], retain_graph=True)
        self.retained.append(x)

    def backward(self, x, n):
        self.total().backward(retain_graph=True)

    def second(self, x, n):
        (g,) = torch.autograd.grad(self.total(), self.module.weight, create_graph=True)
        self.losses.append(g.square().sum() / 100)

    def step(self, x, n):
        """No gradient is taken of what was computed before it."""
        if self.losses:
            self.total().backward()
        self.log += [x.grad for x in self.retained]
        self.tensors, self.losses, self.retained = (
            [x.detach() for x in self.tensors],
            [],
            [],
        )
        weights = self.weights
        if n % 4 < 2:
            torch.optim.SGD(weights, 0.01, fused=bool(n % 2)).step()
        elif n % 4 == 2:
            self.module.weight.data.mul_(0.5)
        else:
            self.module.weight.data = self.module.weight.data.flip(0)
        self.tensors.insert(n % 2 * len(self.tensors), self.forward())


class Scores(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, y, x):
        queries, keys = super().forward(y).chunk(2, -1)
        return queries @ keys.mT


class Mixed(Scores):
    def forward(self, y, x):
        return y @ F.linear(x, self.weight, self.bias)


class Product(nn.Linear):
    def forward(self, y, x):
        return super().forward(y)


class Quantised(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.in_features, self.out_features = sizes
        self.register_buffer("codes", indices(sizes, 9, 0).to(torch.int8) - 4)

    def forward(self, y):
        return Cube.apply(y) @ (self.codes.to(y) / 8)


class Adapted(Product):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.base = Quantised(*sizes)

    def forward(self, y, x):
        return self.base(y) + super().forward(y, x)


PARTS = {
    "MLP": lambda: (Product(WIDTH, WIDE), Product(WIDE, WIDTH)),
    "attention": lambda: (Scores(), Mixed()),
    "quantised": lambda: (Adapted(WIDTH, WIDE), Adapted(WIDE, WIDTH)),
}


class Layer(nn.Module):
    """A part, which runs a program on its wide tensor, and one on its result."""

    def __init__(self, programs, part):
        super().__init__()
        self.up, self.down = PARTS[part]()
        self.programs, self.machines = programs, []

    def forward(self, x):
        held = [(p, p.data, p.data.clone()) for p in self.parameters()]
        y, sides = x.sin(), []
        for module, program in zip((self.up, self.down), self.programs, strict=True):
            machine = Machine(module(y, x), module)
            self.machines.append(machine)
            machine.run(program)
            like = machine.tensors[0].shape[-2:]
            y = [t for t in machine.tensors if t.shape == (SHAPE[0], *like)][-1]
            sides += machine.losses
            machine.losses = []
        y = x + y + sum(sides) / 100 if sides else x + y
        for p, data, values in held:
            if not p.data.equal(values):
                p.data = data
                data.copy_(values)
        return y


class Model(nn.Module):
    def __init__(self, programs, part):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList([Layer(programs, part), Layer([[], []], part)])

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def outcome(programs, prepare, frozen=False, part="MLP", graph=True):
    """All that can be seen of `programs` on a part's two ends and on the logits."""
    model, ids = Model(programs[:2], part).double(), torch.arange(21).view(SHAPE)
    if frozen:
        for module in model.head, model.layers[0].up:
            module.weight.requires_grad_(False)
    prepare(model)
    inner = []

    def forward():
        model.layers[0].machines.clear()
        with torch.set_grad_enabled(graph):
            logits = model(ids)
        inner.extend(model.layers[0].machines)  # Those that follow are the replays'.
        return logits

    machine = Machine(forward(), model.head)
    machine.forward, machine.weights = forward, list(model.parameters())
    machine.run(programs[2])
    machine.loss(machine.tensors[-1], 1)
    machine.forward = lambda: torch.zeros(())
    machine.step(None, 1)
    return {
        "logs": [own.log for own in (machine, *inner)],
        # The engine is free in the order of unrelated hooks.
        "hook calls": [sorted(own.calls, key=fingerprint) for own in (machine, *inner)],
        "retained": [x.grad for own in inner for x in own.retained],
        "tensors": [
            READS["values"](x) for own in (machine, *inner) for x in own.tensors
        ],
        "gradients": [p.grad for p in model.parameters()],
        "weights": list(model.parameters()),
        "next draw": torch.rand(()),
    }


def fingerprint(g):
    return (
        ()
        if g is None
        else (tuple(g.shape), round(float((g * pattern(g.shape)).sum()), 6))
    )

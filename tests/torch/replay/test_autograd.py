"""Everyday uses of autograd, each against the plain loop and under each strategy."""

import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, spectral_norm
from torch.utils.checkpoint import checkpoint

import revcore as rc
from tests.conformance.models import plain_couplings
from tests.torch.models import (
    WIDTH,
    agrees_with_plain,
    data,
    dropout,
    every_run,
    grads,
    mlp,
    score,
    stack,
)

SCENARIOS = []


def scenario(fn):
    SCENARIOS.append(fn)
    return fn


def trained(run, branches, *modules, state=None):
    score(run(branches, state or data())).backward()
    return grads(*modules)


def live():
    return tuple(x.requires_grad_() for x in data())


# Gradients reach everything.


@scenario
def frozen_stem(run):
    stem, fs = mlp().requires_grad_(False), stack()
    return trained(run, fs, stem, fs, state=tuple(map(stem, data())))


@scenario
def frozen_parameterless_and_constant_branches(run):
    fs, bias, state = stack(), nn.Parameter(data()[0]), live()
    fs[1].requires_grad_(False)
    odd = [torch.tanh, torch.ones_like, lambda x: bias, lambda x: 2 * x, lambda x: x]
    return (
        trained(run, [*fs[:2], *odd, *fs[2:]], fs, state=state),
        bias.grad,
        state[0].grad,
    )


@scenario
def only_an_adapter(run):
    fs, down, up = (
        stack().requires_grad_(False),
        *(nn.Linear(*n).double() for n in [(8, 2), (2, 8)]),
    )
    return trained(
        run, [fs[0], lambda x: fs[1](x) + up(down(x)), *fs[2:]], fs, down, up
    )


@scenario
def shared_weights(run):
    f = mlp()
    return trained(run, [f] * 5, f)


@scenario
def masks_and_integers(run):
    fs, table = stack(), nn.Embedding(7, WIDTH).double()
    ids, mask = torch.randint(7, (5,)), torch.rand(5, 1) < 0.5

    def branch(f, x, *, ids, mask):
        return f(x * table(ids)).masked_fill(mask, 0)

    return trained(run, [partial(branch, f, ids=ids, mask=mask) for f in fs], fs, table)


@scenario
def an_encoder_as_context(run):
    encoder, fs = stack(), stack()
    context = run(encoder, data())[1]
    branches = [lambda x, f=f: f((x @ context.T).softmax(-1) @ context) for f in fs]
    return trained(run, branches, encoder, fs)


@scenario
def closed_over_computed_tensors(run):
    lin = nn.Linear(WIDTH, WIDTH).double()
    weight, gain = lin.weight.tanh(), lin.bias.exp()
    return trained(run, [lambda x: (x @ weight).sin() * gain] * 3, lin)


def _with_aux(run):
    fs, losses = stack(), []

    def branch(f, x):
        losses.append((y := f(x)).square().mean())
        return y

    return fs, run([partial(branch, f) for f in fs], data()), list(losses)


@scenario
def an_auxiliary_loss(run):
    fs, out, losses = _with_aux(run)
    (score(out) + sum(losses)).backward()
    return grads(fs)


@scenario
def only_an_auxiliary_loss(run):
    fs, _, losses = _with_aux(run)
    losses[1].backward()
    return grads(fs)


@scenario
def auxiliary_losses_one_by_one(run):
    fs, out, losses = _with_aux(run)
    for i in (1, 3, 0):
        losses[i].backward(retain_graph=True)
    score(out).backward()
    return grads(fs)


@scenario
def a_later_part_after_an_earlier_one(run):
    """The first backward consumes the last state, and the second needs a later one."""
    fs, head, losses = stack(), mlp(), []

    def last(x):
        losses.append(head(x.detach()).square().sum())
        return fs[3](x)

    score(run([*fs[:3], last], data())).backward()
    losses[0].backward()
    return grads(fs, head)


@scenario
def a_branch_that_calls_autograd(run):
    fs = stack()

    def force(f, x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(f(x).tanh().sum(), x, create_graph=True)[0]

    return trained(run, [partial(force, f) for f in fs], fs)


@scenario
def one_output_unused(run):
    fs = stack()
    run(fs, data())[0].square().sum().backward()
    return grads(fs)


# Replay is faithful.


@scenario
def dropout_and_the_generator_afterwards(run):
    fs = stack(extra=dropout)
    loss, between = score(run(fs, data())), torch.rand(3)
    loss.backward()
    return grads(fs), between, torch.rand(3)


@scenario
def two_forwards_then_one_backward(run):
    fs, state = stack(extra=dropout), data()
    (score(run(fs, state)) * score(run(fs, state))).backward()
    return grads(fs)


@scenario
def mode_flipped_before_the_backward(run):
    fs = stack(extra=lambda: [nn.Dropout(0.3), nn.BatchNorm1d(16)])
    fs[1].eval()
    loss = score(run([fs[0], fs[1], lambda x: fs[2](x), fs[3]], data()))
    fs.eval()[1].train()
    loss.backward()
    return grads(fs), [m.training for m in fs.modules()], fs.state_dict()


class Model(nn.Module):
    def __init__(self, run, extra=lambda: ()):
        super().__init__()
        self.run, self.fs = run, stack(extra=extra)

    def third(self, x):
        return self.fs[2](x)

    def forward(self, state):
        return score(
            self.run(
                [self.fs[0], lambda x: self.fs[1](x), self.third, self.fs[3]], state
            )
        )


@scenario
def functional_call_around(run):
    model = Model(run, lambda: [nn.BatchNorm1d(16)])
    other = {
        name: (1.5 * p).detach().requires_grad_()
        for name, p in model.named_parameters()
    }
    buffers = {name: x.clone() for name, x in model.named_buffers()}
    functional_call(model, (other, buffers), (data(),)).backward()
    return [p.grad for p in other.values()], grads(model), buffers, model.state_dict()


@scenario
def functional_call_inside(run):
    f = mlp(nn.BatchNorm1d(16))
    other = {name: x.clone() for name, x in f.state_dict().items()}
    other["1.weight"].requires_grad_()
    trained(run, [lambda x: functional_call(f, other, (x,))] * 3)
    return other["1.weight"].grad, other, f.state_dict()


def _stateful():
    old, new = (
        spectral_norm(nn.Linear(16, 16)),
        parametrizations.spectral_norm(nn.Linear(16, 16)),
    )
    return [old, nn.BatchNorm1d(16), new]


@scenario
def batch_and_spectral_norm_are_updated_once(run):
    fs = stack(extra=_stateful)
    branches = [fs[0], lambda x: fs[1](x), fs[2], fs[3], fs[0]]
    (score(run(branches, data())) + score(run(branches, data()))).backward()
    return grads(fs), fs.state_dict()


@scenario
def functional_batch_norm_is_updated_once(run):
    fs, mean, var = stack(), torch.zeros(WIDTH).double(), torch.ones(WIDTH).double()
    branches = [lambda x, f=f: F.batch_norm(f(x), mean, var, training=True) for f in fs]
    return trained(run, branches, fs), mean, var


class Stashing(nn.Linear):
    def forward(self, x):
        self.penalty = (y := super().forward(x)).tanh().sum()
        return y


@scenario
def a_loss_stashed_on_a_module(run):
    fs = nn.ModuleList(Stashing(WIDTH, WIDTH).double() for _ in range(3))
    score(run(fs, data())).backward(retain_graph=True)
    fs[1].penalty.backward()
    return grads(fs)


@scenario
def frozen_before_the_backward(run):
    fs = stack()
    fs[2].requires_grad_(False)
    loss = score(run(fs, data()))
    fs[2].requires_grad_(True)
    with torch.inference_mode():
        loss.backward()
    return grads(fs), [p.requires_grad for p in fs.parameters()]


@scenario
def an_attention_kernel_chosen_for_the_forward(run):
    fs = stack(2)
    with sdpa_kernel(SDPBackend.MATH):
        loss = score(
            run(
                [
                    lambda x, f=f: F.scaled_dot_product_attention(
                        *[f(x)[None, None]] * 3
                    )[0, 0]
                    for f in fs
                ],
                data(),
            )
        )
    loss.backward()
    return grads(fs)


class Averaging(nn.Linear):
    """Keeps averages in the three ways that are not a buffer's ordinary update."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.plain = torch.zeros(WIDTH, dtype=torch.float64)
        self.frozen = nn.Parameter(self.plain.clone(), requires_grad=False)
        self.register_buffer("codes", torch.ones(1, WIDTH, dtype=torch.float64))

    def forward(self, x):
        y = super().forward(x) * self.codes.clone()
        for average in (self.plain, self.frozen, self.codes):
            average.data.lerp_(y.detach().mean(0), 0.1)
        return y


@scenario
def running_averages_are_updated_once(run):
    fs = nn.ModuleList(Averaging() for _ in range(3))
    return trained(run, fs, fs), fs.state_dict(), [f.plain for f in fs]


@scenario
def chunked_branches_in_any_order_of_backwards(run):
    fs, losses = stack(extra=dropout), []

    def branch(f, x):
        losses.append((y := f(x)).square().mean())
        return y

    def by_hand(f, x):
        return torch.cat([branch(f, part) for part in x.tensor_split(3)])

    cut = [
        partial(by_hand, f)
        if run is plain_couplings
        else rc.chunked(partial(branch, f), 3)
        for f in fs
    ]
    out, first = run(cut, data()), list(losses)
    for i in (4, 10, 0):
        first[i].backward(retain_graph=True)
    (slope,) = torch.autograd.grad(score(out), fs[0][1].bias, create_graph=True)
    (score(out) + slope.square().sum()).backward()
    return grads(fs)


@scenario
def memory_layout_matters_to_a_branch(run):
    fs = stack()
    state = tuple(torch.randn(WIDTH, 3, 5).double().permute(2, 1, 0) for _ in range(2))
    turned = [
        lambda x, f=f: f[1:](x).transpose(0, 1).contiguous().transpose(0, 1)
        for f in fs[:2]
    ]
    return trained(run, [*turned, fs[2][1:], fs[3][1:]], fs, state=state)


# Autograd's own features.


@scenario
def retain_graph(run):
    fs = stack(extra=dropout)
    a, b = run(fs, data())
    a.sum().backward(retain_graph=True)
    b.square().sum().backward(retain_graph=True)
    score((a, b)).backward()
    return grads(fs)


@scenario
def grad_of_a_subset(run):
    fs, state = stack(), live()
    found = torch.autograd.grad(score(run(fs, state)), [fs[2][1].weight, fs[3][1].bias])
    return found, grads(fs), state[0].grad


def _penalty(run, loss):
    fs, state = stack(extra=dropout), live()
    slopes = torch.autograd.grad(loss(run(fs, state)), state, create_graph=True)
    sum(slope.square().sum() for slope in slopes).backward()
    return [
        torch.zeros(()) if g is None or not g.any() else g for g in grads(fs)
    ], state[0].grad


@scenario
def gradient_penalty(run):
    return _penalty(run, score)


@scenario
def gradient_penalty_of_a_linear_loss(run):
    return _penalty(run, lambda out: out[0].sum() + out[1].sum())


@scenario
def third_order(run):
    fs, (x, y) = stack(3), live()
    value = score(run(fs, (x, y)))
    for _ in range(3):
        value = torch.autograd.grad(value, x, create_graph=True)[0].sin().sum()
    return value


@scenario
def hooks_fire_once_and_in_turn(run):
    fs, order = stack(), []
    for i, f in enumerate(fs):
        f[1].weight.register_hook(lambda _, i=i: order.append(i))
        f[1].weight.register_post_accumulate_grad_hook(
            lambda _, i=i: order.append(10 + i)
        )
    trained(run, fs)
    return order


@scenario
def a_relu_and_a_skip_around(run):
    stem, fs = mlp(), stack()
    x = stem(data()[0]).relu()
    a, b = run(fs, (x, x))
    score((a.relu() + x, b * x)).backward()
    return grads(stem, fs)


@scenario
def the_output_edited_in_place(run):
    fs = stack(3)
    a, b = run(fs, data())
    score((a.mul_(2).relu_(), b)).backward()
    return grads(fs)


@scenario
def without_grad(run):
    fs, state = stack(extra=dropout), data()
    with torch.no_grad():
        first = run(fs, state)
    with torch.inference_mode():
        second = run(fs, state)
    return first, second, [x.requires_grad for x in first + second]


@scenario
def forward_mode(run):
    fs, (x, y), (tangent, _) = stack(), data(), data()
    with torch.autograd.forward_ad.dual_level():
        out = run(fs, (torch.autograd.forward_ad.make_dual(x, tangent), y))
        return torch.autograd.forward_ad.unpack_dual(out[1]).tangent


@scenario
def batched_cotangents(run):
    fs, state = stack(), live()
    cotangents = torch.randn(3, 5, WIDTH).double()
    return torch.autograd.grad(
        run(fs, state)[1], state, cotangents, is_grads_batched=True
    )


class ReadsTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**2

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0] + ctx.saved_tensors[0])


@scenario
def a_function_that_unpacks_twice(run):
    fs = stack()
    loss = score(run([lambda x, f=f: ReadsTwice.apply(f(x)) for f in fs], data()))
    loss.backward(retain_graph=True)
    loss.backward()
    return grads(fs)


@scenario
def nested_in_itself_and_in_checkpoint(run):
    inner, outer = stack(extra=dropout), stack(2, dropout)
    branches = [
        outer[0],
        lambda x: sum(run(inner, (x, -x))),
        partial(checkpoint, outer[1], use_reentrant=False),
    ]
    score(checkpoint(run, branches, data(), use_reentrant=False)).backward()
    return grads(inner, outer)


@scenario
def under_save_on_cpu(run):
    fs = stack()
    with torch.autograd.graph.save_on_cpu():
        return trained(run, fs, fs)


@scenario
def empty_batches(run):
    fs = stack()
    return trained(run, fs, fs, state=data(rows=0))


@scenario
def two_threads(run):
    fs, states, found = stack(), [data(), data()], {}

    def work(i):
        for _ in range(10):
            found[i] = torch.autograd.grad(
                score(run(fs, states[i])), list(fs.parameters())
            )

    threads = [threading.Thread(target=work, args=[i]) for i in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return found[0], found[1]


@scenario
def two_threads_on_one_graph(run):
    fs, found = stack(extra=dropout), {}
    out = run(fs, data())

    def work(i):
        for _ in range(10):
            found[i] = torch.autograd.grad(
                out[i].sin().sum(), fs[0][1].weight, retain_graph=True
            )

    threads = [threading.Thread(target=work, args=[i]) for i in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return found[0], found[1]


@every_run
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda f: f.__name__)
@pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script.*"
)  # Torch's forward mode uses it.
def test_like_the_plain_loop(scenario, run):
    agrees_with_plain(scenario, run)

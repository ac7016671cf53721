"""A replay sees what the forward saw, and leaves no trace."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import revcore as rc
from tests.conformance.models import plain_couplings
from tests.torch.models import (
    WIDTH,
    agrees_with_plain,
    couple,
    data,
    dropout,
    every_run,
    grads,
    score,
    stack,
)


def trained(run, branches, modules, context=contextlib.nullcontext):
    with context():
        loss = score(run(branches, data()))
    torch.rand(())
    loss.backward()
    return grads(modules), list(modules.buffers()), torch.rand(())


class Scaled(torch.autograd.Function):
    """As a quantised layer: its weight has attributes, and its backward keeps a record."""

    @staticmethod
    def forward(ctx, x, weight, largest):
        ctx.save_for_backward(weight, largest)
        return x * weight * weight.scale

    @staticmethod
    def backward(ctx, g):
        weight, largest = ctx.saved_tensors
        largest.copy_(g.abs().max())
        return g * weight * weight.scale, None, None


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH).double(), requires_grad=False)
        self.weight.scale = 0.5
        self.register_buffer("largest", torch.zeros(()).double())

    def forward(self, x):
        return Scaled.apply(x, self.weight, self.largest)


def a_custom_backward_gets_the_very_objects(run):
    return trained(
        run, fs := nn.ModuleList([*stack(1), *(Quantised() for _ in range(3))]), fs
    )


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.register_buffer("load", torch.zeros(2, WIDTH).double())

    def route(self, x):
        self.load.data.add_(x.detach().mean(0))
        return x @ self.weight + self.bias


def a_method_in_a_lambda_updates_its_buffer_once(run):
    fs = nn.ModuleList(Counting() for _ in range(4))
    return trained(run, [lambda x, i=i: fs[i].route(x) for i in range(4)], fs)


def a_weight_that_the_forward_writes(run):
    tables = nn.ModuleList(
        nn.Embedding(5, WIDTH, max_norm=1.0).double() for _ in range(4)
    )
    return trained(run, [lambda x, t=t: x * t(torch.arange(5)) for t in tables], tables)


def hooks_that_lived_for_the_forward(run):
    @contextlib.contextmanager
    def hooked():
        with fs[0][1].register_forward_hook(lambda _, args, y: 2 * y):
            yield

    return trained(run, fs := stack(), fs, hooked)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is nn.functional.linear else result


def a_function_mode(run):
    return trained(run, fs := stack(), fs, Doubling)


def kernel_switches(run):
    def branch(f):
        return lambda x: f(x) * (1 + torch.backends.cudnn.benchmark)

    fs = stack()
    return trained(
        run,
        list(map(branch, fs)),
        fs,
        lambda: torch.backends.cudnn.flags(benchmark=True),
    )


def a_forked_generator(run):
    def forked(f, x):
        with torch.random.fork_rng():
            return f(x)

    fs = stack(extra=dropout)
    return trained(run, [lambda x, f=f: forked(f, x) for f in fs], fs)


def batched_cotangents_with_dropout(run):
    fs, (a, b) = stack(extra=dropout), data(2)
    return torch.autograd.functional.jacobian(
        lambda a: run(fs, (a, b))[0], a, vectorize=True
    )


@every_run
@pytest.mark.parametrize(
    "scenario",
    [
        a_custom_backward_gets_the_very_objects,
        a_method_in_a_lambda_updates_its_buffer_once,
        a_weight_that_the_forward_writes,
        hooks_that_lived_for_the_forward,
        a_function_mode,
        kernel_switches,
        a_forked_generator,
        batched_cotangents_with_dropout,
    ],
)
def test_like_the_plain_loop(scenario, run):
    agrees_with_plain(scenario, run)


@every_run
@pytest.mark.on_cpu("maps a file")
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_weights_that_are_mapped_read_only(run, tmp_path):
    def scenario(run):
        np.save(path := tmp_path / f"{id(run)}.npy", np.ones(WIDTH))
        with torch.device("cpu"):
            mapped = torch.from_numpy(np.load(path, mmap_mode="r"))
            fs = stack(extra=lambda: [nn.BatchNorm1d(16)])
            for f in fs:
                f[-1].bias = nn.Parameter(mapped, requires_grad=False)
            return trained(run, fs, fs)

    agrees_with_plain(scenario, run)


@pytest.mark.parametrize("strategy", [rc.Reverse, rc.Checkpoint])
def test_a_context_of_the_users_is_entered_again(strategy):
    gain = [1.0]

    @contextlib.contextmanager
    def doubled():
        gain[0] = 2.0
        yield
        gain[0] = 1.0

    def scenario(run):
        fs = stack()
        return trained(run, [lambda x, f=f: gain[0] * f(x) for f in fs], fs, doubled)

    memory = strategy(replay_context=doubled)
    agrees_with_plain(scenario, lambda *args: couple(*args, memory=memory))
    with pytest.raises(rc.ReconstructionError, match="`replay_context=`"):
        scenario(lambda *args: couple(*args, memory=strategy()))
    with pytest.raises(TypeError, match="must make a new context manager"):
        strategy(replay_context=doubled())


def test_an_interrupt_in_a_replay_leaves_all_as_it_was():
    fs, state = stack(extra=lambda: [nn.BatchNorm1d(16), nn.Dropout()]), data()
    twins, armed = copy.deepcopy(fs), []

    def interrupt(*_):
        if armed and armed.pop():
            raise KeyboardInterrupt

    fs[1][-1].register_forward_hook(interrupt)
    torch.manual_seed(1)
    score(plain_couplings(twins, state)).backward()
    torch.manual_seed(1)
    with torch.autocast(state[0].device.type):
        loss = score(couple(fs, state))
    fs.eval()
    armed.append(True)
    generator = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        torch.autograd.grad(loss, list(fs.parameters()), retain_graph=True)
    assert not any(module.training for module in fs.modules())
    assert not torch.is_autocast_enabled(state[0].device.type)
    assert torch.get_rng_state().equal(generator)
    torch.testing.assert_close(list(fs.buffers()), list(twins.buffers()))
    loss.backward()
    torch.testing.assert_close(grads(fs), grads(twins))

"""After a backward, all is as the plain program leaves it, whatever a step does."""

import contextlib
import itertools
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import revcore as rc
from tests.harness.on_torch import peak_bytes
from tests.torch.models import (
    RUNS,
    WIDTH,
    agrees_with_plain,
    another_thread,
    couple,
    data,
    every_run,
    grads,
    score,
    stack,
)


class World:
    """What the steps of one program share."""

    def __init__(self):
        self.total, self.level = torch.zeros(WIDTH).double(), torch.ones(()).double()
        self.ring, self.loss = torch.ones(3, WIDTH).double(), torch.zeros(()).double()
        self.generator = torch.Generator(torch.get_default_device()).manual_seed(1)
        self.mean, self.variance = torch.ones(2, WIDTH).double().unbind()
        self.stored = {}


class Effectful(nn.Linear):
    def __init__(self, world, effects, number, size=3):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.world, self.effects, self.number = world, effects, number
        self.frozen = nn.Parameter(torch.ones(size, 2).double(), requires_grad=False)
        self.plain, self.memory = torch.ones(size, 2).double(), torch.ones(()).double()
        self.register_buffer("buffer", torch.ones(size, 2).double())
        self.inner = nn.Identity()
        if "hook" in effects:
            self.inner.register_forward_hook(partial(store, world.stored, number))

    calls, pair = 0, (torch.ones(()).double(),) * 2

    def forward(self, x):
        y = super().forward(x).tanh()
        for name in self.effects:
            y = EFFECTS[name](self, y)
        return y


def store(stored, number, module, args, y):
    y.retain_grad()
    stored[number] = y, y.square().mean()
    stored.setdefault("calls", []).append(number)
    vars(module).setdefault("sum", torch.zeros(())).add_(1)


def average(name, through):
    def effect(module, y):
        state = getattr(module, name)
        y = y * state[0, 0].clone()
        with torch.no_grad():
            through(state, 0.9 * state + y.mean())
        return y

    return effect


def rebound_data(x, values):
    x.data = values


def accumulate(module, y):
    module.world.total.add_(y.detach().mean(0))
    return y


def now_and_then(module, y):
    y = y + module.world.level
    if module.number % 3 == 2:
        module.world.level.mul_(0.5)
    return y


def ring(module, y):
    y = y + module.world.ring.sum(0)
    module.world.ring[module.number % 3] = y.detach().mean(0)
    return y


def add_a_loss(module, y):
    module.world.loss += y.square().mean()
    return y


def count(module, y):
    module.calls += 1
    return y / (1 + module.calls)


def remember(module, y):
    module.memory = (module.memory + y.mean()).sin()
    return y * module.memory


def remember_a_pair(module, y):
    module.pair = module.pair[1].cos(), module.pair[0] + y.mean()
    return y * module.pair[0]


def normalise(module, y):
    statistics = module.world.mean, module.world.variance
    return nn.functional.batch_norm(y, *statistics, training=True)


def shrink(module, y):
    y = y + module.bias
    module.bias.data.mul_(0.9)
    return y


def differentiate(module, y):
    (y.detach().mean() * module.bias).sum().backward()
    return y


def reseeded(module, y):
    with torch.random.fork_rng():
        torch.manual_seed(module.number)
        return y * torch.rand_like(y)


WAYS = {
    "copy_": torch.Tensor.copy_,
    "data": lambda x, values: x.data.copy_(values),
    "rebound": rebound_data,
    "out": lambda x, values: torch.mul(values, 1, out=x),
    "slice": lambda x, values: x[:1].copy_(values[:1]),
    "foreach": lambda x, values: torch._foreach_copy_([x], [values]),
}
EFFECTS = {
    **{
        f"{name}, {way}": average(name, through)
        for name in ("frozen", "plain", "buffer")
        for way, through in WAYS.items()
    },
    **{
        f.__name__: f
        for f in (
            accumulate,
            now_and_then,
            ring,
            add_a_loss,
            count,
            remember,
            reseeded,
            remember_a_pair,
            normalise,
            shrink,
            differentiate,
        )
    },
    "its own result": lambda module, y: (
        torch.atleast_1d(module.world.total).add_(1).sum() * 0 + y
    ),
    "hook": lambda module, y: module.inner(y),
    "dropout": lambda module, y: nn.functional.dropout(y, 0.2),
    "randint": lambda module, y: y * torch.randint(1, 4, y.shape),
    "generator": lambda module, y: (
        y * torch.rand(y.shape, generator=module.world.generator)
    ),
}


def outcome(program, run, size=3, prepare=lambda f: f):
    world = World()
    fs = nn.ModuleList(Effectful(world, own, i, size) for i, own in enumerate(program))
    branches, state = list(map(prepare, fs)), data()
    for _ in range(2):
        world.loss = world.loss.detach()
        loss = score(run(branches, state)) + world.loss
        loss.backward()
        for f in fs:
            f.memory, f.pair = f.memory.detach(), tuple(x.detach() for x in f.pair)
    stored = dict(world.stored)
    return {
        "gradients": grads(fs),
        "modules": [(f.state_dict(), f.plain, f.memory, f.calls, f.pair) for f in fs],
        "sums": [getattr(f.inner, "sum", 0) for f in fs],
        "world": (world.total, world.level, world.ring, world.loss, world.mean),
        "hooks": (stored.pop("calls", []), [(y.grad, z) for y, z in stored.values()]),
        "draws": (torch.rand(()), torch.rand((), generator=world.generator)),
    }


@pytest.mark.parametrize("name", EFFECTS)
@pytest.mark.parametrize("run", ["exact", "slots", "layers", "wrap"])
def test_each_effect_happens_once(run, name):
    agrees_with_plain(partial(outcome, [[name]] * 7), RUNS[run], 1e-9)


@settings(max_examples=60)
@given(
    st.lists(
        st.lists(st.sampled_from(list(EFFECTS)), max_size=3), min_size=1, max_size=6
    ),
    st.sampled_from(list(RUNS)),
    st.booleans(),
)
def test_programs_of_effects(program, run, has_company):
    with another_thread() if has_company else contextlib.nullcontext():
        agrees_with_plain(partial(outcome, program), RUNS[run], 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["frozen, data", "plain, copy_", "buffer, data"])
def test_state_of_any_size(name):
    agrees_with_plain(partial(outcome, [[name]] * 2, size=2**21 + 1), couple, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("has_company", [False, True])
@pytest.mark.parametrize(
    "effects",
    [
        ["frozen, data", "plain, copy_", "buffer, copy_"],
        ["accumulate", "count", "dropout"],
        ["generator", "randint"],
    ],
    ids=" ".join,
)
def test_effects_in_compiled_code(effects, has_company):
    torch.compiler.reset()
    prepare = partial(torch.compile, backend="aot_eager")
    scenario = partial(outcome, [effects] * 2, size=2**16, prepare=prepare)
    with (
        warnings.catch_warnings(action="ignore"),
        another_thread() if has_company else contextlib.nullcontext(),
    ):
        agrees_with_plain(scenario, couple, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["frozen, copy_", "buffer, data", "plain, slice"])
def test_a_full_graph_keeps_the_layers_that_update_what_they_read(name):
    def trained(prepare):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = nn.Sequential(*(Effectful(World(), [name], i) for i in range(2)))
        prepare(model)
        torch.compile(model, backend="aot_eager", fullgraph=True)(
            data()[0]
        ).sum().backward()
        return grads(model), model.state_dict()

    with pytest.warns(RuntimeWarning, match="fullgraph") as caught:
        got = trained(rc.torch.wrap)
    assert any("keeps its activations" in str(one.message) for one in caught)
    torch.testing.assert_close(got, trained(lambda model: None))


def test_a_sum_over_time_keeps_no_copies():
    def work(depth):
        def branch(x):
            total.add_(x.detach())
            return x.sin()

        score(couple([branch] * depth, (x, x))).backward()

    x = data(2**10)[0].requires_grad_()
    total = torch.zeros_like(x)
    few, many = (peak_bytes(partial(work, depth)) for depth in (4, 40))
    assert many <= 1.05 * few


@pytest.mark.on_cpu("a loader draws on the CPU")
@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("run", ["exact", "wrap"])
def test_a_loaders_draws_never_repeat(run, dropout):
    drawn = []
    with torch.device("cpu"):
        fs, state = stack(extra=lambda: [nn.Dropout(dropout)]), data(256)
        with another_thread(lambda: drawn.append(torch.randint(2**62, ()).item())):
            while len(drawn) < 300:
                score(RUNS[run](fs, state)).backward()  # The guard checks the masks.
    assert len(set(drawn)) == len(drawn)


def test_a_thread_that_a_step_starts_has_its_own_draws():
    drawn, x = [], torch.ones(2, requires_grad=True)

    def draw():
        with ThreadPoolExecutor(1) as loader:
            drawn.append(loader.submit(torch.rand, (), device="cpu").result().item())

    couple([lambda x: (draw(), x.sin())[1]], (x, x))[0].sum().backward()
    assert drawn[0] != drawn[1]


def test_a_step_inside_a_step_draws_beside_another_thread():
    def scenario(run):
        fs = stack(extra=lambda: [nn.Dropout()])

        def force(x):
            energy = score(run(fs[:2], (x, x)))
            return torch.autograd.grad(energy, x, create_graph=True)[0]

        state = [x.requires_grad_() for x in data()]
        score(run([force, *fs[2:]], tuple(state))).backward()
        return grads(fs), torch.rand(())

    with another_thread():
        agrees_with_plain(scenario, couple)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w.T, x.T @ g * w.scale


@every_run
def test_a_custom_backward_gets_the_very_parameter(run):
    def scenario(run):
        w = nn.Parameter(torch.randn(WIDTH, WIDTH).double() / 4)
        w.scale = 0.5
        score(run([lambda x: Scaled.apply(x, w).sin()] * 3, data())).backward()
        return w.grad

    agrees_with_plain(scenario, run)


@every_run
def test_an_exception_says_which_step_was_being_replayed(run):
    gains = [1.0]
    branches = [torch.sin, lambda x: x.sin() * gains.pop(), *stack(6)]
    loss = score(run(branches, [x.requires_grad_() for x in data()]))
    with pytest.raises(IndexError, match="replaying Step 1 "):
        loss.backward()


def torch_as_it_is():
    module = torch.nn.modules.module
    return (
        nn.Module.__getattr__,
        torch.set_rng_state,
        [*module._global_forward_pre_hooks, *module._global_buffer_registration_hooks],
        torch.overrides._get_current_function_mode_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        list(warnings.filters),
    )


def is_interrupted(work, at):
    """Python looks for signals at the start of each call."""
    calls = itertools.count()

    def tracer(frame, *_):
        is_generator = frame.f_code.co_flags & 0x20
        if not is_generator and next(calls) == at:
            raise KeyboardInterrupt

    sys.settrace(tracer)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(calls) > at


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("run", ["exact", "wrap"])
def test_an_interrupt_at_any_call_leaves_all_as_it_was(run, phase):
    def state():
        return f.buffer.clone(), f.calls, world.total.clone(), torch.get_rng_state()

    world, x = World(), data(1)
    f = Effectful(world, ["buffer, data", "accumulate", "count", "dropout"], 0)
    forward = lambda: score(RUNS[run]([f], x))  # noqa: E731
    forward().backward()
    before = torch_as_it_is()
    for at in itertools.count():
        work = forward if phase == "forward" else forward().backward
        then = state()
        if not is_interrupted(work, at):
            break
        assert torch_as_it_is() == before, at
        if phase == "backward":
            torch.testing.assert_close(state(), then, msg=lambda m, at=at: f"{at}: {m}")
    assert at > 100
    agrees_with_plain(partial(outcome, [["dropout"]] * 2), RUNS[run])


def test_a_backward_inside_a_step_does_not_wait_for_that_step():
    """A device runs each backward on a thread of its own."""

    def branch(x):
        own = x.detach().requires_grad_()
        energy = score(couple(fs, (own, own)))
        with ThreadPoolExecutor(1) as device:
            return device.submit(torch.autograd.grad, energy, own).result()[0]

    fs, start = stack(8), time.perf_counter()
    couple([branch], data())
    assert time.perf_counter() - start < 4  # Each wait would be a second.

"""Bodies that only eager Torch allows give what they do in a Python loop."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import revcore as rc
from tests.harness.on_torch import peak_bytes
from tests.torch.models import another_thread


def by_scan(body, init, steps, **options):
    return rc.scan(lambda c, _: (body(c), None), init, length=steps, **options)[0]


def by_while(body, init, steps, **options):
    def counted(c):
        return c[0] + 1, body(c[1])

    return rc.while_loop(
        lambda c: c[0] < steps, counted, (0, init), max_steps=steps, **options
    )[1]


def by_inverse(body, init, steps):
    return by_scan(body, init, steps, inverse=lambda c, *_: -50 * c)


def by_hand(body, carry, steps):
    for _ in range(steps):
        carry = body(carry)
    return carry


every_loop = pytest.mark.parametrize("loop", [by_scan, by_while, by_inverse])


@every_loop
def test_the_forward_runs_each_step_once(loop):
    generator, calls = torch.Generator().manual_seed(0), []

    def body(x):
        calls.append(torch.rand((), generator=generator, device="cpu").item())
        return x + calls[-1]

    last = loop(body, torch.zeros((), requires_grad=True), 5)
    assert (len(calls), last.item()) == (5, pytest.approx(sum(calls)))


@every_loop
@pytest.mark.parametrize("kind", ["forces", "dropout", "lookup"])
def test_the_gradient(loop, kind):
    k = torch.linspace(0.5, 1, 4).double().requires_grad_()

    def body(x):
        if kind == "forces":
            return (
                x
                - torch.autograd.grad((k * x.cos()).sum(), x, create_graph=True)[0] / 4
            )
        if kind == "dropout":
            return x + torch.dropout(k * x.sin(), 0.5, True)
        return torch.sin(x * k[x.long().abs()])  # A bad guess is out of range.

    def gradient(loop):
        torch.manual_seed(0)
        return torch.autograd.grad(loop(body, k * 1, 7).sum(), k)

    torch.testing.assert_close(gradient(loop), gradient(by_hand))


def test_python_floats_follow_what_the_body_closes_over():
    k = torch.ones((), dtype=torch.float64)
    t, ys = rc.scan(lambda t, _: (t + 0.1, k.item() / 3), 0.0, length=20)
    assert (t.item(), ys[0].item()) == (by_hand(lambda t: t + 0.1, 0.0, 20), 1 / 3)


@pytest.mark.parametrize("memory", [None, rc.Store(), rc.Checkpoint(2)], ids=str)
def test_an_output_is_not_changed_by_a_later_write_to_the_carry(memory):
    init = torch.zeros(())
    _, ys = rc.scan(lambda c, x: (c.add_(x), c), init, torch.ones(4), memory=memory)
    assert (init, ys.tolist()) == (0, [1, 2, 3, 4])


def plain_scan(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


class World:
    """What a body may close over. Each method is a body, from a vector to a vector."""

    def __init__(self):
        torch.manual_seed(0)
        self.w = (torch.randn(4, 4).double() / 2).requires_grad_()
        self.gain, self.other = (
            self.w.sum(0).cos(),
            torch.ones(4).double().requires_grad_(),
        )
        self.each = list((self.other * torch.rand(60, 1)).unbind())
        self.cell = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1)).double()
        self.cell[0].bias.register_hook(lambda g: 2 * g)
        self.generator = torch.Generator(torch.get_default_device()).manual_seed(0)
        self.total, self.kept = torch.zeros(4).double(), {}
        self.trace = torch.zeros(60, 4).double()

    def leaf(self, x, i):
        return x @ self.w

    def computed_from_a_leaf(self, x, i):
        return (x * self.gain) @ self.w

    def computed_alone(self, x, i):
        return x * self.gain

    def another_for_each_pass(self, x, i):
        return x + self.each[i]

    def only_later(self, x, i):
        return x * self.other if i > 30 else x

    def module(self, x, i):
        return self.cell(x)

    def noise(self, x, i):
        return x + torch.rand(4, generator=self.generator) + torch.rand(4)

    def accumulates_later(self, x, i):
        if i > 20 and i % 7 == 0:
            self.total += x.detach()
        return x * self.w[0]

    def leaks_later(self, x, i):
        x = x * self.w[1]
        if i % 25 == 24 and int(i) not in self.kept:
            self.kept[int(i)] = x
        return x

    def records(self, x, i):
        self.trace[i] = x * self.w[2]
        return x

    def hooks(self, x, i):
        (x := x * self.w[3]).register_hook(lambda g: 0.9 * g)
        return x

    def transform(self, x, i):
        return x - torch.func.grad(lambda y: (y @ self.w).cos().sum())(x) / 4

    def forces(self, x, i):
        x = x * self.other
        return x - torch.autograd.grad(x.cos().sum(), x, create_graph=True)[0] / 4

    def writes(self, x, i):
        return x.clone().mul_(0.5).add_(self.other)

    def checkpointed(self, x, i):
        return checkpoint(self.cell, x, use_reentrant=False)

    def ensemble(self, x, i):
        weights = {k: p.expand(2, *p.shape) for k, p in self.cell[0].named_parameters()}
        call = partial(torch.func.functional_call, self.cell[0], args=x)
        return torch.vmap(call)(weights).mean(0)

    def custom(self, x, i):
        return Halved.apply(x * self.other)

    def outcome(self, scan, names, length, order=1):
        def step(carry, given):
            x, (i, force) = carry, (given[0].long(), given[1:])
            for name in names:
                x = getattr(self, name)(x, int(i))
            return (x + force).tanh(), x[:2]

        forces = torch.randn(length, 4).double().requires_grad_()
        xs = torch.cat([torch.arange(length)[:, None], forces], 1)
        last, ys = scan(step, torch.ones(4).double(), xs)
        loss = last.sum() + ys.square().sum() + self.trace.sum()
        loss = loss + sum(x.sum() for x in self.kept.values())
        inputs = [
            self.w,
            self.other,
            forces,
            *self.cell.parameters(),
            *self.kept.values(),
        ]
        for left in reversed(range(order)):
            found = torch.autograd.grad(
                loss, inputs, create_graph=left > 0, materialize_grads=True
            )
            loss = loss + sum(g.square().sum() for g in found) / 100
        draws = torch.rand(()), torch.rand((), generator=self.generator)
        return last, ys, found, self.total, self.trace, draws


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, g):
        return g / 2


BODIES = [name for name in vars(World) if name[0] != "_" and name != "outcome"]
TRANSFORMS = "transform", "ensemble"
MEMORIES = [None, rc.Checkpoint(3), rc.Reverse(), rc.Budget("8kB"), rc.Store()]


def assert_like_the_plain_loop(names, memory, length, order=1):
    want = World().outcome(plain_scan, names, length, order)
    got = World().outcome(partial(rc.scan, memory=memory), names, length, order)
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", BODIES)
def test_what_a_body_may_do(name, order):
    assert_like_the_plain_loop([name], None, 60, order)


@pytest.mark.filterwarnings("ignore:.*the loop keeps its activations")
@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(BODIES), min_size=1, max_size=3),
    st.sampled_from([None, None, *MEMORIES]),
    st.integers(1, 60),
)
def test_drawn_bodies(names, memory, length):
    assert_like_the_plain_loop(
        sorted(names, key=lambda name: name not in TRANSFORMS), memory, length
    )


@pytest.mark.parametrize("name", ["module", "noise", "checkpointed"])
def test_a_body_draws_beside_another_thread(name):
    with another_thread():
        assert_like_the_plain_loop([name], None, 60)


class Cached(nn.Linear):
    cache = None

    def forward(self, x):
        self.cache = self.cache or (self.weight.tanh(), 2 * self.bias)
        return (x @ self.cache[0] + self.cache[1]).sin()


@pytest.mark.parametrize("memory", MEMORIES[:2], ids=str)
def test_layers_in_turn_with_a_cache_and_a_loss_by_another_name(memory):
    def outcome(loop):
        torch.manual_seed(0)
        layers, x, total = (
            [Cached(4, 4).double() for _ in range(2)],
            torch.ones(4).double(),
            0,
        )

        def adding(x):
            nonlocal total
            total = total + x.sum()
            return x.cos()

        for layer in layers:
            x = loop(lambda x: layer(x), x, 40)  # noqa: B023
            layer.cache = None
        (loop(adding, x, 40).sum() + total).backward()
        return total, [p.grad for layer in layers for p in layer.parameters()]

    torch.testing.assert_close(
        outcome(partial(by_scan, memory=memory)), outcome(by_hand)
    )


def test_a_transform_after_a_store_is_refused_by_name():
    with pytest.raises(RuntimeError, match="before it stores any tensor"):
        World().outcome(rc.scan, ["records", "transform"], 9)


def count_nodes(x):
    seen, pending = set(), [x.grad_fn]
    for node in pending:
        if node is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return len(seen)


@pytest.mark.parametrize("loop", [by_scan, by_while])
@pytest.mark.parametrize(
    "name", ["leaf", "computed_from_a_leaf", "module", "transform"]
)
def test_a_long_loop_does_not_keep_its_graph(loop, name):
    body, x = partial(getattr(World(), name), i=0), torch.ones(4).double()
    assert count_nodes(loop(body, x, 900)) < count_nodes(by_hand(body, x, 900)) / 4


@pytest.mark.parametrize("change", ["hook", "retain_grad", "rebound"])
def test_a_closed_over_tensor_may_change_after_the_forward(change):
    def gradient(loop):
        w = torch.ones(3).double().requires_grad_()
        gain = w.sin()
        loss = loop(lambda x: (x * gain).cos(), w.detach(), 40).sum()
        if change == "hook":
            gain.register_hook(lambda g: 2 * g)
        elif change == "retain_grad":
            gain.retain_grad()
        else:
            gain = w.sin()
        loss.backward()
        return w.grad, gain.grad if change == "retain_grad" else None

    torch.testing.assert_close(gradient(by_scan), gradient(by_hand))


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_name_may_be_bound_anew_while_its_old_tensor_lives(is_leaf):
    def gradients(loop):
        shared, leaves, held, loss = torch.ones(3, requires_grad=True), [], [], 0
        gain = None

        def body(x):
            return (x * shared.cos() + gain).sin()

        for scale in 1, 2:
            leaves.append(torch.ones(3, requires_grad=True))
            held.append(gain := leaves[-1] if is_leaf else leaves[-1].sin())
            loss = loss + scale * loop(body, torch.ones(3), 40).sum()
        return torch.autograd.grad(loss, [shared, *leaves])

    torch.testing.assert_close(gradients(by_scan), gradients(by_hand))


def test_repeated_and_batched_backwards():
    def gradients(loop):
        w = torch.linspace(0, 1, 3).double().requires_grad_()
        grad = partial(
            torch.autograd.grad,
            loop(lambda x: (x * w).cos(), w, 30),
            w,
            retain_graph=True,
        )
        eye = torch.eye(3).double()
        return grad(eye[0]), grad(eye[1]), grad(eye, is_grads_batched=True)

    torch.testing.assert_close(gradients(by_scan), gradients(by_hand))


def test_a_fault_names_its_passes():
    calls, w = itertools.count(), torch.ones((), requires_grad=True)
    loss = by_scan(lambda x: x * w + next(calls), torch.ones(()), 40)
    with pytest.raises(rc.ReconstructionError, match=r"in passes \d+ to \d+ of"):
        loss.backward()


@pytest.mark.parametrize("loop", [by_scan, by_while])
@pytest.mark.parametrize("memory", MEMORIES, ids=str)
def test_a_body_may_write_its_carry_and_return_what_it_closes_over(loop, memory):
    rate, largest = torch.tensor(0.9, requires_grad=True), torch.tensor(0.1)

    def body(carry):
        count, dt, x = carry
        count += 1
        x *= 0.99  # The last pass has saved it.
        return count, min(2 * dt, largest), (x - dt * rate * count / 9).tanh()

    def copying(carry):
        return body((carry[0].clone(), carry[1], carry[2].clone()))

    init = torch.tensor(0), torch.tensor(0.01), torch.ones(4)
    ends = loop(body, init, 30, memory=memory), by_hand(copying, init, 30)
    got, want = ((end, torch.autograd.grad(end[2].sum(), rate)) for end in ends)
    torch.testing.assert_close(got, want)
    assert (init[0], largest) == (0, 0.1)


@pytest.mark.parametrize("memory", [None, rc.Checkpoint(8)], ids=str)
@pytest.mark.parametrize("use", ["passed through", "written into"])
def test_a_large_leaf_is_not_copied_into_each_checkpoint(use, memory):
    def step(carry, i):
        u, table = carry
        if use == "written into":
            table[i] = u
        return (
            (u * k).sin() + (table[0] if use == "passed through" else 0),
            table,
        ), None

    def work():
        (u, table), _ = rc.scan(step, init, torch.arange(256), memory=memory)
        (u.sum() + table.sum()).backward()

    k, init = (
        torch.ones((), requires_grad=True),
        (torch.ones(256), torch.zeros(256, 256)),
    )
    assert peak_bytes(work) < 7 * init[1].nbytes


@pytest.mark.parametrize("memory", MEMORIES[:3], ids=str)
def test_a_leaf_that_is_only_written_at_first_may_be_read_later(memory):
    def gradient(scan):
        def step(carry, i):
            u, table = carry
            u = (u * k + (table[i - 20].clone() if i % 13 == 12 else 0)).sin()
            table[i] = u
            return (u, table), u

        init = torch.ones(600).double(), torch.zeros(50, 600).double()
        return torch.autograd.grad(scan(step, init, torch.arange(50))[1].sum(), k)

    k = torch.tensor(1.1).double().requires_grad_()
    torch.testing.assert_close(
        gradient(partial(rc.scan, memory=memory)), gradient(plain_scan)
    )


def in_bounds(carry, x, w):
    h, count = carry
    h += w * x[: count % 5 + 1].sum()
    count += 1
    return (h, count), h.sum()


IN_PLACE = {
    "scaled": lambda c, x, w: ((c[0].mul_(w).add_(x), c[1]), x[0]),
    "clamped": lambda c, x, w: ((c[0].add_(w * x).clamp_(-1, 1), c[1]), x[0]),
    "given as y": lambda c, x, w: ((c[0].add_(w * x), c[1]), c[0]),
    "a bound": in_bounds,
    "written now and then": lambda c, x, w: (
        (c[0].add_(w * x) if x[0] > 0 else c[0], c[1]),
        x[0] * w[0],
    ),
}


@pytest.mark.parametrize("memory", MEMORIES[:2], ids=str)
@pytest.mark.parametrize("name", IN_PLACE)
def test_a_carry_that_is_only_updated_in_place(name, memory):
    def copying(f, carry, xs):
        return plain_scan(lambda c, x: f(tuple(map(torch.clone, c)), x), carry, xs)

    def gradients(scan):
        (last, _), ys = scan(partial(IN_PLACE[name], w=w), (h, torch.tensor(0)), xs)
        return torch.autograd.grad(last.square().sum() + ys.square().sum(), [w, h])

    w, h = (
        x.requires_grad_()
        for x in (torch.rand(2000).double(), torch.zeros(2000).double())
    )
    xs = torch.randn(50, 2000).double()
    torch.testing.assert_close(
        gradients(partial(rc.scan, memory=memory)), gradients(copying)
    )


def test_slots_bound_a_carry_that_is_written_now_and_then():
    def work(length):
        def step(carry, i):
            u, log = carry
            if i % 2:
                log[0] = 1
            return ((u * k).sin(), log), None

        last, _ = rc.scan(step, init, torch.arange(length), memory=rc.Checkpoint(4))
        last[0].sum().backward()

    k, init = torch.ones((), requires_grad=True), (torch.ones(2**12), torch.ones(2**12))
    short, long = (peak_bytes(partial(work, n)) for n in (20, 100))
    assert long <= 1.2 * short


def test_a_sparse_weight():
    def gradient(loop):
        w = torch.eye(3).double().to_sparse().requires_grad_()
        loop(
            lambda x: torch.sparse.mm(w, x).sin(), torch.ones(3, 2).double(), 30
        ).sum().backward()
        return w.grad.to_dense()

    torch.testing.assert_close(gradient(by_scan), gradient(by_hand))


@pytest.mark.parametrize("is_valid", [True, False])
def test_a_scan_of_no_steps_has_no_effect(is_valid):
    norm, total, state = nn.BatchNorm1d(4), torch.zeros(()), torch.get_rng_state()

    def step(carry, x):
        total.add_(1 + torch.rand(()))
        assert is_valid or x.any()
        return carry + norm(x), x.sum(0)

    carry, ys = rc.scan(step, torch.ones(8, 4), torch.ones(0, 8, 4))
    assert (total, norm.num_batches_tracked, carry.sum()) == (0, 0, 32)
    assert torch.get_rng_state().equal(state)
    assert ys.shape == (0, 4) if is_valid else ys is None


def test_check_pairs_the_gradients_of_a_loop_that_closes_over_weights():
    k, c = (torch.tensor(value, requires_grad=True) for value in (2.0, 0.5))
    loop = partial(rc.scan, lambda x, _: (x + k * (c * x).sin() / 100, None), length=20)
    assert rc.check(loop, torch.linspace(0, 1, 1000)).ok

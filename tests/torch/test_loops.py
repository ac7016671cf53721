"""Bodies that only eager Torch allows give what they do in a Python loop."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import revcore as rc
from tests.harness.on_torch import peak_bytes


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
    assert_like_the_plain_loop(sorted(names, key="transform".__ne__), memory, length)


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

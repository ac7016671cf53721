"""Bodies that only eager Torch allows give what they do in a Python loop."""

import pytest
import torch

import revcore as rc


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

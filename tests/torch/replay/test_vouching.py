"""The guard vouches for all that a gradient depends on, and for nothing else."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import revcore as rc
from tests.conformance.models import plain_couplings
from tests.torch.models import (
    OPTIONS,
    WIDTH,
    couple,
    data,
    every_run,
    score,
    stack,
    unrepeatable,
)

every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
refused = pytest.raises(rc.ReconstructionError, match="its replay differs")


@every_option
def test_a_side_loss_whose_labels_were_rebound(options):
    head, batch = nn.Linear(WIDTH, 5).double(), {"labels": torch.arange(5)}

    def branch(x):
        return x.sin(), cross_entropy(head(x), batch["labels"])

    steps = [rc.Coupling(branch, update=0, has_aux=True), *rc.alternate(stack(3))]
    result = rc.run(steps, data(), **options)
    batch["labels"] = batch["labels"].roll(1)
    with refused:
        (score(result.state) + result.aux[0]).backward()


def test_a_log_determinant_that_has_changed():
    gain, box = torch.ones((), requires_grad=True), [1.0]
    step = rc.Bijection(torch.neg, torch.neg, log_det=lambda x: (gain * box[0]).exp())
    log_det = rc.run(step, torch.ones(2, 2)).log_det
    box[0] = 2.0
    with refused:
        log_det.sum().backward()


@every_option
def test_a_loss_that_a_module_stashes(options):
    class Stashing(nn.Linear):
        def forward(self, x):
            self.loss = (super().forward(x) - target[0]).square().sum()
            return x.sin()

    layer = Stashing(WIDTH, WIDTH).double()
    target = [0.0]
    loss = score(couple([layer, *stack(4)], data(), **options)) + layer.loss
    target[0] = 1.0
    with refused:
        loss.backward()


@dataclasses.dataclass
class Boxed:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("box", "unbox"),
    [(Boxed, lambda b: b.x), (lambda x: x * 1j, torch.imag)],
    ids=["dataclass", "complex"],
)
def test_an_output_of_another_kind(box, unbox):
    class Dropping(nn.Linear):
        def forward(self, given):
            rows = (1 + 199 * unrepeatable(4)).long()
            return box(super().forward(unbox(given)).tanh().index_fill(0, rows, 0))

    model = nn.Sequential(Dropping(4, 4), Dropping(4, 4))
    rc.torch.wrap(list(model), memory=rc.Reverse())
    with refused:
        unbox(model(box(torch.randn(200, 4)))).sum().backward()


def test_an_example_that_is_nan_hides_nothing_of_the_others():
    x = torch.ones(4, 3).index_fill(0, torch.tensor(0), torch.nan).requires_grad_()
    rc.forward([rc.Bijection(torch.sin, torch.clone)] * 2, x)[1:].sum().backward()
    assert torch.equal(x.grad[1:], x[1:].sin().cos() * x[1:].cos())


@pytest.mark.parametrize("seed", range(12))
def test_a_flow_in_16_bits_is_about_as_good_as_plain_or_refused(seed):
    def gradients(dtype, **options):
        torch.manual_seed(seed)
        nets = [
            nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16))
            for _ in range(12)
        ]
        nets, x = (
            nn.ModuleList(nets).bfloat16().to(dtype),
            torch.randn(64, 8).bfloat16().to(dtype),
        )
        branches = [lambda x, f=f: f(x).tanh().chunk(2, -1) for f in nets]
        score(
            rc.forward(rc.alternate(branches, rc.affine), (x, x), **options)
        ).backward()
        return [p.grad.double() for p in nets.parameters()]

    def error(**options):
        got = gradients(torch.bfloat16, **options)
        return max((a - b).norm() / b.norm() for a, b in zip(got, want, strict=True))

    want = gradients(torch.float64, memory=rc.Store())
    plain = error(memory=rc.Store())
    assert not error(memory=rc.Reverse(on_drift="nan")) > 3 * plain
    assert error(memory=rc.Reverse(slots=3)) < 3 * plain


@every_run
def test_rows_that_a_kernel_leaves_unwritten_are_no_evidence(run):
    class Padded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            rubbish = unrepeatable(*x.shape)
            return torch.cat([x, rubbish])

        @staticmethod
        def backward(ctx, g):
            return g[: len(g) // 2]

    x, branches = data()[0].requires_grad_(), [lambda x: Padded.apply(x).sin()[:5]] * 4
    got, want = (
        torch.autograd.grad(score(f(branches, (x, x))), x)
        for f in (run, plain_couplings)
    )
    torch.testing.assert_close(got, want)


def test_an_activation_that_is_saved_in_8_bits():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.to(torch.float8_e4m3fn))
            return x * x / 8

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].to(g.dtype) / 4

    x, branches = data(dtype=torch.float32)[0].requires_grad_(), [Square.apply] * 3
    got, want = (
        torch.autograd.grad(score(f(branches, (x, x))), x)
        for f in (couple, plain_couplings)
    )
    torch.testing.assert_close(got, want)

"""Rules that overwrite: no copy where none is needed, and one wherever it is."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import revcore as rc
from revcore import ops
from revcore_torch import _private
from revcore_torch._rule import ownership
from tests.harness.on_torch import peak_bytes

pytestmark = pytest.mark.usefixtures("on_torch")


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def tripler(written=None):
    def triple(x):
        x *= 3
        return x, None

    def backward(_, g, needs):
        if written is not None:
            written.append(g.data_ptr())
        g *= 3
        return g

    return rc.Rule(triple, backward, overwrites=[0])


def writes_the_original(through=lambda y: y):
    written, sent, x = [], [], leaf(2, 3)
    y = through(tripler(written)(x * 1))
    y.register_hook(lambda g: sent.append(g.data_ptr()))
    (y * 2).sum().backward()
    assert (x.grad == 6).all()
    return written == sent


@pytest.mark.parametrize("through", [lambda y: y, torch.flatten, torch.t])
def test_a_fresh_cotangent_is_written_in_place(through):
    assert writes_the_original(through)


KEEPS = {
    "tensor": lambda g: g,
    "detached": torch.Tensor.detach,
    "view": lambda g: g[:],
    "data": lambda g: g.data,
    "numpy": lambda g: g.cpu().numpy(),
    "storage": lambda g: g.untyped_storage(),
}
viewed = pytest.mark.parametrize(
    "through", [lambda y: y, torch.flatten], ids=["", "view"]
)


@viewed
@pytest.mark.parametrize("keep", KEEPS)
def test_a_cotangent_that_a_hook_keeps_is_copied(keep, through):
    x, held = leaf(2, 3), []
    y = through(tripler()(x * 1))
    y.register_hook(lambda g: held.append(KEEPS[keep](g)))
    (y * 2).sum().backward()
    kept = x.new_empty(0).set_(held[0]) if keep == "storage" else held[0]
    assert (kept == 2).all()
    assert (x.grad == 6).all()


@viewed
@pytest.mark.parametrize("sibling_first", [False, True])
def test_a_cotangent_shared_with_a_sibling_is_copied(through, sibling_first):
    x, other = leaf(2, 3), leaf(2, 3)
    sibling = other * 1 if sibling_first else other
    ((through(tripler()(x * 1)) + through(sibling)) * 2).sum().backward()
    assert (other.grad == 2).all()
    assert (x.grad == 6).all()


@viewed
def test_cotangents_that_the_user_can_see_are_copied(through):
    x, held = leaf(2, 3), []
    y = through(tripler()(x * 1))
    y.retain_grad()
    (y * 2).sum().backward(retain_graph=True)
    assert (y.grad == 2).all()
    captured, _ = torch.autograd.grad((y * 2).sum(), [y, x], retain_graph=True)
    assert (captured == 2).all()
    y.backward(given := torch.ones_like(y), retain_graph=True)
    assert (given == 1).all()
    y.grad_fn.register_hook(lambda inputs, outputs: held.append(outputs[0].clone()))
    (y * 2).sum().backward()
    assert (held[0] == 2).all()


def test_expanded_and_borrowed_cotangents_are_copied():
    x, lent = leaf(2, 3), np.ones((2, 3))
    tripler()(x * 1).sum().backward()
    y = tripler()(x * 1)
    y.register_hook(lambda g: torch.from_numpy(lent).to(g.device))
    y.sum().backward()
    assert (x.grad == 6).all()
    assert (lent == 1).all()


def test_two_outputs_that_share_a_cotangent_get_one_each():
    rule = rc.Rule(
        lambda pair: ([pair[0].mul_(2), pair[1].mul_(3)], None),
        lambda _, g, needs: ([g[0].mul_(2), g[1].mul_(3)],),
        overwrites=[0],
    )
    x = leaf(3)
    a, b = rule([x * 1, x * 1])
    ((a + b) * 1).sum().backward()
    assert (x.grad == 5).all()


def missing(x):
    raise AttributeError("_use_count")


@pytest.mark.parametrize(
    ("name", "broken"), [("storage_owners", lambda s: 1), ("owners", missing)]
)
def test_a_probe_that_misbehaves_means_copying(monkeypatch, name, broken):
    monkeypatch.setattr(_private, name, broken)
    ownership.fresh_counts.cache_clear()
    try:
        assert not writes_the_original()
    finally:
        ownership.fresh_counts.cache_clear()


def test_what_must_not_be_overwritten_is_refused_and_unharmed():
    x, rule = leaf(2, 3), tripler()
    before, h = x.detach().clone(), x * 1
    for target in (x, x[0], x.T):
        with pytest.raises(RuntimeError, match=r"`x`\), which is a leaf"):
            rule(target)
    with torch.no_grad(), pytest.raises(RuntimeError, match="is a leaf"):
        rule(x)
    with pytest.raises(ValueError, match="elements share memory"):
        rule(h.expand(2, 2, 3))
    with pytest.raises(ValueError, match=r"shares its buffer with argument 2"):
        ops.scale_where(h, h > 0, h[0])
    assert torch.equal(x, before)
    assert torch.equal(h, before)


@pytest.mark.parametrize("view", [lambda h: h, torch.t, lambda h: h[1]])
def test_overwriting_what_another_op_saved_raises(view):
    y = tripler()(view(leaf(2, 3).exp()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_scratch_space_must_not_be_used_afterwards():
    rule = rc.Rule(
        lambda x: (x.exp_().sum(), x), lambda e, g, needs: g * e, overwrites=[0]
    )
    x = leaf(2, 3)
    for view in [lambda h: h, torch.t, lambda h: h[:, 1:]]:
        h = x * 1
        got = torch.autograd.grad(total := rule(view(h)), x, retain_graph=True)
        assert_close(got, torch.autograd.grad(view(x).exp().sum(), x))
        with pytest.raises(RuntimeError, match="used afterwards"):
            (total + h.sum()).backward()


VIEWS = {
    "whole": lambda h: h,
    "transposed": lambda h: h.permute(2, 0, 1),
    "reshaped": lambda h: h.view(6, 4).T,
    "strided": lambda h: h[:, 1:, ::2],
    "row": lambda h: h[1].T,
    "diagonal": lambda h: h.diagonal(dim1=1, dim2=2),
}
BACKWARDS = {
    "in place": lambda y, g, needs: (g.mul_(y), g.clone()),
    "shared": lambda y, g, needs: (g.mul_(y), g),
    "new": lambda y, g, needs: (g * y, g * y),
}


@pytest.mark.parametrize("backward", BACKWARDS)
@pytest.mark.parametrize("view", VIEWS)
def test_views_behave_as_with_torchs_own_in_place_ops(view, backward):
    def forward(x, shift):
        return x.add_(shift).exp_(), x

    def gradients(op, create_graph):
        base = x * 0.5
        y = op(target := VIEWS[view](base), shift)
        assert (y.data_ptr(), y.stride()) == (target.data_ptr(), target.stride())
        loss = y.sin().sum() + (base.transpose(0, 2) ** 2).sum() + target.cos().sum()
        found = torch.autograd.grad(loss, (x, shift), create_graph=create_graph)
        if create_graph:
            return torch.autograd.grad(sum(g.sin().sum() for g in found), (x, shift))
        return found

    x = leaf(2, 3, 4)
    shift = leaf(*VIEWS[view](x).shape)
    rule = rc.Rule(forward, BACKWARDS[backward], overwrites=[0])
    for order in (False, True):
        assert_close(
            gradients(rule, order), gradients(lambda *a: forward(*a)[0], order)
        )


def test_writes_to_a_view_and_to_its_base_compose():
    def gradient(triple):
        base = x * 1
        left = triple(base[:, :2])
        triple(base[:, 1:])
        left.mul_(5)
        return torch.autograd.grad(base.sin().sum(), x)

    x = leaf(2, 3)
    assert_close(gradient(tripler()), gradient(lambda h: h.mul_(3)))


def test_a_view_of_another_dtype_and_a_frozen_buffer():
    z = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    tripler()((z * 1).imag).sum().backward()
    assert (z.grad == 3j).all()
    buffer, factor = torch.ones(2, 3, dtype=torch.float64), leaf(1)
    ops.scale_where(buffer[0], torch.tensor([True, False, True]), factor)
    buffer.sum().backward()
    assert factor.grad == 2


def peaks(op, shape, view=lambda h: h):
    """What `op` adds to the forward's peak and to the backward's, in units of `x`."""

    class Source(torch.autograd.Function):
        """A tensor that is no leaf, and whose backward allocates nothing."""

        @staticmethod
        def forward(ctx, anchor):
            return torch.ones(shape)

        @staticmethod
        def backward(ctx, g):
            return None

    class Sink(torch.autograd.Function):
        """A loss that allocates its cotangent and nothing else."""

        @staticmethod
        def forward(ctx, y):
            ctx.blank = torch.empty_like(y, device="meta")
            return y.new_zeros(())

        @staticmethod
        def backward(ctx, g):
            return torch.ones_like(ctx.blank, device=g.device)

    x, losses = view(Source.apply(leaf(1))), []
    forward = peak_bytes(lambda: losses.append(Sink.apply(op(x))))
    return forward / x.nbytes, peak_bytes(losses[0].backward) / x.nbytes - 1


@pytest.mark.slow
def test_scale_where_takes_a_tenth_at_one_gibibyte():
    condition = torch.arange(256)[:, None] % 2 == 0
    assert (
        max(peaks(lambda x: ops.scale_where(x, condition, 2.0), (2**10, 256, 2**10)))
        <= 0.1
    )


SHAPE = (16, 64, 64, 128)


def learned(x):
    return torch.ones(x.shape[1], requires_grad=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "view", [lambda h: h, lambda h: h.transpose(0, 3), lambda h: h.flatten(2)]
)
@pytest.mark.parametrize(
    "op",
    [
        ops.leaky_relu,
        lambda x: ops.batch_norm_leaky_relu(x, learned(x), learned(x))[0],
        lambda x: ops.scale_where(x, torch.tensor(True), learned(x)[0]),
    ],
    ids=["leaky_relu", "batch norm", "learned factor"],
)
def test_no_op_has_a_full_size_temporary_even_on_a_view(op, view):
    assert max(peaks(op, SHAPE, view)) <= 0.1


def test_a_slice_costs_no_more_than_slicing_does():
    def half(h):
        return h[:, ::2]

    forward, backward = peaks(ops.leaky_relu, SHAPE, half)
    assert forward <= 0.1
    assert backward <= peaks(lambda x: x, SHAPE, half)[1] + 0.1


def test_the_measurement_sees_a_copy():
    assert min(peaks(lambda x: x * 2, SHAPE)) > 0.9


def test_overlapping_windows_are_refused_and_disjoint_ones_are_not():
    h = leaf(7) * 1
    before = h.detach().clone()
    with pytest.raises(ValueError, match="elements share memory"):
        tripler()(h.unfold(0, 3, 2))
    assert torch.equal(h, before)
    assert torch.equal(tripler()(h.unfold(0, 3, 4)), 3 * before.unfold(0, 3, 4))

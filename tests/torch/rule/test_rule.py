"""Rules behave like Torch's own operations, without `autograd.Function`'s traps."""

import contextlib
import gc
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import revcore as rc
from tests.conformance.rule.test_rule import Gain, amplifier, dense, plain_dense

pytestmark = pytest.mark.usefixtures("on_torch")
LAYER, PLAIN = dense(torch), partial(plain_dense, torch)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def layer_inputs(dtype=torch.float64):
    return leaf(3, 4, dtype=dtype), leaf(4, 4, dtype=dtype), leaf(4, dtype=dtype)


def loss_of(layer):
    return lambda x, w, b: layer(x, {"w": w, "b": [b]}).sin().sum()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def copying_hooks():
    """As an offload does: what comes back shares nothing with what was saved."""
    return saved_tensors_hooks(
        lambda x: (x.tolist(), x.dtype, x.device),
        lambda kept: torch.tensor(kept[0], dtype=kept[1], device=kept[2]),
    )


def under(hooks):
    def call(fn, x):
        with hooks():
            return fn(x)

    return call


KEEPERS = {
    "plain": under(contextlib.nullcontext),
    "save_on_cpu": under(save_on_cpu),
    "copying hooks": under(copying_hooks),
    "checkpoint": partial(checkpoint, use_reentrant=False),
}
keepers = pytest.mark.parametrize("holder", KEEPERS)


@keepers
def test_objects_live_until_the_last_backward(holder, no_collector):
    alive, x = weakref.WeakSet(), leaf(3)
    loss = KEEPERS[holder](amplifier(alive), x).sum()
    loss.backward(retain_graph=True)
    assert len(alive) == 1
    loss.backward()
    assert not alive
    assert x.grad.tolist() == [3.0] * 3
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@keepers
def test_objects_go_with_a_dropped_graph_even_if_they_hold_the_output(
    holder, no_collector
):
    alive = weakref.WeakSet()

    def exp(x):
        alive.add(holder := Gain(y := x.exp()))
        return y, holder

    y = KEEPERS[holder](rc.Rule(exp, lambda kept, g, needs: g * kept.value), leaf(3))
    assert alive
    del y
    assert not alive


@pytest.mark.slow
def test_a_long_chain_leaks_nothing(no_collector):
    alive, x = weakref.WeakSet(), leaf(1)
    rule, counts = amplifier(alive), {}
    for iteration in range(100):
        y = x
        for _ in range(1000):
            y = rule(y)
        assert len(alive) == 1000
        if iteration % 10 == 0:
            y.backward()
        else:
            del y
        assert not alive
        if iteration in (10, 90):
            counts[iteration] = len(gc.get_objects())
    assert counts[90] - counts[10] < 50  # One object per iteration would make 80.


def test_a_reversible_step_drops_objects_and_replays_them(no_collector):
    alive, x = weakref.WeakSet(), leaf(3)
    state = rc.forward(rc.alternate([amplifier(alive)] * 2), (x, x))
    assert not alive
    state[1].sum().backward()
    assert x.grad.tolist() == [4.75] * 3
    assert not alive


def test_arrays_are_seen_by_hooks_and_version_checks():
    x, w, b = layer_inputs()
    seen = []
    with saved_tensors_hooks(lambda t: seen.append(t.shape) or t.detach(), lambda t: t):
        LAYER(x, {"w": w, "b": [b]})
    assert sorted(seen) == [(3, 4), (3, 4), (4,), (4, 4)]
    loss = loss_of(LAYER)(x, w, b)
    w.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_hooks_that_make_no_copy_do_not_hide_a_write():
    with saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        y = rc.ops.leaky_relu(leaf(3) * 1).neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_objects_survive_offload_to_a_folder(tmp_path):
    def forward(x):
        return 1.5 * x.sin(), (Gain(1.5), x.cos())

    rule, x = rc.Rule(forward, lambda k, g, needs: g * k[0].value * k[1]), leaf(2**17)
    tape = rc.record(rule, x, offload=tmp_path)
    assert_close(tape.backward(torch.ones_like(x))[0], 1.5 * x.cos())


def test_parameters_must_be_arguments():
    module, x = torch.nn.Linear(3, 3).double(), leaf(3)
    rule = rc.Rule(lambda x, m=module: (m(x), None), print)
    for call in [
        lambda: rule(x),
        lambda: rule(x.detach(), module),
        lambda: func.vmap(rule)(leaf(2, 3)).sum().backward(),
        lambda: func.grad(lambda w: rule(x, lambda x: x * w).sum())(x),
    ]:
        with pytest.raises(ValueError, match="not among its arguments"):
            call()
    with pytest.raises(TypeError, match=r"list\(module.parameters\(\)\)"):
        rule(x, module.parameters())


def test_undeclared_writes_are_refused():
    with pytest.raises(ValueError, match=r"wrote to argument 0 \(`x`\).*`overwrites`"):
        rc.Rule(lambda x: (x.mul_(2), None), print)(leaf(3) * 1)
    rule = rc.Rule(lambda x: (x * 2, None), lambda _, g, needs: g.mul_(2))
    with pytest.raises(ValueError, match="wrote to its cotangent"):
        rule(leaf(3)).sin().sum().backward()


def test_an_output_may_be_written_unless_it_aliases():
    x = leaf(2, 3)
    fresh = rc.Rule(lambda x: ((x * 2).T, None), lambda _, g, needs: 2 * g.T)
    fresh(x).mul_(3).sum().backward()
    assert (x.grad == 6).all()
    for aliasing in [lambda x: [x], lambda x: [x[1:].T], lambda x: [x + 1] * 2]:
        y = rc.Rule(lambda x, f=aliasing: (f(x), None), print)(x * 1)[0]
        assert_close(y, aliasing(x)[0])
        with pytest.raises(RuntimeError, match="is a view and is being modified"):
            y.mul_(2)


def test_second_order_passes_gradgradcheck():
    assert torch.autograd.gradgradcheck(loss_of(LAYER), layer_inputs())


def second_derivative(rule, x):
    (slope,) = torch.autograd.grad(rule(x * 1).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)[0]


def test_second_order_is_right_or_loud():
    def times(kept, g, needs):
        return g * kept[0]

    x, sine = leaf(3), rc.Rule(lambda x: (x.sin(), [x.cos()]), times)
    assert_close(second_derivative(lambda _: sine(x), x), -x.sin())
    with pytest.raises(RuntimeError, match="Add that argument to the residuals"):
        second_derivative(sine, x)
    noisy = rc.Rule(lambda x: (x + 0, [x * torch.rand_like(x), x]), times)
    with pytest.raises(RuntimeError, match="gave another result"):
        second_derivative(noisy, x)
    assert func.grad(func.grad(noisy))(x[0]).isnan()
    for hide in [
        lambda c: SimpleNamespace(c=c),
        lambda c: lambda: c,
        partial(partial, abs),
    ]:
        with pytest.raises(TypeError, match="hides a tensor"):
            second_derivative(rc.Rule(lambda x, h=hide: (x + 0, h(x)), print), x)


TRANSFORMS = {
    "grad": lambda f: func.grad(f, (0, 1, 2)),
    "jacrev": lambda f: func.jacrev(f, 1),
    "jacfwd": lambda f: func.jacfwd(f, 1),
    "hessian": lambda f: func.hessian(f, 2),
    "jacrev twice": lambda f: func.jacrev(func.jacrev(f), 2),
    "vmap of grad": lambda f: (
        lambda x, w, b: func.vmap(func.grad(f, 1), (None, None, 0))(x, w, x)
    ),
    "grad of vmap": lambda f: func.grad(
        lambda x, w, b: func.vmap(f, (None, None, 0))(x, w, x).sum(), (0, 1)
    ),
    "autograd of vmap": lambda f: (
        lambda x, w, b: torch.autograd.grad(
            func.vmap(f, (None, None, 0))(x, w, x).sum(), (x, w)
        )
    ),
    "batched cotangents": lambda f: (
        lambda x, w, b: torch.autograd.grad(f(x, w, b), x, b, is_grads_batched=True)
    ),
}
# Torch's forward mode loads its decompositions with `torch.jit.script`.
forward_mode = pytest.mark.filterwarnings("ignore:`torch.jit.script")


# The compiler means to hide these warnings of its own, but cannot once they are errors.
compiles = pytest.mark.filterwarnings(
    "ignore:.*should not be instantiated:DeprecationWarning",
    "ignore:The .grad attribute of a Tensor that is not a leaf:UserWarning",
)


def with_ops(x, w, b):
    h = rc.ops.scale_where(x @ w, x > 0, b)
    h, _ = rc.ops.batch_norm_leaky_relu(h * 1, b, w[0], slope=0.2)
    return rc.ops.leaky_relu((h - 0.3).T, 0.1).sin().sum()


def without_ops(x, w, b):
    h = torch.where(x > 0, x @ w * b, x @ w)
    h = (h - h.mean(0)) / (h.var(0, correction=0) + 1e-5).sqrt() * b + w[0]
    leaky_relu = torch.nn.functional.leaky_relu
    return leaky_relu(leaky_relu(h, 0.2) - 0.3, 0.1).sin().sum()


models = pytest.mark.parametrize(
    ("ours", "plain"),
    [(loss_of(LAYER), loss_of(PLAIN)), (with_ops, without_ops)],
    ids=["pure", "in place"],
)


@pytest.mark.slow
@forward_mode
@models
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, ours, plain):
    args = layer_inputs()
    assert_close(TRANSFORMS[name](ours)(*args), TRANSFORMS[name](plain)(*args))


@forward_mode
def test_dual_tensors_keep_their_tangent():
    x, w, b = (t.detach() for t in layer_inputs())
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        got, want = (
            forward_ad.unpack_dual(loss_of(f)(dual, w, b)).tangent
            for f in (LAYER, PLAIN)
        )
    assert_close(got, want)


@pytest.mark.slow
@compiles
@models
def test_compile_gives_one_graph(ours, plain):
    args = layer_inputs()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    want = torch.autograd.grad(plain(*args), args)
    assert_close(torch.autograd.grad(compiled(*args), args), want)


@pytest.mark.slow
@compiles
def test_compile_falls_back_for_code_that_it_cannot_trace():
    def backward(gain, g, needs):
        return g * gain.value if g.sum() > 0 else -g

    rule = rc.Rule(lambda x: (x * 1.5, Gain(1.5)), backward)
    compiled, x = (
        torch.compile(lambda x: rule(x + 1).sum(), backend="aot_eager"),
        leaf(1),
    )
    assert torch.autograd.grad(compiled(x), x)[0] == 1.5
    assert torch.autograd.grad(-compiled(x), x)[0] == 1


def test_the_backward_runs_under_the_forwards_autocast():
    def gradients(matmul):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = matmul(x, w)
        assert y.dtype == torch.bfloat16
        return torch.autograd.grad(y.float().sin().sum(), (x, w))

    x, w, _ = layer_inputs(torch.float32)
    rule = rc.Rule(
        lambda x, w: (x @ w, (x, w)),
        lambda kept, g, needs: (g @ kept[1].T, kept[0].T @ g),
    )
    assert_close(gradients(rule), gradients(torch.matmul))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_a_graph(mode):
    args = layer_inputs()
    with mode():
        got = with_ops(*args)
    assert not got.requires_grad
    assert_close(got, without_ops(*args))


def test_an_output_that_hides_a_tensor_is_refused():
    rule = rc.Rule(lambda x: ((x * 2, SimpleNamespace(y=x * 3)), None), print)
    with pytest.raises(TypeError, match="inside a SimpleNamespace"):
        rule(leaf(3))


@pytest.mark.parametrize("written", [None, "argument", "output", "workspace"])
def test_a_write_to_what_a_closure_keeps_is_noticed(written):
    def forward(x):
        y = x.exp()
        return y, lambda g: g * (y + x.exp()) / 2 + 0 * workspace

    x, workspace = leaf(3), torch.zeros(3)
    y = rc.Rule(forward, lambda pull, g, needs: pull(g))(h := x * 1)
    {"argument": h, "output": y, "workspace": workspace, None: x * 1}[written].add_(1)
    if written in ("argument", "output"):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    else:
        assert_close(torch.autograd.grad(y.sum(), x)[0], x.exp())

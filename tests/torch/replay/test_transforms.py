"""`torch.func` and `torch.compile`."""

import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jvp, vmap

import revcore as rc
from tests.harness.on_torch import peak_bytes
from tests.torch.models import (
    agrees_with_plain,
    couple,
    data,
    dropout,
    every_run,
    grads,
    score,
    stack,
)

# Torch's own deprecation notices, from the parts of it that these features import.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
falls_back = pytest.mark.filterwarnings("ignore:torch.func transforms:RuntimeWarning")


@falls_back
@every_run
def test_per_example_gradients(run):
    def scenario(run):
        fs = stack()
        weights = [dict(f.named_parameters()) for f in fs]

        def loss(weights, a, b):
            branches = [
                lambda x, f=f, w=w: functional_call(f, w, x)
                for f, w in zip(fs, weights, strict=True)
            ]
            return score(run(branches, (a, b)))

        return vmap(grad(loss), (None, 0, 0))(weights, *data())

    agrees_with_plain(scenario, run)


@falls_back
@every_run
def test_vmap_then_an_ordinary_backward(run):
    def scenario(run):
        fs, state, gains = stack(), data(), torch.randn(3, dtype=torch.float64)
        out = vmap(
            lambda gain: run(
                [lambda x: gain * fs[0](x), *fs[1:], torch.ones_like], state
            )
        )(gains)
        score(out).backward()
        return out, grads(fs)

    agrees_with_plain(scenario, run)


@falls_back
@every_run
def test_jvp(run):
    def scenario(run):
        fs = stack()
        return jvp(lambda *state: run(fs, state), data(), data())

    agrees_with_plain(scenario, run)


def test_torch_func_warns_once_that_it_keeps_everything():
    fs, (x, y) = stack(), data()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            grad(lambda x: score(couple(fs, (x, y))))(x)
    assert ["keeps all its activations" in str(w.message) for w in caught] == [True]
    grad(lambda x: score(couple(fs, (x, y), memory=rc.Store())))(
        x
    )  # Asked for: no warning.


@pytest.fixture
def compile_():
    """The real tracer and autograd splitter, without the slow code generator."""
    torch.compiler.reset()
    return lambda fn, **options: torch.compile(fn, backend="aot_eager", **options)


@pytest.mark.parametrize("form", ["module", "hidden module", "function"])
def test_compiled_branches(compile_, form):
    def scenario(run):
        fs = stack(2, lambda: [nn.Dropout(0.3), nn.BatchNorm1d(16)])
        if form == "function":
            branches = [compile_(lambda x, f=f: f(x), fullgraph=True) for f in fs]
        else:
            branches = [compile_(f, fullgraph=True) for f in fs]
        if form == "hidden module":
            branches = [lambda x, f=f: f(x) for f in branches]
        for _ in range(10):  # More than the compiler would recompile for.
            score(run(branches, [x.requires_grad_() for x in data()])).backward()
        return grads(fs), fs.state_dict()

    agrees_with_plain(scenario, couple, 1e-10)


@pytest.mark.slow
def test_a_whole_model_compiled(compile_):
    def scenario(run):
        stem, fs = stack(2), stack(extra=dropout)

        def model(x):
            return score(run(fs, (stem[0](x), stem[1](x))))

        def step(x):
            model(x).backward()

        if run is couple:
            compile_(model)(data()[0]).backward()
            compile_(step)(data()[0])
        else:
            step(data()[0])
            step(data()[0])
        return grads(stem, fs)

    with warnings.catch_warnings():
        # The compiler reads `.grad` of what crosses a graph break, and hides this itself.
        warnings.filterwarnings("ignore", "The .grad attribute")
        agrees_with_plain(scenario, couple)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_compiled_model_stays_flat(compile_):
    def peak(depth):
        model = compile_(rc.torch.Sequential(rc.alternate(stack(depth))))
        state = data(2**13)
        score(model(state)).backward()
        return peak_bytes(lambda: score(model(state)).backward())

    assert peak(24) <= 1.05 * peak(4)

"""A reversible model under `torch.compile`, in training and in inference, and exported."""

from functools import partial

import pytest
import torch
from torch import nn

import revcore as rc
from revcore import blocks, ops
from tests.conformance.models import plain_couplings
from tests.harness import gap
from tests.harness.on_torch import peak_bytes
from tests.torch.models import WIDTH, couple, data, grads, score, stack

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:.*torch.jit.script.*",
        "ignore:The .grad attribute",
        "ignore:.*should not be instantiated",
    ),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
    torch.compiler.reset()


class Counting:
    """A backend that counts the graphs with a GELU, and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        has_gelu = any("gelu" in str(node.target) for node in graph.graph.nodes)
        self.graphs += has_gelu

        def run(*args):
            self.runs += has_gelu
            return graph(*args)

        return run


def scanned(fs, state):
    return rc.scan(
        lambda s, _: ((s[1], s[0] + fs[0](s[1])), None),
        state,
        length=len(fs),
        memory=rc.Reverse(),
    )[0]


FORMS = {
    "function": lambda fs: partial(couple, fs),
    "container": lambda fs: rc.torch.Sequential(rc.alternate(fs)),
    "lambdas": lambda fs: partial(couple, [lambda x, f=f: f(x) for f in fs]),
    "chunked": lambda fs: partial(couple, [rc.chunked(f, 1) for f in fs]),
    "scan": lambda fs: partial(scanned, fs),
}


@pytest.mark.parametrize("form", FORMS)
def test_all_layers_share_a_graph_that_both_passes_run(form):
    fs, state, backend = stack(12), [x.requires_grad_() for x in data()], Counting()
    model = FORMS[form](fs)
    want = torch.autograd.grad(score(model(tuple(state))), state)
    compiled = torch.compile(lambda state: score(model(state)), backend=backend)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(compiled(tuple(state)), state), want
        )
    assert (backend.graphs, backend.runs) == (1, 2 * 2 * 12)


@pytest.mark.parametrize("memory", [rc.Checkpoint(), rc.Checkpoint(2)], ids=str)
def test_steps_that_are_kept_share_the_graph_of_those_that_are_replayed(memory):
    fs, state = stack(), tuple(x.requires_grad_() for x in data())
    compiled = torch.compile(partial(couple, memory=memory), backend="aot_eager")
    got, want = (
        torch.autograd.grad(score(run(fs, state)), state)
        for run in (compiled, plain_couplings)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("nested", [False, True])
def test_branches_that_differ_only_in_a_default_stay_apart(nested):
    fs = [lambda x, k=k: k * x.sin() for k in (0.1, 0.2, 0.3, 0.4, 0.5)]
    if nested:
        fs = [lambda x, f=f: f(x) for f in fs]
    state = tuple(x.requires_grad_() for x in data())
    got = torch.compile(couple, backend="aot_eager")(fs, state)
    torch.testing.assert_close(got, tuple(plain_couplings(fs, state)))


def test_statistics_behind_a_lambda_are_updated_once():
    def counts(run):
        fs = list(stack(extra=lambda: [nn.BatchNorm1d(16)]))
        score(run([lambda x, i=i: fs[i](x) for i in range(4)], data())).backward()
        return [int(f[2].num_batches_tracked) for f in fs]

    assert counts(torch.compile(couple, backend="aot_eager")) == [1] * 4


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(torch.float32, marks=pytest.mark.exhaustive), torch.bfloat16],
    ids=str,
)
def test_inductor_gives_both_passes_the_same_bits_in_constant_memory(dtype):
    state = tuple(x.requires_grad_() for x in data(512, dtype))
    # With no tolerance, one bit that differs in a replay raises.
    compiled = torch.compile(partial(couple, memory=rc.Reverse(tolerance=0)))

    def peak(fs):
        score(compiled(fs, state)).backward()
        return peak_bytes(lambda: score(compiled(fs, state)).backward())

    few, many = (stack(n, lambda: [nn.Dropout(0.1)], dtype) for n in (4, 24))
    assert peak(many) <= 1.1 * peak(few)
    results = []
    for run in compiled, plain_couplings:
        few.eval().zero_grad()
        score(run(few, state)).backward()
        results.append(torch.cat([g.flatten().float() for g in grads(few)]))
    got, want = results
    assert (got - want).norm() <= 8 * torch.finfo(dtype).eps * want.norm()


def test_a_rule_writes_its_argument_though_its_output_is_dropped():
    def loss(x):
        ops.leaky_relu(hidden := x + 1, 0.1)
        return hidden.sin().sum()

    x = torch.linspace(-4, 2, 8, requires_grad=True)
    got = torch.autograd.grad(
        torch.compile(loss, backend="aot_eager", fullgraph=True)(x), x
    )
    want = torch.autograd.grad(nn.functional.leaky_relu(x + 1, 0.1).sin().sum(), x)
    torch.testing.assert_close(got, want)


class Net(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.fs, self.call = stack(dtype=torch.float32), call
        self.joined = rc.torch.Sequential(rc.alternate(self.fs), split_axis=-1)

    def forward(self, x):
        return self.call(self, x)


def flow(net, x):
    branches = [lambda x, f=f: (f(x).tanh(), x) for f in net.fs]
    return tuple(rc.run(rc.alternate(branches, rc.affine), (x, x))[:2])


CALLS = {
    "exact": lambda net, x: couple(net.fs, (x, 0 * x)),
    "tiny": lambda net, x: couple([torch.sin] * 3, (1e-12 * x, x / 1e9)),
    "floating": lambda net, x: couple(net.fs, (x, x), exact=False),
    "container": lambda net, x: net.joined(torch.cat([x, x], -1)),
    "dict": lambda net, x: rc.forward(
        [rc.Coupling(net.fs[0], update="a"), rc.Layer(lambda s: s["a"] * s["b"])],
        {"a": x, "b": x},
    ),
    "repeat": lambda net, x: rc.forward(
        rc.Repeat(lambda _: rc.alternate(net.fs), length=2), (x, x)
    ),
    "flow": flow,
    "rearranged": lambda net, x: rc.forward(
        [blocks.split(axis=-1), rc.alternate([torch.sin] * 2), blocks.join(axis=-1)], x
    ),
    "chunked": lambda net, x: couple([rc.chunked(torch.sin, 2, axis=1)] * 2, (x, x)),
    "scan": lambda net, x: rc.scan(lambda c, _: (net.fs[0](c), c), x, length=3),
}
every_call = pytest.mark.parametrize("name", CALLS)


@every_call
def test_inference_is_one_graph_with_the_eager_bits(name, request):
    if torch.__version__ < "2.13" and request.node.callspec.id in ("chunked", "scan"):
        error = torch._dynamo.exc.InternalTorchDynamoError
        request.applymarker(gap("Torch 2.11 cannot call a new frozen dataclass", error))
    net, x = Net(CALLS[name]), torch.randn(3, WIDTH)
    with torch.no_grad():
        got = torch.compile(net, fullgraph=True, backend="eager")(x)
    torch.testing.assert_close(got, net(x), rtol=0, atol=0)


def test_store_is_one_graph_with_its_gradient():
    fs, state = stack(), tuple(x.requires_grad_() for x in data())
    compiled = torch.compile(
        partial(couple, memory=rc.Store()), fullgraph=True, backend="aot_eager"
    )
    got, want = (
        torch.autograd.grad(score(run(fs, state)), state)
        for run in (compiled, plain_couplings)
    )
    torch.testing.assert_close(got, want)


BATCH = ({0: torch.export.Dim("batch")},)


@every_call
def test_an_export_takes_any_batch(name):
    net = Net(CALLS[name]).eval()
    program = torch.export.export(
        net, (torch.randn(3, WIDTH),), dynamic_shapes=BATCH
    ).module()
    x = torch.randn(5000, WIDTH)
    torch.testing.assert_close(program(x), net(x), rtol=0, atol=0)


def test_exact_in_training_leaves_inference_the_plain_loop():
    net, x = (
        Net(lambda net, x: couple(net.fs, (x, x), exact="training")),
        torch.randn(64, WIDTH),
    )
    exact, plain = couple(net.fs, (x, x)), plain_couplings(net.fs, (x, x))
    assert not exact[0].equal(plain[0])
    assert net(x)[0].equal(exact[0])
    assert torch.export.export(net, (x,)).module()(x)[0].equal(plain[0])
    with torch.no_grad():
        assert net(x)[0].equal(plain[0])

"""Tapes of Torch modules: `.grad`, aliasing, and weights that change."""

import copy
import gc
import sys
import weakref
from fractions import Fraction

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import revcore as rc
from tests.harness.stores import DAMAGE, files, on_disk, python, slow_down


@pytest.fixture(autouse=True)
def seeded_and_without_cycle_collector():
    torch.manual_seed(0)
    gc.disable()
    yield
    gc.enable()


def mlp(depth=3, width=8):
    layers = [(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*(m for pair in layers for m in pair), nn.Linear(width, width))


class Around(nn.Module):
    def __init__(self, fn, inner=None):
        super().__init__()
        self.fn, self.inner = fn, inner or mlp()

    def forward(self, x):
        return self.fn(self.inner, x)


def unrolled(cell, x):
    """The cell writes its gates in place, each through its own version counter."""
    state = None
    for row in x:
        state = cell(row, state)
    return state[0]


def autocast(inner, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return inner(x)


def penalised(inner, x):
    y = inner(x)
    return y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]


def views(inner, x):
    a, b = inner(x).transpose(0, 2).chunk(2)
    return (a * b[:1].expand_as(a)).sin() * b[..., 1:2]


def spectral(inner, x):
    z = torch.fft.fft(inner(x))
    return (z * z.sin()).abs()


MODELS = {
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.MaxPool1d(2)
    ),
    "lstm": lambda: Around(lambda lstm, x: lstm(x)[0], nn.LSTM(8, 8)),
    "lstm cell": lambda: Around(unrolled, nn.LSTMCell(8, 8)),
    "rrelu": lambda: nn.Sequential(mlp(), nn.RReLU(), mlp()),
    "writes its input": lambda: nn.Sequential(nn.ReLU(inplace=True), mlp()),
    "autocast": lambda: Around(autocast),
    "inner gradient": lambda: Around(penalised),
    "views": lambda: Around(views),
    "complex": lambda: Around(spectral),
    "checkpoint": lambda: Around(
        lambda m, x: checkpoint(m, x.sin(), use_reentrant=False)
    ),
    "reentrant": lambda: Around(
        lambda m, x: checkpoint(m, x.sin(), use_reentrant=True)
    ),
}


def assert_undeferred(model, offload, wrap=lambda model: model):
    twin, x = copy.deepcopy(model), torch.randn(3, 4, 8, requires_grad=True)
    torch.manual_seed(1)
    want = wrap(twin)(x.clone())
    cotangent = torch.randn_like(want)
    want.backward(cotangent)
    torch.manual_seed(1)
    tape = rc.record(wrap(model), x.detach().clone(), offload=offload)
    assert tape.nbytes > 0
    assert torch.equal(tape.output, want)
    assert not tape.output.requires_grad
    assert torch.equal(*tape.backward(cotangent), x.grad)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    assert all(map(torch.equal, model.buffers(), twin.buffers()))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("where", ["host", "folder", "slow folder"])
def test_modules_match_bit_for_bit(name, where, tmp_path, monkeypatch):
    if where == "slow folder":
        slow_down(monkeypatch, 0.002)
    assert_undeferred(MODELS[name](), "host" if where == "host" else tmp_path)
    assert not files(tmp_path)


# The compiler hides these from users, but cannot from a filter that makes them errors.
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_a_compiled_module(tmp_path):
    assert_undeferred(mlp(1), tmp_path, lambda m: torch.compile(m, backend="aot_eager"))


def test_grad_accumulates_over_tapes_in_any_order(tmp_path):
    model, xs = MODELS["convolution"](), torch.randn(3, 2, 4, 8)
    twin = copy.deepcopy(model)
    losses = [twin(x).square().sum() for x in xs]
    tapes = [
        rc.record(lambda x=x: model(x).square().sum(), offload=tmp_path) for x in xs
    ]
    for index in (1, 0, 2):
        losses[index].backward()
        assert tapes[index].backward() == ()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


def test_the_backward_stops_at_arguments_but_feeds_parameters():
    leaf, weight = (
        torch.ones(2, requires_grad=True),
        nn.Parameter(torch.full((2,), 5.0)),
    )
    tape = rc.record(lambda a, b, w: (a * b * w).sum(), leaf, 3 * leaf, weight)
    first = tape.backward(keep=True)
    tape.backward()
    assert [x.tolist() for x in first] == [[15, 15], [5, 5], [3, 3]]
    assert leaf.grad is None
    assert weight.grad.tolist() == [6, 6]


def test_record_differentiates_under_no_grad_but_not_inference_mode():
    with torch.inference_mode():
        x = torch.full((2,), 3.0)
        with pytest.raises(RuntimeError, match="needs ordinary autograd"):
            rc.record(torch.square, x)
    with torch.no_grad():
        assert rc.record(torch.square, x).backward(torch.ones(2))[0].tolist() == [6, 6]


def test_an_output_that_ignores_the_arguments():
    (zeros,) = rc.record(lambda x: x.detach().sum(), torch.ones(2)).backward()
    assert zeros.tolist() == [0, 0]


def test_frozen_weights_buffers_and_tables_are_not_copied(tmp_path):
    frozen, table = nn.Linear(64, 64).requires_grad_(False), torch.randn(64, 64)
    tape = rc.record(lambda x: frozen(x).tanh() @ table.T, table[:2], offload=tmp_path)
    assert on_disk(tmp_path) == tape.nbytes == 2 * 64 * 4


def test_activations_leave_and_return_a_few_at_a_time(tmp_path, monkeypatch):
    """Count the live storages, under a disk that is far slower than the model."""
    slow_down(monkeypatch, 0.002)
    storages, counts = weakref.WeakSet(), []

    def watch(x):
        storages.add(x.untyped_storage())
        counts.append(len(storages))
        return x

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(watch(x))
            return 2 * x

        @staticmethod
        def backward(ctx, cotangent):
            watch(*ctx.saved_tensors)
            return 2 * cotangent

    def chain(x):
        for _ in range(30):
            x = Double.apply(x)
        return x.sum()

    rc.record(chain, torch.ones(100))
    assert max(counts) == 30
    counts.clear()
    tape = rc.record(chain, torch.ones(100), offload=tmp_path)
    assert len(storages) == 1  # The argument.
    tape.backward(keep=True)
    assert len(storages) == 1
    # The argument, three on their way, one not yet seen to be free, and the newest.
    assert max(counts) <= 6


def stepped(**options):
    def step(model):
        for p in model.parameters():
            p.grad = torch.ones_like(p)
        torch.optim.AdamW(model.parameters(), **options).step()
        model.zero_grad()

    return step


CHANGES = {
    "step": stepped(),
    "fused step": stepped(fused=True),
    "load": lambda model: model.load_state_dict(mlp(width=64).state_dict()),
    "doubled data": lambda model: model[0].weight.data.mul_(2),
    "one element": lambda model: model[2].weight.data[5, 5].add_(1e-7),
    "rebound data": lambda model: setattr(
        model[0].weight, "data", model[0].weight.data - 0.1
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("to_disk", [False, True])
def test_changed_weights_raise_before_any_gradient(change, to_disk, tmp_path):
    model, x = mlp(width=64), torch.randn(2, 64)
    tape = rc.record(model, x, offload=tmp_path if to_disk else None)
    CHANGES[change](model)
    with pytest.raises(
        RuntimeError, match=r"weight of shape \(64, 64\) has been modif"
    ):
        tape.backward(x)
    assert all(p.grad is None for p in model.parameters())
    assert not files(tmp_path)


def by_hand(model, x):
    return torch.tanh(x @ model[0].weight) @ model[2].weight


REPLAYS = {
    "checkpoint": lambda model, x: checkpoint(by_hand, model, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "steps": lambda model, x: rc.forward(rc.alternate([model] * 2), (x, x))[1],
}


@pytest.mark.parametrize("replay", REPLAYS)
@pytest.mark.parametrize("fused", [False, True])
def test_a_small_step_is_noticed_where_no_weight_is_saved(replay, fused):
    model, x = mlp(), torch.randn(2, 8)
    tape = rc.record(REPLAYS[replay], model, x)
    stepped(lr=1e-6, fused=fused)(model)
    with pytest.raises(RuntimeError, match="before the optimiser's step"):
        tape.backward(x)


def test_the_other_half_of_a_model_may_be_updated():
    model, x = nn.ModuleList([mlp(), mlp()]), torch.randn(2, 8, requires_grad=True)
    tape = rc.record(lambda model, x: model[0](x), model, x)
    stepped()(model[1])
    assert torch.equal(tape.backward(x)[1], *torch.autograd.grad(model[0](x), x, x))


def test_a_rule_keeps_its_objects_and_offloads_its_arrays(tmp_path):
    rule = rc.Rule(
        lambda x: (x * x, (2 * x, Fraction(1, 2))),
        lambda residuals, g, needs: (g * residuals[0] * float(2 * residuals[1]),),
    )
    tape = rc.record(rule, torch.arange(3.0), offload=tmp_path)
    assert on_disk(tmp_path) == 12
    assert tape.backward(torch.ones(3))[0].tolist() == [0, 2, 4]


@pytest.mark.parametrize("what", ["argument", "argument's data", "output"])
def test_other_changes_raise_before_any_gradient(what, tmp_path):
    model, x = mlp()[:-1], torch.randn(2, 8)
    tape = rc.record(model, x, offload=tmp_path)
    {"argument": x, "argument's data": x.data, "output": tape.output}[what].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tape.backward(torch.ones(2, 8))
    assert all(p.grad is None for p in model.parameters())


def test_a_write_inside_the_forward_raises_only_if_it_matters(tmp_path):
    def fn(x):
        y = x.exp()
        return y.add_(1).sum(), (2 * x).sum()

    tape = rc.record(fn, torch.ones(2), offload=tmp_path)
    assert tape.backward((None, 1), keep=True)[0].tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tape.backward((1, None))


@pytest.mark.parametrize("damage", sorted(DAMAGE.keys() - {"rotten"}))
def test_a_damaged_file_raises_before_any_gradient(damage, tmp_path):
    model, x, (harm, cause) = mlp(), torch.randn(2, 8), DAMAGE[damage]
    tape = rc.record(model, x, offload=tmp_path)
    harm(files(tmp_path)[0])
    with pytest.raises(OSError, match=cause):
        tape.backward(x)
    assert all(p.grad is None for p in model.parameters())


def test_a_graph_that_escapes_does_not_outlive_its_tape(tmp_path):
    escaped = []
    with rc.record(
        lambda x: escaped.append(x.sin().exp().sum()) or x,
        torch.ones(2),
        offload=tmp_path,
    ):
        assert files(tmp_path)
    assert not files(tmp_path)
    with pytest.raises(RuntimeError, match="gone, because their tape is spent"):
        escaped[0].backward()


def test_an_empty_tensor_stays_the_object_that_it_is(tmp_path):
    alive = []

    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            hook = torch.empty(0)
            alive.append(weakref.ref(hook))
            ctx.save_for_backward(hook)
            return x.clone()

        @staticmethod
        def backward(ctx, cotangent):
            assert ctx.saved_tensors[0].numel() == 0
            return cotangent

    tape = rc.record(Opaque.apply, torch.ones(2), offload=tmp_path)
    assert alive[0]() is not None
    assert not files(tmp_path)
    tape.backward(torch.ones(2))
    assert alive[0]() is None


def test_what_cannot_be_offloaded_says_so_and_is_right(tmp_path):
    def fn(x):
        return torch.sparse.mm((2 * x).to_sparse(), x).sum()

    x = torch.randn(3, 3, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="sparse_coo stays in memory"):
        tape = rc.record(fn, x, offload=tmp_path)
    assert torch.equal(*tape.backward(), *torch.autograd.grad(fn(x), x))


def test_a_conjugate_view_keeps_its_sign(tmp_path):
    def fn(z):
        w = z.exp()
        return (w.conj() * z).imag.sum() + w.conj().imag.square().sum()

    z = torch.randn(4, dtype=torch.complex64, requires_grad=True)
    tape = rc.record(fn, z, offload=tmp_path)
    assert files(tmp_path)
    assert torch.equal(*tape.backward(), *torch.autograd.grad(fn(z), z))


def test_meta_tensors_have_nothing_to_offload(tmp_path):
    model, x = mlp().to("meta"), torch.empty(2, 8, device="meta")
    tape = rc.record(model, x, offload=tmp_path)
    assert not files(tmp_path)
    assert tape.backward(x)[0].shape == (2, 8)


def test_a_transform_is_refused():
    with pytest.raises(RuntimeError, match="needs ordinary autograd"):
        torch.vmap(lambda x: rc.record(torch.sin, x).output)(torch.ones(2))


def test_a_zero_tensor_has_no_bytes_to_write(tmp_path):
    """Torch's own derivative formulas make such tensors."""
    tape = rc.record(
        lambda x: (x * torch._efficientzerotensor(3) + x).sum(),
        torch.ones(3),
        offload=tmp_path,
    )
    assert tape.backward()[0].tolist() == [1, 1, 1]


GIGABYTE = """
import sys, torch, revcore

def chain(x):
    for _ in range(125):
        x = (x + 1).relu() * 0.5
    return x.sum()

def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

torch.set_num_threads(1)
torch.ones(5_000_000)  # Once it is freed, glibc puts smaller arrays on the heap.
start = peak()
tape = revcore.record(chain, torch.ones(2_000_000), offload=sys.argv[1])
saved = tape.nbytes
tape.backward()
print(saved, peak() - start)
kept_open = revcore.record(chain, torch.ones(2), offload=sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_stays_low_and_an_open_tape_is_removed_at_exit(tmp_path):
    result = python("-c", GIGABYTE, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    saved, rise = map(int, result.stdout.split())
    assert saved == 10**9
    assert rise < 0.4 * saved
    assert not files(tmp_path)


@pytest.fixture
def mesh():
    """One rank and no communication: this shows FSDP's hooks, not its collectives."""
    distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield init_device_mesh(torch.get_default_device().type, (1,))
    distributed.destroy_process_group()


def test_a_fully_sharded_model(mesh, tmp_path):
    model, x = mlp(2), torch.randn(2, 8)
    twin = copy.deepcopy(model)
    twin(x).backward(x)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    rc.record(model, x, offload=tmp_path).backward(x)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad.to_local(), theirs.grad)
    tape = rc.record(model, x, offload=tmp_path)
    stepped(fused=True)(model[2])
    with pytest.raises(RuntimeError, match="before the optimiser's step"):
        tape.backward(x)


def test_weights_may_move_away_and_back():
    model, x = mlp(), torch.randn(2, 8, requires_grad=True)
    tape = rc.record(model, x)
    model.double().float()
    assert torch.equal(*tape.backward(x), *torch.autograd.grad(model(x), x, x))


def test_statistics_that_the_backward_reads_must_not_change():
    norm, x = nn.BatchNorm1d(8), torch.randn(4, 8)
    training, evaluating = rc.record(norm, x), rc.record(norm.eval(), x)
    norm.train()(x)
    training.backward(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        evaluating.backward(x)


@pytest.mark.parametrize("write", [torch.relu_, rc.ops.leaky_relu])
def test_a_parameter_passed_as_an_argument_cannot_be_overwritten(write):
    weight = nn.Parameter(-torch.ones(2))
    with pytest.raises(RuntimeError, match=r"view|leaf"):
        rc.record(write, weight)
    assert weight.tolist() == [-1, -1]

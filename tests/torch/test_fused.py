"""The Triton kernels against the formulas that they stand in for.

They run on a GPU, or in Triton's interpreter. That rounds to bfloat16 otherwise than a
card does, so there bfloat16 is only compiled.
"""

import pytest
import torch
import torch.nn.functional as F

import revcore as rc
from revcore._numerics.grid import Grid
from revcore._numerics.sketch import forward_sketch
from revcore_torch import _arrays, _fused
from tests.harness.stores import python
from tests.torch.models import agrees_with_plain, couple, data, grads, score, stack

pytestmark = pytest.mark.compilers

dtypes = pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)],
    ids=str,
)
counts = pytest.mark.parametrize("count", [1, 130, 4096, 50_001])


@pytest.fixture
def kernels():
    return _fused.Kernels(torch.empty(0).device)


def of_all_sizes(count, dtype):
    return (torch.randn(count) * 2.0 ** torch.randint(-45, 8, (count,))).to(dtype)


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@dtypes
@counts
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy.
def test_the_update_has_the_references_bits(kernels, dtype, count, sign):
    x, value = of_all_sizes(count, dtype), of_all_sizes(count, dtype)
    value[1:4] = torch.tensor([torch.inf, torch.nan, torch.finfo(dtype).min])[
        : count - 1
    ]
    grid = Grid.fit(_arrays, [x], True)
    (plane,) = grid.add((), x, 1)
    want = grid.add((plane,), value, sign)
    padded = torch.full((count + 1,), 7, dtype=dtype)
    kernels.update(value, plane, padded[:-1], sign, sketch=False)
    assert_same_bits((plane, padded[:-1]), (want[0], grid.decode(dtype, want)))
    assert padded[-1] == 7


@dtypes
@counts
def test_the_sketch_is_the_references_with_or_without_an_update(kernels, dtype, count):
    x = torch.randn(count, dtype=dtype)
    want = forward_sketch(_arrays, F.pad(x.double(), (0, -count % 128)).view(-1, 128))
    alone = kernels.sums(x)
    got = torch.hstack(_fused.as_sketch(alone)).double()
    assert (got - torch.hstack(want)).abs().max() < 1e-6 * want.norm
    assert_same_bits(kernels.update(x, x.double(), sketch=True), alone)


@pytest.mark.parametrize("lost", [0, 1, 4, 40])
@pytest.mark.parametrize("transposed", [False, True])
def test_it_spills_what_subtraction_would_not_restore(kernels, lost, transposed):
    old = torch.randint(1, 9, (100, 90)).double()
    old.view(-1)[7 : 7 + 200 * lost : 200] = 1e-30
    old = old.T.contiguous().T if transposed else old
    plane, value, spills = old.clone(), torch.ones_like(old, dtype=torch.float32), []
    kernels.update(value, plane, None, 1, spills, sketch=False)
    (spill,), back = spills, (plane - 1).contiguous()
    spill.restore([back])
    assert spill.lost == lost
    assert (back != old).sum() == max(lost - len(spill.places), 0)


def test_the_first_use_notices_a_kernel_that_differs(kernels, monkeypatch):
    device, update = torch.empty(0).device, _fused.Kernels.update
    assert _fused._tried(device, torch.float32) is not None
    monkeypatch.setattr(
        _fused.Kernels,
        "update",
        lambda self, x, *a, **k: update(self, x * 1.001, *a, **k),
    )
    with pytest.warns(RuntimeWarning, match="gave other values than its reference"):
        assert _fused._tried(device, torch.float32) is None


@pytest.mark.gpu
def test_a_kernel_that_cannot_run_steps_aside_and_says_so(monkeypatch):
    def scenario(run):
        fs = stack(dtype=torch.float32)
        score(run(fs, data(dtype=torch.float32))).backward()
        return grads(fs)

    monkeypatch.setattr(_fused, "_TRIED", {})
    monkeypatch.setattr(_fused.Kernels, "update", lambda *a, **k: 1 / 0)
    with pytest.warns(RuntimeWarning, match="could not run .ZeroDivisionError"):
        agrees_with_plain(scenario, couple, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=str
)
def test_a_stack_has_the_same_bits_with_and_without_the_kernels(monkeypatch, layout):
    x = torch.randn(4, 8, 33, 17, dtype=torch.bfloat16).contiguous(memory_format=layout)
    gains = torch.randn(6, 8, 1, 1, dtype=torch.bfloat16, requires_grad=True)

    def results():
        steps = rc.alternate([lambda h, g=g: (g * h).tanh() for g in gains])
        a, b = rc.forward(steps, (x * 0, x), memory=rc.Reverse(tolerance=0))
        return a, b, torch.autograd.grad((a * b).sum(), gains)

    fused = results()
    assert _fused.kernels_for(x) is not None
    monkeypatch.setitem(_fused._TRIED, (x.device, x.dtype), None)
    assert_same_bits(fused, results())


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from revcore_torch import _kernels

def compiled(kernel, *types, **constants):
    signature = dict(zip(kernel.arg_names, types))
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm

for real in ("*bf16", "*fp32"):
    types = real, "i32", "*fp64", real, "*fp32", "*i64", "*fp64", "i32"
    made = compiled(_kernels.update, *types, sign=-1)
    print(".target sm_90" in made["ptx"] and len(made["cubin"]) > 0)
"""


@pytest.mark.on_cpu("only compiles")
def test_the_kernels_compile_for_hopper(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    result = python("-c", COMPILE)
    assert result.stdout.split() == ["True"] * 2, result.stderr

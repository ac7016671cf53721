"""The in-place update gives the bits of the formulas that it stands in for."""

import pytest
import torch

from revcore._base.state import streams_of
from revcore._numerics import grid
from revcore_torch import _arrays


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str
)
@pytest.mark.parametrize("shape", [(5, 7), (301, 257)], ids=["small", "in blocks"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_kernel_is_the_reference(dtype, shape, transposed, sign):
    x, value = (torch.randn(2, *shape) * 2.0 ** torch.randint(-40, 8, shape)).to(dtype)
    value[0, :3] = torch.tensor([torch.inf, torch.nan, torch.finfo(dtype).min])
    x = x.T.contiguous().T if transposed else x
    (stream,) = grid.onto_grid(_arrays, streams_of(_arrays, x), True)
    want, _ = grid.update_stream(stream, value, sign, dtype, None)
    got, _ = _arrays.update_stream(stream, value, sign, dtype, None)
    torch.testing.assert_close(
        (got.planes, got.view), (want.planes, want.view), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("shape", [(), (5, 7), (301, 257)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64], ids=str
)
def test_a_spill_restores_what_a_subtraction_cannot(shape, transposed, dtype):
    x = torch.ones(shape, dtype=dtype)
    x.view(-1)[:: max(x.numel() // 5, 1)] = 1e-30
    x = x.t().contiguous().t() if transposed else x
    (stream,) = grid.onto_grid(_arrays, streams_of(_arrays, x), True)
    stream, _ = _arrays.update_stream(stream, x * 2.0**-20 / 3, 1, dtype, None)
    want, stream.spills = [plane.clone() for plane in stream.planes], []
    value = torch.full_like(x, 3.0)
    after, _ = _arrays.update_stream(stream, value, 1, dtype, None)
    before, _ = _arrays.update_stream(after, value, -1, dtype, None)
    assert not all(map(torch.equal, before.planes, want))
    stream.spills[0].restore(before.planes)
    assert all(map(torch.equal, before.planes, want))

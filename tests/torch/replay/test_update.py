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
    (stream,) = grid.onto_grid(_arrays, streams_of(_arrays, x), True, together=False)
    want, _ = grid.update_stream(stream, value, sign, dtype, None)
    got, _ = _arrays.update_stream(stream, value, sign, dtype, None)
    torch.testing.assert_close(
        (got.planes, got.view), (want.planes, want.view), rtol=0, atol=0, equal_nan=True
    )

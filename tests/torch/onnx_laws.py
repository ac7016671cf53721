"""Exported models, run in ONNX Runtime. The `onnx` session installs what this needs."""

import onnxruntime
import pytest
import torch
from torch import nn

import revcore as rc
from tests.harness import assert_close
from tests.torch.models import WIDTH, stack
from tests.torch.test_compile import BATCH, CALLS, Net

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning"
)


@pytest.mark.parametrize("name", [*CALLS, "wrapped"])
def test_onnx_runtime_gives_the_models_output(name, tmp_path):
    if name == "wrapped":
        rc.torch.wrap(net := nn.Sequential(*stack(dtype=torch.float32)))
    else:
        net = Net(CALLS[name])
    path, x = tmp_path / "model.onnx", torch.randn(50, WIDTH)
    with torch.no_grad():
        torch.onnx.export(
            net.eval(), (x[:3],), path, dynamic_shapes=BATCH, verbose=False
        )
        want = [y.numpy() for y in torch.utils._pytree.tree_leaves(net(x))]
    session = onnxruntime.InferenceSession(path)
    assert_close(
        session.run(None, {session.get_inputs()[0].name: x.numpy()}), want, 1e-5
    )

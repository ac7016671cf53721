import runpy

import torch

from tests.examples import EXAMPLES

EXAMPLE = EXAMPLES / "revnet_digits.py"


def test_a_small_revnet_reaches_97_percent(on_torch, tmp_path):
    picture = tmp_path / "revnet.png"
    small = ["--widths", "16", "32", "--couplings", "2", "--epochs", "8"]
    model, accuracy = runpy.run_path(EXAMPLE)["main"](
        [*small, "--picture", str(picture)]
    )
    assert accuracy >= 0.97
    norms = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert {int(m.num_batches_tracked) for m in norms} == {8 * 21}
    assert picture.read_bytes().startswith(b"\x89PNG")

"""The demo, run small."""

import runpy

import numpy as np
import pytest

from tests.examples import EXAMPLES
from tests.harness import ROUNDING, assert_close

main = runpy.run_path(EXAMPLES / "transformer.py")["main"]


def test_both_backends_learn_alike_in_less_memory(on_torch, on_jax, tmp_path, capsys):
    text = tmp_path / "any file.txt"
    text.write_text("Bytes, in whatever encoding: déjà vu.\r\n" * 20, encoding="utf-16")
    results = main(["--layers", "6", "--steps", "16", "--text", str(text)])
    for losses, _, (plain, checkpoint, ours) in results.values():
        assert np.mean(losses[-3:]) < losses[0] / 2
        assert ours < checkpoint < plain
    assert_close(results["torch"][1], results["jax"][1], ROUNDING["float32"])
    assert "first gradients differ by" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "cannot read"), (".", "cannot read"), ("short", "has 2 bytes")],
)
def test_a_file_that_cannot_be_used(tmp_path, capsys, name, message):
    (tmp_path / "short").write_text("ab")
    with pytest.raises(SystemExit):
        main(["--text", str(tmp_path / name)])
    assert message in capsys.readouterr().err

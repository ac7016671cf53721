import math
import runpy

from tests.examples import EXAMPLES

EXAMPLE = EXAMPLES / "glow.py"


def test_a_small_glow_learns_both_losses_and_heeds_its_label(on_torch, tmp_path):
    picture = tmp_path / "glow.png"
    small = ["--depth", "2", "--hidden", "16", "--iterations", "40"]
    before, after = runpy.run_path(EXAMPLE)["main"]([*small, "--picture", str(picture)])
    bits, error, obedient = after
    assert bits < min(before[0], math.log2(17)) - 0.5  # Uniform pixels cost log2(17).
    assert error < before[1] / 3
    assert obedient > 0.4  # A flow that ignored the label would score 0.1.
    assert picture.read_bytes().startswith(b"\x89PNG")

import runpy

import pytest

from tests.examples import EXAMPLES


@pytest.mark.parametrize(
    ("name", "steps", "iterations"),
    [
        pytest.param("waveform_inversion", 280, 12, marks=pytest.mark.exhaustive),
        ("molecular_dynamics", 30, 12),
        pytest.param("neural_ode", 50, 60, marks=pytest.mark.exhaustive),
    ],
)
def test_it_has_the_plain_gradient_and_fits_its_data(
    on_jax, tmp_path, name, steps, iterations
):
    picture = tmp_path / "picture.png"
    options = [f"--steps={steps}", f"--iterations={iterations}", f"--picture={picture}"]
    error, history = runpy.run_path(EXAMPLES / f"{name}.py")["main"](options)
    assert error < 1e-4
    assert history[-1] < history[0] / 4
    assert picture.read_bytes().startswith(b"\x89PNG")

import runpy

from tests.examples import EXAMPLES


def test_it_has_the_plain_gradient_and_nears_the_ground_state(on_torch, tmp_path):
    picture = tmp_path / "picture.png"
    options = ["--qubits=6", "--layers=8", "--iterations=60", f"--picture={picture}"]
    error, excess = runpy.run_path(EXAMPLES / "quantum_circuit.py")["main"](options)
    assert error < 1e-4
    assert -1e-4 < excess[-1] < excess[0] / 20
    assert picture.read_bytes().startswith(b"\x89PNG")

import runpy

from tests.examples import EXAMPLES

EXAMPLE = EXAMPLES / "deep_gnn.py"


def test_the_gnn_beats_each_nodes_own_features(backend, tmp_path):
    picture = tmp_path / "gnn.png"
    small = ["--layers", "20", "--nodes", "450", "--iterations", "15"]
    accuracy, baseline = runpy.run_path(EXAMPLE)["main"](
        [*small, "--backend", backend.name, "--picture", str(picture)]
    )
    assert accuracy > baseline + 0.1
    assert picture.read_bytes().startswith(b"\x89PNG")

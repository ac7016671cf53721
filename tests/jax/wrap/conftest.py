import pytest

from revcore._strategies import tiling


@pytest.fixture
def _small_is_large(monkeypatch):
    """Have arrays of a few hundred bytes cut and tiled."""
    monkeypatch.setattr(tiling, "LEAST_BYTES", 256)
    monkeypatch.setattr(tiling, "tiles_pay", lambda *_: True)

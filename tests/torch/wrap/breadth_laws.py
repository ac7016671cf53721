"""Every language model of transformers. It is slow, so only `nox -s breadth` runs it."""

from collections import defaultdict

import pytest

from revcore._strategies import tiling
from tests.torch.wrap import zoo


@pytest.mark.parametrize(
    "tiles", [False, True], ids=["as they are", "tiled however small"]
)
def test_none_is_wrong_and_nearly_all_never_make_their_logits(
    tiles, monkeypatch, capsys
):
    if tiles:
        monkeypatch.setattr(tiling, "LEAST_BYTES", 0)
        monkeypatch.setattr(tiling, "_FEWEST_ROWS", 4)
        monkeypatch.setattr(tiling, "part_tiles", lambda rows, *_: min(rows, 3))
    found, with_parts = defaultdict(dict), 0
    for name in zoo.CLASSES:
        verdict, about = zoo.trial(name)
        found[verdict][name] = about
        with_parts += "parts tiled" in about
    built = len(zoo.CLASSES) - len(found["unbuilt"])
    with capsys.disabled():
        print(
            f"\n{len(found['tiled'])} of {built} match, and {with_parts} tile their MLPs"
        )
        for verdict in ("whole", "refused", "wrong", "unbuilt"):
            print(f"{len(found[verdict])} {verdict}: {', '.join(found[verdict])}")
    assert not found["wrong"]
    assert not found["refused"]
    assert len(found["tiled"]) >= 0.95 * built
    assert built >= 0.85 * len(zoo.CLASSES)

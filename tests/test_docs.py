"""The manual's code runs, and its reference is complete."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_a_page_runs_in_order(
    on_torch, on_jax, page, monkeypatch, tmp_path
):
    text, module = (ROOT / page).read_text(encoding="utf-8"), ModuleType("page")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "A block is indented, or not closed."
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        # So that a traceback gives the page's own line numbers.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], ROOT / page, "exec"), vars(module))


def public_names(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        if isinstance(getattr(module, name), ModuleType):
            yield from public_names(f"{package}.{name}")
        else:
            yield f"{package}.{name}"


def test_the_reference_has_every_public_name_and_no_other(on_torch, on_jax):
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    listed = re.findall(r"^::: (revcore\.[^_]\S*)$", text, re.MULTILINE)
    packages = "revcore", "revcore.torch", "revcore.flax"
    assert sorted(listed) == sorted(n for p in packages for n in public_names(p))

"""The manual's code runs, and its reference is complete."""

import ast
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


def statements(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "A block is indented, or not closed."
    for block in blocks:
        # So that a traceback gives the page's own line numbers.
        yield from ast.parse("\n" * text.count("\n", 0, block.start(1)) + block[1]).body


def names(statement):
    """The names that a statement reads or imports from, and those that it binds."""
    read, bound = set(), {getattr(statement, "name", None)}
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.alias):
            read.add((getattr(statement, "module", None) or node.name).split(".")[0])
            bound.add(node.asname or node.name.split(".")[0])
        elif isinstance(node, ast.Attribute):
            read.add(node.attr)  # As in `rc.torch`.
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        local = bound | {n.arg for n in ast.walk(statement) if isinstance(n, ast.arg)}
        return read - local, {statement.name}
    return read, bound - {None}


@pytest.fixture
def run_page(monkeypatch, tmp_path):
    """Runs a page's code in order, less all that depends on the packages `absent`."""
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)

    def run(page, absent=()):
        missing = set(absent)
        for statement in statements(page):
            read, bound = names(statement)
            if read & missing:
                missing |= bound
            else:
                missing -= bound
                code = compile(ast.Module([statement], []), ROOT / page, "exec")
                exec(code, vars(module))

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_a_page_runs_in_order(on_torch, on_jax, run_page, page):
    run_page(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_torch_code_on_a_page_needs_no_jax(on_torch, run_page, page):
    run_page(page, absent={"jax", "flax", "optax"})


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
    packages = "revcore", "revcore.torch", "revcore.jax", "revcore.flax"
    assert sorted(listed) == sorted(n for p in packages for n in public_names(p))

"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import ast
import importlib
import re
import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ALL_PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")),
]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


PAGES = [page for page in ALL_PAGES if "```python" in text_of(page)]


def examples(page):
    """The statements of each block of code."""
    text = text_of(page)
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "A block is indented, or not closed."
    for block in blocks:
        # So that a traceback gives the page's own line numbers.
        yield ast.parse("\n" * text.count("\n", 0, block.start(1)) + block[1]).body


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
    monkeypatch.chdir(tmp_path)

    def run(page, absent=()):
        module = None
        for statements in examples(page):
            # A reader copies just one of the README's examples.
            if module is None or page == "README.md":
                module = ModuleType("page")
                monkeypatch.setitem(sys.modules, module.__name__, module)
                missing = set(absent)
            for statement in statements:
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


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", text_of(page), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


def test_each_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in ALL_PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
            name, _, anchor = link.partition("#")
            target = (ROOT / page).parent / name if name else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {link}")
    assert not broken


def test_a_printed_table_replaces_the_one_under_its_heading():
    refresh = runpy.run_path(str(ROOT / "docs/refresh_benchmarks.py"))["refresh"]
    page = "### A\n\nProse.\n\n| {} |\n\nThe first takes {} ms.\n\n### B\n\n| 3 |\n"
    output = "### A\n\n| 5 |\n\nThe first takes 6 ms.\n\n- A verdict\n\n### C\n\n| 7 |"
    assert refresh(page.format(1, 2), output) == (page.format(5, 6), ["C"])


def public_names(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        if isinstance(getattr(module, name), ModuleType):
            yield from public_names(f"{package}.{name}")
        else:
            yield f"{package}.{name}"


def test_the_reference_has_every_public_name_and_no_other(on_torch, on_jax):
    text = text_of("docs/reference.md")
    listed = re.findall(r"^::: (revcore\.[^_]\S*)$", text, re.MULTILINE)
    packages = "revcore", "revcore.torch", "revcore.jax", "revcore.flax"
    assert sorted(listed) == sorted(n for p in packages for n in public_names(p))

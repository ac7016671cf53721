"""A fresh interpreter in which a framework has dropped some names."""

import importlib.metadata
import textwrap

from tests.harness.stores import python

_PRELUDE = """
import pkgutil, pytest, warnings
warnings.simplefilter("error")

def drop(*names):
    for name in names:
        owner, _, own = name.rpartition(".")
        delattr(pkgutil.resolve_name(owner), own)

def refused(name):
    return pytest.raises(AttributeError, match=rf"{installed} lacks: .*{{name}}.*{advice}")
"""


def run_without_names(package, script):
    """Run a script that has `drop(*names)`, and `with refused(name):` for the error."""
    prelude = _PRELUDE.format(
        installed=f"{package} {importlib.metadata.version(package)}".replace("+", "."),
        advice=rf"Install {package} [\d.]+ to [\d.]+,",
    )
    result = python("-c", prelude + textwrap.dedent(script))
    assert result.returncode == 0, result.stderr[-4000:]

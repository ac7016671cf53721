"""Run nox on a machine that has only Python: `python3 bootstrap.py [nox arguments]`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".nox" / "bootstrap"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

if __name__ == "__main__":
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit(
            f"revcore needs Python 3.11 or later, and this is {sys.version.split()[0]}."
        )
    if not PYTHON.exists():
        venv.create(HOME, with_pip=True)
    install = [PYTHON, "-m", "pip", "install", "-q", "-c", "constraints.txt", "nox"]
    # Two sessions at a time leave no core idle while one installs, or runs mypy.
    arguments = sys.argv[1:] or ["--parallel", "2"]
    run = [PYTHON, "-m", "nox", "-f", ROOT / "noxfile.py", *arguments]
    sys.exit(subprocess.call(install, cwd=ROOT) or subprocess.call(run))

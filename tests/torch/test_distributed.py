import os
import socket
import subprocess
import sys

import pytest
import torch
from filelock import FileLock

from tests.torch.distributed_laws import LAWS


def run_on_two_processes(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    paths = os.pathsep.join(sys.path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    where = [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--local-addr=127.0.0.1",
    ]
    device = "gpu" if torch.get_default_device().type == "cuda" else "cpu"
    result = subprocess.run(
        [*torchrun, *where, "-m", "tests.torch.distributed_laws", folder, device],
        env=os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    (folder / "stderr").write_text(result.stderr[-4000:])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The laws' verdicts. All of pytest's workers share one run."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "laws"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            run_on_two_processes(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("law", LAWS)
def test_on_two_processes(results, law):
    for verdict in (results / f"{law}.{rank}" for rank in range(2)):
        assert verdict.exists(), (results / "stderr").read_text()
        assert verdict.read_text() == ""

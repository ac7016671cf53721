import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_ddp_and_fsdp2_on_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    paths = os.pathsep.join([str(ROOT), str(ROOT / "backends")])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    where = [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--local-addr=127.0.0.1",
    ]
    result = subprocess.run(
        [*torchrun, *where, "-m", "tests.torch.distributed_laws"],
        env=os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("passed") == 2

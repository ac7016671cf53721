"""Scratch folders, and disks that misbehave."""

import contextlib
import os
import resource
import subprocess
import sys
import time

from revcore._offload.files import File


def files(folder):
    """Oldest write first."""
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(found, key=lambda path: path.stat().st_mtime_ns)


def on_disk(folder):
    return sum(path.stat().st_size for path in files(folder))


def slow_down(monkeypatch, seconds=0.01):
    """Make each write and read dawdle first, and poison what a read has yet to fill."""
    write, read_into = File.write, File.read_into

    def slow_write(file, data):
        time.sleep(seconds)
        write(file, data)

    def slow_read(file, buffer):
        buffer[:] = b"\xff" * len(buffer)  # NaN, in every floating dtype.
        time.sleep(seconds)
        read_into(file, buffer)

    monkeypatch.setattr(File, "write", slow_write)
    monkeypatch.setattr(File, "read_into", slow_read)


@contextlib.contextmanager
def full_disk(room):
    """Have the kernel refuse to grow a file past `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def _flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def _rot(path):
    """A flipped bit that leaves the file's size and date as they were."""
    status = path.stat()
    _flip(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


# What to do to a file, and what the error must say.
DAMAGE = {
    "missing": (os.unlink, "is missing"),
    "cut": (lambda path: os.truncate(path, path.stat().st_size - 1), "was cut"),
    "grown": (lambda path: os.truncate(path, path.stat().st_size + 1), "was altered"),
    "altered": (_flip, "was altered"),
    "rotten": (_rot, "was altered"),
}


def python(*arguments):
    """Run a fresh interpreter that sees the same revcore."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)

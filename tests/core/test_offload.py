"""The `offload=` option, scratch files and the background queue."""

import errno
import os
import pickle
import stat
import tempfile
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

from revcore._offload.destination import destination
from revcore._offload.files import File
from revcore._offload.queue import SLACK, Queue, finish
from tests.harness.stores import DAMAGE, files, full_disk, python

DATA = np.random.default_rng(0).bytes(2**21 + 5)  # Two chunks and a bit.


def written(folder, data=DATA):
    file = File(folder)
    file.write(memoryview(data))
    return file


def read(file, size=None):
    buffer = bytearray(size or len(DATA))
    file.read_into(memoryview(buffer))
    return buffer


def test_destinations_are_values(tmp_path):
    assert destination("f", None) is None
    assert destination("f", "host").folder is None
    there = destination("f", tmp_path / "new")
    assert {there} == {destination("f", f"{tmp_path}/new")}
    assert pickle.loads(pickle.dumps(there)) == there
    assert not there.folder.exists()


def test_a_relative_folder_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    assert destination("f", "old").folder == tmp_path / "old"
    assert destination("f", "./new").folder == tmp_path / "new"
    assert destination("f", Path("host")).folder == tmp_path / "host"


@pytest.mark.parametrize("word", ["cpu", "Host", "disk", ""])
def test_a_stray_word_does_not_become_a_folder(word, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"^Reverse: .*neither 'host' nor"):
        destination("Reverse", word)


@pytest.mark.parametrize("value", [True, False, 0, b"/tmp", ["host"]])
def test_other_types_are_refused(value):
    with pytest.raises(TypeError, match="must be None, 'host' or the path"):
        destination("f", value)


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match="is a file"):
        destination("f", tmp_path / "notes")


def test_a_file_holds_the_bytes_alone_and_privately(tmp_path):
    mask = os.umask(0)
    try:
        file = written(tmp_path / "made")
    finally:
        os.umask(mask)
    (path,) = files(tmp_path)
    assert path.read_bytes() == read(file) == DATA
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    del file
    assert not files(tmp_path)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named(damage, tmp_path):
    file, (harm, cause) = written(tmp_path), DAMAGE[damage]
    harm(*files(tmp_path))
    with pytest.raises(OSError, match=cause):
        read(file)
    if damage != "rotten":
        with pytest.raises(OSError, match=cause):
            file.inspect()


def test_a_touched_file_is_not_damaged(tmp_path):
    file = written(tmp_path)
    files(tmp_path)[0].touch()
    file.inspect()
    assert read(file) == DATA


def test_a_link_in_the_place_of_a_file_is_not_written_through(tmp_path):
    file, mine = File(tmp_path / "scratch"), tmp_path / "mine"
    (path,) = files(tmp_path)
    mine.write_text("mine")
    path.unlink()
    path.symlink_to(mine)
    with pytest.raises(OSError, match="Cannot offload"):
        file.write(memoryview(DATA))
    assert mine.read_text() == "mine"


def test_a_full_disk_is_named(tmp_path):
    with pytest.raises(OSError, match="the disk is full"), full_disk(2**20):
        written(tmp_path)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (errno.ENOSPC, "full"),
        (errno.EACCES, "not writable"),
        (errno.EROFS, "not writable"),
    ],
)
def test_a_refused_file_keeps_its_error_number(code, cause, tmp_path, monkeypatch):
    def refuse(*_):  # Permissions would not stop root.
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    with pytest.raises(OSError, match=f"{tmp_path}.* {cause}") as caught:
        File(tmp_path)
    assert caught.value.errno == code


PROCESSES = """
import os, sys
from pathlib import Path
from revcore._offload.queue import queue
from revcore._offload.files import File

def write(data):
    file = File(Path(sys.argv[1]))
    queue().put_away(lambda: file.write(memoryview(data)), 1).result(60)
    return file

def read(file):
    file.read_into(memoryview(buffer := bytearray(1)))
    return buffer.decode()

first = write(b"a")
forked = os.fork()
second = write(b"p" if forked else b"c")
if forked:
    os.wait()
print(read(first), read(second), flush=True)
if forked:
    raise KeyError("on purpose")
"""


def test_each_process_removes_its_own_files_at_exit(tmp_path):
    ours = written(tmp_path)
    result = python("-c", PROCESSES, tmp_path)
    assert result.stdout.splitlines() == ["a c", "a p"], result.stderr
    assert "on purpose" in result.stderr
    assert len(files(tmp_path)) == 1
    assert read(ours) == DATA


def test_the_queue_runs_behind_its_caller_but_not_far():
    queue, gate, done, lags = Queue(), threading.Event(), [], []

    def job():
        assert gate.wait(60)
        time.sleep(0.002)
        done.append(None)

    futures = [queue.put_away(job, 10) for _ in range(SLACK + 1)]
    assert not done
    gate.set()
    for _ in range(20):
        futures.append(queue.put_away(job, 10))
        lags.append(len(futures) - len(done))
    finish(futures)
    assert max(lags) <= SLACK + 1
    assert len(done) == len(futures)


def test_a_finished_job_holds_nothing():
    data, seen, gate = np.zeros(3), [], threading.Event()
    ref, queue = weakref.ref(data), Queue()
    queue.start(gate.wait)
    future = queue.start(data.sum)
    future.add_done_callback(lambda _: seen.append(ref()))
    del data
    gate.set()
    queue.start(int).result()
    assert seen == [None]

"""The order of copies, on a simulated accelerator whose memory is the CPU's."""

import contextlib
import threading
import time
import weakref

import pytest
import torch
from torch import nn

import revcore as rc
from revcore._base.state import streams_of
from revcore._offload.destination import destination
from revcore._offload.files import File
from revcore._offload.queue import SLACK, queue
from revcore_torch import _arrays
from revcore_torch._offload import copies
from revcore_torch._offload.store import OffloadStore
from revcore_torch._replay.checkpoint import SavedState
from tests.harness.stores import files, on_disk, slow_down


class Stream:
    """Does its work only when made to, as late as a real stream may."""

    def __init__(self):
        self.work, self.done = [], 0

    def record_event(self):
        return self, len(self.work)

    def wait_event(self, event):
        self.work.append(lambda: event[0].run_until(event[1]))

    def synchronize(self):
        self.run_until(len(self.work))

    def run_until(self, end):
        while self.done < end:
            self.done += 1
            self.work[self.done - 1]()


def test_a_cuda_copy_follows_the_computation_and_ends_before_it_returns(monkeypatch):
    span, other, side, log = Stream(), Stream(), Stream(), []
    current = [span]

    @contextlib.contextmanager
    def use(stream):
        current.append(stream)
        yield
        current.pop()

    class Target:
        def copy_(self, source, non_blocking):
            assert non_blocking
            assert current[-1] is side
            side.work.append(lambda: log.append("copy"))

    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(copies, "_side_stream", lambda _: side)
    copy_stream = copies.copy_stream_for(torch.device("cuda:0"))
    span.work.append(lambda: log.append("produce"))
    other.work.append(lambda: log.append("produce"))
    with use(other):
        copy = copy_stream.copier()
    span.work.append(lambda: log.append("later work, which it must not wait for"))
    assert not log
    copy(Target(), None)
    assert log == ["produce", "produce", "copy"]


class SlowCopyStream:
    """Copies late, into memory that is NaN until then."""

    def host_buffer(self, nbytes):
        return torch.full((nbytes,), 255, dtype=torch.uint8, device="cpu")

    def copier(self):
        caller = threading.current_thread()

        def copy(target, source):
            assert threading.current_thread() is not caller
            target.fill_(255)
            time.sleep(0.003)
            target.copy_(source)

        return copy

    def claim(self, buffer):
        pass


@pytest.fixture(params=["host", "folder"])
def slow_offload(request, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "copy_stream_for", lambda _: SlowCopyStream())
    slow_down(monkeypatch, 0.002)
    return tmp_path if request.param == "folder" else "host"


def test_a_tape_through_a_slow_lane(slow_offload):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    x, cotangent, seen = (
        torch.randn(3, 2, 8, requires_grad=True),
        torch.randn(3, 2, 8),
        [],
    )
    want = torch.autograd.grad(model(x), [x, *model.parameters()], cotangent)
    model.linear2.register_forward_pre_hook(
        lambda _, args: seen.append(weakref.ref(args[0].untyped_storage()))
    )
    tape = rc.record(model, x, offload=slow_offload)
    assert seen[0]() is None
    got = [*tape.backward(cotangent), *(p.grad for p in model.parameters())]
    assert all(map(torch.equal, got, want))


def keep(store, state):
    with store.hooks():
        return SavedState(streams_of(_arrays, state))


def test_states_are_read_at_once_in_any_order_and_again(slow_offload):
    store = OffloadStore(destination("test", slow_offload), immediately=True)
    states = torch.randn(6, 5, 7)
    kept = [keep(store, x.clone().T) for x in states]
    for index in (5, 4, 0, 5, 2, 2):
        got = kept[index].load().tree()
        assert torch.equal(got, states[index].T)
        assert got.stride() == (1, 7)


def test_a_state_is_written_once_unless_it_changed(tmp_path):
    store, x = (
        OffloadStore(destination("test", tmp_path), immediately=True),
        torch.zeros(8),
    )
    first, second = keep(store, x.chunk(2)), keep(store, x)
    store.flush()
    assert on_disk(tmp_path) == 32
    third = keep(store, x.add_(1))
    assert third.load().tree().tolist() == [1] * 8
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.load()
    del first, second
    assert len(files(tmp_path)) == 1


def test_a_state_that_is_dropped_before_it_is_written_leaves_nothing(tmp_path):
    gate, store = (
        threading.Event(),
        OffloadStore(destination("test", tmp_path), immediately=True),
    )
    queue().start(lambda: gate.wait(60))
    keep(store, torch.zeros(8))
    assert not files(tmp_path)
    gate.set()
    queue().start(int).result()
    assert not files(tmp_path)
    assert keep(store, torch.ones(1)).load().tree().item() == 1


def test_the_backward_reads_ahead_and_reads_each_file_once(tmp_path, monkeypatch):
    reads, leads, read_into = [], [], File.read_into
    monkeypatch.setattr(
        File, "read_into", lambda *args: reads.append(None) or read_into(*args)
    )

    def note(_):
        queue().start(int).result()
        leads.append(len(reads) - len(leads))

    def chain(x):
        for _ in range(10):
            x = x.tanh()  # Saved here, and twice by the product.
            x = x * x
            x.register_hook(note)
        return x.sum()

    rc.record(chain, torch.ones(4), offload=tmp_path).backward()
    assert len(reads) == 10
    assert leads[1:-SLACK] == [SLACK] * (9 - SLACK)

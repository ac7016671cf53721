"""A deferred backward gives the gradients of an immediate one, or says why not."""

import copy
import gc
from functools import partial

import numpy as np
import optree
import pytest

import revcore as rc
from tests.conformance import models
from tests.conformance.models import mlp, normal, score, weights
from tests.harness import ROUNDING, assert_close, finite_difference
from tests.harness.stores import DAMAGE, files, full_disk, on_disk, slow_down

SHAPE = (3, 4, models.WIDTH)


@pytest.fixture(params=[None, "host", "folder"])
def offload(request, tmp_path):
    return tmp_path if request.param == "folder" else request.param


@pytest.fixture(autouse=True)
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def net(xp, ws, x):
    for w in ws:
        x = x + mlp(xp, w, x)
    return x


def loss(xp, ws, x):
    return score(xp, net(xp, ws, x))


def inputs(backend, seed=0):
    return backend.arrays((weights(2, seed=seed), *normal(seed + 50, SHAPE)))


def assert_same(backend, got, want):
    """XLA fuses the reference its own way. Torch has no such excuse."""
    tolerance = 0 if backend.name == "torch" else ROUNDING["float64"]
    assert_close(backend.numpy(got), want, tolerance)


_REFERENCES = {}


def reference(backend, seed=0):
    if (key := (backend.name, seed)) not in _REFERENCES:
        fn = partial(loss, backend.xp)
        _REFERENCES[key] = backend.gradients(fn, *inputs(backend, seed))
    return _REFERENCES[key]


def recorded(backend, offload, seed=0):
    return rc.record(partial(loss, backend.xp), *inputs(backend, seed), offload=offload)


@pytest.mark.slow
def test_gradients_are_the_undeferred_ones(backend, offload, tmp_path):
    tape = recorded(backend, offload)
    assert isinstance(tape, rc.Tape)
    assert_same(backend, tape.output, backend.numpy(loss(backend.xp, *inputs(backend))))
    assert_same(backend, tape.backward(), reference(backend))
    assert not files(tmp_path)


@pytest.mark.slow
def test_gradients_match_finite_differences(backend, tmp_path):
    args, rng = backend.numpy(inputs(backend)), np.random.default_rng(1)
    direction = optree.tree_map(lambda x: rng.normal(size=x.shape), args)
    gradients = backend.numpy(recorded(backend, tmp_path).backward())
    slope = sum(optree.tree_leaves(optree.tree_map(np.vdot, gradients, direction)))
    want = finite_difference(partial(loss, np), args, direction)
    assert slope == pytest.approx(want, rel=1e-6)  # The difference is good to 1e-8.


def test_pytrees_in_and_out(backend, offload):
    xp = backend.xp
    a, b, unused, g = backend.arrays(normal(0, *[SHAPE] * 4))
    count = backend.arrays(np.arange(3))

    def fn(tree, scale, count):
        y = xp.tanh(tree["a"] * tree["b"][0]) * scale
        return {"y": y, "rest": (xp.sin(y), count + 1, "text", None)}

    tape = rc.record(fn, {"b": [b, unused], "a": a}, 2.0, count, offload=offload)
    assert tape.output["rest"][2:] == ("text", None)
    assert backend.numpy(tape.output["rest"][1]).tolist() == [1, 2, 3]
    tree, *others = tape.backward({"rest": (None,) * 4, "y": g})
    assert others == [None, None]
    a, b, g = backend.numpy((a, b, g))
    inner = 2 * g * (1 - np.tanh(a * b) ** 2)
    want = {"a": inner * b, "b": [inner * a, np.zeros(SHAPE)]}
    assert_close(backend.numpy(tree), want, ROUNDING["float64"])


def test_an_argument_may_be_passed_twice_or_returned(backend, offload):
    x, g = backend.arrays(normal(0, SHAPE, SHAPE))
    tape = rc.record(lambda a, b: (a, b * b), x, x, offload=offload)
    assert_same(backend, tape.backward((g, g)), backend.numpy((g, 2 * x * g)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_comes_back_bit_for_bit(backend, dtype, tmp_path):
    (x,) = backend.arrays(normal(0, SHAPE), dtype)
    tapes = [
        rc.record(lambda x: backend.xp.sin(x * x), x, offload=offload)
        for offload in (tmp_path, None)
    ]
    assert files(tmp_path)
    assert_close(*(backend.numpy(tape.backward(x)) for tape in tapes), 0)


@pytest.mark.slow
def test_a_function_that_uses_revcore(backend, tmp_path):
    case, xp = models.ALTERNATE, backend.xp
    args = backend.arrays((case.weights[:2], case.state))
    tape = rc.record(case.loss(xp), *args, offload=tmp_path)
    assert files(tmp_path)
    got = backend.numpy(tape.backward())
    assert_close(
        got, backend.gradients(case.plain_loss(xp), *args), ROUNDING["float64"]
    )
    assert not files(tmp_path)


def test_two_tapes_chain(backend, offload):
    xp, (ws, x) = backend.xp, inputs(backend)
    first = rc.record(partial(net, xp), ws[:1], x, offload=offload)
    of_second, of_hidden = rc.record(partial(loss, xp), ws[1:], first.output).backward()
    of_first, of_x = first.backward(of_hidden)
    assert_same(backend, (of_first + of_second, of_x), reference(backend))


def test_many_tapes_run_in_any_order_on_a_slow_disk(backend, tmp_path, monkeypatch):
    slow_down(monkeypatch, 0.002)
    tapes = [recorded(backend, tmp_path, seed) for seed in (0, 1, 0)]
    for index in (1, 2, 0):
        assert on_disk(tmp_path) == sum(tape.nbytes for tape in tapes) > 0
        assert_same(backend, tapes[index].backward(), reference(backend, index % 2))
    assert not files(tmp_path)


def test_a_kept_tape_runs_again(backend, offload, tmp_path):
    tape, want = recorded(backend, offload), reference(backend)
    assert_same(backend, tape.backward(keep=True), want)
    assert_same(backend, tape.backward(2), optree.tree_map(lambda x: 2 * x, want))
    assert not files(tmp_path)
    with pytest.raises(RuntimeError, match=r"spent: its backward has run.*keep=True"):
        tape.backward()


def test_weights_are_not_copied_and_an_activation_is_written_once(
    backend, offload, tmp_path
):
    xp = backend.xp
    x, passed, closed_over = backend.arrays(normal(0, (5, 40), (40, 40), (40, 40)))

    def fn(w, x):
        hidden = x @ closed_over
        return hidden @ w + hidden * hidden

    tape = rc.record(fn, passed, x, offload=offload)
    assert tape.nbytes == 5 * 40 * 8
    assert len(files(tmp_path)) == (offload == tmp_path)
    assert on_disk(tmp_path) == (offload == tmp_path) * tape.nbytes
    assert "1,600 bytes" in repr(tape)
    tape.backward(xp.ones_like(x))
    assert tape.nbytes == 0
    assert "spent" in repr(tape)


def test_a_block_closes_its_tape_and_spares_other_files(backend, tmp_path):
    (mine := tmp_path / "mine").write_text("mine")
    with recorded(backend, tmp_path) as tape:
        assert len(files(tmp_path)) > 1
    assert files(tmp_path) == [mine]
    tape.close()
    assert tape.output.shape == ()
    with pytest.raises(RuntimeError, match="spent: it was closed"):
        tape.backward()


def test_a_dropped_tape_takes_its_files(backend, tmp_path):
    tape = recorded(backend, tmp_path)
    output = tape.output
    assert files(tmp_path)
    del tape
    assert not files(tmp_path)
    assert output.shape == ()


def test_a_failed_forward_leaves_no_files(backend, tmp_path):
    def fn(ws, x):
        y = net(backend.xp, ws, x)
        raise KeyError(y.shape)

    with pytest.raises(KeyError) as caught:
        rc.record(fn, *inputs(backend), offload=tmp_path)
    assert caught.tb is not None  # It holds the graph.
    assert not files(tmp_path)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(backend, damage, tmp_path):
    tape, (harm, cause) = recorded(backend, tmp_path), DAMAGE[damage]
    harm(files(tmp_path)[3])
    with pytest.raises(OSError, match=cause):
        tape.backward(keep=True)
    assert not files(tmp_path)
    with pytest.raises(RuntimeError, match="spent: its backward failed"):
        tape.backward()


def test_a_full_disk_fails_the_forward(backend, tmp_path):
    with pytest.raises(OSError, match="the disk is full"), full_disk(1000):
        recorded(backend, tmp_path)
    assert not files(tmp_path)
    assert_same(backend, recorded(backend, tmp_path).backward(), reference(backend))


def test_an_unwritable_folder_fails_the_forward(backend, tmp_path):
    (tmp_path / "file").touch()  # Nobody, not even root, can make a folder in a file.
    with pytest.raises(OSError, match=r"file/scratch: it is not writable"):
        recorded(backend, tmp_path / "file" / "scratch")


def test_a_bad_cotangent_is_refused_and_spends_nothing(backend):
    x, g = backend.arrays(normal(0, SHAPE, SHAPE))
    tape = rc.record(lambda x: (x * x, x), x)
    single = backend.xp.astype(g, backend.xp.float32)
    for cotangent, error, message in [
        (g, ValueError, "does not have the structure"),
        ((g,), ValueError, "does not have the structure"),
        ((g, g[0]), ValueError, r"leaf 1 must be .*\(3, 4, 6\), but got .*\(4, 6\)"),
        ((single, g), ValueError, r"leaf 0 must be .*float64.*float32"),
        ((np.ones(SHAPE), g), TypeError, "numpy.ndarray"),
        ((1.0, g), TypeError, "the number 1.0.*only a scalar"),
        ((None, None), ValueError, "None for every floating output"),
    ]:
        with pytest.raises(error, match=message):
            tape.backward(cotangent)
    assert_same(backend, tape.backward((None, g)), backend.numpy((g,)))


def test_bad_calls_are_refused(backend):
    (x,) = backend.arrays(normal(0, SHAPE))
    with pytest.raises(TypeError, match=r"not `record\(model\(x\)\)`"):
        rc.record(x)
    with pytest.raises(TypeError, match=f"no floating {backend.name} array"):
        rc.record(lambda x: x > 0, x)
    with pytest.raises(ValueError, match="record: `offload` is 'cpu'"):
        rc.record(abs, x, offload="cpu")
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.copy(rc.record(abs, x))


def test_frameworks_do_not_mix(on_torch, on_jax):
    x = np.ones(2)
    with pytest.raises(TypeError, match="cannot mix"):
        rc.record(max, on_torch.arrays(x), [on_jax.arrays(x)])

"""`Budget` keeps to its bytes, by the suite's own meter, and `plan` says how."""

import re
from functools import partial

import pytest

import revcore as rc
from tests.conformance.models import branches, normal, plain_couplings, score, weights
from tests.harness import ROUNDING, assert_close

WIDTH, ROWS = 16, 4096
HIDDEN = [16, 64, 32, 96, 16, 48, 80, 32]


def residual(xp, w, x):
    return x + xp.tanh(xp.sin(x @ w[0])) @ w[1]


class Unequal:
    """Layers of unequal size and cost."""

    weights = tuple(
        normal(i, (WIDTH, n), (n, WIDTH), scale=0.1) for i, n in enumerate(HIDDEN)
    )

    def steps(xp, ws, wrap=lambda f: f):
        return [rc.Layer(wrap(partial(residual, xp, w))) for w in ws]

    def plain(xp, ws, x):
        for w in ws:
            x = residual(xp, w, x)
        return x


class Rolled:
    weights = tuple(normal(0, (40, WIDTH, 32), (40, 32, WIDTH), scale=0.05))

    def steps(xp, ws, wrap=lambda f: f):
        return rc.Repeat(lambda w: rc.Layer(wrap(partial(residual, xp, w))), ws)

    def plain(xp, ws, x):
        return Unequal.plain(xp, zip(*ws, strict=True), x)


class Invertible:
    weights = tuple(weights(8, WIDTH))

    def steps(xp, ws, wrap=lambda f: f):
        return [rc.Layer(lambda x: (x, -x)), rc.alternate(map(wrap, branches(xp, ws)))]

    def plain(xp, ws, x):
        return plain_couplings(branches(xp, ws), (x, -x))


models = pytest.mark.parametrize("model", [Unequal, Rolled, Invertible])


def inputs(backend, model, rows=ROWS):
    return backend.arrays((model.weights, normal(9, (rows, WIDTH))[0]), "float32")


def loss(xp, model, memory, ws, x, **options):
    return score(xp, rc.forward(model.steps(xp, ws, **options), x, memory=memory))


def assert_fits(backend, model, budget):
    """Torch measures the steps in its first call, and follows its plan from the second."""
    planned = partial(loss, backend.xp, model, rc.Budget(budget))
    for _ in range(2 if backend.name == "torch" else 1):
        assert backend.peak(planned, *inputs(backend, model)) <= 1.05 * budget


@pytest.mark.slow
@models
def test_a_budget_is_kept_and_its_gradients_are_right(backend, model):
    xp, args = backend.xp, inputs(backend, model)
    stored = backend.peak(partial(loss, xp, model, rc.Store()), *args)
    budget = int(stored * (0.3 if model is Rolled else 0.7))
    assert_fits(backend, model, budget)
    got = backend.gradients(partial(loss, xp, model, rc.Budget(budget)), *args)
    want = backend.gradients(lambda ws, x: score(xp, model.plain(xp, ws, x)), *args)
    assert_close(got, want, ROUNDING["float32"])


@pytest.mark.slow
@models
def test_an_impossible_budget_states_the_least_possible(backend, model):
    def least(budget):
        with pytest.raises(ValueError, match="too small") as caught:
            backend.gradients(
                partial(loss, backend.xp, model, rc.Budget(budget)),
                *inputs(backend, model),
            )
        return int(re.search(r"least possible is (\d+) bytes", str(caught.value))[1])

    assert_fits(backend, model, budget := least("1kB"))
    if backend.name == "torch":  # JAX would compile the same again.
        assert least(budget - 1) == budget


@pytest.mark.slow
@pytest.mark.parametrize("model", [Unequal, Rolled])
def test_with_room_for_everything_nothing_is_recomputed(backend, model):
    log = []
    spied = partial(
        loss, backend.xp, model, rc.Budget("1GiB"), wrap=partial(backend.spy, log=log)
    )
    for calls in (1, 2):
        backend.gradients(spied, *inputs(backend, model, rows=5))
        assert len(log) == calls * (len(HIDDEN) if model is Unequal else 40)


@pytest.mark.slow
def test_plan_says_what_each_step_keeps_and_predicts_the_peak(backend):
    xp, (ws, x) = backend.xp, inputs(backend, Unequal)
    ws = backend.trainable(ws)
    stored, replayed = (
        rc.plan(Unequal.steps(xp, ws), x, memory=m) for m in (rc.Store(), rc.Reverse())
    )
    assert [row.treatment for row in stored.steps] == ["stored"] * 8
    assert [row.kept for row in replayed.steps] == [x.nbytes] * 8
    assert (stored.extra_compute, replayed.extra_compute) == (0, pytest.approx(1))
    for plan, memory in [(stored, rc.Store()), (replayed, rc.Reverse())]:
        measured = backend.peak(partial(loss, xp, Unequal, memory), ws, x)
        assert measured / 1.05 <= plan.peak <= 1.4 * measured
    text = str(replayed)
    assert re.search(
        r"Step 7 \(residual\) +recomputed from its input +keeps 256 KiB", text
    )
    assert "Predicted peak: " in text
    assert "Extra compute: 1.00 forwards" in text


@pytest.mark.slow
def test_a_plan_plots_memory_against_time(backend):
    from matplotlib.figure import Figure

    ws, x = inputs(backend, Rolled)
    plan = rc.plan(Rolled.steps(backend.xp, ws), x, memory=rc.Checkpoint())
    times, sizes = plan.plot(Figure().subplots()).lines[0].get_data()
    assert list(times) == sorted(times)
    assert times[-1] == pytest.approx(3 + plan.extra_compute)
    assert sizes[0] == sizes[-1] == 0
    assert max(sizes) == pytest.approx(plan.peak / 2**20, rel=0.5)


@pytest.mark.parametrize("memory", [rc.Store(), rc.Reverse(), rc.Checkpoint()])
def test_no_steps_have_an_empty_plan(backend, memory):
    assert rc.plan([], backend.xp.ones(2), memory=memory).steps == ()

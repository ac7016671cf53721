"""The sparse solve equals a dense one, and factorises once."""

import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

from revcore.ops import SparseSolver
from tests.conformance.models import normal, score
from tests.harness import ROUNDING, assert_close

SIZE = 6
_NODES = np.arange(SIZE)
# Unsymmetric in pattern and in values, unsorted, and with entry (0, 0) given twice.
ROWS = np.concatenate([_NODES[::-1], _NODES, [0, 4]])
COLUMNS = np.concatenate([_NODES[::-1], (_NODES + 2) % SIZE, [0, 1]])
VALUES = normal(0, ROWS.shape)[0] + 4 * (ROWS == COLUMNS)
ONE_HOT = np.eye(SIZE)[ROWS][:, :, None] * np.eye(SIZE)[COLUMNS][:, None, :]


@pytest.fixture
def solver():
    return SparseSolver(ROWS, COLUMNS, SIZE)


@pytest.fixture
def factorisations(monkeypatch):
    log, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda a: log.append(1) or splu(a))
    return log


@pytest.mark.parametrize("shape", [(SIZE,), (SIZE, 3)])
@pytest.mark.parametrize("dtype", ROUNDING)
def test_gradients_match_a_dense_solve(backend, solver, shape, dtype):
    xp = backend.xp
    one_hot, *args = backend.arrays((ONE_HOT, VALUES, *normal(1, shape)), dtype)

    def dense(values, b):
        return score(xp, xp.linalg.solve(xp.tensordot(values, one_hot, axes=1), b))

    got = backend.gradients(lambda *a: score(xp, solver(*a)), *args)
    assert_close(got, backend.gradients(dense, *args), ROUNDING[dtype])


def test_complex_gradients_match_a_dense_solve(backend, solver):
    xp = backend.xp
    one_hot, *args = backend.arrays((ONE_HOT, VALUES, *normal(1, ROWS.shape, SIZE)))

    def dense(values, b):
        return xp.linalg.solve(xp.tensordot(values, one_hot + 0j, axes=1), b)

    def loss(solve):
        return lambda u, v, b: score(xp, xp.imag(solve(u + 1j * v, b * (2 + 1j))))

    want = backend.gradients(loss(dense), *args)
    assert_close(backend.gradients(loss(solver), *args), want, ROUNDING["float64"])


@pytest.mark.slow
def test_one_factorisation_serves_a_thousand_solves(backend, factorisations):
    """The matrix is 1.001 times a cyclic shift, so the gradient is known."""
    solver = SparseSolver(_NODES, (_NODES + 1) % SIZE, SIZE)
    values, b = backend.arrays((np.full(SIZE, 1.001), np.ones(SIZE)))

    def loss(values):
        x = b
        for _ in range(1000):
            x = solver(values, x)
        return x.sum()

    got = backend.numpy(backend.grad(loss)(values))
    assert_close(got, np.full(SIZE, -1000 * 1.001**-1001), ROUNDING["float64"])
    assert len(factorisations) == 1


def test_new_values_are_factorised_and_alternating_ones_shared(
    backend, solver, factorisations
):
    values, b = backend.arrays((VALUES, np.ones(SIZE)))

    def loss(b):
        for scale in (1, 2, 1, 2):
            b = solver(scale * values, b)
        return b.sum()

    inverse = np.linalg.inv(np.tensordot(VALUES, ONE_HOT, 1))
    want = np.linalg.matrix_power(inverse, 4).sum(0) / 4
    assert_close(backend.numpy(backend.grad(loss)(b)), want, ROUNDING["float64"])
    assert len(factorisations) == 2


def laplacian(dtype):
    """Singular, though rounding keeps its last pivot from being exactly zero."""
    weights = np.random.default_rng(0).random((SIZE, SIZE)).astype(dtype)
    return np.diag((weights + weights.T).sum(1)) - (weights + weights.T)


@pytest.mark.parametrize(
    ("matrix", "dtype", "reason"),
    [
        (np.diag([1.0, 0, 1]), "float64", "row 1 is zero"),
        (np.array([[1.0, 0], [1, 0]]), "float64", "column 1 is zero"),
        (np.ones((3, 3)), "float64", "elimination met a pivot of zero"),
        (laplacian("float64"), "float64", ""),
        (laplacian("float32"), "float32", "its condition number"),
    ],
)
def test_a_singular_matrix_is_an_error(backend, matrix, dtype, reason):
    coo = scipy.sparse.coo_array(matrix)
    solver = SparseSolver(coo.row, coo.col, len(matrix))
    with pytest.raises(np.linalg.LinAlgError, match=f"is singular: {reason}"):
        solver(*backend.arrays((coo.data, np.ones(len(matrix))), dtype))


def test_bad_scaling_is_not_singularity(backend):
    solver = SparseSolver(
        *backend.arrays((np.array([0, 1, 0]), np.array([0, 1, 1]))), 2
    )
    x = solver(*backend.arrays((np.array([1e-30, 1e30, 1]), np.array([1, 0.0]))))
    assert_close(backend.numpy(x), np.array([1e30, 0]), ROUNDING["float64"])


def test_a_used_solver_can_be_pickled(backend, solver):
    args = backend.arrays((VALUES, np.ones(SIZE)))
    want = backend.numpy(solver(*args))
    assert_close(backend.numpy(pickle.loads(pickle.dumps(solver))(*args)), want, 0)


def test_factors_die_on_the_thread_that_made_them(backend, monkeypatch):
    """Anywhere else, SciPy would leak their memory."""
    threads, freed, splu = [], threading.Event(), scipy.sparse.linalg.splu

    class Watched:
        def __init__(self, matrix):
            self.solve = splu(matrix).solve
            threads.append(threading.get_ident())
            weakref.finalize(
                self, lambda: (threads.append(threading.get_ident()), freed.set())
            )

    monkeypatch.setattr(scipy.sparse.linalg, "splu", Watched)
    solver = SparseSolver(ROWS, COLUMNS, SIZE)
    with ThreadPoolExecutor(1) as other:
        other.submit(solver, *backend.arrays((VALUES, np.ones(SIZE)))).result()
    del solver
    assert freed.wait(60)
    assert threads[0] == threads[1]


FORK = """
import os
import numpy as np
from revcore.ops._superlu import Factors

factors = Factors(np.array([1.0, 2.0]), np.arange(2), np.arange(2), 2)
if child := os.fork():
    os.waitpid(child, 0)
print(factors.solve(np.ones((2, 1)))[1, 0])
"""


def test_live_factors_upset_neither_a_fork_nor_the_exit():
    run = subprocess.run(
        [sys.executable, "-c", FORK], capture_output=True, text=True, timeout=120
    )
    assert (run.returncode, run.stdout.split(), run.stderr) == (0, ["0.5"] * 2, "")


def test_bad_input_is_refused(backend, solver):
    values, b = backend.arrays((VALUES, np.ones(SIZE)))
    for call, error, message in [
        (lambda: SparseSolver(ROWS, COLUMNS, 0), ValueError, "`size` is 0"),
        (lambda: SparseSolver(ROWS, COLUMNS, 5), ValueError, "`rows` runs from 0 to 5"),
        (lambda: SparseSolver(ROWS, VALUES, SIZE), TypeError, "`columns` is of float"),
        (lambda: SparseSolver(ROWS, _NODES, SIZE), ValueError, "14 rows and 6 columns"),
        (lambda: solver(VALUES, b), TypeError, "`values` is an object of type numpy"),
        (lambda: solver(values, b * 1j), TypeError, "both real or both complex"),
        (lambda: solver(values[1:], b), ValueError, r"needs \(14,\)"),
        (lambda: solver(values, b[1:]), ValueError, r"\(6,\) or \(6, k\)"),
        (lambda: solver(values * np.nan, b), ValueError, "NaN or infinity"),
    ]:
        with pytest.raises(error, match=message):
            call()

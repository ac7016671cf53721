"""A differentiable sparse direct solve."""

import hashlib
import threading
import weakref
from typing import Any, final

import numpy as np

from .._base.backend import describe, framework_of, load
from .._base.types import Array, Tree
from .._rule.dispatch import rules_for
from .._rule.host_rule import HostRule
from ._superlu import Factors, scipy_sparse


@final
class SparseSolver:
    """Solves `A x = b` for square matrices of one sparsity pattern, with SuperLU.

    Call it as `solver(values, b)`. Both get gradients, and `A` need not be symmetric.
    It runs on the host, in double precision, and has first derivatives only.

    The solver remembers its latest factorisation and those that a backward still needs,
    and knows them by their values. So any number of solves with one matrix, and their
    backward, cost one factorisation, also under `jit`.

    Args:
        rows: The row of each entry of `values`. Entries in the same place are summed.
        columns: The column of each entry.
        size: The number of rows and of columns.
    """

    def __init__(self, rows: Any, columns: Any, size: int) -> None:
        scipy_sparse()
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(
                f"SparseSolver: `size` is {size!r}, but must be 1 or more."
            )
        rows = _indices("rows", rows, size)
        columns = _indices("columns", columns, size)
        if len(rows) != len(columns):
            raise ValueError(
                f"SparseSolver: there are {len(rows)} rows and {len(columns)} columns, "
                "but each entry needs one of each."
            )
        self._system = system = _System(rows, columns, int(size))
        self._rule = HostRule(system.solve, system.backward, out_like=lambda a, b: b)

    def __repr__(self) -> str:
        return (
            f"SparseSolver({len(self._system.rows)} entries, size={self._system.size})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """SuperLU's factors cannot be copied, so a copy starts without any."""
        system = self._system
        return SparseSolver, (system.rows, system.columns, system.size)

    def __call__(self, values: Array, b: Array) -> Array:
        """The solution, with the shape and dtype of `b`.

        Args:
            values: The matrix's entries, in the order of `rows` and `columns`.
            b: Of shape `(size,)` or `(size, k)`, and complex only if `values` is.

        Raises:
            numpy.linalg.LinAlgError: If the matrix is singular to the precision of
                `values`. Under `jit` this arrives inside JAX's own error.
        """
        system = self._system
        framework = framework_of(b)
        if (
            framework is None
            or framework_of(values) != framework
            or not any(
                all(load(framework).xp.isdtype(x.dtype, kind) for x in (values, b))
                for kind in ("real floating", "complex floating")
            )
        ):
            raise TypeError(
                f"SparseSolver: `values` is {describe(values)} and `b` is {describe(b)}, "
                "but they must be floating arrays of one framework, both real or both "
                "complex. Convert or cast them first."
            )
        if (
            values.shape != system.rows.shape
            or b.ndim not in (1, 2)
            or len(b) != system.size
        ):
            raise ValueError(
                f"SparseSolver: `values` has shape {tuple(values.shape)} and `b` has "
                f"{tuple(b.shape)}, but this pattern needs {system.rows.shape}, and "
                f"({system.size},) or ({system.size}, k). For a batch, use `vmap`."
            )
        return load(framework).xp.astype(self._rule(values, b), b.dtype, copy=False)


@final
class _System:
    """The NumPy side of a solver."""

    def __init__(self, rows: Any, columns: Any, size: int) -> None:
        self.rows = rows
        self.columns = columns
        self.size = size
        self._alive = weakref.WeakValueDictionary[tuple[str, bytes], Factors]()
        self._latest: Factors | None = None
        self._lock = threading.Lock()

    def solve(self, values: Any, b: Any) -> tuple[Any, Tree]:
        factors = self._factors(values)
        x = factors.solve(b.reshape(self.size, -1)).astype(b.dtype, copy=False)
        return x.reshape(b.shape), (factors, x)

    def backward(self, residuals: Tree, cotangent: Any, needs: Tree) -> Tree:
        factors, x = residuals
        d_b = factors.solve(cotangent.reshape(x.shape), adjoint=True)
        d_values = None
        if needs[0]:
            d_values = -np.einsum("ek,ek->e", d_b[self.rows], x[self.columns].conj())
        return d_values, d_b.reshape(cotangent.shape)

    def _factors(self, values: Any) -> Factors:
        key = values.dtype.str, hashlib.sha256(values.tobytes()).digest()
        with self._lock:
            if (factors := self._alive.get(key)) is None:
                self._latest = None  # Make room first.
                factors = Factors(values, self.rows, self.columns, self.size)
            self._latest = self._alive[key] = factors
        return factors


def _indices(name: str, given: Any, size: int) -> Any:
    framework = framework_of(given)
    if framework and rules_for(framework).is_staged([given]):
        raise TypeError(
            f"SparseSolver: `{name}` is traced, but the pattern must be known. Build the "
            "solver outside `jit`, or from NumPy arrays."
        )
    indices = rules_for(framework).to_host(given) if framework else np.array(given)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
        raise TypeError(
            f"SparseSolver: `{name}` is of {indices.dtype} and shape {indices.shape}, but "
            "must list one integer for each entry, as a COO matrix's `row` and `col` do."
        )
    if indices.min() < 0 or indices.max() >= size:
        raise ValueError(
            f"SparseSolver: `{name}` runs from {indices.min()} to {indices.max()}, but a "
            f"matrix of size {size} has indices from 0 to {size - 1}."
        )
    return indices

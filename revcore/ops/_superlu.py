"""One SuperLU factorisation, checked for singularity."""

from typing import Any, final

import numpy as np

from .._base.backend import require
from ._superlu_thread import LU


def scipy_sparse() -> Any:
    """`scipy.sparse`, with its `linalg`."""
    return require("scipy", extra="scipy", by="revcore.ops.SparseSolver").sparse


@final
class Factors:
    """The LU factors of R A C, in double precision.

    The diagonal matrices R and C scale each row and column to a largest entry of 1, so
    that a mere choice of units does not look like singularity.
    """

    def __init__(self, values: Any, rows: Any, columns: Any, size: int) -> None:
        if not np.isfinite(values).all():
            raise ValueError(
                "SparseSolver: `values` holds NaN or infinity. Look at what computed it."
            )
        sparse = scipy_sparse()
        double = values.astype(np.result_type(values, np.float64))
        matrix = sparse.csc_array((double, (rows, columns)), shape=(size, size))
        self._rows = _reciprocal(abs(matrix).max(axis=1), "row")
        matrix = sparse.diags_array(self._rows) @ matrix
        self._columns = _reciprocal(abs(matrix).max(axis=0), "column")
        matrix = (matrix @ sparse.diags_array(self._columns)).tocsc()
        try:
            self._lu = lu = LU(lambda: sparse.linalg.splu(matrix))
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            raise _singular("elimination met a pivot of zero") from None
        inverse = sparse.linalg.LinearOperator(
            matrix.shape,
            matvec=lu.solve,
            rmatvec=lambda b: lu.solve(b, "H"),
            dtype=matrix.dtype,
        )
        # With one column the estimate draws no random numbers.
        with np.errstate(all="ignore"):
            condition = (
                sparse.linalg.onenormest(inverse, t=1) * abs(matrix).sum(0).max()
            )
        if not condition * np.finfo(values.dtype).eps < 1:
            raise _singular(
                f"its condition number of about {condition:.0e} leaves no correct digit "
                f"in {values.dtype}"
            )

    def solve(self, b: Any, *, adjoint: bool = False) -> Any:
        """The inverse of A, or of its conjugate transpose, times the columns of `b`."""
        first, last = self._rows[:, None], self._columns[:, None]
        if adjoint:
            return first * self._lu.solve(last * b, "H")
        return last * self._lu.solve(first * b)


def _reciprocal(largest: Any, line: str) -> Any:
    sizes = largest.toarray().ravel()
    if not sizes.all():
        raise _singular(f"{line} {np.argmin(sizes)} is zero")
    return 1 / sizes


def _singular(reason: str) -> np.linalg.LinAlgError:
    return np.linalg.LinAlgError(
        f"SparseSolver: the matrix is singular: {reason}. Fix an unknown with a "
        "boundary condition, or add to the diagonal. If it is only ill-conditioned, "
        "use float64."
    )

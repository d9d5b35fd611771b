"""A few principal axes of sparse rows on the host, by ARPACK's Lanczos method.

A product with such rows costs little beside LOBPCG's factorisations of its whole block, and Lanczos has none.
"""

from typing import Any

import numpy as np
import scipy

from jaxml._core.backend.factors import orthonormal_rows
from jaxml._core.backend.linalg import eps, unit
from jaxml._core.rows import sampling
from jaxml._core.solve.driver import Budget
from jaxml.pca._direct import Spectrum


def lanczos(rows: Any, k: int, key: Any, budget: Budget) -> Spectrum | None:
    """`None` if it has failed, or has missed an axis, as it can when several have the same variance."""
    linalg, X, shares = scipy.sparse.linalg, rows.columns[0], rows.w / rows.w.sum(dtype=np.float64)
    roots, tol = np.sqrt(shares), float(budget.tol)
    mean = X.transposed_times(shares) * (rows.origin is not None)
    variances = np.maximum(X.squared.transposed_times(shares) - mean**2, 0)

    def times(v: Any) -> Any:
        return roots * (X.times(v) - mean @ v)

    def transposed_times(u: Any) -> Any:
        return X.transposed_times(roots * u) - mean * (roots @ u)

    def gram(v: Any) -> Any:
        """That of the rows or of the columns, whichever are fewer."""
        return times(transposed_times(v)) if is_wide else transposed_times(times(v))

    def beyond(v: Any) -> Any:
        image = gram(v - vectors @ (v @ vectors))
        return image - vectors @ (image @ vectors)

    def leading(multiply: Any, count: int, tol: float, dtype: Any = np.float64) -> tuple[Any, Any]:
        start = sampling.normal(sampling.fold_in(key, count + (multiply is gram)), (size,), dtype)
        operator = linalg.LinearOperator((size, size), lambda v: (multiply(v) / scale).astype(dtype), dtype=dtype)
        values, vectors = linalg.eigsh(operator, count, which="LA", tol=tol, v0=start, maxiter=int(budget.max_steps))
        return scale * np.maximum(values[::-1], 0, dtype=float), np.ascontiguousarray(vectors[:, ::-1], float)

    def has_digits(values: Any) -> bool:
        """Whether float32, in which ARPACK takes half the time, resolves the last of these variances, and the rest."""
        least, rest = 32 * eps(np.float32) / tol, variances.sum() - values.sum()
        return bool(values[-1] > least * values[0] and rest > least * values.sum())

    is_wide, size = rows.m < rows.n, min(X.shape)
    scale = variances.max() or 1  # for tiny eigenvalues, ARPACK's tolerance is not relative
    try:
        in_float32 = rows.dtype == np.float32 and has_digits(np.sort(variances)[::-1][:k])
        values, vectors = leading(gram, k, tol, np.float32 if in_float32 else np.float64)
        if in_float32 and not has_digits(values):
            values, vectors = leading(gram, k, tol)
        rest, least = max(variances.sum() - values.sum(), 0), values[-1] * (1 + tol) + 1e-12 * variances.sum()
        if rest > least and leading(beyond, 1, 0.01)[0] > least:
            return None
    except (linalg.ArpackError, ValueError):  # no variance at all, or too few steps
        return None
    axes: Any = np.stack([transposed_times(u) for u in vectors.T]) if is_wide else vectors.T
    axes = unit(axes) if values[-1] > 1e-8 * values[0] else orthonormal_rows(axes)
    return Spectrum(*(np.asarray(a, rows.dtype) for a in (values, axes, rest, mean, variances)))  # type: ignore[arg-type]

"""One multivariate Gaussian, by maximum likelihood.

    cost = ½·(n·log 2π + log det Σ + Σ wᵢ·(xᵢ - μ)ᵀΣ⁻¹(xᵢ - μ) / Σ wᵢ)

`shrinkage` multiplies the covariances between columns by `1 - shrinkage` and keeps the variances, so it does not depend
on units. A singular covariance is made just positive definite, here and in `gda`. With ε that of the dtype:

- For dependent columns, or fewer rows than columns, each variance grows by the factor `1 + 16·ε·√n`, or by more if that
  is not enough.
- A column that is constant within a class gets a millionth of its overall variance.
- A column that is constant in all rows gets the standard deviation `ε·max(1, abs(value))`.

Columns that only nearly depend on each other, such as the start and end times of short events, are measured in a second
pass. The model's methods use that, though `cov` is too coarse to hold it. A row that is extreme in several columns can
hide the other rows' variation, and the fit then gives a `PrecisionWarning`.

An `optimizer=` descends on the means and on a Cholesky factor of Σ⁻¹. It has converged when the gradient in the Fisher
metric, per column, is at most `tol`.

>>> from jaxml import gaussian
>>> model = gaussian.fit([[0.0, 0.0], [2.0, 0.0], [0.0, 4.0], [2.0, 4.0]])
>>> model.mean.tolist(), model.cov.tolist()
([1.0, 2.0], [[1.0, 0.0], [0.0, 4.0]])
"""

from jaxml.gaussian._model import Gaussian, Params, cost, fit, grad

__all__ = ["Gaussian", "Params", "cost", "fit", "grad"]

"""Linear regression: `y = x @ coef + intercept`, plus Gaussian noise.

    cost = (½·Σ wᵢ·(zᵢ - yᵢ)² + λ/2·‖coef‖² + l1·‖coef‖₁) / Σ wᵢ        z = x @ coef + intercept

With no penalty this is least squares, the MLE. `l2` gives ridge regression, `l1` the lasso, and both the elastic net.

On dense rows the solver is direct, and as accurate as a QR factorisation: in float64 it gives nine digits on NIST's
reference sets.

- Columns that are dependent to within their own rounding count as collinear, and get the coefficients of least norm, as
  do more columns than rows. Second derivatives through such a fit are NaN.
- A difference of large columns, such as two timestamps, is kept if it is larger than their rounding or explains much of
  `y`. Under `l1` or bounds, one that is a millionth of their size needs float64, and a concrete fit says so.
- `noise_variance` and `info.cost` are those of `predict`, so with large offsets they include its rounding.
- Several targets share one factorisation, unless there is `l1` or a bound. `info.cost` is the sum of their costs.
- Sparse rows are solved directly if they outnumber the columns, and there are at most 256 columns or `m·n² ≤ 2³⁴`.
  Otherwise the fit iterates. At `l2=0` it then finds the solution of least norm, after scaling down any column whose
  values are over 100 times the usual size, and it may run out of steps on nearly dependent columns.

>>> from jaxml import linear
>>> model = linear.fit([[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0])
>>> round(float(model.predict([[10.0]])[0]), 3)
21.0
"""

import math
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import Scalar, pytree
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows, on_batches, on_whole_rows
from jaxml._core.inputs.validation import SPARSE
from jaxml._core.linear import fitting, targets, verbs
from jaxml._core.linear import leave_one_out as loo
from jaxml._core.linear.errors import Likelihood
from jaxml._core.linear.family import SQUARED_ERROR
from jaxml._core.linear.model import linear_scores
from jaxml._core.linear.objective import Linear
from jaxml._core.linear.summary import Recipe, Request, Summary, summarise
from jaxml._core.model import Parametric, TableModel
from jaxml._core.saved import saved_as
from jaxml._core.solve.optimizers import Optimizer

__all__ = ["LinearRegression", "Params", "Summary", "cost", "fit", "grad", "log_likelihood"]

Params = Linear
_LIKELIHOOD = Likelihood(
    lambda z, y: (y - z, 1 + 0 * z, 1 + 0 * z),
    lambda z, y: (y - z) ** 2,
    lambda y, precision, variance: -np.log(2 * np.pi * variance / precision) / 2,
    has_dispersion=True,
    is_student=True,
    is_gaussian=True,
)


@on_batches
def cost(
    params: Any, X: Any, y: Any, *, l2: Scalar = 0.0, l1: Scalar | None = None, sample_weight: Any = None
) -> Float[Array, ""]:
    """Half the mean squared error, plus the penalty. `params` is `(coef [n], intercept)`.

    For several targets it is `(coef [n, K], intercept [K])`, and their costs are added. `X` is `[..., n]`, and `y` and
    the weights have its leading axes. A batch with no weight gives 0.
    """
    return verbs.cost(SQUARED_ERROR, _arguments(params, X, y, l2, l1, sample_weight))


@on_batches
def grad(params: Any, X: Any, y: Any, *, l2: Scalar = 0.0, l1: Scalar | None = None, sample_weight: Any = None) -> Any:
    """The gradient of `cost`: `(Xᵀ(w·(z - y)) + λ·coef + l1·sign(coef)) / Σw` and `Σ w·(z - y) / Σw`."""
    return settings.like(params, verbs.grad(SQUARED_ERROR, _arguments(params, X, y, l2, l1, sample_weight)))


@on_batches
def log_likelihood(params: Any, X: Any, y: Any, variance: Scalar, *, sample_weight: Any = None) -> Float[Array, ""]:
    """`Σ wᵢ·log N(yᵢ; zᵢ, variance)`."""
    arguments = _arguments(params, X, y, 0, None, sample_weight)
    loss, weight = verbs.total_loss(SQUARED_ERROR, arguments)
    return _log_density(
        loss, weight, settings.positive("variance", variance, loss.dtype), arguments.params.intercept.size
    )


def _arguments(params: Any, X: Any, y: Any, l2: Any, l1: Any, sample_weight: Any) -> verbs.Arguments:
    data = checks.check_values(X, y, sample_weight, tags=SPARSE.of_batch, several=True)
    params = verbs.as_linear("params", params, data, targets.count(data))
    return verbs.Arguments(params, data, verbs.as_penalty(l2, l1, data))


@compiled
def _log_density(loss: Array, weight: Array, variance: Array, count: int) -> Array:
    return -loss / variance - count * weight * xp.log(2 * math.pi * variance) / 2


@compiled
def _doubled(loss: Array) -> Array:
    return 2 * loss


@saved_as("linear.LinearRegression")
@pytree
class LinearRegression(TableModel, Parametric):
    """A fitted regression, with `coef [n]`, `intercept` and `noise_variance`, the mean squared residual."""

    coef: Array
    intercept: Array
    noise_variance: Array
    _recipe: Recipe

    _TAGS, _ROLE = SPARSE, "regressor"

    @property
    def params(self) -> Linear:
        return Linear(self.coef, self.intercept)

    @method_of_rows
    def predict(self, X: Any) -> Float[Array, "m"]:
        """`X @ coef + intercept`."""
        return linear_scores(self, self.params, X)

    @on_any_rows
    def summary(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        level: float = 0.95,
        robust: bool | str | None = None,
        *,
        groups: Any = None,
        weight_kind: str = "frequency",
    ) -> Summary:
        """Standard errors, p-values and intervals at `level`, from the rows and the weights of the fit.

        They are classical with `l2=0`, and Bayesian with a penalty.

        Args:
            robust: `"HC0"` (or `True`), `"HC1"` or `"HC3"` gives sandwich errors, for noise that differs among rows.
            groups: `[m]` labels, for errors that allow any dependence among the rows of a group.
            weight_kind: `"frequency"` weights count repeats of a row. `"precision"` weights are proportional to
                1 / variance, as in weighted least squares. `"survey"` weights are proportional to 1 / the chance of
                being sampled, and give a sandwich. The scale of the last two does not matter.

        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.5, 4.5, 7.0]
        >>> table = fit(X, y).summary(X, y)
        >>> table.names, table.std_error.round(3).tolist()
        (('intercept', 'x0'), [0.397, 0.212])
        """
        if self.intercept.ndim > len(self.batch_shape):
            raise TypeError("summary is of one target, and this model has several. Fit the one that you want.")
        return summarise(self, _LIKELIHOOD, X, y, Request(sample_weight, level, robust, groups, weight_kind))

    @on_whole_rows
    def leave_one_out(self, X: Any, y: Any, sample_weight: Any = None, *, offset: None = None) -> Float[Array, "m"]:
        """The prediction that each row of the fit would get from a fit without it, at about the cost of one fit.

        It is exact for least squares and ridge regression. Under `l1` or bounds, the coefficients that are held stay
        so. It has gradients in the model and the data, so a penalty can be tuned by descent.

        Pass the rows and the weights of the fit. Others are refused or, in a traced call, give NaN. A row is left out
        with all its weight, and one whose score the others leave open gets NaN. The limit is 8,192 parameters, or as
        many rows if there are fewer. Only a `glm` takes an `offset`.

        >>> X, y = [[0.0], [1.0], [2.0]], [0.0, 1.0, 4.0]
        >>> [round(float(score), 3) for score in fit(X, y).leave_one_out(X, y)]
        [-2.0, 2.0, 2.0]
        """
        loo.refuse_offset(offset)
        data = checks.check_values(self._read(X), y, sample_weight, tags=loo.TAGS, several=True)
        if targets.count(data) != (fitted := self.intercept.shape[len(self.batch_shape) :]):
            raise ValueError(f"y must have shape {[data.m, *fitted]}, as in the fit, not {list(data.labels[0].shape)}.")
        return loo.leave_one_out(self, SQUARED_ERROR, data)

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.coef.shape[len(self.batch_shape)]}


@on_any_rows
def fit(
    X: Any,
    y: Any,
    *,
    l2: Scalar = 0.0,
    l1: Scalar | None = None,
    bounds: tuple[Any, Any] | None = None,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    optimizer: Optimizer | None = None,
    init: Any = None,
    max_steps: Scalar = 1000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
    batch_size: int | None = None,
    key: Any = 0,
    unroll: bool = False,
) -> LinearRegression:
    """Minimise `cost`. The columns need no scaling, and collinear ones get the coefficients of least norm.

    Args:
        X: `[m, n]`, an array, a data frame or a sparse matrix.
        y: `[m]` numbers, or `[m, K]` for several targets, which gives `coef [n, K]`.
        l2: λ, which is `alpha` in scikit-learn's `Ridge`. The intercept is not penalised.
        l1: a penalty that gives exact zeros; `m·alpha` in scikit-learn's `Lasso`.
        optimizer: any optax optimizer, run on `cost` itself. The default is a direct solver, which needs none of
            the remaining arguments, or with `l1` or `bounds` a proximal Newton method.

    The other arguments are those of `logistic.fit`.
    """
    data = checks.check_values(X, y, sample_weight, tags=SPARSE, several=True)
    penalty = verbs.as_penalty(l2, l1, data, bounds)
    options = fitting.Options(
        fit_intercept, optimizer, init, max_steps, tol, history, progress, batch_size, key, unroll
    )
    params, info, loss = targets.fit("linear.fit", SQUARED_ERROR, data, penalty, options)
    return LinearRegression(info, data.names, *params, _doubled(loss), Recipe.of(penalty, fit_intercept))

"""Logistic regression for two classes: `p(y = 1 | x) = σ(z)`, where `z = x @ coef + intercept`.

    cost = (Σ wᵢ·[log(1 + eᶻ) - yᵢ·z] + λ/2·‖coef‖² + l1·‖coef‖₁) / Σ wᵢ

The default solver is Newton's method or, for a large model, L-BFGS with a preconditioner. A step is one pass over the
rows. At convergence the cost is about `tol²/2` above its minimum, relatively.

With `l1` or `bounds`, here and in `linear`, `softmax` and `glm`, the solver is proximal Newton. It has converged when
its step promises at most `tol²·cost`. It holds the Hessian of up to 4,096 coefficients, and needs many more steps if
more are in use. Gradients hold the zeros fixed. An `optimizer=` only hovers about 0, so give it a falling learning rate
and `tol=1e-3`; once it has converged, the zeros are made exact. It is projected onto any bounds after each step.

A penalty for each column may be a pandas series or a dict, which goes by the columns' names. Among dependent columns
only `l2` determines the coefficients. In float32 their gradients then need an `l2` of at least about `1e-6·m` times the
columns' variance, and are NaN or noise below it. Gradients of predictions and costs are not affected.

>>> from jaxml import logistic
>>> model = logistic.fit([[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"])
>>> model.predict([[0.5], [2.5]]).tolist()
['no', 'yes']
"""

from typing import Any

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import Scalar, pytree
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows, on_batches, on_whole_rows
from jaxml._core.inputs.validation import SPARSE
from jaxml._core.linear import fitting, verbs
from jaxml._core.linear import leave_one_out as loo
from jaxml._core.linear.errors import Likelihood
from jaxml._core.linear.family import Family, Terms, log_loss, recession_of_log_loss, sigmoid
from jaxml._core.linear.model import LinearClassifier
from jaxml._core.linear.objective import Linear
from jaxml._core.linear.summary import Recipe, Request, Summary, summarise
from jaxml._core.model import class_unless_nan
from jaxml._core.saved import saved_as
from jaxml._core.solve.optimizers import Optimizer
from jaxml._core.solve.status import Status

__all__ = ["Logistic", "Params", "Summary", "cost", "fit", "grad", "log_likelihood"]

Params = Linear


def _log_loss(z: Float[Array, "m"], y: Array) -> Terms:
    """With its first two derivatives, `σ(z) - y` and `σ(z)·σ(-z)`."""
    y = y.astype(z.dtype)
    return log_loss(z, 1 - y, y)


_FAMILY = Family.with_derivatives(
    _log_loss, recession=recession_of_log_loss, is_classifier=True, if_unbounded=Status.SEPARABLE
)


def _arguments(params: Any, X: Any, y: Any, l2: Any, l1: Any, sample_weight: Any, class_weight: Any) -> verbs.Arguments:
    if class_weight is not None:  # which needs a class for each row
        return verbs.of_classifier(params, X, y, l2, l1, sample_weight, class_weight, ())
    data = checks.check_values(X, y, sample_weight, tags=SPARSE.of_batch)
    (y,) = data.labels
    message = "y holds {:g} in row {}. It must hold 0 and 1, or probabilities between them."
    data = checks.require(data, (y < 0) | (y > 1), lambda row: message.format(y[row], row))
    return verbs.Arguments(verbs.as_linear("params", params, data, ()), data, verbs.as_penalty(l2, l1, data))


@on_batches
def cost(
    params: Any,
    X: Any,
    y: Any,
    *,
    l2: Scalar = 0.0,
    l1: Scalar | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Float[Array, ""]:
    """The mean log-loss plus the penalty. `params` is `(coef [n], intercept)`.

    `X` is `[..., n]`. `y` holds 0 and 1, or soft labels between them, and has the leading axes of `X`, as do the
    weights. A batch with no weight gives 0.
    """
    return verbs.cost(_FAMILY, _arguments(params, X, y, l2, l1, sample_weight, class_weight))


@on_batches
def grad(
    params: Any,
    X: Any,
    y: Any,
    *,
    l2: Scalar = 0.0,
    l1: Scalar | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Any:
    """The gradient of `cost`: `(Xᵀ(w·(σ(z) - y)) + λ·coef + l1·sign(coef)) / Σw` and `Σ w·(σ(z) - y) / Σw`."""
    arguments = _arguments(params, X, y, l2, l1, sample_weight, class_weight)
    return settings.like(params, verbs.grad(_FAMILY, arguments))


@on_batches
def log_likelihood(
    params: Any, X: Any, y: Any, *, sample_weight: Any = None, class_weight: Any = None
) -> Float[Array, ""]:
    """`Σ wᵢ·log p(yᵢ | xᵢ)`."""
    arguments = _arguments(params, X, y, 0, None, sample_weight, class_weight)
    return -verbs.total_loss(_FAMILY, arguments)[0]


@saved_as("logistic.Logistic")
@pytree
class Logistic(LinearClassifier):
    """A fitted logistic regression: `coef [n]` and `intercept` give the log odds of `classes[1]`."""

    _recipe: Recipe

    @method_of_rows
    def predict_proba(self, X: Any) -> Float[Array, "m 2"]:
        """The probability of each class, in the order of `classes`."""
        return _both_probabilities(self.decision_function(X))

    @method_of_rows
    def predict(self, X: Any, threshold: Scalar = 0.5) -> Any:
        """`classes[1]` where its probability is at least `threshold`, else `classes[0]`."""
        threshold = settings.number("threshold", threshold, self.coef.dtype, high=1)
        return self._labels.decode(_reaches(self.decision_function(X), threshold))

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
        """Standard errors, p-values and normal intervals at `level`, from the rows and the weights of the fit.

        They are classical with `l2=0`, and Bayesian with a penalty. After `class_weight` the default is a sandwich.
        The other arguments are those of `linear`'s `summary`.
        """
        likelihood = Likelihood(_terms, lambda z, y: 2 * in_numpy(_log_loss, z, y)[0], lambda y, *_: 0 * y)
        return summarise(self, likelihood, X, y, Request(sample_weight, level, robust, groups, weight_kind))

    @on_whole_rows
    def leave_one_out(self, X: Any, y: Any, sample_weight: Any = None, *, offset: None = None) -> Float[Array, "m"]:
        """The score that each row of the fit would get from a fit without it. That is the log odds, by one Newton step.

        Pass the rows and the weights of the fit. See `linear`'s `leave_one_out`.
        """
        loo.refuse_offset(offset)
        weights = sample_weight, self._recipe.class_weight_of(self.classes)
        data, _ = checks.check_labelled(self._read(X), y, *weights, self.classes, tags=loo.TAGS)
        return loo.leave_one_out(self, _FAMILY, data)


def _terms(z: Any, y: Any) -> tuple[Any, Any, Any]:
    _, residual, curvature = in_numpy(_log_loss, z, y)
    return -residual, curvature, curvature


@compiled
def _both_probabilities(z: Array) -> Array:
    return sigmoid(xp.stack([-z, z], axis=-1))


@compiled
def _reaches(z: Array, threshold: Array) -> Array:
    return class_unless_nan(z + threshold, z >= xp.log(threshold / (1 - threshold)))


@on_any_rows
def fit(
    X: Any,
    y: Any,
    *,
    l2: Scalar = 1.0,
    l1: Scalar | None = None,
    bounds: tuple[Any, Any] | None = None,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    class_weight: Any = None,
    classes: Any = None,
    optimizer: Optimizer | None = None,
    init: Any = None,
    max_steps: Scalar = 1000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
    batch_size: int | None = None,
    key: Any = 0,
    unroll: bool = False,
) -> Logistic:
    """Minimise `cost`. The columns need no scaling.

    Args:
        X: `[m, n]`, an array, a data frame or a sparse matrix.
        y: `[m]` labels of two classes, of any type.
        l2: λ; scikit-learn's `C` is `1 / l2`. One number, or one for each column. The intercept has none.
        l1: a penalty that gives exact zeros. It adds to `l2`, so pass `l2=0` for `l1` alone.
        bounds: `(lower, upper)` on the coefficients, each a number, one for each column, or `None`.
        fit_intercept: `False` holds the intercept at 0.
        sample_weight: `[m]`; an integer weight equals repeating the row.
        class_weight: `"balanced"` or a mapping from label to factor.
        classes: the two labels. Found from a concrete `y`, and 0 and 1 for a traced one.
        optimizer: any optax optimizer, run on `cost` itself. The default is Newton's method, or for a large
            model preconditioned L-BFGS.
        init: the starting `(coef, intercept)`; zeros by default.
        max_steps: the most steps to take. A step is one pass over the rows. A long table first takes a few on a
            sample, which are not counted.
        tol: converged means `√(gᵀH⁻¹g / cost) ≤ tol`; 1e-4 in float32, 1e-9 in float64. 0 runs all `max_steps`.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
        batch_size: with `optimizer`, each step sees this many rows, in an order that `key` shuffles for each epoch.
        key: a JAX key or an integer seed.
        unroll: with `optimizer` and `tol=0`, gradients go through the steps, also to `init` and the learning rate.
    """
    data, labels = checks.check_labelled(X, y, sample_weight, class_weight, classes, tags=SPARSE, assumed=2)
    if len(labels) > 2:
        raise ValueError(f"y has {len(labels):,} classes, {labels}, and logistic takes two. Use softmax.fit.")
    penalty = verbs.as_penalty(l2, l1, data, bounds)
    options = fitting.Options(
        fit_intercept, optimizer, init, max_steps, tol, history, progress, batch_size, key, unroll
    )
    params, info, _ = fitting.fit("logistic.fit", _FAMILY, data, penalty, options)
    return Logistic(info, data.names, labels, *params, Recipe.of(penalty, fit_intercept, class_weight, labels.values))

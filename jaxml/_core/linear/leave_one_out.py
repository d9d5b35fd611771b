"""The score that each row would get from a fit without it, by one Newton step on the cost of the other rows.

With `a` the row and a 1, `g` and `h` the slope and the curvature of its weighted loss, and `H` and `∇J` those of the
whole cost, the Sherman-Morrison formula gives (Rad and Maleki, 2020):

    z + (g·q - aᵀH⁻¹∇J) / (1 - h·q)        q = aᵀH⁻¹a

`∇J` is about 0, but a row of high leverage `h·q` magnifies whatever the solver has left of it.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import pytree, stop_gradient, vmap, when
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.factors import orthonormal_rows, whitener
from jaxml._core.backend.grams import gram, gram_blocks
from jaxml._core.backend.linalg import (
    eps,
    matmul,
    matvec,
    nan_unless,
    row_products,
    safe_divide,
    safe_sqrt,
    set_at,
    top_k,
    vecmat,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import warn
from jaxml._core.inputs import checks, placement
from jaxml._core.inputs.results import as_numpy, explain
from jaxml._core.inputs.text import listed
from jaxml._core.inputs.validation import SPARSE
from jaxml._core.linear.family import Family
from jaxml._core.linear.hessian import contrasts
from jaxml._core.linear.inverse_root import inverse_root, whitening
from jaxml._core.linear.objective import Linear, Penalty, by_class, pack, residual_sum, scores_at, sizes_for
from jaxml._core.linear.whitening import products_of
from jaxml._core.model import first_rows
from jaxml._core.rows import ladder
from jaxml._core.rows.rows import Rows

TAGS = SPARSE._replace(parts=False, warns=False)
_MOST_PARAMETERS = 8192
_HIGH_LEVERAGE = 0.95
_CURE = "Use selection.cross_validate or cross_predict with folds=5."


def leave_one_out(model: Any, family: Family, data: checks.Checked) -> Array:
    """For the checked rows of the model's fit. The scores are without any offset."""
    recipe, params = model._recipe, model.params
    if family.slopes is not None:
        raise ValueError(f"leave_one_out needs a smooth loss, and those of Huber and of quantiles are not. {_CURE}")
    penalty = Penalty(recipe.l2, recipe.l1, recipe.bounds)
    classes = 1 if family.is_quadratic else max(params.intercept.shape[len(model.batch_shape) :], default=1)
    size = _basis_size(data, params, penalty, classes, len(model.batch_shape))
    if size > _MOST_PARAMETERS:
        limit = f"leave_one_out factorises a Hessian of up to {_MOST_PARAMETERS:,} parameters"
        raise ValueError(f"{limit}, and this model needs {size:,}. {_CURE}")
    job = f"leave_one_out of {data.m:,} rows and {data.n:,} columns"
    platform.require_memory(8 * size * (size + classes * data.n) * data.dtype.itemsize, job, _CURE)

    own = params, penalty, model.info.cost, model.family.solver.numbers if family.numbers else ()
    rows, family = placement.for_one_pass(data, own), dataclasses.replace(family, numbers=())
    scores, is_of_the_fit = evaluate(
        lambda rows, own: model._each(_of_model, (rows, family), own, recipe.fit_intercept, size), rows, own
    )
    scores = scores if rows.m == data.m else first_rows(scores, data.m, len(model.batch_shape))
    explain(_explain, scores, is_of_the_fit, model.info.cost, len(model.batch_shape))
    return scores


def refuse_offset(offset: Any) -> None:
    if offset is not None:
        raise TypeError("This model was fitted with no offset. Only glm.fit takes one.")


def _basis_size(data: checks.Checked, params: Linear, penalty: Penalty, classes: int, depth: int) -> int:
    """How many directions the Hessian is taken in."""
    if penalty.l1 is None:
        is_wide = data.n > data.m and penalty.l2.ndim == depth
        return max(classes - 1, 1) * ((data.m if is_wide else data.n) + 1)
    most = classes * (data.n + 1)
    if (known := as_numpy((params.coef, penalty.l1))) is None:
        return most if most <= 2048 else min(most, 2 * classes * data.m)  # a row supports about one coefficient
    used = np.count_nonzero(known[0].reshape(*known[0].shape[:depth], -1), axis=-1).max()
    return most if not known[1].all() else min(most, ladder.round_count(int(used) + classes, 8))


def _explain(scores: Any, is_of_the_fit: Any, cost: Any, depth: int) -> None:
    scores, is_of_the_fit, cost = as_numpy((scores, is_of_the_fit, cost))
    if not np.all(is_of_the_fit | ~np.isfinite(cost)):
        raise ValueError(
            "leave_one_out needs the rows of the fit, with their weights and any offset, and the model is not the "
            "optimum of these. For other rows, use predict."
        )
    is_lost = np.isnan(scores) & np.isfinite(cost).reshape(*cost.shape, *[1] * (scores.ndim - depth))
    warn_of_lost_rows(np.moveaxis(is_lost, depth, 0).reshape(scores.shape[depth], -1).any(axis=1))


def warn_of_lost_rows(is_lost: Any) -> None:
    if (rows := np.flatnonzero(is_lost)).size:
        cause = "The others leave its score open, by a leverage of 1 or separable classes. Fit with a larger l2."
        warn(f"leave_one_out is NaN in row {listed(rows)}. {cause}", UserWarning)


def _of_model(given: tuple[Rows, Family], own: tuple[Any, ...], fit_intercept: bool, size: int) -> tuple[Array, Array]:
    rows, (params, penalty, cost, numbers) = given[0], own
    family = dataclasses.replace(given[1], numbers=numbers)
    coef, intercept = by_class(params)
    theta = pack(coef, intercept).astype(rows.dtype)
    if not (family.is_quadratic and params.intercept.ndim):
        z, is_of_the_fit = _scores(rows, family, theta, penalty, cost, fit_intercept, size)
        return z.reshape(len(z), *params.intercept.shape), is_of_the_fit

    def of_target(y: Array, theta: Array) -> tuple[Array, Array]:
        return _scores(rows.with_vectors(y, rows.w), family, theta[None], penalty, cost * np.nan, fit_intercept, size)

    z, is_of_the_fit = vmap(of_target)(rows.vectors[0].T, theta)
    return z[:, :, 0].T, xp.all(is_of_the_fit)


@pytree
class _Model:
    """The quadratic model of the sum of the losses and the penalty, at `theta`.

    Attributes:
        ridge: the penalty's curvature and the `damping`, which raises it to outweigh the rows' rounding. It keeps
            the noise along dependent columns from counting as one more column.
    """

    rows: Rows
    family: Family
    theta: Float[Array, "C n+1"]
    ridge: Float[Array, "C·(n+1)"]
    damping: Float[Array, "C·(n+1)"]
    penalty_slope: Float[Array, "C·(n+1)"]

    def sizes(self, basis: Array) -> dict[str, Any]:
        return {"width": len(basis) * len(self.theta), "at_least": max(2048 // len(self.theta), 64), "blas": True}

    def hessian_in(self, basis: Array) -> Array:
        products = self.rows.sum(_products, self.family, self.theta, basis, **self.sizes(basis))
        return products + row_products(basis * self.ridge, basis)

    def first_hessian(self, basis: Array, is_of_columns: bool) -> Array:
        """A basis that only picks columns can be applied to the sum, and not to each row."""
        if not is_of_columns:
            return self.hessian_in(basis)
        products = self.rows.sum(_plain_products, self.family, self.theta, **gram_blocks(self.rows.n))
        return row_products(matmul(basis, products) + basis * self.ridge, basis)


@compiled
def _scores(
    rows: Rows, family: Family, theta: Array, penalty: Penalty, cost: Array, fit_intercept: bool, size: int
) -> tuple[Float[Array, "m C"], Array]:
    """The scores, and whether `theta`, at which its fit had this `cost`, is the optimum of these rows."""
    rows, (classes, _), epsilon = rows.densified(), theta.shape, eps(theta.dtype)
    origin = stop_gradient(rows).sum(_total, blas=True) / stop_gradient(rows.weight) * fit_intercept
    rows, theta = rows.with_origin(origin), pack(theta[:, :-1], theta[:, -1] + matvec(theta[:, :-1], origin))
    rows = rows.for_many_passes(0)
    loss, of_rows, diagonal, squares = rows.sum(_sums, family, theta, **sizes_for(classes))
    diagonal, squares = stop_gradient((diagonal, squares))

    stored = diagonal + diagonal[:, -1:] * pack(origin, 0) ** 2
    l2 = pack(0 * origin + penalty.l2, 0)
    damping = xp.maximum(epsilon**2 * (1e4 * diagonal + 4 * stored) - stop_gradient(l2), 0)
    ridge, slope = l2 + damping, pack(penalty.slope(theta[:, :-1]), 0)
    model = _Model(rows, family, theta, ridge.ravel(), damping.ravel(), slope.ravel())
    fixed, is_free = stop_gradient(model), _free(theta, penalty, fit_intercept)
    basis = _first_basis(fixed.rows, is_free, penalty, size)
    is_of_columns = classes == 1 and (size > rows.n or (penalty.l1 is not None and 2 * size > rows.n))
    basis = inverse_root(fixed.hessian_in, basis, fixed.first_hessian(basis, is_of_columns))
    basis = with_gradient_of(basis, _whitened_again, (model, basis))

    white = matvec(basis, (of_rows + slope).ravel())
    found = rows.map(_stepped, family, theta, basis, white, **model.sizes(basis))
    z, is_lost = found.scores, found.slack < 100 * epsilon
    if classes == 1:
        noise = xp.sqrt(squares / rows.weight)
        z, is_lost = when(
            xp.min(found.slack) < 1 - _HIGH_LEVERAGE,
            lambda: _of_high_leverage(model, basis, found, noise),
            (z, is_lost),
        )

    # The gradient alone would refuse a fit with a loose `tol`, and the cost alone one whose scores are rounded.
    total = loss + penalty.value(theta[:, :-1])
    least = (0.01 / rows.m + 1e-6) * abs(total) + (8 * epsilon) ** 2 * xp.sum(stored * theta**2)
    is_of_the_fit = (xp.sum(white**2) <= least) | (abs(total / rows.weight - cost) <= 1e-5 * abs(cost))
    is_valid = rows.valid & is_of_the_fit & (penalty.l1 is None or xp.sum(is_free) <= size)
    return nan_unless(is_valid, xp.where(is_lost[:, None], np.nan, z)), is_of_the_fit


def _whitened_again(given: tuple[_Model, Array]) -> Array:
    """The Hessian is the identity in this basis, so this only gives it its derivatives."""
    basis = stop_gradient(given[1])
    return matmul(whitening(given[0].hessian_in(basis)), basis)


def _free(theta: Array, penalty: Penalty, fit_intercept: bool) -> Bool[Array, "C n+1"]:
    """The parameters that neither `l1` nor a bound holds. Of the classes' intercepts, the last adds nothing."""
    coef, classes = theta[:, :-1], len(theta)
    is_free = xp.ones(coef.shape, bool) if penalty.l1 is None else (coef != 0) | (penalty.l1 == 0)
    if penalty.bounds is not None:
        is_free &= (coef > penalty.bounds[0]) & (coef < penalty.bounds[1])
    return pack(is_free, (np.arange(classes) < max(classes - 1, 1)) & fit_intercept)


def _first_basis(rows: Rows, is_free: Array, penalty: Penalty, size: int) -> Float[Array, "size C·(n+1)"]:
    (classes, width), dtype = is_free.shape, rows.dtype
    if penalty.l1 is not None:
        is_chosen, chosen = top_k(is_free.ravel().astype(np.float32), size)
        return ((chosen[:, None] == xp.arange(is_free.size)) & (is_chosen[:, None] > 0)).astype(dtype)
    each, intercept = size // max(classes - 1, 1), (xp.arange(width) == rows.n) & is_free[0]
    if each == width:
        basis = xp.diag(is_free[0]).astype(dtype)
    else:  # under one penalty for all columns, every step is a sum of rows
        spanned = orthonormal_rows(rows.take(xp.arange(each - 1))[0])
        basis = xp.concatenate([pack(spanned, 0), intercept[None].astype(dtype)])
    return basis if classes == 1 else xp.kron(contrasts(classes, dtype), basis)


def _terms(family: Family, theta: Array, x: Array, y: Array, w: Array) -> tuple[Array, ...]:
    """The scores, and `Family.terms` of them."""
    z = scores_at(theta, x)
    return z, *family.terms(family.clipped_at_zero_weight(z, w), y)


def _total(x: Array, y: Array, w: Array) -> Array:
    return matmul(w, x)


def _sums(family: Family, theta: Array, x: Array, y: Array, w: Array) -> tuple[Array, ...]:
    """The loss, its gradient, the diagonal of its Hessian, and the sum of the squared slopes."""
    _, loss, slope, curvature = _terms(family, theta, x, y, w)
    return xp.sum(w * loss), residual_sum(w * slope, x), residual_sum(w * curvature, x * x), xp.sum(w * slope**2)


def _plain_products(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    return products_of(x, w * _terms(family, theta, x, y, w)[3][0])


def _along(basis: Array, x: Array) -> Float[Array, "d C m"]:
    """How each direction moves each score."""
    return scores_at(basis.reshape(-1, x.shape[1] + 1), x).reshape(len(basis), -1, len(x))


def _products(family: Family, theta: Array, basis: Array, x: Array, y: Array, w: Array) -> Array:
    (_, _, slope, curvature), along = _terms(family, theta, x, y, w), _along(basis, x)
    if family.probabilities is not None:  # the Hessian of a row is then the covariance of `along` over the classes
        curvature = family.probabilities(slope, y)
        along = along - xp.sum(curvature * along, axis=1, keepdims=True)
    return gram(along.reshape(len(basis), -1).T, (w * curvature).ravel())


class _Stepped(NamedTuple):
    """`slack` is 1 less the leverage."""

    scores: Float[Array, "m C"]
    slack: Float[Array, "m"]


def _stepped(family: Family, theta: Array, basis: Array, white: Array, x: Array, y: Array, w: Array) -> _Stepped:
    (z, _, slope, curvature), along = _terms(family, theta, x, y, w), _along(basis, x)
    change = matmul(white, along.reshape(len(basis), -1)).reshape(z.shape)
    if family.probabilities is None:
        q = xp.einsum("dcm,dcm->cm", along, along)
        slack = 1 - w * curvature * q
        return _Stepped((z + (w * slope * q - change) / xp.maximum(slack, eps(z.dtype))).T, slack[0])
    # Now q and h = RRᵀ are matrices, and (I - q·h)⁻¹ = I + q·R·(I - Rᵀ·q·R)⁻¹·Rᵀ.
    along, p, identity = along.transpose(2, 1, 0), family.probabilities(slope, y).T, np.eye(len(z), dtype=z.dtype)
    q, root = w[:, None, None] * row_products(along, along), (identity - p[:, :, None]) * safe_sqrt(p)[:, None]
    plain, q_root = matvec(q, slope.T) - change.T, matmul(q, root)
    factor, _ = whitener(identity - matmul(root.mT, q_root), is_definite=True)
    step = plain + matvec(q_root, vecmat(matvec(factor, vecmat(plain, root)), factor))
    return _Stepped(z.T + step - xp.mean(step, axis=1, keepdims=True), 1 / xp.max(factor**2, axis=(1, 2)))


def _of_high_leverage(model: _Model, basis: Array, found: _Stepped, noise: Array) -> tuple[Array, Array]:
    """Near 1, the leverage has no digits left to subtract. But the step is along `H⁻¹a`, and the slope and the
    curvature along that can be summed over the other rows alone. Leverages add up to at most the number of parameters,
    so few are high. `noise` is the size of a typical slope."""
    rows, slack = model.rows, stop_gradient(found.slack)
    index = top_k(-slack, min(rows.m, int(len(basis) / _HIGH_LEVERAGE) + 1))[1]
    x = rows.take(index)[0]
    along = _along(basis, x)[:, 0].T
    q, directions = xp.sum(along**2, axis=1), matmul(along, basis)
    numbered = rows.with_vectors(rows.vectors[0], xp.arange(rows.m), rows.w)
    slope, curvature = numbered.sum(_of_others, model.family, model.theta, directions, index, **model.sizes(basis))
    slope, curvature = slope + matvec(directions, model.penalty_slope), curvature + matvec(directions**2, model.ridge)
    step = -safe_divide(q * slope, curvature)

    is_damped = matvec(directions**2, model.damping) > 0.01 * curvature
    is_rounded = eps(q.dtype) * noise * q**2 > 0.01 * curvature * (abs(step) + noise)
    is_high = slack[index] < 1 - _HIGH_LEVERAGE
    z = xp.where(is_high[:, None], (scores_at(model.theta, x) + step).T, found.scores[index])
    return set_at(found.scores, index, z), set_at(xp.zeros(rows.m, bool), index, is_high & (is_damped | is_rounded))


def _of_others(
    family: Family, theta: Array, directions: Array, index: Array, x: Array, y: Array, places: Array, w: Array
) -> tuple[Array, Array]:
    _, _, slope, curvature = _terms(family, theta, x, y, w)
    along = xp.where(index[:, None] == places, 0, scores_at(directions, x))
    return matmul(along, w * slope[0]), matmul(along * along, w * curvature[0])

"""J and its gradient, as sums over the ratings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import Scalar, pytree
from jaxml._core.backend.grams import gram
from jaxml._core.backend.linalg import eps, inner, matmul, nan_unless, safe_divide, segment_sum, take
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml.cofi._ratings import Ratings, as_ratings

_OFFSET_PRIOR = 5  # ratings


@saved_as("cofi.Offsets")
class Offsets(NamedTuple):
    """Added to each prediction. Those of users and items have the penalty `5λ / (5 + λ)`; `mean` has none."""

    mean: Float[Array, ""]
    users: Float[Array, "users"]
    items: Float[Array, "items"]


@saved_as("cofi.Params")
class Params(NamedTuple):
    item_factors: Float[Array, "items rank"]
    user_factors: Float[Array, "users rank"]
    offsets: Offsets | None = None


@on_any_rows
def cost(
    params: Any,
    ratings: Ratings,
    *,
    l2: Scalar = 0.0,
    implicit: bool = False,
    confidence: Scalar = 1.0,
    sample_weight: Any = None,
) -> Float[Array, ""]:
    """J of `(item_factors, user_factors, offsets=None)`, whose rows follow the ids of `ratings`."""
    return _evaluate(Problem.cost, params, ratings, as_loss(ratings, l2, implicit, confidence), sample_weight)


@on_any_rows
def grad(
    params: Any,
    ratings: Ratings,
    *,
    l2: Scalar = 0.0,
    implicit: bool = False,
    confidence: Scalar = 1.0,
    sample_weight: Any = None,
) -> Any:
    """The gradient of `cost`: with `E = (XΘᵀ - Y) ∘ R`, `EΘ + λX` and `EᵀX + λΘ`."""
    loss = as_loss(ratings, l2, implicit, confidence)
    return settings.like(params, _evaluate(Problem.gradient, params, ratings, loss, sample_weight))


def _evaluate(method: Callable[..., Any], params: Any, ratings: Ratings, loss: "Loss", sample_weight: Any) -> Any:
    rows = ratings._rows(sample_weight, params, loss, counts=loss.is_implicit, is_batch=True)
    return evaluate(_of_problem, rows, method, loss, as_params("params", params, ratings, "rank", not loss.is_implicit))


@compiled
def _of_problem(rows: Rows, method: Callable[..., Any], loss: "Loss", params: Params) -> Any:
    found = method(Problem(dataclasses.replace(rows, is_batch=True), loss), params)
    return nan_unless(rows.valid | (rows.weight == 0), jax.tree.map(lambda a: a * (rows.weight != 0), found))


@saved_as("cofi.Loss")
class Loss(NamedTuple):
    """The settings of the cost. `confidence` is `None` for explicit ratings.

    The implicit cost has `½·score²` for every pair, which the factors' Gram matrices give. A rating's own loss is
    what it changes in that.
    """

    l2: Array
    confidence: Array | None

    @property
    def is_implicit(self) -> bool:
        return self.confidence is not None

    @property
    def offset_unit(self) -> Array:
        """An offset of this size has the penalty of a factor of 1.

        λ grows with the ratings' unit, but an offset's penalty is a count of ratings, so it levels out.
        """
        return xp.sqrt(1 + self.l2 / _OFFSET_PRIOR)

    def with_slope(self, scores: Array, values: Array, w: Array, target: Any = 1) -> tuple[Array, Array]:
        """Each rating's loss, and its derivative in the score. With a `target` of 0, that is the curvature times the
        score."""
        if self.confidence is None:
            return w * (scores - values) ** 2 / 2, w * (scores - target * values)
        weight, rated = w * (1 + self.confidence * values), _rated(w)
        return (weight * (scores - 1) ** 2 - rated * scores**2) / 2, weight * (scores - target) - rated * scores

    def curvature(self, values: Array, w: Array) -> Array:
        return w if self.confidence is None else w * (1 + self.confidence * values) - _rated(w)

    def penalty_slope(self, params: Params) -> Params:
        x, theta, offsets = jax.tree.map(lambda a: self.l2 * a, params)
        if offsets is not None:
            offsets = Offsets(xp.zeros_like(offsets.mean), *(a / self.offset_unit**2 for a in offsets[1:]))
        return Params(x, theta, offsets)


def _rated(w: Array) -> Array:
    """How far a rating of weight `w` displaces its pair's term as an unrated one. It is smooth at 1, for gradients."""
    return 1 - xp.maximum(1 - w, 0) ** 2


def as_loss(ratings: Ratings, l2: Scalar, implicit: bool, confidence: Scalar) -> Loss:
    dtype = as_ratings(ratings).values.dtype
    l2, confidence = settings.number("l2", l2, dtype), settings.number("confidence", confidence, dtype)
    return Loss(l2, confidence if settings.flag("implicit", implicit) else None)


def as_params(name: str, params: Any, ratings: Ratings, rank: int | str, may_have_offsets: bool) -> Params:
    x, theta, offsets = settings.fields(name, params, Params)
    users, items, dtype = len(ratings.user_ids), len(ratings.item_ids), ratings.values.dtype
    x = settings.parameter(f"{name}: item_factors", x, dtype, (items, rank))
    theta = settings.parameter(f"{name}: user_factors", theta, dtype, (users, x.shape[1]))
    if offsets is not None:
        if not may_have_offsets:
            raise ValueError(f"{name} has offsets, but there are none with bias=False or implicit=True. Drop them.")
        given = settings.fields(f"{name}: offsets", offsets, Offsets)
        fields = zip(Offsets._fields, given, [(), (users,), (items,)], strict=True)
        offsets = Offsets(*(settings.parameter(f"{name}: offsets.{f}", a, dtype, shape) for f, a, shape in fields))
    return Params(x, theta, offsets)


def _spread(params: Params, items: Array, users: Array, amounts: Array, power: int = 1) -> Params:
    """`Σ amount·(∂prediction / ∂params)^power` over a block of ratings."""
    x, theta, offsets = params
    by_item, by_user = (
        lambda terms: segment_sum(terms, items, len(x)),
        lambda terms: segment_sum(terms, users, len(theta)),
    )
    return Params(
        by_item(amounts[:, None] * take(theta, users) ** power),
        by_user(amounts[:, None] * take(x, items) ** power),
        None if offsets is None else Offsets(xp.sum(amounts), by_user(amounts), by_item(amounts)),
    )


@pytree
class Problem:
    """J over rows `(value, item, user, w)`. An optimizer's test and the gradients use its Hessian's diagonal."""

    rows: Rows
    loss: Loss

    def _sum(self, params: Params, function: Callable[..., Any], at_least: int) -> Any:
        width = 2 * params.item_factors.shape[1]
        return self.rows.sum(lambda values, *rest: function(values[:, 0], *rest), width=width, at_least=at_least)

    def _sum_of_gradients(self, params: Params, function: Callable[..., Any]) -> Any:
        # A block's gradient is as large as the factors, so a block has at least as many rows as they do.
        return self._sum(params, function, 2 * (len(params.item_factors) + len(params.user_factors)))

    def _terms(self, params: Params, values: Array, items: Array, users: Array, w: Array) -> tuple[Array, Array]:
        x, theta, offsets = params
        scores = xp.sum(take(x, items) * take(theta, users), axis=1)
        if offsets is not None:
            scores, values = scores + take(offsets.users, users) + take(offsets.items, items), values - offsets.mean
        return self.loss.with_slope(scores, values, w)

    def _of_all_pairs(self, params: Params) -> tuple[Array, Params]:
        """The part of the cost that needs no rating, and its gradient."""
        slope, (x, theta, _) = self.loss.penalty_slope(params), params
        total = inner(slope, params) / 2
        if not self.loss.is_implicit:
            return total, slope
        of_items, of_users = (gram(a, xp.ones_like(a[:, 0])) for a in (x, theta))
        slope = Params(slope.item_factors + matmul(x, of_users), slope.user_factors + matmul(theta, of_items))
        return total + xp.sum(of_items * of_users) / 2, slope

    def _of_ratings(self, params: Params) -> Array:
        return self._sum_of_gradients(params, lambda *block: xp.sum(self._terms(params, *block)[0]))

    def cost(self, params: Params) -> Array:
        return self._of_ratings(params) + self._of_all_pairs(params)[0]

    def batch_cost(self, params: Params, batch: Rows) -> Array:
        total = Problem(batch, self.loss)._of_ratings(params) * (self.rows.weight / batch.weight)
        return total + self._of_all_pairs(params)[0]

    def gradient(self, params: Params) -> Params:
        def terms(values: Array, items: Array, users: Array, w: Array) -> Params:
            return _spread(params, items, users, self._terms(params, values, items, users, w)[1])

        return jax.tree.map(xp.add, self._sum_of_gradients(params, terms), self._of_all_pairs(params)[1])

    def preconditioner(self, params: Params) -> Callable[[Params], Params]:
        return functools.partial(jax.tree.map, xp.multiply, self._inverse_diagonal(params))

    def _inverse_diagonal(self, params: Params) -> Params:
        def terms(values: Array, items: Array, users: Array, w: Array) -> Params:
            return _spread(params, items, users, self.loss.curvature(values, w), power=2)

        rest = self.loss.penalty_slope(jax.tree.map(xp.ones_like, params))
        if self.loss.is_implicit:
            of_items, of_users = (xp.sum(a**2, axis=0) for a in (params.item_factors, params.user_factors))
            rest = Params(rest.item_factors + of_users, rest.user_factors + of_items)
        curvature = jax.tree.map(xp.add, self._sum_of_gradients(params, terms), rest)
        return jax.tree.map(lambda h: xp.where(h > 0, 1 / h, 0), curvature)

    def negligible(self, params: Params) -> Array:
        """A cost that is as good as 0, for ratings that can be fitted exactly."""
        level = 0 if params.offsets is None else params.offsets.mean

        def unexplained(values: Array, items: Array, users: Array, w: Array) -> Array:
            return xp.sum(self.loss.with_slope(xp.zeros_like(w), values - level, w)[0])

        return 200 * eps(self.rows.dtype) * self._sum(params, unexplained, 1)

    def inspect(self, params: Params) -> tuple[Params, tuple[Params, Array]]:
        return params, (self._inverse_diagonal(params), self.negligible(params))

    def error(self, curvature: tuple[Params, Array], params: Params, cost: Array, grad: Params) -> Array:
        return safe_divide(inner(grad, jax.tree.map(xp.multiply, curvature[0], grad)), cost + curvature[1])

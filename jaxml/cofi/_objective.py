"""J, its gradient, and the problem that the solvers see."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core import settings
from jaxml._core.linalg import eps, inner, ratio
from jaxml._core.rows import Rows
from jaxml._core.status import first_status
from jaxml._core.tracing import Scalar, pytree
from jaxml.cofi._ratings import Ratings, as_ratings


class Offsets(NamedTuple):
    """Added to each prediction. Those of users and items are penalised like the factors; `mean` is not."""

    mean: Float[Array, ""]
    users: Float[Array, "users"]
    items: Float[Array, "items"]


class Params(NamedTuple):
    item_factors: Float[Array, "items rank"]
    user_factors: Float[Array, "users rank"]
    offsets: Offsets | None = None


def cost(params: Any, ratings: Ratings, *, l2: Scalar = 0.0, sample_weight: Any = None) -> Float[Array, ""]:
    """J of `(item_factors, user_factors, offsets=None)`, whose rows follow the ids of `ratings`."""
    return _cost(*_arguments(params, ratings, l2, sample_weight))


def grad(params: Any, ratings: Ratings, *, l2: Scalar = 0.0, sample_weight: Any = None) -> Any:
    """The gradient of `cost`: with `E = (XΘᵀ - Y) ∘ R`, `EΘ + λX` and `EᵀX + λΘ`."""
    return settings.like(params, _grad(*_arguments(params, ratings, l2, sample_weight)))


def _arguments(params: Any, ratings: Ratings, l2: Scalar, sample_weight: Any) -> tuple["Problem", Params]:
    problem = as_problem(ratings, l2, sample_weight)
    return problem, as_params("params", params, ratings, "rank")


def as_problem(ratings: Ratings, l2: Scalar, sample_weight: Any) -> "Problem":
    rows = as_ratings(ratings)._rows(sample_weight)
    return Problem(rows, settings.number("l2", l2, rows.dtype))


def as_params(name: str, params: Any, ratings: Ratings, rank: int | str) -> Params:
    x, theta, offsets = settings.fields(name, params, Params)
    users, items, dtype = len(ratings.user_ids), len(ratings.item_ids), ratings.values.dtype
    x = settings.parameter(f"{name}: item_factors", x, dtype, (items, rank))
    theta = settings.parameter(f"{name}: user_factors", theta, dtype, (users, x.shape[1]))
    if offsets is not None:
        given = settings.fields(f"{name}: offsets", offsets, Offsets)
        fields = zip(Offsets._fields, given, [(), (users,), (items,)], strict=True)
        offsets = Offsets(*(settings.parameter(f"{name}: offsets.{f}", a, dtype, shape) for f, a, shape in fields))
    return Params(x, theta, offsets)


def _penalised(params: Params) -> Params:
    if params.offsets is None:
        return params
    return params._replace(offsets=params.offsets._replace(mean=jnp.zeros_like(params.offsets.mean)))


def errors(params: Params, values: Array, items: Array, users: Array) -> Array:
    products = jnp.sum(params.item_factors[items] * params.user_factors[users], axis=1)
    if params.offsets is None:
        return products - values
    return products + params.offsets.users[users] + params.offsets.items[items] + (params.offsets.mean - values)


def _spread(params: Params, items: Array, users: Array, amounts: Array, power: int = 1) -> Params:
    """`Σ amount·(∂prediction / ∂params)^power` over a block of ratings."""
    x, theta, offsets = params
    by_item, by_user = (
        lambda terms: jax.ops.segment_sum(terms, items, len(x)),
        lambda terms: jax.ops.segment_sum(terms, users, len(theta)),
    )
    return Params(
        by_item(amounts[:, None] * theta[users] ** power),
        by_user(amounts[:, None] * x[items] ** power),
        None if offsets is None else Offsets(jnp.sum(amounts), by_user(amounts), by_item(amounts)),
    )


@pytree
class _Diagonal:
    scales: Params

    def whiten(self, grad: Params) -> Params:
        return jax.tree.map(jnp.multiply, self.scales, grad)

    restore = whiten


@pytree
class Problem:
    """J for both solvers, preconditioned by the diagonal of its Hessian."""

    rows: Rows
    l2: Array
    level: Array | float = 0.0  # what the offsets' mean takes from every rating

    def frozen(self) -> "Problem":
        return Problem(self.rows.frozen(), *lax.stop_gradient((self.l2, self.level)))

    def _sum(self, params: Params, function: Callable[..., Any]) -> Any:
        # A block's gradient is as large as the factors, so a block has at least as many rows as they do.
        x, theta, _ = params
        return self.rows.sum(
            lambda values, *rest: function(values[:, 0], *rest),
            width=2 * x.shape[1],
            at_least=2 * (len(x) + len(theta)),
        )

    def _if_valid(self, results: Any) -> Any:
        return jax.tree.map(lambda a: a * jnp.where(jnp.isnan(self.rows.weight), jnp.nan, 1), results)

    def cost(self, params: Params) -> Array:
        loss = self._sum(params, lambda values, items, users, w: jnp.sum(w * errors(params, values, items, users) ** 2))
        return self._if_valid(loss + self.l2 * inner(_penalised(params), params)) / 2

    def value_and_grad(self, params: Params) -> tuple[Array, Params]:
        def terms(values: Array, items: Array, users: Array, w: Array) -> tuple[Array, Params]:
            error = errors(params, values, items, users)
            return jnp.sum(w * error**2), _spread(params, items, users, w * error)

        (loss, grad), penalised = self._sum(params, terms), _penalised(params)
        grad = jax.tree.map(lambda g, p: g + self.l2 * p, grad, penalised)
        return self._if_valid(((loss + self.l2 * inner(penalised, params)) / 2, grad))

    def whitening(self, params: Params, distance: Scalar, rough: Array | bool = False) -> _Diagonal:
        curvature = self._sum(params, lambda values, items, users, w: _spread(params, items, users, w, power=2))
        ones = _penalised(jax.tree.map(jnp.ones_like, params))
        curvature = jax.tree.map(lambda h, one: h + self.l2 * one, curvature, ones)
        return _Diagonal(jax.tree.map(lambda h: jnp.where(h > 0, lax.rsqrt(h), 0), curvature))

    def scale(self, cost: Array) -> Array:
        """The cost, or if the ratings can be fitted exactly, a size that rounding lets it reach."""
        return cost + 100 * eps(cost.dtype) * self.rows.sum(
            lambda values, items, users, w: jnp.sum(w * (values[:, 0] - self.level) ** 2)
        )

    def first_point(self, init: Params) -> Params:
        return init

    def misleads(self, params: Params, step: Params, enough: Array) -> Array:
        return jnp.bool_(False)

    def hopeless(self, cost: Array) -> Array:
        return first_status()

    def inspect(self, params: Params) -> tuple[Params, _Diagonal]:
        return params, self.whitening(params, 0.0)

    def error(self, gauge: _Diagonal, params: Params, cost: Array, grad: Params) -> Array:
        white = gauge.whiten(grad)
        return ratio(inner(white, white), self.scale(cost))


_cost = jax.jit(Problem.cost)
_grad = jax.jit(lambda problem, params: problem.value_and_grad(params)[1])

"""The collaborative filtering model and its fit."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Float

from jaxml._core import hardware, loop, settings
from jaxml._core.descent import check_optimizer, descend
from jaxml._core.implicit import at_minimum
from jaxml._core.labels import Labels, as_vector, complete
from jaxml._core.lbfgs import LBFGS
from jaxml._core.model import Model
from jaxml._core.rows import Rows
from jaxml._core.status import Info
from jaxml._core.tracing import Scalar, pytree, refuse_gradient, static
from jaxml.cofi._objective import Offsets, Params, Problem, as_params, as_problem
from jaxml.cofi._ratings import Ratings

_TOLS = 1e-4, 1e-7
_NO_GRADIENT = (
    "The factors of a fit have no gradient, since any rotation of them is as good. "
    "Differentiate predict or the cost instead."
)


@pytree
class CoFi(Model):
    """Fitted factors. Their rows follow `item_ids` and `user_ids`."""

    _users: Labels = static()
    _items: Labels = static()
    params: Params

    @property
    def item_factors(self) -> Float[Array, "items rank"]:
        return refuse_gradient(self.params.item_factors, _NO_GRADIENT)

    @property
    def user_factors(self) -> Float[Array, "users rank"]:
        return refuse_gradient(self.params.user_factors, _NO_GRADIENT)

    @property
    def offsets(self) -> Offsets | None:
        return self.params.offsets

    @property
    def item_ids(self) -> np.ndarray:
        return self._items.values

    @property
    def user_ids(self) -> np.ndarray:
        return self._users.values

    def predict(self, users: Any, items: Any) -> Array:
        """The predicted rating for each pair of ids; the two arguments broadcast against each other.

        An unknown user or item has factors and offset 0, so it gets the baseline of the offsets that are known.
        """
        found = _find("users", self._users, users), _find("items", self._items, items)
        try:
            np.broadcast_shapes(found[0].shape, found[1].shape)
        except ValueError:
            shapes = f"users has shape {list(found[0].shape)} but items has shape {list(found[1].shape)}"
            raise ValueError(f"{shapes}. The lengths must match, or broadcast.") from None
        return self._each(_predict, self.params, *found)

    def _sizes(self) -> dict[str, Any]:
        return {"users": len(self._users), "items": len(self._items), "rank": self.params.item_factors.shape[-1]}


def _find(name: str, known: Labels, ids: Any) -> Any:
    """The index of each id, or -1."""
    if isinstance(ids, jax.core.Tracer):
        return jnp.where(*known.find(name, ids)[::-1], -1)
    shape = np.shape(ids)
    index, found = known.find(name, complete(name, as_vector(name, ids if len(shape) == 1 else np.ravel(ids))))
    return np.where(found, index, -1).reshape(shape)


def _predict(params: Params, users: Array, items: Array) -> Array:
    x, theta, offsets = params

    def of(table: Array, index: Array) -> Array:
        return table.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def predict(pairs: Array, w: Array) -> Array:
        users, items = pairs.T
        products = jnp.sum(of(x, items) * of(theta, users), axis=1)
        return (
            products
            if offsets is None
            else products + offsets.mean + of(offsets.users, users) + of(offsets.items, items)
        )

    pairs = jnp.stack(jnp.broadcast_arrays(users, items), axis=-1)
    ones = jnp.ones(pairs.size // 2, x.dtype)
    rows = Rows.of(pairs.reshape(-1, 2), ones)
    return rows.map(predict, width=2 * x.shape[1], at_least=len(x) + len(theta)).reshape(pairs.shape[:-1])


def fit(
    ratings: Ratings,
    rank: int,
    *,
    l2: Scalar = 10.0,
    bias: bool = True,
    sample_weight: Any = None,
    key: Any = 0,
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    max_steps: Scalar = 2000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
) -> CoFi:
    """Minimise `cost`, to a local optimum.

    Args:
        ratings: a `Ratings`.
        rank: the number of factors.
        l2: λ. J is a sum, not a mean, so λ is in units of ratings.
        bias: add `Offsets` to the predictions. `False` minimises exactly J.
        sample_weight: one weight for each rating.
        key: a JAX key or an integer seed, for the starting factors.
        optimizer: any optax optimizer, run on `cost` itself. The default is preconditioned L-BFGS.
        init: the starting `(item_factors, user_factors, offsets=None)`.
        max_steps: the most steps to take. A step is one pass over the ratings.
        tol: converged means `√(gᵀH⁻¹g / cost) ≤ tol`; 1e-4 in float32, 1e-7 in float64. 0 runs all `max_steps`.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
    """
    check_optimizer(optimizer)
    problem = as_problem(ratings, l2, sample_weight)
    rank, bias, key = settings.count("rank", rank), settings.flag("bias", bias), settings.as_key(key)
    dtype, users, items = problem.rows.dtype, len(ratings.user_ids), len(ratings.item_ids)
    budget = loop.as_budget(max_steps, tol, history, dtype, _TOLS)
    size = 50 * (users + items) * rank * dtype.itemsize
    hardware.require_memory(size, f"Rank {rank:,} for {users:,} users and {items:,} items", "Lower the rank.")
    init = None if init is None else as_params("init", init, ratings, rank)
    if init is not None and init.offsets is not None and not bias:
        raise ValueError("init has offsets, but bias=False. Drop them, or set bias=True.")
    init = _first(problem, key, init, users, items, rank, bias)
    if init.offsets is not None:
        problem = Problem(problem.rows, problem.l2, init.offsets.mean)
    if optimizer is None:
        (params, _), info = loop.solve(LBFGS(problem, init), budget, progress)
    else:
        params, info = descend(problem, init, optimizer, budget, progress)
    params, info = _finish(problem, params, info)
    loop.report("cofi.fit", info, budget)
    return CoFi(info, ratings._users, ratings._items, params)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _first(problem: Problem, key: Array, init: Params | None, users: int, items: int, rank: int, bias: bool) -> Params:
    """Fill in what `init` lacks: random factors on the scale of the ratings, and the mean rating."""
    rows = problem.rows.frozen()
    mean = bias * rows.sum(lambda values, i, u, w: jnp.sum(w * values[:, 0])) / rows.weight
    if init is None:
        variance = rows.sum(lambda values, i, u, w: jnp.sum(w * (values[:, 0] - mean) ** 2)) / rows.weight
        factors = jax.random.normal(key, (items + users, rank), rows.dtype) * (variance / rank) ** 0.25 / 2

        # Without a penalty nothing would pull the factors of an id with no ratings back to 0.
        def count(values: Array, i: Array, u: Array, w: Array) -> Array:
            return jnp.zeros(items + users, w.dtype).at[i].add(w).at[items + u].add(w)

        factors *= rows.sum(count, at_least=items + users)[:, None] > 0
        init = Params(factors[:items], factors[items:])
    if bias and init.offsets is None:
        init = init._replace(offsets=Offsets(mean, jnp.zeros(users, rows.dtype), jnp.zeros(items, rows.dtype)))
    return lax.stop_gradient(init)


@jax.jit
def _finish(problem: Problem, params: Params, info: Info) -> tuple[Params, Info]:
    params = loop.nan_if_invalid(info, params)
    # At a minimum the cost does not feel the factors move, so its gradient needs no linear solve.
    return at_minimum(params, problem), info._ended(problem.cost(params))

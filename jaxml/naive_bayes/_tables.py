"""The mathematics of naive Bayes: what the rows add up to, and the estimates, cost and scores that follow."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.data.sparse import entrywise, row_sums
from jaxml._core.math.linalg import eps, row_products, safe_divide, take
from jaxml._core.normal import density, moments
from jaxml._core.normal.density import Normals
from jaxml._core.saved import saved_as
from jaxml.naive_bayes._columns import Layout


@saved_as("naive_bayes.Params")
class Params(NamedTuple):
    """Each table has a row per class and a column for each column of its kind, or is `None` if there are none.

    Attributes:
        means: of the Gaussian columns, as are `variances`.
        bernoulli: the probability that a column is above 0.
        multinomial: each column's share of the counts.
        categorical: for each column, a table with the probability of each of its categories; 0 if never seen.
    """

    priors: Float[Array, "K"]
    means: Any = None
    variances: Any = None
    bernoulli: Any = None
    multinomial: Any = None
    categorical: Any = None


class Tally(NamedTuple):
    """Weighted sums by class, leaving out missing values. Categorical columns lie side by side."""

    counts: Float[Array, "K"]
    gaussian: Any  # the weight seen, the means, and the variances
    bernoulli: Any  # the weight above 0, and the rest
    multinomial: Any
    categorical: Any


def _present(x: Array) -> tuple[Array, Array]:
    """`x` with 0 for NaN, and 1 where it has a value."""
    return jnp.where(jnp.isnan(x), 0, x), (~jnp.isnan(x)).astype(x.dtype)


def _on_and_off(x: Array) -> tuple[Array, Array]:
    return (x > 0).astype(x.dtype), (x <= 0).astype(x.dtype)


def _code(levels: Array, values: Array) -> Array:
    index = jnp.searchsorted(levels, values)
    return jnp.where(levels.at[index].get(mode="clip") == values, index, -1)


def _places(layout: Layout, x: Array) -> Array:
    """The place of each categorical value in the joint table; one past its end if it is not a code."""
    x = layout.pick(x, "categorical")
    if not layout.coded:
        found = [
            _code(jnp.asarray(levels.values, x.dtype), values)
            for levels, values in zip(layout.levels, x.T, strict=True)
        ]
        x = jnp.stack(found, axis=1)
    known = (x >= 0) & (x < layout.sizes) & (x == jnp.floor(x))
    return jnp.where(known, x.astype(jnp.int32) + layout.starts, int(layout.sizes.sum()))


def _takes_entries_alone(rows: Rows, layout: Layout) -> bool:
    """Whether sparse rows can be summed without their zeros."""
    return rows.is_sparse and layout.kind in ("bernoulli", "multinomial")


def _marks(x: Any, test: Callable[[Array], Array]) -> Any:
    return entrywise(lambda a: test(a).astype(a.dtype), x)


def _tally_of_entries(x: Any, y: Array, w: Array, kind: Any, classes: int) -> Tally:
    counts = Rows.of(y[:, None], w).sum(lambda y, w: jax.ops.segment_sum(w, y[:, 0], classes))
    if kind == "bernoulli":
        on, missing = (_marks(x, test).by_label(y, w, classes) for test in (lambda a: a > 0, jnp.isnan))
        off = counts[:, None] - on - missing
        return Tally(counts, None, (on, jnp.where(off > 4 * eps(w.dtype) * counts[:, None], off, 0)), None, None)
    negative = jnp.sum(w * row_sums(_marks(x, lambda a: a < 0))) > 0
    amounts = entrywise(lambda a: _present(a)[0], x).by_label(y, w, classes)
    return Tally(counts * jnp.where(negative, jnp.nan, 1), None, None, amounts, None)


def _scores_of_entries(x: Any, params: Params) -> Array:
    if params.multinomial is not None:
        amounts = entrywise(lambda a: jnp.where(a < 0, jnp.nan, _present(a)[0]), x)
        return row_products(amounts, _log(params.multinomial))
    off = _log(1 - params.bernoulli)
    on = row_products(_marks(x, lambda a: a > 0), _log(params.bernoulli) - off)
    return jnp.sum(off, axis=1) + on - row_products(_marks(x, jnp.isnan), off)


def tally(rows: Rows, layout: Layout, classes: int) -> Tally:
    if _takes_entries_alone(rows, layout):
        return rows.sum(lambda x, y, w: _tally_of_entries(x, y, w, layout.kind, classes))
    rows = rows.densified()
    has = {kind: len(layout.places(kind)) > 0 for kind in ("gaussian", "bernoulli", "multinomial", "categorical")}

    def first(x: Array, y: Array, w: Array) -> tuple[Tally, Array]:
        def by_class(values: Any) -> Any:
            return jax.tree.map(lambda a: moments.class_sums(a, (y, w), classes), values)

        amounts, table = _present(layout.pick(x, "multinomial"))[0], None
        if has["categorical"]:
            table = jnp.zeros((classes, int(layout.sizes.sum())), x.dtype)
            table = table.at[y[:, None], _places(layout, x)].add(w[:, None], mode="drop")
        sums = Tally(
            by_class(jnp.ones_like(x[:, :1]))[:, 0],
            by_class(_present(layout.pick(x, "gaussian"))) if has["gaussian"] else None,
            by_class(_on_and_off(layout.pick(x, "bernoulli"))) if has["bernoulli"] else None,
            by_class(amounts) if has["multinomial"] else None,
            table,
        )
        return sums, jnp.sum(jnp.where(jnp.any(amounts < 0, axis=1), w, 0))

    found, negative = rows.sum(first, width=rows.n, at_least=classes * (1 + int(layout.sizes.sum()) // rows.n))
    found = found._replace(counts=found.counts * jnp.where(negative > 0, jnp.nan, 1))
    if not has["gaussian"]:
        return found
    sums, seen = found.gaussian
    anchors = lax.stop_gradient(jnp.where(seen > 0, safe_divide(sums, seen), safe_divide(sums.sum(0), seen.sum(0))))

    def second(x: Array, y: Array, w: Array) -> tuple[Array, Array]:
        d, _ = _present(layout.pick(x, "gaussian") - moments.own(anchors, [y]))
        return moments.class_sums(d, (y, w), classes), moments.class_sums(d * d, (y, w), classes)

    shifts, squares = (safe_divide(a, seen) for a in rows.sum(second, width=rows.n, at_least=classes))
    variances = squares - shifts**2
    return found._replace(
        gaussian=(seen, anchors + shifts, jnp.where(moments.varies(variances, shifts**2), variances, 0))
    )


def estimate(found: Tally, layout: Layout, smoothing: Array) -> tuple[Params, Array | None]:
    """The minimum of the cost, and which Gaussian columns are constant. A class that never shows a value of some
    column gets the overall Gaussian, or even odds."""
    params, constant = Params(found.counts / jnp.sum(found.counts)), None
    if found.gaussian is not None:

        def floored(seen: Array, means: Array, variances: Array) -> tuple[Array, Array]:
            column = Normals(safe_divide(seen, jnp.sum(seen)), means[:, None], variances[:, None])
            variances, constant = moments.floored(column)
            return jnp.where((seen > 0) | constant, variances[:, 0], moments.overall(column)[1]), constant[0]

        variances, constant = jax.vmap(floored, 1, (1, 0))(*found.gaussian)
        params = params._replace(means=found.gaussian[1], variances=variances)

    def shares(counts: Array, possible: Any, total: Any) -> Array:
        counts = counts + smoothing * possible
        return jnp.where(
            total(counts) > 0, safe_divide(counts, total(counts)), safe_divide(possible, total(possible + 0 * counts))
        )

    if found.bernoulli is not None:
        on = shares(jnp.stack(found.bernoulli), 1, lambda a: jnp.sum(a, axis=0))[0]
        params = params._replace(bernoulli=jnp.where((on == 1) & (smoothing > 0), 1 - eps(on.dtype) / 2, on))
    if found.multinomial is not None:
        params = params._replace(multinomial=shares(found.multinomial, 1, lambda a: jnp.sum(a, axis=1, keepdims=True)))
    if found.categorical is not None:
        owner = np.repeat(np.arange(len(layout.sizes), dtype=np.int32), layout.sizes)

        def in_own_column(a: Array) -> Array:
            return jax.ops.segment_sum(a.T, owner, len(layout.sizes), indices_are_sorted=True)[owner].T

        occurs = jnp.any(found.categorical > 0, axis=0).astype(smoothing.dtype)
        params = params._replace(categorical=shares(found.categorical, occurs, in_own_column))
    return params, constant


def _log(p: Array) -> Array:
    """Finite at 0, so that a row that is impossible in every class still gets probabilities."""
    return jnp.log(jnp.maximum(p, 4 * jnp.finfo(p.dtype).tiny))


def _log_categories(table: Array) -> Array:
    """0 for a category that no class has, which then counts as missing."""
    return jnp.where(jnp.any(table > 0, axis=0), _log(table), 0)


def log_posterior(params: Params, found: Tally, smoothing: Array) -> Array:
    """The log likelihood of the rows that gave `found`, plus the log of the smoothing prior."""
    total = jnp.sum(found.counts * jnp.where(found.counts == 0, 0, density.log_priors(params.priors)))
    if found.gaussian is not None:
        seen, means, variances = found.gaussian
        misfit = (variances + (means - params.means) ** 2) / params.variances
        total -= jnp.sum(seen * (jnp.log(2 * math.pi * params.variances) + misfit)) / 2
    if found.bernoulli is not None:
        on, off = found.bernoulli
        total += jnp.sum((on + smoothing) * _log(params.bernoulli) + (off + smoothing) * _log(1 - params.bernoulli))
    if found.multinomial is not None:
        total += jnp.sum((found.multinomial + smoothing) * _log(params.multinomial))
    if found.categorical is not None:
        total += jnp.sum((found.categorical + smoothing) * _log_categories(params.categorical))
    return total


def scores(model: tuple[Params, Array | None], rows: Rows, layout: Layout) -> Float[Array, "m K"]:
    """`log p(x, y)` for each class. A Gaussian column that was constant has no vote."""
    params, constant = model
    if _takes_entries_alone(rows, layout):
        return rows.map(lambda x, w: _scores_of_entries(x, params)) + density.log_priors(params.priors)

    def of_block(x: Array, w: Array) -> Array:
        total = jnp.zeros_like(x[:, :1]) + density.log_priors(params.priors)
        if params.means is not None:
            values, seen = _present(layout.pick(x, "gaussian"))
            seen = jnp.where(constant, 0, seen)  # type: ignore[arg-type]

            def of_class(normal: tuple[Array, Array]) -> Array:
                z = seen * (values - normal[0]) * normal[1]
                return jnp.minimum(jnp.sum(z * z, axis=1), jnp.finfo(x.dtype).max / 4)

            distances = lax.map(of_class, (params.means, lax.rsqrt(params.variances))).T
            total -= (row_products(seen, jnp.log(2 * math.pi * params.variances)) + distances) / 2
        if params.bernoulli is not None:
            on, off = _on_and_off(layout.pick(x, "bernoulli"))
            total += row_products(on, _log(params.bernoulli)) + row_products(off, _log(1 - params.bernoulli))
        if params.multinomial is not None:
            amounts, _ = _present(layout.pick(x, "multinomial"))
            total += row_products(jnp.where(amounts < 0, jnp.nan, amounts), _log(params.multinomial))
        if logs is not None:
            total += jnp.sum(take(logs, _places(layout, x), mode="fill", fill_value=0), axis=1)
        return total

    logs = None if params.categorical is None else _log_categories(params.categorical).T
    classes = len(params.priors)
    return rows.densified().map(of_block, width=rows.n + classes * (1 + len(layout.levels)))

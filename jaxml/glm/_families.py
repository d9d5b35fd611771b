"""The families as users name them, and what the solver is told of each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import Scalar, pytree, static
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import settings
from jaxml._core.inputs.closures import closed_over
from jaxml._core.linear import family as solver
from jaxml._core.saved import saved_as
from jaxml._core.solve.status import Status
from jaxml.glm import _losses

_of = solver.Family.with_derivatives
_of_counts = functools.partial(_of, recession=_losses.recession_of_counts, if_unbounded=Status.UNBOUNDED)
_SOLVERS = {
    "gaussian": solver.SQUARED_ERROR,
    "binomial": _of(_losses.binomial, recession=solver.recession_of_log_loss, if_unbounded=Status.SEPARABLE),
    "poisson": _of_counts(_losses.poisson, is_exponential=True),
    "gamma": _of(
        _losses.gamma, recession=_losses.recession_of_counts, statistic=_losses.gamma_pearson, is_exponential=True
    ),
    "tweedie": _of_counts(_losses.tweedie, statistic=_losses.tweedie_pearson, is_exponential=True),
    "negative_binomial": _of_counts(_losses.negative_binomial),
    "huber": _of(_losses.huber, slopes=_losses.huber_slopes),
    "quantile": _of(_losses.quantile, slopes=_losses.quantile_slopes),
}


@saved_as("glm.Named")
@pytree
class Named:
    """One of jaxml's families, with its number if it has one."""

    name: str = static()
    number: Any = None

    @property
    def solver(self) -> solver.Family:
        return dataclasses.replace(_SOLVERS[self.name], numbers=() if self.number is None else (self.number,))

    @property
    def has_dispersion(self) -> bool:
        return self.name in ("gaussian", "gamma", "tweedie")

    def mean(self, z: Array) -> Array:
        return _mean(self.name, z)

    def outside(self, y: Any) -> tuple[Any, str]:
        """Which of `y` the family cannot give, and its range in words."""
        if self.name == "binomial":
            return (y < 0) | (y > 1), "shares from 0 to 1, with the numbers of trials as sample_weight"
        if self.name == "tweedie":
            return (y < 0) | ((y == 0) & (self.number >= 2)), "values from 0 up, and above 0 from a power of 2"
        if self.name == "gamma":
            return y <= 0, "values above 0. For amounts with zeros, use glm.tweedie(1.5)"
        return y < (0 if self.name in ("poisson", "negative_binomial") else -np.inf), "values from 0 up"

    def __repr__(self) -> str:
        number = settings.readable(self.number)
        return self.name if number is None else f"{self.name}({number:g})"


_mean = compiled(_losses.mean)


def tweedie(power: Scalar) -> Named:
    """The log link, and a variance in proportion to `μ^power`. From 1 to 2 it suits amounts with exact zeros.

    3 is the inverse Gaussian, and the limit. Above 2 the loss is not convex, and the optimum may be local.
    """
    return Named("tweedie", settings.own_number("power", power, low=1, high=3))


def negative_binomial(alpha: Scalar | None = None) -> Named:
    """The log link, and the variance `μ + alpha·μ²`, for counts that vary more than Poisson's do.

    Without `alpha`, `fit` finds it by maximum likelihood, and it stands in `model.alpha`. For counts that vary no more
    than Poisson's, that is about 0.
    """
    return Named("negative_binomial", None if alpha is None else settings.own_number("alpha", alpha, low=1e-12))


def lacks_alpha(family: Any) -> bool:
    return isinstance(family, Named) and family.name == "negative_binomial" and family.number is None


def huber(delta: Scalar) -> Named:
    """`r²/2` for a residual `r` within `delta`, and `delta·(|r| - delta/2)` beyond. `delta` is in the units of `y`."""
    return Named("huber", settings.own_number("delta", delta, low=1e-30))


def quantile(level: Scalar) -> Named:
    """The pinball loss, `max(level·r, (level - 1)·r)`, whose minimum is that quantile of `y`. 0.5 gives the median."""
    return Named("quantile", settings.own_number("level", level, low=1e-6, high=1 - 1e-6))


@dataclasses.dataclass(frozen=True)
class Family:
    """Your own loss, in `jax.numpy`. The functions may close over traced values, and a fit has gradients in those.

    Attributes:
        loss: `loss(score, y)` of one row, smooth and convex in the score.
        mean: `mean(score)`, which `predict` gives; by default the score itself.

    >>> import jax.numpy as jnp
    >>> from jaxml import glm
    >>> log_cosh = glm.Family(lambda score, y: jnp.logaddexp(score - y, y - score))
    >>> round(float(glm.fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0], family=log_cosh).coef[0]), 2)
    2.0
    """

    loss: Callable[[Array, Array], Array]
    mean: Callable[[Array], Array] | None = None


@pytree
class Own:
    """A `Family`, with what its functions close over as arrays. A file cannot hold it."""

    loss: Any = static()
    to_mean: Any = static()
    of_loss: tuple[Array, ...]
    of_mean: tuple[Array, ...]

    name, has_dispersion = "own", False

    @property
    def solver(self) -> solver.Family:
        return solver.Family(self.loss, is_user_defined=True, if_unbounded=Status.UNBOUNDED, numbers=self.of_loss)

    def mean(self, z: Array) -> Array:
        return z if self.to_mean is None else self.to_mean(z, *self.of_mean)

    def outside(self, y: Any) -> tuple[Any, str]:
        return y < -np.inf, ""

    def __repr__(self) -> str:
        return "your own loss"


def as_family(family: Any, dtype: np.dtype) -> Named | Own:
    if isinstance(family, Family):
        loss, of_loss = closed_over("loss(score, y)", family.loss, 2, dtype)
        mean, of_mean = (None, ()) if family.mean is None else closed_over("mean(score)", family.mean, 1, dtype)
        return Own(loss, mean, of_loss, of_mean)
    if isinstance(family, Named | Own):
        return jax.tree.map(lambda a: a.astype(dtype), family) if isinstance(family, Named) else family
    if isinstance(family, str) and family in ("gaussian", "binomial", "poisson", "gamma"):
        return Named(family)
    raise (ValueError if isinstance(family, str) else TypeError)(
        "family must be 'gaussian', 'binomial', 'poisson' or 'gamma', or come from glm.tweedie(power), "
        f"glm.negative_binomial(), glm.huber(delta), glm.quantile(level) or glm.Family(loss), not {family!r}."
    )

"""Choosing the number of components."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import Scalar
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import warn
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.frames import names_or_numbers
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.text import listed
from jaxml._core.math.density import variances
from jaxml.kmeans._sweep import Sweep, as_ks
from jaxml.mixture._fit import fit
from jaxml.mixture._objective import by_component


@on_any_rows
def sweep(
    X: Any,
    ks: Any,
    *,
    criterion: str = "bic",
    covariance: str = "full",
    restarts: int = 1,
    sample_weight: Any = None,
    key: Any = 0,
    max_steps: Scalar = 5000,
    tol: Scalar | None = None,
    progress: bool | None = None,
) -> Sweep:
    """Fit each k in `ks`, and score it by `"bic"` or `"aic"`. The other arguments are those of `fit`.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 1)) + np.arange(200)[:, None] % 2 * 10
    >>> sweep(X, range(1, 4)).best_model.means.shape
    (2, 1)
    """
    settings.choice("criterion", criterion, ["bic", "aic"])
    data = checks.check_rows(X, sample_weight)
    ks = as_ks(ks, data)
    options: Any = {"covariance": covariance, "restarts": restarts, "max_steps": max_steps, "progress": progress}
    models = tuple(fit(data, k, key=key, tol=tol, **options) for k in ks)
    rows = checks.Named(data.X, data.names)
    scores = [model._criterion(criterion, rows, sample_weight) for model in models]
    result = Sweep(criterion, tuple(ks), _stacked([model.info.cost for model in models]), _stacked(scores), models)
    explain(_warn_if_collapsed, result)
    return result


def _warn_if_collapsed(result: Sweep) -> None:
    """A component on one value of a column has a likelihood that only the floor limits, and so wins any criterion."""
    model = result.best_model
    weights, means, cov = jax.device_get(model.params)
    own = in_numpy(variances, by_component(cov, model.covariance, means.shape[1]))
    total = weights @ (own + (means - weights @ means) ** 2)
    flat = np.flatnonzero((own < 1e-8 * total).any(axis=0))
    if len(flat):
        names = names_or_numbers(model.feature_names, len(total))
        warn(
            f"mixture.sweep: at the best k, {len(weights)}, a component has no spread in X column "
            f"{listed([names[j] for j in flat])}, which flatters its score. Drop a column that has few distinct "
            "values, drop outlying rows, or try smaller ks.",
            UserWarning,
        )


@compiled
def _stacked(numbers: list[Array]) -> Array:
    return xp.stack(numbers)

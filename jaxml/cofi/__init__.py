"""Collaborative filtering: item factors X and user factors Θ that explain the ratings Y where R is 1.

    J(X, Θ) = ½ Σ ((XΘᵀ - Y) ∘ R)² + λ/2 (‖X‖² + ‖Θ‖²)

With `implicit=True` the first term is `½ Σ (1 + confidence·value)·(p - xᵀθ)²` over all pairs, p being 1 where the
value is above 0.

Only the ratings that exist are stored, so time and memory follow their number.

`fit` has converged when `√(gᵀH⁻¹g / cost) ≤ tol`, H being the blocks of the Hessian that belong to one user or item.
For explicit ratings that is an estimate, from two steps of conjugate gradients. A count of 0 is the same as no entry.
An unfilled place has the id -1, or the largest value of an unsigned type.

>>> from jaxml import cofi
>>> ratings = cofi.Ratings.from_triples(["a", "a", "b"], [10, 20, 10], [1.0, 2.0, 2.0])
>>> model = cofi.fit(ratings, 1, l2=1e-3, bias=False)
>>> round(float(model.predict("b", 20)), 1)
4.0
"""

from jaxml.cofi._fit import fit
from jaxml.cofi._model import CoFi
from jaxml.cofi._objective import Offsets, Params, cost, grad
from jaxml.cofi._posterior import Posterior, SamplerInfo, posterior
from jaxml.cofi._ratings import Ratings

__all__ = ["CoFi", "Offsets", "Params", "Posterior", "Ratings", "SamplerInfo", "cost", "fit", "grad", "posterior"]

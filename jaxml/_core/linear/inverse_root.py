"""The inverse square root of a Hessian, with all the digits that its rows have. Standard errors and leave-one-out
scores both come from it.

One Cholesky factor loses as many digits as the Hessian's condition number has. So the Hessian is summed again, from
the rows in the basis that this factor gives, until it is well conditioned (CholeskyQR2; Yamamoto and others, 2015).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import any_lane, select, when, while_loop
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.linalg import diagonal, diagonal_matrix, matmul
from jaxml._core.backend.namespace import xp

_MOST_ROUNDS, _MOST_INFLATION = 4, 256


def inverse_root(
    hessian_in: Callable[[Array], Array], basis: Float[Array, "d p"], first: Float[Array, "d d"]
) -> Float[Array, "d p"]:
    """A basis `B` of the same span in which `hessian_in(B)`, which is `B H Bᵀ`, is the identity. `first` is the Hessian
    in the given one. A direction with no curvature at all stays as it is."""

    def refine(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, is_wanted, basis = state
        hessian = when(is_wanted & (count > 0), lambda: hessian_in(basis), first)
        factor = whitening(hessian)
        inflation = xp.max(xp.sum(factor**2, axis=0) * diagonal(hessian))  # of a variance, by the other columns
        is_rough = is_wanted & (inflation > _MOST_INFLATION) & (count + 1 < _MOST_ROUNDS)
        return count + 1, is_rough, select(is_wanted, matmul(factor, basis), basis)

    return while_loop(lambda state: any_lane(state[1]), refine, (np.int32(0), np.True_, basis))[2]


def whitening(hessian: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """The inverse Cholesky factor, with gradients."""
    return whitener((hessian + diagonal_matrix((diagonal(hessian) == 0).astype(hessian.dtype)))[None])[0][0]

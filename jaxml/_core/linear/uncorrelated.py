"""A problem in columns that are uncorrelated, for a solver whose own Gram matrices would lose the digits of columns
that are nearly dependent. The penalty is still one weight for each column."""

import dataclasses

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.factors import eigh
from jaxml._core.backend.linalg import matmul, row_products
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.linear import rank
from jaxml._core.linear.columns import measure_columns
from jaxml._core.linear.objective import Penalty, scores_at
from jaxml._core.linear.problem import Problem
from jaxml._core.rows.rows import Rows


@compiled
def whitened(problem: Problem) -> tuple[Problem, Float[Array, "s s"]]:
    """The new problem, whose columns include the intercept's, and the parameters that each of them stands for."""
    rows, l2 = problem.rows.densified(), problem.for_each_parameter(problem.penalty.l2)
    design, factor = rank.settled(rows, l2, problem.fit_intercept)
    # Each direction takes the part along the null vectors that makes its penalty least.
    kept = xp.where(factor.is_null[:, None], 0, factor.basis)
    kept = kept - factor.solve(kept * design.metric, factor.is_null)
    # The Hessian is the identity in any rotation of the basis, and in this one the penalty is diagonal too.
    shares, rotation = eigh(row_products(kept * l2, kept))
    basis = matmul(rotation, kept) * xp.sqrt(rows.weight)
    columns = rows.map(_scores, basis, width=len(basis), blas=True), *rows.vectors
    own = Rows(columns, rows.weight, valid=rows.valid)
    penalty = Penalty(xp.maximum(shares, 0) * rows.weight, None)
    return dataclasses.replace(
        problem, rows=own, penalty=penalty, columns=measure_columns(own), fit_intercept=False
    ), basis


def _scores(basis: Array, x: Array, *vectors: Array) -> Array:
    return scores_at(basis, x).T


@compiled
def in_own_columns(theta: Float[Array, "1 s+1"], basis: Float[Array, "s s"]) -> Float[Array, "1 s"]:
    return matmul(theta[:, :-1], basis)

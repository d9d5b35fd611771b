"""Under an `l2` that treats all columns alike, the best coefficients are a sum of rows. So a table with far more
columns than rows is solved in a basis of its rows."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.data.blocks import Blocks, rows_of
from jaxml._core.linear.columns import measure_columns
from jaxml._core.linear.objective import pack, unpack
from jaxml._core.linear.problem import Problem, sized
from jaxml._core.math.row_space import RowSpace
from jaxml._core.solve.newton import Solution

_COLUMNS_PER_ROW = 4
_MOST_ROWS = 2048  # past which their Gram matrix takes longer than an iterative solver's passes


class InRowSpace(NamedTuple):
    """A `problem` with at most a column for each row, and the same scores and cost as the one that it stands for."""

    problem: Problem
    space: RowSpace

    @classmethod
    def if_quicker(cls, problem: Problem, scores: int) -> "InRowSpace | None":
        rows, penalty, columns = problem.rows, problem.penalty, problem.columns
        is_ridge = penalty.is_uniform and penalty.l1 is None and penalty.l2 > 0 and problem.family.slopes is None
        if not (is_ridge and isinstance(rows, Blocks) and rows.n >= _COLUMNS_PER_ROW * rows.m):
            return None
        # An iterative solver tests whether outliers hide a descent, for which it needs the table's own columns.
        if columns is not None and (rows.m > _MOST_ROWS or columns.has_outliers.any() or not columns.mean_square.any()):
            return None
        rows = rows if rows.w.all() else rows.subset(np.flatnonzero(rows.w), 1)
        # An intercept leaves one direction of the rows with no use, where a weak `l2` would magnify rounding.
        if (space := RowSpace.of(rows, centred=problem.fit_intercept)) is None:
            return None
        origin: Any = None if rows.origin is None else np.zeros(len(space.factor), rows.dtype)
        few = sized(rows_of(space.coordinates, *rows.vectors).with_origin(origin), scores)
        if columns is not None:
            # The coordinates are about a Cholesky factor, whose large diagonal would pass for outliers, and would damp
            # the steps too much. So both go by the table's own columns.
            typical: Any = np.full(few.n, np.median(columns.nonzero_square[columns.nonzero_square > 0]))
            columns = measure_columns(few)._replace(nonzero_square=typical, outlier_limit=np.full_like(typical, np.inf))
        return cls(dataclasses.replace(problem, rows=few, columns=columns), space)

    def in_all_columns(self, solution: Solution) -> Solution:
        names = [name for name in ("params", "step", "earlier", "before_jump") if getattr(solution, name) is not None]
        thetas: Any = np.concatenate([getattr(solution, name) for name in names])
        coef, intercept = unpack(thetas)
        thetas = pack(self.space.from_basis(coef), intercept - coef @ self.space.centre)
        return solution._replace(**dict(zip(names, np.split(thetas, len(names)), strict=True)))

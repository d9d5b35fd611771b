"""The fit of a support vector machine."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxml._core.backend import platform
from jaxml._core.backend.control import Scalar
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.backend.reductions import maxima
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info, report
from jaxml._core.inputs import placement, settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.results import can_be_read, trimmed
from jaxml._core.inputs.solver_settings import as_budget, as_descent
from jaxml._core.linear.fitting import on_used_columns
from jaxml._core.linear.objective import Linear
from jaxml._core.linear.verbs import as_linear
from jaxml._core.rows import ladder
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml._core.solve.optimizers import Descent, Optimizer
from jaxml._core.solve.status import Status, first_status
from jaxml.svm import _exact, _primal
from jaxml.svm._inputs import as_landmarks, check_labelled, for_exact_kernel
from jaxml.svm._kernels import with_default_gamma
from jaxml.svm._model import KernelSVM, LinearSVM
from jaxml.svm._objective import as_objective
from jaxml.svm._scores import KernelParams

_LINEAR_TOLS, _KERNEL_TOLS = (1e-4, 1e-8), (1e-3, 1e-6)
_STEPS = 1000
_MOST_EXACT_ROWS = 1_000_000


@on_any_rows
def fit(
    X: Any,
    y: Any,
    *,
    C: Scalar = 1.0,
    kernel: Any = "linear",
    gamma: Scalar | None = None,
    loss: str = "hinge",
    landmarks: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    classes: Any = None,
    key: Any = 0,
    optimizer: Optimizer | None = None,
    init: Any = None,
    max_steps: Scalar | None = None,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
    batch_size: int | None = None,
    unroll: bool = False,
) -> Any:
    """Minimise `cost`, giving a `LinearSVM` or a `KernelSVM`.

    Args:
        X: `[m, n]`, an array or a data frame; for the linear kernel, a sparse matrix too.
        y: `[m]` labels of two classes or more, of any type.
        C: the weight of the loss, which plays `1 / l2`. The intercept is not penalised.
        kernel: `"linear"`, `"rbf"`, or a function of rows `[p, n]` and `[q, n]`, in `jax.numpy`, that gives `[p, q]`.
        gamma: the γ of `"rbf"`; by default `1 / (n·variance of X)`. Other kernels ignore it.
        loss: `"hinge"` or `"squared_hinge"`.
        landmarks: approximate the kernel by this many random rows, or by these points `[L, n]`, in time linear in m.
        sample_weight: `[m]`; an integer weight equals repeating the row.
        class_weight: `"balanced"` or a mapping from label to factor.
        classes: a count or the labels. Found from a concrete `y`, and 0 and 1 for a traced one.
        key: a JAX key or an integer seed, for the landmarks and the batches.
        optimizer: for the linear kernel, any optax optimizer, run on `cost` itself.
        init: for the linear kernel, the starting `(coef, intercept)`; zeros by default.
        max_steps: the most steps to take: by default 1,000, and for an exact kernel one more for each ten rows.
        tol: converged means that no margin is more than `tol` from what optimality asks of it: 1e-4 for the linear
            kernel and 1e-3 for others, or in float64 1e-8 and 1e-6. 0 runs all `max_steps`.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
        batch_size: with `optimizer`, each step sees this many rows, in an order that `key` shuffles for each epoch.
        unroll: with `optimizer` and `tol=0`, gradients go through the steps, also to `init` and the learning rate.
    """
    data, labels = check_labelled(X, y, sample_weight, class_weight, classes, kernel)
    key, shape = settings.as_seed(key), () if len(labels) == 2 else (len(labels),)
    objective, kernel, w = as_objective(data, C, loss, kernel, gamma, sample_weight)
    if kernel is None and landmarks is not None:
        raise ValueError("landmarks approximate a kernel. Pass kernel='rbf' or a function, or drop them.")
    if kernel is not None and (unroll or not (optimizer is None and init is None and batch_size is None)):
        raise ValueError("optimizer and init are for kernel='linear' alone, as are batch_size and unroll. Drop them.")
    exact = kernel is not None and landmarks is None
    if exact and data.m > _MOST_EXACT_ROWS:
        raise ValueError(
            f"An exact kernel on {data.m:,} rows needs about {data.m**2:.0e} of its values, and the limit is "
            f"{_MOST_EXACT_ROWS:,} rows. Pass landmarks=1000, which takes time in proportion to the rows."
        )
    max_steps = _STEPS + exact * data.m // 10 if max_steps is None else max_steps
    budget = as_budget(max_steps, tol, history, data.dtype, _LINEAR_TOLS if kernel is None else _KERNEL_TOLS)
    descent = as_descent(optimizer, batch_size, key, unroll, budget, data.X)
    platform.require_memory(
        (12 * (data.m + data.n) + exact * 600 * len(labels)) * len(labels) * data.dtype.itemsize,
        f"Machines for {len(labels):,} classes and {data.m:,} rows",
        "Use softmax.fit.",
    )

    n, points = (data.n, None) if landmarks is None else as_landmarks(landmarks, data)
    init = (
        Linear(np.zeros((n, *shape), data.dtype), np.zeros(shape, data.dtype))  # type: ignore[arg-type]
        if init is None
        else as_linear("init", init, data, shape)
    )  # type: ignore[arg-type]
    given = objective, w, points, key, init, budget
    if exact:
        rows, size = for_exact_kernel(data, len(labels), kernel, given)
    else:
        on_device = descent is not None or not (kernel is None or kernel.is_gaussian)
        rows = placement.for_fit(data, kernel, given, on_device=on_device, propagates_nan=kernel is None)
    kernel = kernel and evaluate(with_default_gamma, rows, kernel, in_numpy(ladder.padded, w, len(rows.w)))

    model: Any
    if kernel is None:
        params, info = _fit_linear(rows, objective, init, descent, budget, progress)
        model = LinearSVM(info, data.names, labels, *params)
    elif exact:
        params, count, info = evaluate(_exact.solve, rows, objective, kernel, len(labels), size, budget, progress)
        params = trimmed(lambda params: _trimmed(params, max(int(count), 1)), params)
        model = KernelSVM(info, data.names, labels, params, count, kernel)
    else:
        params, info = evaluate(_primal.of_landmarks, rows, objective, init, budget, progress, kernel, points, key)
        model = KernelSVM(info, data.names, labels, params, jax.device_put(np.int32(n)), kernel)
    model = dataclasses.replace(model, info=evaluate(_unless_one_class, rows, model.info))
    if kernel is not None and not kernel.is_gaussian and can_be_read(data[:4], given, kernel):
        _refuse_overflow(model.info, data.dtype)
    report("svm.fit", model.info, budget.tol)
    return model


def _refuse_overflow(info: Info, dtype: np.dtype) -> None:
    """The other arguments have been checked, so only the kernel can have made the fit invalid."""
    if info.status == Status.INVALID_INPUT:
        raise ValueError(
            f"The kernel overflows {dtype} on these rows, or gives NaN. Scale it down, or standardise the columns."
        )


def _fit_linear(
    rows: Rows, loss: Any, init: Linear, descent: Descent | None, budget: driver.Budget, progress: bool | None
) -> tuple[Any, ...]:
    def solve(budget: driver.Budget, progress: bool | None) -> Any:
        return on_used_columns(
            lambda rows, init, used: evaluate(_primal.of_columns, rows, loss, init, budget, progress), rows, init
        )

    if descent is None:
        return solve(budget, progress)
    best = None if descent.unrolls else solve(as_budget(_STEPS, None, False, rows.dtype, _LINEAR_TOLS), False)
    return _primal.descend_to(best, rows, loss, init, descent, budget.given(rows.valid), progress)


@compiled
def _unless_one_class(rows: Rows, info: Info) -> Info:
    y, w = rows.vectors
    highest, lowest = maxima(*(xp.where(w > 0, labels, -(2**30)) for labels in (y, -y)))
    alone = (highest == -lowest) & (info._code != Status.INVALID_INPUT.value)
    return dataclasses.replace(info, _code=first_status((alone, Status.ONE_CLASS), otherwise=info._code))


@compiled
def _trimmed(params: KernelParams, count: int) -> KernelParams:
    return KernelParams(params[0][:count].copy(), params[1][:count].copy(), params.intercept)

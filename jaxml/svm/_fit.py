"""The fit of a support vector machine."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxml._core import hardware
from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.data.subsets import Subset
from jaxml._core.data.validation import IN_MEMORY
from jaxml._core.linear.fitting import on_used_columns
from jaxml._core.linear.objective import Linear
from jaxml._core.linear.verbs import as_linear
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import with_gradient_of
from jaxml._core.solve.optimizers import check_optimizer
from jaxml._core.status import Info, Status, first_status
from jaxml._core.tracing import Scalar, is_traced
from jaxml.svm import _primal
from jaxml.svm._dual import Duels, solve_duels
from jaxml.svm._features import Features, Landmarks, at_rows
from jaxml.svm._gradients import kernel_duels
from jaxml.svm._kernels import Kernel, as_kernel, tags_of
from jaxml.svm._model import KernelSVM, LinearSVM
from jaxml.svm._objective import KernelParams, as_loss, primal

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
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    max_steps: Scalar | None = None,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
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
        key: a JAX key or an integer seed, for the landmarks.
        optimizer: for the linear kernel, any optax optimizer, run on `cost` itself.
        init: for the linear kernel, the starting `(coef, intercept)`; zeros by default.
        max_steps: the most steps to take: by default 1,000, and for an exact kernel one more for each ten rows.
        tol: converged means that no margin is more than `tol` from what optimality asks of it: 1e-4 for the linear
            kernel and 1e-3 for others, or in float64 1e-8 and 1e-6. 0 runs all `max_steps`.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
    """
    check_optimizer(optimizer)
    tags = tags_of(kernel)
    rows, names, labels = inputs.labelled(
        X, y, sample_weight, class_weight, classes, fitting=True, tags=tags, assumed=2
    )
    key, objective = settings.as_key(key), as_loss(C, loss, rows)
    kernel, shape = as_kernel(kernel, gamma, rows, sample_weight), () if len(labels) == 2 else (len(labels),)
    if kernel is None and landmarks is not None:
        raise ValueError("landmarks approximate a kernel. Pass kernel='rbf' or a function, or drop them.")
    if kernel is not None and not (optimizer is None and init is None):
        raise ValueError("optimizer and init are for kernel='linear' alone. Drop them.")
    exact = kernel is not None and landmarks is None
    if exact and rows.m > _MOST_EXACT_ROWS:
        raise ValueError(
            f"An exact kernel on {rows.m:,} rows needs about {rows.m**2:.0e} of its values, and the limit is "
            f"{_MOST_EXACT_ROWS:,} rows. Pass landmarks=1000, which takes time in proportion to the rows."
        )
    max_steps = _STEPS + exact * rows.m // 10 if max_steps is None else max_steps
    budget = driver.as_budget(max_steps, tol, history, rows.dtype, _LINEAR_TOLS if kernel is None else _KERNEL_TOLS)
    hardware.require_memory(
        (12 * (rows.m + rows.n) + exact * 600 * len(labels)) * len(labels) * rows.dtype.itemsize,
        f"Machines for {len(labels):,} classes and {rows.m:,} rows",
        "Use softmax.fit.",
    )

    model: Any
    if kernel is None:
        init = as_linear("init", _zeros(rows.n, shape, rows) if init is None else init, rows, shape)
        own = budget if optimizer is None else driver.as_budget(_STEPS, None, False, rows.dtype, _LINEAR_TOLS)
        params, info = on_used_columns(
            lambda rows, init: _primal.solve(
                Features.of_columns(rows), objective, init, own, optimizer is None and progress
            ),
            rows,
            init,
        )
        if optimizer is not None:
            params, info = _primal.descend_to((params, info), rows, objective, init, optimizer, budget, progress)
        model = LinearSVM(info, names, labels, *params)
    elif exact:
        duels = Duels(rows, objective, kernel, len(labels), _largest_duel(rows, len(labels)))
        params, count, info = _finish(duels, *solve_duels(duels, budget, progress))
        model = KernelSVM(info, names, labels, params if is_traced(params) else _trimmed(params, count), count, kernel)
    else:
        features = Features(rows, _landmarks(landmarks, kernel, rows, names, key))
        params, info = _primal.solve(features, objective, _zeros(features.n, shape, rows), budget, progress)
        model = KernelSVM(info, names, labels, params, jnp.int32(features.n), kernel)
    model = dataclasses.replace(model, info=_unless_one_class(model.info, *rows.columns[1:]))
    driver.report("svm.fit", model.info, budget)
    return model


def _zeros(n: int, shape: tuple[int, ...], rows: Rows) -> Linear:
    return Linear(np.zeros((n, *shape), rows.dtype), np.zeros(shape, rows.dtype))  # type: ignore[arg-type]


@jax.jit
def _unless_one_class(info: Info, y: Array, w: Array) -> Info:
    alone = jnp.all((y == jnp.max(jnp.where(w > 0, y, 0))) | (w == 0)) & (info._code != Status.INVALID_INPUT.value)
    return dataclasses.replace(info, _code=first_status((alone, Status.ONE_CLASS), otherwise=info._code))


def _landmarks(landmarks: Any, kernel: Kernel, rows: Rows, names: Any, key: Array) -> Landmarks:
    try:
        given = None if np.ndim(landmarks) == 0 else inputs.to_predict(landmarks, rows.n, names, rows.dtype, IN_MEMORY)
    except ValueError as error:
        raise ValueError(f"landmarks must be a count, or finite points with the {rows.n:,} columns of X.") from error
    count = min(
        settings.count("landmarks", landmarks if given is None else given.m), rows.m if given is None else given.m
    )
    hardware.require_memory(8 * count**2 * rows.dtype.itemsize, f"A model of {count:,} landmarks", "Use fewer.")
    return at_rows(kernel, rows.sample(count, key=key) if given is None else given)


def _largest_duel(rows: Rows, classes: int) -> int:
    y = rows.columns[1]
    return rows.m if is_traced(y) or classes == 2 else int(np.sort(np.bincount(y, minlength=2))[-2:].sum())


@jax.jit
def _finish(duels: Duels, reached: tuple[Array, Array], info: Info) -> tuple[KernelParams, Array, Info]:
    def arranged(reached: tuple[Array, Array], rows: Rows) -> tuple[KernelParams, Array]:
        (table, intercepts), classes, y = reached, duels.classes, rows.columns[1]
        table = table.reshape(classes, rows.m).T
        live = jnp.any(table != 0, axis=1)
        if classes == 2:
            coef, intercept = jnp.sum(table, axis=1), intercepts[0]
        else:
            others = table * jnp.sign(jnp.arange(classes) - y[:, None])
            own = jnp.finfo(table.dtype).tiny - jnp.sum(others, axis=1, keepdims=True)  # it also marks the class
            coef = jnp.where(jnp.arange(classes) == y[:, None], own, others)
            intercept = jnp.zeros((classes, classes), table.dtype).at[*duels.pairs.T].set(intercepts)
            intercept = intercept.T - intercept
        first, rest = Subset.of(live), Subset.of(~live)
        order = jnp.where(jnp.arange(rows.m) < first.count, first.places, jnp.roll(rest.places, first.count))
        return KernelParams(rows.take(order)[0], coef[order], intercept), first.count

    reached = with_gradient_of(reached, lambda a: kernel_duels(*a), (*lax.stop_gradient(reached), duels))
    params, count = arranged(reached, duels.rows)
    cost = with_gradient_of(info.cost, lambda a: primal(*a), (params, duels.rows, duels.loss, duels.kernel))
    return driver.nan_if_invalid(info, params), count, info._ended(cost)


def _trimmed(params: KernelParams, count: Array) -> KernelParams:
    # Cut on the host, where a new count compiles nothing.
    vectors, coef = (jax.device_put(np.asarray(a)[: max(int(count), 1)].copy()) for a in params[:2])
    return KernelParams(vectors, coef, params.intercept)

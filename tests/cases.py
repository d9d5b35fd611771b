"""The models of the contract suite. To add a model, add a row to `CASES`."""

import dataclasses
import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace

import jax
import numpy as np

from jaxml import (
    anomaly,
    cofi,
    gaussian,
    gda,
    glm,
    kmeans,
    linear,
    logistic,
    mixture,
    naive_bayes,
    pca,
    quantize,
    softmax,
    svm,
)
from tests.support import classification

M = 60


@dataclasses.dataclass(frozen=True)
class Case:
    """One way to call a model. `X` is what a fit is differentiable in, and `y` is the rest of each row."""

    name: str
    module: ModuleType
    X: np.ndarray
    y: np.ndarray
    output: Callable  # of (model, X): numbers that the optimum determines
    data: Callable = lambda X, y: (X, y)
    size: tuple = ()
    setting: tuple = ()  # the name of a traced setting, and two values
    objective: dict = dataclasses.field(default_factory=dict)  # options of both `cost` and `fit`
    options: dict = dataclasses.field(default_factory=dict)  # options of `fit` alone
    iterative: bool = True
    descends: bool = True  # whether no step raises the cost
    table: bool = True
    variant: bool = False  # whether another case already covers its checks and its model class
    unusable: float = np.nan  # a value that X may not hold

    @property
    def in_parts(self):
        """Whether it takes `jaxml.shard` and, if it is a table, `jaxml.stream`."""
        return self.name not in ("quantize", "svm-rbf")

    @property
    def sparse(self):
        return self.module in (logistic, softmax, linear, glm, naive_bayes, kmeans, pca) or self.name == "svm-linear"

    def takes(self, keyword):
        if keyword in ("optimizer", "init") and self.objective.get("kernel") == "rbf":
            return False
        return keyword in inspect.signature(self.module.fit).parameters

    @property
    def values(self):
        return self.setting[1:] or (0.0, 0.0)

    def _keywords(self, w, value):
        setting = {self.setting[0]: self.values[0] if value is None else value} if self.setting else {}
        return self.objective | setting | {"sample_weight": w}

    def fit(self, X=None, y=None, w=None, value=None, **options):
        data = self.data(self.X if X is None else X, self.y if y is None else y)
        options = {key: value for key, value in options.items() if key not in ("tol", "max_steps") or self.takes(key)}
        return self.module.fit(*data, *self.size, **self._keywords(w, value) | self.options | options)

    def call(self, verb, params, w=None, value=None):
        if self.module is anomaly:  # its cost is that of its density
            return getattr(gaussian, verb)(params, self.X, sample_weight=w)
        return getattr(self.module, verb)(params, *self.data(self.X, self.y), **self._keywords(w, value))

    def result(self, model):
        return self.output(model, self.X.astype(model.info.cost.dtype)), model.info.cost


def _classifier(name, module, classes, setting, **rest):
    X, y = classification(M, 5, classes)
    return Case(
        name, module, X, y, lambda m, X: m.predict_proba(X), setting=setting, options={"classes": classes}, **rest
    )


def _unsupervised(name, module, X, output, **rest):
    return Case(name, module, X, np.zeros(M), output, lambda X, y: (X,), **rest)


def _gaussian(form):
    options = {"setting": ("shrinkage", 0.1, 0.4), "objective": {"covariance": form}, "iterative": False}
    options["variant"] = form != "full"
    return _unsupervised(f"gaussian-{form}", gaussian, classification(M, 5)[0], lambda m, X: m.log_prob(X), **options)


def _gda(form):
    options = {"objective": {"covariance": form}, "iterative": False, "variant": form != "shared"}
    return _classifier(f"gda-{form}", gda, 3, ("shrinkage", 0.1, 0.4), **options)


def _kmeans(metric, n, refine):
    rng = np.random.default_rng(0)
    X = (5 * np.eye(n)[np.arange(M) % 3] + rng.standard_normal((M, n))).astype(np.float32)
    options = {"size": (3,), "objective": {"metric": metric}, "options": {"init": X[:3], "refine": refine}}
    options["variant"] = not refine
    return _unsupervised(f"kmeans-{metric}", kmeans, X, lambda m, X: m.transform(X).sort(axis=-1), **options)


def _linear(name, setting, **rest):
    X, _ = classification(M, 5)
    y = X @ np.float32([2, 0, -1, 0, 1]) + 3 + np.random.default_rng(1).standard_normal(M, np.float32)
    return Case(name, linear, X, y, lambda m, X: m.predict(X), setting=setting, **rest)


def _glm(name, family, y, **rest):
    case = _linear(f"glm-{name}", ("l2", 1.0, 5.0), objective={"family": family}, **rest)
    return dataclasses.replace(case, module=glm, y=y(case.y))


def _mixture(form):
    rng = np.random.default_rng(0)
    means = np.float32([[0, 0, 0], [5, 5, 0]])
    X = means[np.arange(M) % 2] + rng.standard_normal((M, 3), np.float32)
    init = np.full(2, 0.5), means, {"full": np.stack([np.eye(3)] * 2), "spherical": np.ones(2)}[form]
    options = {"size": (2,), "objective": {"covariance": form}, "options": {"init": init}}
    return _unsupervised(f"mixture-{form}", mixture, X, lambda m, X: m.log_prob(X), variant=form != "full", **options)


def _naive_bayes():
    kind = ["gaussian", "multinomial", "gaussian", "multinomial", "bernoulli"]
    case = _classifier("naive_bayes", naive_bayes, 3, ("smoothing", 1.0, 3.0), objective={"kind": kind})
    X = np.where(np.array(kind) == "multinomial", np.abs(case.X) + 1, case.X)
    return dataclasses.replace(case, X=X, iterative=False, unusable=np.inf)


def _anomaly():
    def margin(model, X):
        scores = model.anomaly_score(X)
        return (scores.T - model.threshold.reshape((1,) * (scores.ndim - model.threshold.ndim) + model.batch_shape)).T

    options = {"setting": ("false_alarm_rate", 0.137, 0.213), "iterative": False}
    return _unsupervised("anomaly", anomaly, classification(M, 5)[0], margin, **options)


def _cofi():
    rng = np.random.default_rng(0)
    pairs = np.argwhere(np.ones((9, 8)))[rng.permutation(72)[:M]]
    truth = 3 + rng.standard_normal((9, 2)) @ rng.standard_normal((2, 8))
    values = (truth[*pairs.T] + 0.1 * rng.standard_normal(M)).astype(np.float32)
    ratings = cofi.Ratings.from_triples(*pairs.T, values)

    def data(X, y):
        return (dataclasses.replace(ratings, users=y[:, 0], items=y[:, 1], values=X[:, 0]),)

    def output(model, X):
        return model.predict(np.arange(9)[:, None], np.arange(8))

    # The suite compares predictions more closely than the default tolerance places them.
    rest = {"table": False, "options": {"tol": 1e-5}}
    return Case("cofi", cofi, values[:, None], pairs, output, data, (2,), ("l2", 1.0, 2.0), **rest)


def _vector_quantizer(kind):
    """It has no `cost` of its own, so that is the error of its decoded rows."""
    rng, fit = np.random.default_rng(0), getattr(quantize, kind)
    X = (6 * rng.standard_normal((2, 5))[np.arange(M) % 2] + 2 * (np.arange(M)[:, None] % 3 > 0)).astype(np.float32)
    X += 0.2 * rng.standard_normal((M, 5), np.float32)
    model = fit(X, 2, levels=2)

    def output(model, X):
        codes = model.encode(X)
        return jax.vmap(type(model).decode)(model, codes) if model.batch_shape else model.decode(codes)

    def cost(codebooks, X, sample_weight):
        errors = np.sum((X - np.asarray(output(model.with_params(codebooks), X))) ** 2, axis=1)
        return np.average(errors, weights=sample_weight)

    options = {"size": (2,), "options": {"levels": 2, "init": 1.05 * np.asarray(model.codebooks)}}
    return _unsupervised(kind, SimpleNamespace(fit=fit, cost=cost), X, output, **options)


def _svm(kernel, classes, **rest):
    case = _classifier(f"svm-{kernel}", svm, classes, ("C", 0.5, 1.0), objective={"kernel": kernel}, descends=False)
    return dataclasses.replace(case, output=lambda m, X: m.decision_function(X), **rest)


CASES = [
    _classifier("logistic", logistic, 2, ("l2", 1.0, 5.0)),
    _classifier("softmax", softmax, 3, ("l2", 1.0, 5.0)),
    _gaussian("full"),
    _gaussian("diag"),
    _gda("shared"),
    _gda("full"),
    _gda("diag"),
    _kmeans("euclidean", 5, refine=True),
    _kmeans("cosine", 3, refine=False),
    _cofi(),
    _linear("linear", ("l2", 1.0, 5.0), iterative=False),
    _linear("lasso", ("l1", 10.0, 20.0), variant=True),
    _glm("tweedie", glm.tweedie(1.5), lambda y: np.floor(np.exp(y / 3))),
    _glm("quantile", glm.quantile(0.3), lambda y: y, variant=True, descends=False),
    _mixture("full"),
    _mixture("spherical"),
    _naive_bayes(),
    _anomaly(),
    _unsupervised("pca", pca, classification(M, 5)[0], lambda m, X: m.transform(X), size=(2,), iterative=False),
    _unsupervised("quantize", quantize, classification(M, 1)[0], lambda m, X: m.codebook, size=(4,), table=False),
    _vector_quantizer("product"),
    _vector_quantizer("residual"),
    _svm("linear", 3),
    _svm("rbf", 2, options={"tol": 1e-4}),
]


def _long(name, m, n, X=None, **changes):
    """The case called `name`, on a table that is large enough for another solver."""
    case = next(case for case in CASES if case.name == name)
    table, y = classification(m, n, case.options.get("classes", 2))
    y = y + table[:, 0] if case.module is linear else y
    options = case.options | changes.pop("options", {})
    return dataclasses.replace(
        case, name=f"{name}-{m}x{n}", X=table if X is None else X(table), y=y, options=options, **changes
    )


LARGE_CASES = [
    _long("softmax", 3000, 100),  # L-BFGS
    _long("linear", 60_000, 40),  # the Gram matrix of some of the rows
    _long("lasso", 300, 1200),  # a working set
    _long("pca", 1200, 600, lambda X: X * np.float32([9, 6, *np.ones(598)])),  # LOBPCG
    _long("svm-rbf", 2500, 5),  # working sets of the dual
    _long("svm-rbf", 9000, 5, options={"landmarks": classification(30, 5, seed=1)[0]}, objective={"kernel": "rbf"}),
    _long("quantize", 300_000, 1, options={"tol": 1e-5}),  # a compiled partition
]

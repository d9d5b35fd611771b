"""How each library is called. A contender takes the data and its options, and returns a function to time.

That function goes from NumPy input to NumPy results. Under `jit`, its input is on the device already.
"""

import functools
import importlib

import numpy as np
import scipy.sparse


def _module(library, name):
    return importlib.import_module(f"{'sklearnex' if library == 'intelex' else 'sklearn'}.{name}")


class Result(tuple):
    """The arrays that `pick` takes from a model of jaxml's, in NumPy, with the steps that its fit took."""

    def __new__(cls, model, pick=lambda model: model.params):
        result = super().__new__(cls, map(np.asarray, pick(model)))
        result.steps = model.info.steps
        return result


class Call:
    """`fit(*data)` of jaxml's, to time. `pick` takes the arrays of a model, or `finish` those of another result."""

    def __init__(self, fit, *data, jit=False, pick=lambda model: model.params, finish=None, **settings):
        import jax

        self.fit, self.data, self.jit = functools.partial(fit, **settings), data, jit
        self.finish = finish or functools.partial(Result, pick=pick)
        if jit:
            from jax.experimental.sparse import BCOO

            data = [BCOO.from_scipy_sparse(a) if scipy.sparse.issparse(a) else a for a in data]
            self.data = jax.block_until_ready(jax.device_put(data))

    def compile(self):
        import jax

        if self.jit:
            self.fit, self.jit = jax.jit(self.fit).lower(*self.data).compile(), False

    def __call__(self):
        self.compile()
        return self.finish(self.fit(*self.data))


def _centroids(model):
    return [model.centroids]


def linear(library, data, solver=None, tol=None, jit=False):
    X, y, l2, l1 = data["X"], data["y"], float(data.get("l2", 1)), float(data.get("l1", 0))
    if library == "jaxml":
        import jaxml

        classes = int(y.max()) + 1
        fit = (jaxml.logistic if classes == 2 else jaxml.softmax).fit
        return Call(fit, X, y, jit=jit, l2=l2, l1=l1 or None, classes=classes)
    fit = _peer_linear(library, solver, tol, l2, l1)
    return lambda: fit(X, y, None)


def _peer_linear(library, solver, tol, l2=1.0, l1=0.0):
    if library == "glum":
        from glum import GeneralizedLinearRegressor

        def fit(X, y, w):
            alpha = 1 / (len(X) if w is None else w.sum())
            model = GeneralizedLinearRegressor(family="binomial", alpha=alpha, solver=solver, gradient_tol=tol)
            model.fit(X, y.astype(X.dtype), sample_weight=w)
            return model.coef_, model.intercept_

        return fit
    estimator, options = _module(library, "linear_model").LogisticRegression, {"solver": solver}
    if solver.startswith("LIBLINEAR"):  # it penalises the intercept, and less so if that is scaled up
        options = {"solver": "liblinear", "dual": "dual" in solver, "intercept_scaling": float(solver.split("×")[1])}

    def fit(X, y, w):
        model = estimator(
            C=1 / (l1 + l2), l1_ratio=l1 / (l1 + l2), tol=tol, max_iter=1000, random_state=0, **options
        ).fit(X, y, sample_weight=w)
        return model.coef_.T.squeeze(), model.intercept_.squeeze()

    return fit


def bootstrap(library, data, solver=None, tol=None):
    X, y, counts = data["X"], data["y"], data["counts"]
    if library == "jaxml":
        import jax

        from jaxml import logistic

        fits = jax.jit(jax.vmap(lambda X, y, w: logistic.fit(X, y, l2=1.0, sample_weight=w), (None, None, 0)))
        return lambda: Result(fits(X, y, counts))
    fit = _peer_linear(library, solver, tol)
    return lambda: tuple(map(np.array, zip(*(fit(X[w > 0], y[w > 0], w[w > 0]) for w in counts), strict=True)))


def search(library, data, solver=None, tol=None, jit=False, leaves_out=False):
    """The held-out log-loss of 20 penalties in 5 folds, and then the fit at the best. `solver` starts with a class."""
    X, y, penalties = data["X"], data["y"], np.logspace(4, -2, 20)
    folds = [(np.flatnonzero(np.arange(len(y)) % 5 != i), np.arange(i, len(y), 5)) for i in range(5)]
    if library == "jaxml":
        from jaxml import logistic, selection

        def finish(result):
            return Result(result.model, lambda model: [result.scores, *model.params])

        settings = {"grid": {"l2": penalties}, "folds": "loo" if leaves_out else folds, "metric": "log_loss"}
        return Call(
            functools.partial(selection.cross_validate, logistic.fit, y=y, **settings), X, jit=jit, finish=finish
        )
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.model_selection import GridSearchCV

    kind, solver, *parallel = solver.split(", ")
    shared = {"cv": folds, "scoring": "neg_log_loss", "n_jobs": -1 if parallel else None}
    options = {"solver": solver, "tol": tol, "max_iter": 1000}

    def grid():
        estimator = _module(library, "linear_model").LogisticRegression(**options)
        table = GridSearchCV(estimator, {"C": 1 / penalties}, **shared).fit(X, y).cv_results_
        return (-np.transpose([table[f"split{i}_test_score"] for i in range(5)]),)

    def path():
        model = LogisticRegressionCV(Cs=1 / penalties, l1_ratios=[0], use_legacy_attributes=False, **options, **shared)
        return -model.fit(X, y).scores_[:, 0].T, model.coef_[0], model.intercept_[0]

    return grid if kind == "GridSearchCV" else path


def lloyd(library, data, solver=None, tol=None, jit=False):
    """For 20 steps or, if the data says that it `converges`, until no row changes. A peer's
    number of steps stands in for its `tol`."""
    X, starts, converges = data["X"], data["starts"], "converges" in data
    steps = 2000 if converges else 20
    k, n = starts.shape[1:]
    if library == "jaxml":
        from jaxml import kmeans

        options = {"init": starts, "refine": False, "max_steps": steps, "tol": None if converges else 0}
        return Call(kmeans.fit, X, k=k, jit=jit, pick=_centroids, **options)
    if library == "faiss":
        import faiss

        def run(start):
            model = faiss.Kmeans(n, k, niter=tol or steps, max_points_per_centroid=len(X))
            return model.train(X, init_centroids=start), model.centroids
    else:
        estimator = _module(library, "cluster").KMeans

        def run(start):
            model = estimator(k, init=start, n_init=1, max_iter=tol or steps, tol=0, algorithm=solver).fit(X)
            return model.inertia_, model.cluster_centers_

    return lambda: (min(map(run, starts), key=lambda result: result[0])[1],)


def kmeans_defaults(library, data, solver=None):
    X, k = data["X"], 100
    if library == "jaxml":
        from jaxml import kmeans

        return Call(kmeans.fit, X, k=k, pick=_centroids)
    estimator = _module(library, "cluster").KMeans
    return lambda: (estimator(k, n_init=10, random_state=0, algorithm=solver).fit(X).cluster_centers_,)


def many_clusters(library, data, solver=None, jit=False):
    X, k = data["X"], 2000
    if library == "jaxml":
        from jaxml import kmeans

        return Call(kmeans.fit, X, k=k, jit=jit, pick=_centroids)
    import faiss

    def fit():
        model = faiss.Kmeans(X.shape[1], k, max_points_per_centroid=len(X))
        model.train(X)
        return (model.centroids,)

    return fit


def lasso_path(library, data, solver=None, tol=None):
    """Fifty penalties, down to a hundredth of the one that leaves no coefficient."""
    X, y, penalties = data["X"], data["y"], data["l1"]
    if library == "jaxml":
        from jaxml import linear, selection

        return lambda: Result(selection.path(linear.fit, X, y, grid={"l1": penalties}))
    if library == "skglm":
        from skglm import Lasso

        def fit():
            coefs = Lasso(tol=tol).path(np.asfortranarray(X), y, penalties / len(X))[1]
            return coefs[:-1].T, coefs[-1]

        return fit
    from sklearn.linear_model import lasso_path as path

    def fit():
        coefs = path(X - X.mean(axis=0), y - y.mean(), alphas=penalties / len(X), tol=tol, max_iter=10**4)[1].T
        return coefs, y.mean() - coefs @ X.mean(axis=0)

    return fit


def topics(library, data, solver=None):
    """scikit-learn has no cosine metric, so it gets the same rows of length 1, and ten starts."""
    X = data["X"]
    if library == "jaxml":
        from jaxml import kmeans

        return Call(kmeans.fit, X, k=20, metric="cosine", pick=_centroids)
    estimator = _module(library, "cluster").KMeans
    return lambda: (estimator(20, n_init=10, random_state=0, algorithm=solver).fit(X).cluster_centers_,)


def latent_axes(library, data, solver=None):
    X = data["X"]
    if library == "jaxml":
        from jaxml import pca

        return lambda: Result(pca.fit(X, 100))
    estimator = _module(library, "decomposition").PCA(100, svd_solver=solver, random_state=0)
    return lambda: (estimator.fit(X).components_, estimator.mean_)


def discriminant(library, data, solver=None):
    X, y = data["X"], data["y"]
    if library == "jaxml":
        from jaxml import gda

        return lambda: Result(gda.fit(X, y))
    estimator = _module(library, "discriminant_analysis").LinearDiscriminantAnalysis

    def fit():
        model = estimator(solver=solver).fit(X, y)
        return model.priors_, model.means_, model.covariance_

    return fit


def em(library, data, solver=None):
    X, (means,), steps = data["X"], data["starts"], 20
    k, n = means.shape
    weights, identities = np.full(k, 1 / k), np.tile(np.eye(n, dtype=X.dtype), (k, 1, 1))
    if library == "jaxml":
        from jaxml import mixture

        return lambda: Result(mixture.fit(X, k, init=(weights, means, identities), max_steps=steps, tol=0))
    estimator = _module(library, "mixture").GaussianMixture
    start = {"weights_init": weights, "means_init": means, "precisions_init": identities}

    def fit():
        model = estimator(k, max_iter=steps, tol=0, reg_covar=0, init_params="random_from_data", **start).fit(X)
        return model.weights_, model.means_, model.covariances_

    return fit


def principal_axes(library, data, solver=None, jit=False):
    X, k = data["X"], 32
    if library == "jaxml":
        from jaxml import pca

        return Call(pca.fit, X, k=k, jit=jit)
    estimator = _module(library, "decomposition").PCA

    def fit():
        model = estimator(k, svd_solver=solver, random_state=0).fit(X)
        return model.components_, model.mean_

    return fit


def independent_gaussians(library, data, solver=None):
    X, y = data["X"], data["y"]
    if library == "jaxml":
        from jaxml import naive_bayes

        return lambda: Result(naive_bayes.fit(X, y), lambda model: model.params[:3])
    estimator = _module(library, "naive_bayes").GaussianNB

    def fit():
        model = estimator().fit(X, y)
        return model.class_prior_, model.theta_, model.var_

    return fit


def word_counts(library, data, solver=None):
    X, y = data["X"], data["y"]
    if library == "jaxml":
        from jaxml import naive_bayes

        return lambda: Result(naive_bayes.fit(X, y, kind="multinomial"), lambda model: [model.params.multinomial])
    model = _module(library, "naive_bayes").MultinomialNB()
    return lambda: (np.exp(model.fit(X, y).feature_log_prob_),)


def regression(library, data, solver=None, tol=None, jit=False):
    """Ridge regression or the lasso, as the data's `l2` and `l1` say."""
    X, y, l2, l1 = data["X"], data["y"], float(data["l2"]), float(data["l1"])
    if library == "jaxml":
        from jaxml import linear

        return Call(linear.fit, X, y, jit=jit, l2=l2, l1=l1 or None)
    if library == "glum":
        from glum import GeneralizedLinearRegressor

        share = l1 / (l1 + l2)
        model = GeneralizedLinearRegressor(alpha=(l1 + l2) / len(X), l1_ratio=share, solver=solver, gradient_tol=tol)
    elif library == "skglm":
        from skglm import Lasso

        model = Lasso(l1 / len(X), tol=tol)
        model.fit(X[:50, :20].copy(), y[:50])  # it compiles its solver, which the search must not hold against it
    elif l1:
        # intelex keeps its lasso in its older package.
        module = "daal4py.sklearn.linear_model" if library == "intelex" else "sklearn.linear_model"
        model = importlib.import_module(module).Lasso(l1 / len(X), precompute=solver == "gram", tol=tol, max_iter=10**4)
    else:
        model = _module(library, "linear_model").Ridge(l2, solver=solver, tol=tol)
    return lambda: (model.fit(X, y).coef_, model.intercept_)


def robust_gaussian(library, data, solver=None):
    X = data["X"]
    if library == "jaxml":
        from jaxml import anomaly

        return lambda: Result(anomaly.fit(X, robust=True))
    model = _module(library, "covariance").MinCovDet(random_state=0)
    return lambda: (model.fit(X).location_, model.covariance_)


def codebook(library, data, solver=None, tol=None):
    x, levels = data["x"], 16
    if library == "jaxml":
        from jaxml import quantize

        return lambda: Result(quantize.fit(x, levels), lambda model: [model.codebook])
    if library == "faiss":
        import faiss

        def fit():  # it has no tolerance, so the size of its sample stands in for one
            model = faiss.Kmeans(1, levels, niter=200, max_points_per_centroid=min(int(10 / tol), len(x)))
            model.train(x[:, None])
            return (model.centroids[:, 0],)

        return fit
    model = _module(library, "cluster").KMeans(levels, n_init=1, tol=tol, random_state=0, algorithm=solver)
    return lambda: (model.fit(x[:, None]).cluster_centers_[:, 0],)

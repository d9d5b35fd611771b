"""The workloads: their data, their objective, their peers and their targets."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from benchmarks import contenders, datasets, floors, glms, machines, objectives, quantizers, recommenders

# A peer is timed at the loosest of these that reaches the objective. jaxml keeps its defaults.
TOLERANCES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6, 1e-8)


class Synthetic:
    """Data that `make(rows, ...)` can give at any size."""

    def __init__(self, make, rows, *arguments, **options):
        self.make, self.rows = lambda rows: make(rows, *arguments, **options), rows

    def __call__(self, factor=1):
        return self.make(int(factor * self.rows))


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    data: Callable
    contender: Callable
    objective: Callable  # of (result, data); one value, or one for each fit
    peers: tuple  # pairs of library and solver
    target: float
    reference: dict | float | None  # the options of `judge` for the float64 answer, the answer, or None for jaxml's
    within: float = 1e-5
    tolerances: tuple = ()
    any_peer_counts: bool = False  # whether a peer that misses the objective may still race
    judge: str = "scikit-learn"
    floor: Callable | None = None  # of a large job, which also races under `jax.jit`


def _linear(result, data):
    return objectives.linear(*result, **data)


def _each_resample(result, data):
    fits = zip(*result, data["counts"], strict=True)
    return np.array([objectives.linear(coef, b, data["X"], data["y"], w=w) for coef, b, w in fits])


def _distortion(result, data):
    return objectives.distortion(*result, data["X"])


def _squares(result, data):
    return objectives.least_squares(*result, **data)


def _hinge(result, data):
    return objectives.hinge(*result, **data)


def _reconstruction(result, data):
    return objectives.reconstruction(*result, data["X"])


def _implicit_loss(result, data):
    return objectives.implicit_feedback(*result, **data, l2=recommenders.L2)


def _of_documents(title, contender, objective, solvers, target=1.5, shape=(100_000, 1_000_000), **penalties):
    data = Synthetic(
        lambda m: datasets.documents(m, shape[1]) | {k: np.float64(v) for k, v in penalties.items()}, shape[0]
    )
    peers, tolerances = tuple(("scikit-learn", solver) for solver in solvers), (1, 0.1, 1e-2, 1e-3, *TOLERANCES[3:])
    return Workload(title, data, contender, objective, peers, target, None, 1e-5, tolerances, floor=floors.gradients)


def _of_probes(title, target, leaves_out=False):
    """Whether a digit is odd. Each search is judged by its final model's log-loss on 40,000 further rows."""

    def data():
        X, y = datasets.embeddings(80_000, 256).values()
        return {"X": X[:40_000], "y": y[:40_000] // 5 % 2, "X_new": X[40_000:], "y_new": y[40_000:] // 5 % 2}

    def held_out(result, data):
        return objectives.linear(*result[1:], data["X_new"], data["y_new"], l2=0)

    contender = functools.partial(contenders.search, leaves_out=leaves_out)
    peers = tuple(("scikit-learn", f"LogisticRegressionCV, {solver}") for solver in ("newton-cholesky", "lbfgs"))
    return Workload(title, data, contender, held_out, peers, target, None, 1e-4, TOLERANCES[::2], floor=floors.searches)


def _of_codes(title, kind, solvers, target):
    data, peers = Synthetic(datasets.embeddings, 100_000, 128), tuple(("faiss", solver) for solver in solvers)
    contender, rest = (
        functools.partial(quantizers.train_and_encode, kind=kind),
        {"judge": "faiss", "floor": floors.encodings},
    )
    return Workload(
        title,
        data,
        contender,
        quantizers.error,
        peers,
        target,
        {"solver": solvers[0], "dtype": "float32"},
        0.01,
        **rest,
    )


def _along_path(result, data):
    fits = zip(*result, data["l1"], strict=True)
    return np.array([objectives.least_squares(coef, b, data["X"], data["y"], 0, float(l1)) for coef, b, l1 in fits])


def _to_convergence(title, table, k):
    def data():
        X, rng = table()["X"], np.random.default_rng(0)
        X = X + rng.uniform(0, 0.01, X.shape).astype(X.dtype)  # or ties among whole numbers would part the contenders
        return {"X": X, "starts": X[rng.choice(len(X), (1, k), replace=False)], "converges": np.True_}

    steps = 20, 25, 30, 40, 50, 60, 70, 80, 100, 125, 150, 200
    peers = (*_LLOYD, ("faiss", None))
    return Workload(title, data, contenders.lloyd, _distortion, peers, 2, {"solver": "lloyd"}, 1e-5, steps)


def _plays():
    return datasets.plays(20_000, 5_000, 1_800_000)


def _plays_and_factors():
    data, rng = _plays(), np.random.default_rng(0)
    shapes = {f"{side}_factors": (data[f"{side}s"].max() + 1, recommenders.RANK) for side in ("user", "item")}
    return data | {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def _ratings(title, **ours):
    contender = functools.partial(recommenders.explicit, ours=ours)
    # Factors, learning rate and penalty: the quickest of twenty settings to get there.
    peers = (("surprise", "80 0.01 0.08"), ("surprise", "150 0.01 0.08"))
    rest = {"within": 0, "tolerances": range(20, 100, 2)}
    return Workload(title, datasets.movielens, contender, objectives.held_out_rmse, peers, 5, 0.847, **rest)


def _regression(title, data, peers, target, *, exact="newton-cholesky", **changes):
    reference = {"solver": exact, "tol": 1e-10}
    workload = Workload(title, data, contenders.linear, _linear, peers, target, reference, tolerances=TOLERANCES)
    return dataclasses.replace(workload, **changes)


def _least_squares(title, l2, l1, peers, exact):
    return Workload(
        title,
        Synthetic(lambda m: datasets.sparse_signal(m, 256) | {"l2": np.float64(l2), "l1": np.float64(l1)}, 200_000),
        contenders.regression,
        _squares,
        peers,
        3 if l1 else 2,
        {"solver": exact, "tol": 1e-12},
        tolerances=TOLERANCES,
    )


def _claims(title, power, peers=(("glum", "irls-ls"),), target=3):
    data = Synthetic(datasets.claims, 300_000, power)
    reference = {"solver": "newton-cholesky", "tol": 1e-10}
    return Workload(
        title, data, glms.tweedie, glms.deviance, peers, target, reference, tolerances=(0.1, 0.03, *TOLERANCES)
    )


def _search(title, kind, target, *others, shape=(20_000, 50)):
    def scores(result, data):
        return np.stack([result[0], -result[0]]).astype(float)  # a score may miss on either side

    solvers = [f"{kind}, {solver}{how}" for solver in ("newton-cholesky", "lbfgs") for how in (", all cores", "")]
    peers = (*(("scikit-learn", solver) for solver in solvers), *others)
    reference = {"solver": "GridSearchCV, newton-cholesky", "tol": 1e-10}
    data = Synthetic(datasets.correlated, *shape)
    return Workload(title, data, contenders.search, scores, peers, target, reference, 1e-4, TOLERANCES)


def _kernel_fit(title, library, target):
    def dual(result, data):
        return objectives.kernel_dual(*result, machines.GAMMA)

    rest = {"within": 1e-3, "tolerances": (0.3, 0.2, 0.1, *TOLERANCES)}
    return Workload(title, datasets.a9a, machines.kernel, dual, ((library, None),), target, {"tol": 1e-3}, **rest)


def _kernel_scores(title, library, target):
    def hinge(result, data):
        return np.mean(np.maximum(1 - (2 * data["y"][machines.TRAINING_ROWS :] - 1) * result[0].astype(float), 0))

    return Workload(title, datasets.a9a, machines.kernel_scores, hinge, ((library, None),), target, {}, within=1e-3)


_CHOLESKY = (("scikit-learn", "newton-cholesky"),)
_FIRST_ORDER = tuple((library, s) for library in ("scikit-learn", "intelex") for s in ("newton-cg", "lbfgs"))
_BINARY = (*_CHOLESKY, ("glum", "irls-ls"), *_FIRST_ORDER)
_SPARSE = tuple(
    ("scikit-learn", solver)
    for solver in (
        "LIBLINEAR dual, intercept ×3",
        "LIBLINEAR dual, intercept ×10",
        "LIBLINEAR, intercept ×10",
        "newton-cg",
        "lbfgs",
    )
)
_DUAL = "LIBLINEAR dual, intercept ×3", "newton-cg"
_OF_WORDS = {"exact": "newton-cg", "tolerances": (1, 0.3, 0.1, 0.03, *TOLERANCES)}
_DOCUMENTS = Synthetic(datasets.documents, 100_000, 1_000_000)
_LLOYD = (("intelex", "lloyd"), ("scikit-learn", "lloyd"), ("scikit-learn", "elkan"))

WORKLOADS = {
    "large-logistic": _regression(
        "logistic, 1,000,000 × 128, correlated",
        Synthetic(datasets.correlated, 1_000_000, 128),
        (*_FIRST_ORDER[::-1], *_CHOLESKY),
        8,
        floor=floors.gradients,
    ),
    "large-softmax": _regression(
        "softmax probe, embeddings 50,000 × 512, 50 classes",
        Synthetic(datasets.embeddings, 50_000, 512),
        _FIRST_ORDER[:2],
        10,
        exact="newton-cg",
        floor=floors.gradients,
    ),
    "large-lasso": Workload(
        "lasso, embeddings 10,000 × 3,000",
        Synthetic(datasets.lasso_of_embeddings, 10_000, 3000),
        contenders.regression,
        _squares,
        (("skglm", None), ("scikit-learn", "gram"), ("scikit-learn", "rows")),
        3,
        {"solver": "gram", "tol": 1e-9},
        tolerances=TOLERANCES,
        floor=floors.gradients,
    ),
    "large-quantile": Workload(
        "the 0.9 quantile, 400,000 × 20",
        Synthetic(datasets.heavy_tailed, 400_000),
        glms.quantile,
        glms.pinball,
        (("statsmodels", None),),
        8,
        {"tol": 1e-8},
        tolerances=TOLERANCES,
        judge="statsmodels",
        floor=floors.gradients,
    ),
    "large-sparse": _of_documents(
        "sparse logistic, 200,000 × 500,000, l2=0.1", contenders.linear, _linear, _DUAL, 6, (200_000, 500_000), l2=0.1
    ),
    "large-sparse-l1": _of_documents(
        "sparse logistic, 100,000 × 1,000,000, l1=1",
        contenders.linear,
        _linear,
        ["LIBLINEAR, intercept ×10"],
        l2=0,
        l1=1,
    ),
    "large-sparse-ridge": _of_documents(
        "sparse ridge of the same rows", contenders.regression, _squares, ["lsqr", "sparse_cg"], l2=1, l1=0
    ),
    "large-sparse-svm": _of_documents(
        "sparse linear SVM of the same rows", machines.linear, _hinge, ["LIBLINEAR, intercept ×3"]
    ),
    "large-lloyd": Workload(
        "k-means, embeddings 250,000 × 128, k=1,024, 20 steps",
        Synthetic(lambda m: datasets.with_starts(datasets.embeddings(m, 128)["X"], 1024), 250_000),
        contenders.lloyd,
        _distortion,
        (("scikit-learn", "lloyd"), ("intelex", "lloyd"), ("faiss", None)),
        2,
        None,
        within=1e-4,
        floor=floors.distances,
    ),
    "large-k": Workload(
        "k-means defaults, 100,000 × 32, k=2,000",
        Synthetic(datasets.blobs, 100_000, 32, 500, spread=1),
        contenders.many_clusters,
        _distortion,
        (("faiss", None),),
        1,
        {},
        within=0,
        any_peer_counts=True,
        judge="faiss",
        floor=floors.distances,
    ),
    "large-pca": Workload(
        "PCA, embeddings 100,000 × 2,048, k=32",
        Synthetic(datasets.embeddings, 100_000, 2048),
        contenders.principal_axes,
        _reconstruction,
        (("scikit-learn", "covariance_eigh"), ("intelex", "covariance_eigh"), ("scikit-learn", "randomized")),
        1.5,
        None,
        floor=floors.axes,
    ),
    "large-als": Workload(
        "implicit ALS, 20 million ratings, rank 64, 10 sweeps",
        lambda: datasets.plays(140_000, 27_000, 20_000_000),
        functools.partial(recommenders.implicit, rank=64),
        _implicit_loss,
        (("implicit", "cg"),),
        2,
        None,
        within=1e-3,
        any_peer_counts=True,
        floor=floors.sweeps,
    ),
    "large-search": _of_probes("20 penalties × 5 folds, embeddings 40,000 × 256", 4),
    "large-loo": _of_probes('the same with folds="loo"', 15, leaves_out=True),
    "large-product": _of_codes("product quantizer, 100,000 × 128, 16 parts: train and encode", "product", [None], 1.5),
    "large-look-up": Workload(
        "search of 1,000,000 such codes, 100 queries, top 10",
        lambda: quantizers.codes_and_queries(1_000_000),
        quantizers.search,
        quantizers.distance,
        (("faiss", None),),
        1,
        None,
        floor=floors.look_ups,
    ),
    "large-residual": _of_codes("residual quantizer of the same rows, 4 stages", "residual", ["beam 1"], 1),
    "logistic": _regression(
        "logistic, 200,000 × 100, correlated", Synthetic(datasets.correlated, 200_000, 100), _BINARY, 5
    ),
    "logistic-raw": _regression(
        "the same, scales 0.1 to 100, offset 5", Synthetic(datasets.correlated, 200_000, 100, raw=True), _BINARY, 6
    ),
    "letter": _regression("softmax, letter, raw", datasets.letter, (*_CHOLESKY, *_FIRST_ORDER), 60),
    "mnist": _regression(
        "softmax, MNIST 10,000 × 784", datasets.mnist, _FIRST_ORDER, 5, exact="newton-cg", within=1e-4
    ),
    "bootstrap": _regression(
        "1,000 bootstrap logistic fits, 500 × 20",
        lambda: datasets.resampled(500, 20, 1000),
        (*_CHOLESKY, ("scikit-learn", "lbfgs"), ("intelex", "lbfgs"), ("glum", "irls-ls")),
        60,
        contender=contenders.bootstrap,
        objective=_each_resample,
    ),
    "search": _search(
        "20 penalties × 5 folds, 20,000 × 50, beside GridSearchCV",
        "GridSearchCV",
        10,
        ("intelex", "GridSearchCV, lbfgs"),
    ),
    "search-path": _search("the same, beside LogisticRegressionCV", "LogisticRegressionCV", 5),
    "search-small": _search("the same search of 2,000 × 20, beside GridSearchCV", "GridSearchCV", 10, shape=(2000, 20)),
    "lloyd": Workload(
        "k-means, 100,000 × 64, k=128, 4 starts × 20 steps",
        Synthetic(datasets.blobs, 100_000, 64, 128, spread=0.5, starts=4),
        contenders.lloyd,
        _distortion,
        (*_LLOYD, ("faiss", None)),
        1.5,
        {"solver": "lloyd"},
    ),
    "kmeans": Workload(
        "k-means defaults, birch1, k=100",
        lambda: datasets.clustering("birch1"),
        contenders.kmeans_defaults,
        _distortion,
        _LLOYD,
        6,
        datasets.BEST_KNOWN["birch1"][1] / 100_000,
        within=1e-3,
        any_peer_counts=True,
    ),
    "lloyd-mnist": _to_convergence("Lloyd to convergence from given starts, MNIST, k=64", datasets.mnist, 64),
    "lloyd-letter": _to_convergence("the same, letter, k=100", datasets.letter, 100),
    "gda": Workload(
        "GDA, 200,000 × 256, 10 classes, shared",
        Synthetic(datasets.blobs, 200_000, 256, 10, spread=0.1),
        contenders.discriminant,
        lambda result, data: objectives.shared_gaussians(*result, data["X"], data["y"]),
        (("scikit-learn", "lsqr"), ("scikit-learn", "eigen")),
        6,
        {"solver": "lsqr"},
    ),
    "mixture": Workload(
        "mixture, 100,000 × 16, k=16, full, 20 steps",
        Synthetic(datasets.blobs, 100_000, 16, 16, spread=1, starts=1),
        contenders.em,
        lambda result, data: objectives.mixture(*result, data["X"]),
        (("scikit-learn", None),),
        10,
        {},
    ),
    "pca": Workload(
        "PCA, 200,000 × 256, k=32",
        Synthetic(datasets.correlated, 200_000, 256),
        contenders.principal_axes,
        _reconstruction,
        (("scikit-learn", "covariance_eigh"), ("intelex", "covariance_eigh"), ("scikit-learn", "randomized")),
        1.2,
        {"solver": "covariance_eigh"},
    ),
    "naive-bayes": Workload(
        "Gaussian naive Bayes, 200,000 × 256, 10 classes",
        Synthetic(datasets.blobs, 200_000, 256, 10, spread=0.1),
        contenders.independent_gaussians,
        lambda result, data: objectives.independent_gaussians(*result, data["X"], data["y"]),
        (("scikit-learn", None),),
        2,
        {},
    ),
    "ridge": _least_squares(
        "ridge, 200,000 × 256, correlated",
        1,
        0,
        (("scikit-learn", "cholesky"), ("intelex", "auto"), ("scikit-learn", "lsqr"), ("glum", "irls-ls")),
        "cholesky",
    ),
    "lasso": _least_squares(
        "lasso, the same, l1=2,000",
        0,
        2000,
        (("scikit-learn", "gram"), ("scikit-learn", "rows"), ("intelex", "rows"), ("glum", "irls-cd")),
        "gram",
    ),
    "lasso-path": Workload(
        "50 lasso penalties, 500 × 5,000",
        datasets.lasso_path,
        contenders.lasso_path,
        _along_path,
        (("skglm", None), ("scikit-learn", "lasso_path")),  # skglm compiles, so it must not have a time to beat
        1,
        {"tol": 1e-9},
        tolerances=TOLERANCES,
    ),
    "poisson": _claims("Poisson, 300,000 × 60 with dummies and an offset, beside glum", 1),
    "poisson-sklearn": _claims("the same, beside scikit-learn", 1, (*_CHOLESKY, ("scikit-learn", "lbfgs")), 1),
    "tweedie": _claims("Tweedie of the same rows, power 1.5, beside glum", 1.5),
    "quantile": Workload(
        "the 0.9 quantile, 20,000 × 20",
        Synthetic(datasets.heavy_tailed, 20_000),
        glms.quantile,
        glms.pinball,
        (("statsmodels", None), ("scikit-learn", "highs-ipm")),
        5,
        {"solver": "highs-ipm"},
        tolerances=TOLERANCES,
    ),
    "robust": Workload(
        "robust Gaussian, 50,000 × 16, a fifth outliers",
        Synthetic(datasets.contaminated, 50_000, 16),
        contenders.robust_gaussian,
        lambda result, data: objectives.central_determinant(*result, data["X"]),
        (("scikit-learn", None),),
        2,
        {},
        within=1e-3,
    ),
    "codebook": Workload(
        "codebook of 16 levels for 10 million values",
        Synthetic(lambda m: {"x": np.random.default_rng(0).standard_normal(m, np.float32)}, 10**7),
        contenders.codebook,
        lambda result, data: objectives.quantisation(*result, data["x"]),
        (("faiss", None), ("intelex", "lloyd"), ("scikit-learn", "lloyd")),
        2,
        0.009497,  # the least error of 16 levels for a Gaussian (Max, 1960)
        within=2e-3,
        tolerances=TOLERANCES,
    ),
    "svm": Workload(
        "linear SVM, a9a",
        datasets.a9a,
        machines.linear,
        _hinge,
        tuple(("scikit-learn", f"LIBLINEAR, intercept ×{scaling}") for scaling in (1, 2, 4)),
        1.2,
        {"solver": "×10", "tol": 1e-4},
        tolerances=(0.1, 0.03, *TOLERANCES[:5]),
    ),
    "sms": _regression("sparse logistic, SMS spam, 5,574 × 8,713", datasets.sms, _SPARSE, 1.2, **_OF_WORDS),
    "documents": _regression("sparse logistic, 100,000 × 1,000,000", _DOCUMENTS, _SPARSE, 1, **_OF_WORDS),
    "documents-bayes": Workload(
        "multinomial naive Bayes, the same",
        _DOCUMENTS,
        contenders.word_counts,
        lambda result, data: objectives.word_counts(*result, **data),
        (("scikit-learn", None),),
        1,
        {},
    ),
    "sms-svm": Workload(
        "sparse linear SVM, SMS spam",
        datasets.sms,
        machines.linear,
        _hinge,
        tuple(("scikit-learn", f"LIBLINEAR, intercept ×{scaling}") for scaling in (10, 30)),
        1.2,
        {"solver": "×30", "tol": 1e-7},
        tolerances=TOLERANCES,
    ),
    "sms-pca": Workload(
        "sparse PCA, SMS TF-IDF, k=100",
        datasets.sms_tfidf,
        contenders.latent_axes,
        lambda result, data: objectives.sparse_reconstruction(*result, **data),
        (("scikit-learn", "arpack"),),
        1,
        {"solver": "arpack"},
    ),
    "sms-kmeans": Workload(
        "cosine k-means of the same rows, k=20",
        datasets.sms_tfidf,
        contenders.topics,
        lambda result, data: objectives.cosine_distortion(*result, **data),
        (("scikit-learn", "lloyd"), ("scikit-learn", "elkan")),
        1,
        {"solver": "lloyd"},
        within=1e-3,
        any_peer_counts=True,
    ),
    "rbf": _kernel_fit("Gaussian-kernel SVM, 16,000 rows of a9a, beside LIBSVM", "scikit-learn", 10),
    "rbf-intelex": _kernel_fit("the same, beside intelex", "intelex", 2),
    "rbf-scores": _kernel_scores("its scores of the other 16,561 rows, beside LIBSVM", "scikit-learn", 10),
    "rbf-scores-intelex": _kernel_scores("the same scores, beside intelex", "intelex", 1),
    "ratings": _ratings("explicit ratings, ml-latest-small, to RMSE 0.847", tol=0.03),
    "ratings-converged": _ratings("the same, with jaxml run on to convergence"),
    "posterior": Workload(
        "Bayesian ratings, ml-latest-small, rank 16, 200 samples",
        datasets.movielens,
        recommenders.posterior,
        lambda result, data: np.sqrt(np.mean((result[0] - data["test_values"].astype(float)) ** 2)),
        (("myfm", None),),
        3,
        0.832,
        within=0,
    ),
    "implicit": Workload(
        "implicit ALS, 20,000 × 5,000, 1.8M, rank 32, 10 sweeps",
        _plays,
        recommenders.implicit,
        _implicit_loss,
        (("implicit", "cg"), ("implicit", "cholesky")),
        1.5,
        {"solver": "cg"},
        within=1e-3,
        judge="implicit",
    ),
    "recommend": Workload(
        "top 10 for all users, the same size",
        _plays_and_factors,
        recommenders.top_ten,
        lambda result, data: objectives.recommended(*result, **data),
        (("implicit", None),),
        1,
        {},
        judge="implicit",
    ),
    "new-users": Workload(
        "100 new users in turn: solve, and the top 10",
        _plays_and_factors,
        recommenders.new_users,
        lambda result, data: np.array([1, -1]) * result[0].sum(dtype=float),
        (("implicit", None),),
        1,
        {},
        within=1e-4,
        judge="implicit",
    ),
}

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.optimize
import sklearn.datasets
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer
from sklearn.svm import SVC

import jaxml
from benchmarks import datasets, objectives
from jaxml import metrics, svm
from tests.support import assert_close, classification

X, Y = classification(200, 6)
W = np.random.default_rng(0).uniform(0.5, 2, 200)


def libsvm(X=X, y=Y, w=None, **options):
    return SVC(tol=1e-5, **options).fit(X.astype(float), y, sample_weight=w)


def test_the_gaussian_kernel():
    assert svm.rbf_kernel([1, 2, 1], [0, 4, -1], 1 / 8) == pytest.approx(0.324652, abs=1e-6)
    far = X * np.float32([1e4, 1, 1, 1, 1, 1]) + 100
    for A, B in (X[:7], X), (far, far + np.float32(0.25)):
        assert_close(svm.rbf_kernel(A, B, 0.3), np.exp(-0.3 * cdist(A, B, "sqeuclidean")), 1e-5)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("C", [1e-3, 1, 30])
def test_the_answer_is_libsvms(kernel, C):
    options = {"C": C, "kernel": kernel, "gamma": 0.2, "class_weight": {1: 2}}
    model, expected = svm.fit(X, Y, sample_weight=W, **options), libsvm(w=W, **options)
    assert_close(model.decision_function(X), expected.decision_function(X), 2e-3)
    if kernel == "rbf":
        assert abs(model.n_support - len(expected.support_)) <= 2
        assert model.support_vectors.shape == (model.n_support, 6)
        kernels = np.exp(-0.2 * cdist(X, model.support_vectors, "sqeuclidean"))
        assert_close(kernels @ model.dual_coef + model.intercept, model.decision_function(X), 1e-4)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_with_no_row_on_the_margin_the_intercept_is_libsvms(kernel):
    y, C = np.arange(200) % 2, 1e-3
    assert_close(svm.fit(X, y, C=C, kernel=kernel).intercept, libsvm(y=y, C=C, kernel=kernel).intercept_[0], 1e-3)


def test_the_squared_hinge_and_a_kernel_of_ones_own():
    def cost(p):
        return 2 * W @ np.maximum(1 - (2 * Y - 1) * (X @ p[:-1] + p[-1]), 0) ** 2 + p[:-1] @ p[:-1] / 2

    best = scipy.optimize.minimize(cost, np.zeros(7), tol=1e-10)
    for kernel in "linear", lambda A, B: A @ B.T:
        model = svm.fit(X, Y, C=2, kernel=kernel, loss="squared_hinge", sample_weight=W)
        assert_close(model.decision_function(X), X @ best.x[:-1] + best.x[-1], 2e-3)
        assert_close(model.info.cost, best.fun, 1e-5)


def test_a_kernel_may_close_over_what_is_mapped_or_differentiated():
    def by_gamma(gamma):
        return svm.fit(X, Y, kernel="rbf", gamma=gamma).decision_function(X[:9]).sum()

    def by_closure(gamma):
        model = svm.fit(X, Y, kernel=lambda A, B: jnp.exp(-gamma * jnp.sum((A[:, None] - B) ** 2, axis=2)))
        return model.decision_function(X[:9]).sum()

    gammas = np.float32([0.1, 0.5])
    assert_close(*(jax.jit(jax.vmap(jax.value_and_grad(f)))(gammas) for f in (by_closure, by_gamma)), 1e-2)


def test_a_kernel_that_reads_a_changed_variable_is_compiled_anew():
    def kernel(A, B):
        return factor * A @ B.T

    for factor in 1, 4:  # noqa: B007
        expected = libsvm(kernel=kernel).decision_function(X)
        assert_close(svm.fit(X, Y, kernel=kernel).decision_function(X), expected, 3e-3)


def test_many_classes():
    X, y = classification(200, 6, classes=4)
    model = svm.fit(X, y, kernel="rbf")
    assert_close(model.decision_function(X), libsvm(X, y).decision_function(X), 1e-3)
    assert_close(model.gamma, 1 / (6 * X.var()), 1e-5)
    rest = [libsvm(X, y == k, kernel="linear").decision_function(X) for k in range(4)]
    assert_close(svm.fit(X, y).decision_function(X), np.transpose(rest), 2e-3)
    for kernel in "linear", "rbf":
        assert set(svm.fit(X, y, kernel=kernel, sample_weight=y < 3).predict(X).tolist()) == {0, 1, 2}


def test_landmarks_give_the_linear_machine_of_nystrom_features():
    def kernel(A):
        return np.exp(-0.2 * cdist(A, model.support_vectors, "sqeuclidean"))

    model = svm.fit(X, Y, kernel="rbf", gamma=0.2, landmarks=30, sample_weight=np.arange(200) >= 100)
    assert (cdist(model.support_vectors, X[100:]).min(axis=1) == 0).all()
    features = kernel(X) @ np.linalg.inv(np.linalg.cholesky(kernel(model.support_vectors))).T
    expected = libsvm(features[100:], Y[100:], kernel="linear").decision_function(features)
    assert_close(model.decision_function(X), expected, 3e-3)
    points = np.asarray(model.support_vectors)
    given = jax.eval_shape(lambda C: svm.fit(X, Y, C=C, kernel="rbf", landmarks=points), 1.0)
    assert given.params.support_vectors.shape == (30, 6)


def test_raw_columns_and_a_huge_C():
    X, y = load_breast_cancer(return_X_y=True)
    X = X.astype(np.float32)
    for C in 1, 1e3:
        model = svm.fit(X, y, C=C)
        with jax.enable_x64():
            best = objectives.hinge(*jax.device_get(svm.fit(X.astype(float), y, C=C).params), X, y, C)
        assert objectives.hinge(*model.params, X, y, C) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_separable_classes_get_the_widest_margin(loss):
    for y, w in (X[:, 0] > 0, None), (Y, np.arange(200) < 4):  # the second has fewer rows than columns
        rows = slice(None) if w is None else w
        expected = libsvm(X[rows], y[rows], kernel="linear", C=1e6).coef_[0]
        for scale, C in (1e5, 1), (1, 1e12):
            assert_close(scale * svm.fit(scale * X, y, C=C, loss=loss, sample_weight=w).coef, expected, 1e-3)


def test_a_kernel_beyond_the_dtype_stalls():
    with pytest.warns(jaxml.ConvergenceWarning, match="stalled"):
        model = svm.fit([[1, 99999], [2, 99999]], [0, 1], kernel=lambda A, B: (A @ B.T) ** 2)
    assert model.info.steps < 20


@pytest.mark.cpu
def test_no_matrix_of_all_pairs_of_rows_is_held():
    m = 200_000
    data = jax.ShapeDtypeStruct((m, 6), np.float32), jax.ShapeDtypeStruct((m,), np.int32)
    for landmarks in None, 500:
        fit = jax.jit(lambda X, y, landmarks=landmarks: svm.fit(X, y, kernel="rbf", landmarks=landmarks))
        assert fit.lower(*data).compile().memory_analysis().temp_size_in_bytes < 400 * m


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"C": 0}, ValueError, "C must be above 0"),
        ({"kernel": "poly"}, ValueError, "'rbf' or a function"),
        ({"kernel": "rbf", "gamma": -1}, ValueError, "gamma must be"),
        ({"kernel": lambda A, B: np.exp(np.asarray(A) @ B.T)}, TypeError, "jax.numpy"),
        ({"kernel": lambda A, B: A.sum()}, ValueError, r"matrix \[p, q\]"),
        ({"kernel": "rbf", "landmarks": X[:5, :3]}, ValueError, "landmarks must be"),
        ({"landmarks": 10}, ValueError, "approximate a kernel"),
        ({"kernel": "rbf", "init": (np.zeros(6), 0)}, ValueError, "linear"),
        ({"loss": "log"}, ValueError, "loss must be one of"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        svm.fit(X, Y, **options)


def test_spam():
    train, test = (scipy.io.loadmat(datasets.path(f"coursera-ml/spam{part}.mat")) for part in ("Train", "Test"))
    model = svm.fit(train["X"], train["y"], C=0.1)
    assert metrics.accuracy(train["y"], model.predict(train["X"])) == pytest.approx(0.998, abs=1e-3)
    assert metrics.accuracy(test["ytest"], model.predict(test["Xtest"])) >= 0.985


def test_more_rows_than_a_working_set():
    X, y = (a[:3000] for a in datasets.a9a().values())
    model, expected = svm.fit(X, y, kernel="rbf", gamma=0.05), SVC(gamma=0.05).fit(X, y)
    best = objectives.kernel_dual(expected.support_vectors_, expected.dual_coef_[0], 0.05)
    assert objectives.kernel_dual(model.support_vectors, model.dual_coef, 0.05) == pytest.approx(best, rel=1e-5)
    assert abs(model.dual_coef).max() <= 1
    assert abs(model.dual_coef.sum()) < 1e-3


def test_one_far_row_does_not_spoil_the_kernels_gradient_in_the_others():
    B = np.float32(np.random.default_rng(0).normal(size=(120, 3)))
    A = np.vstack([np.full((1, 3), 9999999, np.float32), B[:7]])
    d = np.float64(A)[:, None] - B
    expected = np.sum(-0.6 * d * np.exp(-0.3 * np.sum(d * d, axis=2, keepdims=True)), axis=1)
    assert_close(jax.grad(lambda A: svm.rbf_kernel(A, B, 0.3).sum())(A), expected, 1e-5)


def test_a_kernel_that_overflows_is_named():
    with pytest.raises(ValueError, match="The kernel overflows float32"):
        svm.fit(*sklearn.datasets.load_iris(return_X_y=True), kernel=lambda a, b: (4000 * a @ b.T) ** 7)

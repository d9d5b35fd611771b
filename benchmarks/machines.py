"""The contenders among support vector machines. scikit-learn's are LIBSVM and LIBLINEAR."""

import importlib

import numpy as np

from benchmarks.contenders import Call, Result

GAMMA, TRAINING_ROWS = 0.05, 16_000
_fitted = {}


def linear(library, data, solver=None, tol=None, jit=False):
    X, y = data["X"], data["y"]
    if library == "jaxml":
        from jaxml import svm

        return Call(svm.fit, X, y, jit=jit)
    from sklearn.svm import LinearSVC

    # LIBLINEAR penalises the intercept. Scaling it up weakens that penalty, and slows the solver.
    scaling = float(solver.split("×")[1])
    model = LinearSVC(loss="hinge", tol=tol, intercept_scaling=scaling, max_iter=10**6, random_state=0)
    return lambda: (model.fit(X, y).coef_[0], model.intercept_[0])


def _kernel_fit(library, data, tol):
    X, y = data["X"][:TRAINING_ROWS], data["y"][:TRAINING_ROWS]
    if library == "jaxml":
        from jaxml import svm

        return lambda: svm.fit(X, y, kernel="rbf", gamma=GAMMA)
    module = importlib.import_module("sklearnex.svm" if library == "intelex" else "sklearn.svm")
    return lambda: module.SVC(gamma=GAMMA, tol=tol, cache_size=2000).fit(X, y)


def kernel(library, data, solver=None, tol=None):
    fit = _kernel_fit(library, data, tol)

    def arrays():
        model = fit()
        if library == "jaxml":
            return Result(model, lambda model: model.params[:2])
        return model.support_vectors_, model.dual_coef_[0]

    return arrays


def kernel_scores(library, data, solver=None):
    """Each library scores the other rows with a model of its own, fitted once."""
    if library not in _fitted:
        _fitted[library] = _kernel_fit(library, data, 1e-3)()
    model, X = _fitted[library], data["X"][TRAINING_ROWS:]
    dual = model.params[1] if library == "jaxml" else model.dual_coef_[0]
    return lambda: (np.asarray(model.decision_function(X)), dual)

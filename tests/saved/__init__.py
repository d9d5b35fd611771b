"""Files of each format version, which every later release must open. Never write a released version's files again.

`python -m tests.saved FOLDER` writes the files of the current version, with what their models gave.
"""

import datetime
import functools

import jax
import numpy as np
import pandas as pd

import jaxml
from jaxml import cofi, features

_ROWS = np.arange(24)
X = pd.DataFrame({"a": np.cos(_ROWS) + _ROWS % 3, "b": np.sin(2 * _ROWS) + _ROWS % 2, "größe": _ROWS % 5 * 10.0})
TABLE = X.assign(a=X.a.mask(_ROWS == 3), kind=np.array(["p", "q", None])[_ROWS % 3])
DOSES = pd.DataFrame({"dose": pd.Categorical(["high", "NA", "low", None], ["NA", "low", "high"], ordered=True)})
TWO, THREE = np.array(["no", "yes"])[_ROWS % 2], 2**40 + _ROWS % 3
DAYS = [datetime.date(2020, 1, 1 + i % 3) for i in _ROWS]
USERS, ITEMS = np.array(list("uvwxyz"))[_ROWS % 6], 2**41 + (_ROWS // 6 + _ROWS % 6) % 7


def _ratings():
    return cofi.Ratings.from_triples(USERS, ITEMS, 1 + _ROWS % 5)


def _classified(model, X=X):
    return model.decision_function(X), model.predict(X), model.feature_names


def _summarised(y):
    return lambda model: (model.predict(X), model.summary(X, y).std_error, model.summary(X, y).names)


def _quantized(model):
    return model.decode(model.encode(X)), model.search(X, model.encode(X), 2)[1], model.feature_names


def _recommended(model):
    newer = model.fold_in(cofi.Ratings.from_triples(["new"], ITEMS[:1], [5]))
    return model.predict(USERS, ITEMS), *model.recommend(["u", "z"], 2), newer.predict("new", ITEMS)


_CHAIN = jaxml.chain(
    features.encode, features.standardize, functools.partial(features.polynomial, degree=2), jaxml.logistic.fit
)

_STUDY = jaxml.chain(
    features.on("a", features.power),
    features.on("b", features.splines),
    functools.partial(features.encode, min_count=9, flag_missing=True),
    jaxml.svm.fit,
)
TEXTS = ["Größe and weight", "weight and height", ""]
MARKED = ["पानी and cafe\u0301", "ठंडा पानी and café", "किताब"]

# How each model is fitted, and what is asked of it.
MODELS = {
    "logistic": (
        lambda: jaxml.logistic.fit(X, TWO, class_weight={"yes": 2}, max_steps=30, history=True),
        _summarised(TWO),
    ),
    "softmax": (lambda: jaxml.softmax.fit(X, THREE), _classified),
    "linear": (lambda: jaxml.linear.fit(X, _ROWS, l2=1.0), _summarised(_ROWS)),
    "glm": (lambda: jaxml.glm.fit(X, _ROWS, family=jaxml.glm.tweedie(1.5), l2=[1, 2, 3]), _summarised(_ROWS)),
    "svm-linear": (lambda: jaxml.svm.fit(X, TWO), _classified),
    "svm-rbf": (lambda: jaxml.svm.fit(X, THREE, kernel="rbf"), _classified),
    "svm-landmarks": (lambda: jaxml.svm.fit(X, THREE, kernel="rbf", landmarks=5), _classified),
    "gaussian": (lambda: jaxml.gaussian.fit(X), lambda m: (m.log_prob(X),)),
    "gda": (lambda: jaxml.gda.fit(X, DAYS, covariance="full"), _classified),
    "naive_bayes": (
        lambda: jaxml.naive_bayes.fit(TABLE, TWO, kind=["gaussian", "bernoulli", "multinomial", "categorical"]),
        lambda m: _classified(m, TABLE),
    ),
    "mixture": (lambda: jaxml.mixture.fit(X, 2, covariance="diag"), lambda m: (m.log_prob(X), m.bic(X))),
    "kmeans": (lambda: jaxml.kmeans.fit(X, 3, metric="cosine"), lambda m: (m.transform(X), m.restart_costs)),
    "sweep": (lambda: jaxml.kmeans.sweep(X, [2, 3]), lambda s: (s.scores, s.best, s.models[1].transform(X))),
    "pca": (lambda: jaxml.pca.fit(X, 2, whiten=True), lambda m: (m.transform(X), m.explained_ratio)),
    "quantize": (lambda: jaxml.quantize.fit(X.a, 3), lambda m: (m.decode(m.encode(X.a)),)),
    "product": (lambda: jaxml.quantize.product(X, 2, levels=3), _quantized),
    "residual": (lambda: jaxml.quantize.residual(X, 2, levels=3), _quantized),
    "alpha": (
        lambda: jaxml.glm.fit(X, _ROWS**2 % 17, family=jaxml.glm.negative_binomial(), bounds=(-9, 9)),
        lambda m: (m.alpha, m.leave_one_out(X, _ROWS**2 % 17)),
    ),
    "anomaly": (lambda: jaxml.anomaly.fit(X, components=2), lambda m: (m.explain(X), m.threshold)),
    "cofi": (lambda: cofi.fit(_ratings(), 2, l2=1.0), _recommended),
    "cofi-implicit": (lambda: cofi.fit(_ratings(), 2, l2=1.0, implicit=True), _recommended),
    "posterior": (
        lambda: cofi.posterior(_ratings(), 2).fold_in(cofi.Ratings.from_triples(["t"], ITEMS[:1], [5])),
        lambda m: (*_recommended(m), m.predict_std([["t"], ["u"], ["?"]], ITEMS), m.predict("t", ITEMS, clip=True)),
    ),
    "chain": (lambda: _CHAIN(TABLE, TWO), lambda m: (*_classified(m, TABLE), m.steps[-1].feature_names)),
    "encoder": (lambda: features.encode(DOSES, drop_first=True), lambda m: (m.transform(DOSES), m.output_names)),
    "study": (
        lambda: jaxml.selection.calibrate(_STUDY, TABLE, TWO, method="isotonic", folds=2),
        lambda m: _classified(m, TABLE),
    ),
    "text": (lambda: features.tfidf(TEXTS, ngrams=2), lambda m: (m.transform(TEXTS).toarray(), m.vocabulary)),
    "words": (
        lambda: features.tfidf(MARKED, ngrams=2, stop_words=["and"], max_features=5),
        lambda m: (m.transform(MARKED).toarray(), m.vocabulary),
    ),
    "gaps": (lambda: jaxml.pca.fit(TABLE.iloc[:, :3], 1, allow_missing=True), lambda m: (m.transform(TABLE),)),
    "batch": (lambda: jax.vmap(lambda l2: jaxml.softmax.fit(X, DAYS, l2=l2))(np.array([1.0, 9.0])), _classified),
}


def answers(name, model):
    """As lists of floats or of text."""
    outputs = map(np.ravel, MODELS[name][1](model))
    return [[float(f"{v:.7g}") for v in a] if a.dtype.kind == "f" else list(map(str, a)) for a in outputs]

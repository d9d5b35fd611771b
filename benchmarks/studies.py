"""Whole studies, as scripts for jaxml and for its peer. Each reads `FILE`, and prints its result."""

from typing import NamedTuple


class Study(NamedTuple):
    title: str
    file: str
    ours: str
    theirs: str
    target: float  # our time over the peer's, at most


_PASSENGERS = """
import numpy as np, pandas as pd
table = pd.read_csv(FILE)
X = table[["pclass", "sex", "age", "sibsp", "parch", "fare", "embarked", "deck"]]
y, test = table["survived"].to_numpy(), np.arange(len(table)) % 4 == 0
penalties = np.logspace(-2, 3, 12)
"""
_SEARCH = Study(
    "a table with text and gaps: a chain, 12 penalties × 5 folds, four metrics",
    "tables/titanic.csv",
    _PASSENGERS
    + """
import jaxml
from jaxml import features, logistic, metrics, selection
fit = jaxml.chain(features.encode, features.standardize, logistic.fit)
model = selection.cross_validate(fit, X[~test], y[~test], grid={"l2": penalties}, metric="log_loss").model
""",
    _PASSENGERS
    + """
from sklearn import compose, impute, linear_model, metrics, model_selection, pipeline, preprocessing
text = ["sex", "embarked", "deck"]
one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
encode = compose.make_column_transformer((one_hot, text), remainder=impute.SimpleImputer(strategy="median"))
steps = pipeline.make_pipeline(encode, preprocessing.StandardScaler(), linear_model.LogisticRegression())
grid = {"logisticregression__C": 1 / penalties}
model = model_selection.GridSearchCV(steps, grid, scoring="neg_log_loss").fit(X[~test], y[~test])
metrics.accuracy, metrics.f1, metrics.roc_auc = metrics.accuracy_score, metrics.f1_score, metrics.roc_auc_score
""",
    1.5,
)
_SCORES = """
labels, p = model.predict(X[test]), np.asarray(model.predict_proba(X[test]))[:, 1]
scores = [metrics.accuracy(y[test], labels), metrics.f1(y[test], labels)]
scores += [metrics.log_loss(y[test], p), metrics.roc_auc(y[test], p)]
print(f"AUC {float(scores[-1]):.3f}")
"""

_WINES = """
import numpy as np
X = np.loadtxt(FILE, delimiter=";", skiprows=1)[:900, :7]
"""
_SEGMENTS = Study(
    "segments of 900 × 7: standardise, k-means for k=2..8, mixtures for k=2..6 with 3 starts, PCA",
    "tables/winequality-red.csv",
    _WINES
    + """
from jaxml import features, kmeans, mixture, pca
Z = features.standardize(X).transform(X)
k = kmeans.sweep(Z, range(2, 9)).best
bic = min(float(mixture.fit(Z, k, restarts=3).bic(Z)) for k in range(2, 7))
plane = np.asarray(pca.fit(Z, 2).transform(Z))
print(f"BIC {bic:.0f}")
""",
    _WINES
    + """
from sklearn import cluster, decomposition, metrics, mixture, preprocessing
Z = preprocessing.StandardScaler().fit_transform(X)
labels = {k: cluster.KMeans(k, n_init=4, random_state=0).fit_predict(Z) for k in range(2, 9)}
k = max(labels, key=lambda k: metrics.silhouette_score(Z, labels[k]))
bic = min(mixture.GaussianMixture(k, n_init=3, random_state=0).fit(Z).bic(Z) for k in range(2, 7))
plane = decomposition.PCA(2).fit_transform(Z)
print(f"BIC {bic:.0f}")
""",
    2,
)

_RATINGS = """
import numpy as np, pandas as pd
table = pd.read_csv(FILE)[["userId", "movieId", "rating"]]
train, test = table[table.index % 5 > 0], table[table.index % 5 == 0]
"""
_FILMS = Study(
    "MovieLens: fit, RMSE and one user's top 10, beside Surprise",
    "ml-latest-small/ratings.csv",
    _RATINGS
    + """
from jaxml import cofi, metrics
model = cofi.fit(cofi.Ratings.from_triples(train.userId, train.movieId, train.rating), 32)
rmse = metrics.rmse(test.rating, model.predict(test.userId, test.movieId))
best = np.asarray(model.recommend(1, 10)[0])
print(f"RMSE {float(rmse):.3f}")
""",
    _RATINGS
    + """
import surprise
known = surprise.Dataset.load_from_df(train, surprise.Reader(rating_scale=(0.5, 5))).build_full_trainset()
model = surprise.SVD(80, 40, lr_all=0.01, reg_all=0.08, random_state=0).fit(known)  # its quickest way to a like RMSE
rmse = surprise.accuracy.rmse(model.test(list(test.itertuples(index=False))), verbose=False)
unseen = set(train.movieId) - set(train.movieId[train.userId == 1])
best = sorted(unseen, key=lambda film: -model.predict(1, film).est)[:10]
print(f"RMSE {rmse:.3f}")
""",
    1,
)

_MESSY_TABLE = (
    _PASSENGERS
    + """
import io, matplotlib.figure
groups = (table["fare"].astype(str) + table["embarked"].fillna("")).to_numpy()[~test]  # those who shared a ticket
X, y, X_test, y_test = X[~test], y[~test], X[test], y[test]
figure = matplotlib.figure.Figure()
axes = figure.subplots(2, 2).ravel()
"""
)
_MESSY = Study(
    "a messy table: power transforms, a search on grouped folds, a calibrated SVM, importances and four pictures",
    "tables/titanic.csv",
    _MESSY_TABLE
    + """
import functools, jaxml
from jaxml import features, logistic, metrics, plot, selection, svm
steps = features.on(["age", "fare"], features.power), features.encode, features.standardize
search = selection.cross_validate(
    jaxml.chain(*steps, logistic.fit), X, y, grid={"l2": penalties[::2]}, groups=groups,
    metric=["log_loss", "roc_auc", "f1"],
)
model = selection.calibrate(jaxml.chain(*steps, svm.fit), X, y, groups=groups, kernel="rbf")
p, labels = model.predict_proba(X_test), model.predict(X_test)
report = str(metrics.report(y_test, labels))
plot.coefficients(selection.permutation_importance(model, X_test, y_test), ax=axes[0])
plot.roc(y_test, p, ax=axes[1]), plot.calibration(y_test, p, ax=axes[2]), plot.confusion(y_test, labels, ax=axes[3])
figure.savefig(io.BytesIO())
print(f"Brier {float(metrics.brier(y_test, p)):.3f}")
""",
    _MESSY_TABLE
    + """
from sklearn import calibration, compose, impute, inspection, linear_model, metrics, model_selection, pipeline
from sklearn import preprocessing, svm
median = impute.SimpleImputer(strategy="median")
steps = compose.make_column_transformer(
    (pipeline.make_pipeline(preprocessing.PowerTransformer(), median), ["age", "fare"]),
    (preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["sex", "embarked", "deck"]),
    remainder=median,
), preprocessing.StandardScaler()
folds = list(model_selection.StratifiedGroupKFold().split(X, y, groups))
search = model_selection.GridSearchCV(
    pipeline.make_pipeline(*steps, linear_model.LogisticRegression()), {"logisticregression__C": 1 / penalties[::2]},
    cv=folds, scoring=["neg_log_loss", "roc_auc", "f1"], refit="neg_log_loss",
).fit(X, y)
machine = pipeline.make_pipeline(*steps, svm.SVC())
model = calibration.CalibratedClassifierCV(machine, cv=folds, ensemble=False).fit(X, y)
p, labels = model.predict_proba(X_test)[:, 1], model.predict(X_test)
report = metrics.classification_report(y_test, labels)
found = inspection.permutation_importance(model, X_test, y_test, random_state=0)
axes[0].errorbar(found.importances_mean, X.columns, xerr=found.importances_std, fmt="o")
metrics.RocCurveDisplay.from_predictions(y_test, p, ax=axes[1])
calibration.CalibrationDisplay.from_predictions(y_test, p, n_bins=10, ax=axes[2])
metrics.ConfusionMatrixDisplay.from_predictions(y_test, labels, ax=axes[3], colorbar=False)
figure.savefig(io.BytesIO())
print(f"Brier {metrics.brier_score_loss(y_test, p):.3f}")
""",
    2,
)

_MESSAGES = """
import numpy as np
labels, texts = np.array([line.rstrip("\\n").split("\\t") for line in open(FILE, encoding="utf-8")], object).T
test = np.arange(len(texts)) % 4 == 0
"""
_TEXT = Study(
    "text: TF-IDF and logistic regression, 100 latent axes, and cosine k-means with k=20",
    "sms-spam/SMSSpamCollection",
    _MESSAGES
    + """
import jaxml
from jaxml import features, kmeans, logistic, metrics, pca
model = jaxml.chain(features.tfidf, logistic.fit)(texts[~test], labels[~test], l2=0.1)
accuracy = metrics.accuracy(labels[test], model.predict(texts[test]))
rows = features.tfidf(texts).transform(texts)
axes, clusters = pca.fit(rows, 100, center=False).transform(rows), kmeans.fit(rows, 20, metric="cosine").predict(rows)
print(f"accuracy {float(accuracy):.3f}")
""",
    _MESSAGES
    + """
from sklearn import cluster, decomposition, feature_extraction, linear_model, pipeline
tfidf = feature_extraction.text.TfidfVectorizer
model = pipeline.make_pipeline(tfidf(), linear_model.LogisticRegression(C=10)).fit(texts[~test], labels[~test])
rows = tfidf().fit_transform(texts)
axes = decomposition.TruncatedSVD(100, random_state=0).fit_transform(rows)
clusters = cluster.KMeans(20, n_init=4, random_state=0).fit_predict(rows)
print(f"accuracy {model.score(texts[test], labels[test]):.3f}")
""",
    2,
)

_FIGURE = """
import io, matplotlib.figure
ax = matplotlib.figure.Figure().subplots()
"""
_PICTURED = Study(
    "the same segments, by two sweeps that end in a picture",
    _SEGMENTS.file,
    _WINES
    + _FIGURE
    + """
import jaxml
from jaxml import features, kmeans, mixture, plot
model = jaxml.chain(features.standardize, kmeans.sweep)(X, range(2, 9)).best_model
bic = jaxml.chain(features.standardize, mixture.sweep)(X, range(2, 7), restarts=3).best_model.bic(X)
plot.clusters(model, X, ax=ax).figure.savefig(io.BytesIO())
print(f"BIC {float(bic):.0f}")
""",
    _SEGMENTS.theirs
    + _FIGURE
    + """
ax.legend(*ax.scatter(*plane.T, c=labels[k]).legend_elements()).figure.savefig(io.BytesIO())
""",
    2,
)

_SCORED = _SEARCH._replace(ours=_SEARCH.ours + _SCORES, theirs=_SEARCH.theirs + _SCORES)
STUDIES = _SCORED, _MESSY, _TEXT, _SEGMENTS, _PICTURED, _FILMS

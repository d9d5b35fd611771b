"""Three whole studies, as scripts for jaxml and for its peer. Each reads `FILE`, and prints its result."""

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

STUDIES = _SEARCH._replace(ours=_SEARCH.ours + _SCORES, theirs=_SEARCH.theirs + _SCORES), _SEGMENTS, _FILMS

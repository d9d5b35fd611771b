# %% [markdown]
# # Quickstart
#
# Each model on raw data that scikit-learn ships: the Wisconsin breast cancer table (Wolberg, Street and
# Mangasarian) and the handwritten digits (Alpaydin and Kaynak), both from the UCI repository, and the diabetes
# table (Efron, Hastie, Johnstone and Tibshirani).

# %%
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits

from jaxml import (
    anomaly,
    cofi,
    gaussian,
    gda,
    glm,
    kmeans,
    linear,
    logistic,
    metrics,
    mixture,
    naive_bayes,
    pca,
    quantize,
    softmax,
    svm,
)

rng = np.random.default_rng(0)


def split(X, y):
    held = rng.random(len(X)) < 0.3
    return X[~held], y[~held], X[held], y[held]


def show(name, data, fit, measure, quality):
    """Fit twice, since the first call may compile, and print a row of the table."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        model = jax.block_until_ready(fit())
        seconds.append(time.perf_counter() - start)
    converged = bool(np.all(model.info.converged))
    print(
        f"{name:16}{data:15}{measure:24}{quality(model):8.3f}{seconds[0]:9.2f} s{1e3 * seconds[1]:7.0f} ms  {converged}"
    )
    return model


print(f"{'model':16}{'data':15}{'measure':24}{'value':>8}{'first call':>11}{'warm':>10}  converged")

# %% Classifiers need no scaling, though these columns range from 0.001 to 4,000.
X, y, X_test, y_test = split(*load_breast_cancer(return_X_y=True))
pixels, digit, pixels_test, digit_test = split(*load_digits(return_X_y=True))


def cancer_auc(model):
    return metrics.roc_auc(y_test, model.decision_function(X_test))


def digit_accuracy(model):
    return metrics.accuracy(digit_test, model.predict(pixels_test))


show("logistic", "breast cancer", lambda: logistic.fit(X, y), "held-out ROC AUC", cancer_auc)
show("softmax", "digits", lambda: softmax.fit(pixels, digit), "held-out accuracy", digit_accuracy)
show("svm", "breast cancer", lambda: svm.fit(X, y), "held-out ROC AUC", cancer_auc)
show("svm, Gaussian", "digits", lambda: svm.fit(pixels, digit, kernel="rbf"), "held-out accuracy", digit_accuracy)
show("gda", "digits", lambda: gda.fit(pixels, digit), "held-out accuracy", digit_accuracy)
show(
    "naive_bayes",
    "digits",
    lambda: naive_bayes.fit(pixels, digit, kind="multinomial"),
    "held-out accuracy",
    digit_accuracy,
)

# %% Least squares, and the lasso.
patients, progress, patients_test, progress_test = split(*load_diabetes(return_X_y=True, scaled=False))


def diabetes_r2(model):
    return metrics.r2(progress_test, model.predict(patients_test))


show("linear", "diabetes", lambda: linear.fit(patients, progress), "held-out R²", diabetes_r2)
show("linear, l1", "diabetes", lambda: linear.fit(patients, progress, l1=1000), "held-out R²", diabetes_r2)
show("glm, gamma", "diabetes", lambda: glm.fit(patients, progress, family="gamma"), "held-out R²", diabetes_r2)

# %% Forty penalties are one call under `vmap`.
penalties = np.logspace(-3, 4, 40)


def held_out_losses(models):
    return jax.vmap(lambda model: logistic.cost(model.params, X_test, y_test))(models)


fit_path = jax.vmap(lambda l2: logistic.fit(X, y, l2=l2))
path = show(
    "40 × logistic",
    "breast cancer",
    lambda: fit_path(penalties),
    "least held-out log-loss",
    lambda m: held_out_losses(m).min(),
)

# %% A Gaussian of the benign tumours finds the malignant ones unlikely.
show(
    "gaussian",
    "breast cancer",
    lambda: gaussian.fit(X[y == 1]),
    "held-out ROC AUC",
    lambda model: metrics.roc_auc(y_test, model.log_prob(X_test)),
)

# %% A robust detector finds them too, though it is fitted on both kinds and sees no label.
show(
    "anomaly, robust",
    "breast cancer",
    lambda: anomaly.fit(X, robust=True),
    "held-out ROC AUC",
    lambda model: metrics.roc_auc(y_test == 0, model.anomaly_score(X_test)),
)


# %% k-means finds the digits without their labels, and so does a mixture of their principal components.
def agreement(rows):
    return lambda model: metrics.adjusted_rand(digit, model.predict(rows))


clusters = show("kmeans", "digits", lambda: kmeans.fit(pixels, 10), "adjusted Rand index", agreement(pixels))
principal = show("pca", "digits", lambda: pca.fit(pixels, retain=0.9), "components for 90%", lambda m: m.n_components)
reduced = principal.transform(pixels)
show("mixture", "digits", lambda: mixture.fit(reduced, 10), "adjusted Rand index", agreement(reduced))

# %% Four levels store a pixel in two bits.
show("quantize", "digits", lambda: quantize.fit(pixels, 4), "RMSE at 2 bits", lambda m: m.info.cost**0.5)

# %% Collaborative filtering fills in hidden pixels: an image is a user, and a pixel an item.
hidden = rng.random(pixels_test.shape) < 0.3
ratings = cofi.Ratings.from_matrix(pixels_test, ~hidden, rows="users")
factors = show(
    "cofi",
    "digits",
    lambda: cofi.fit(ratings, 16, l2=40),
    "RMSE of hidden pixels",
    lambda model: metrics.rmse(pixels_test[hidden], model.predict(*np.nonzero(hidden))),
)

# %%
figure, axes = plt.subplot_mosaic([["path", "centroids"], ["path", "filled"]], figsize=(10, 4.2), layout="constrained")
axes["path"].semilogx(penalties, held_out_losses(path), marker=".")
axes["path"].set(title="logistic: 40 penalties in one vmap", xlabel="l2", ylabel="held-out log-loss")
filled = factors.predict(np.arange(10)[:, None], np.arange(64))
pictures = {
    "centroids": ("kmeans: the 10 centroids", [clusters.centroids]),
    "filled": ("cofi: hidden pixels, and filled in", [np.where(hidden, np.nan, pixels_test)[:10], filled]),
}
for name, (title, rows) in pictures.items():
    tiles = np.block([list(np.reshape(row, (-1, 8, 8))) for row in rows])
    axes[name].imshow(tiles, cmap=plt.get_cmap("gray_r").with_extremes(bad="#f3c08b"), vmin=0, vmax=16)
    axes[name].set(title=title, xticks=[], yticks=[])
file = Path("notebooks/output/quickstart.png")
file.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(file, dpi=110)
print(f"\nSaved {file}")

"""The objectives in float64, from plain formulas. They judge every contender, and the tests use them too."""

import numpy as np
import scipy.special
import scipy.stats


def linear(coef, intercept, X, y, l2=1.0, w=None, l1=0.0):
    """The cost of logistic regression if `coef` is a vector, else of softmax regression."""
    coef, w = np.asarray(coef, float), np.ones(len(y)) if w is None else np.asarray(w, float)
    z = X.astype(float) @ coef + np.asarray(intercept, float)
    z = np.stack([np.zeros_like(z), z], axis=1) if z.ndim == 1 else z
    losses = -scipy.special.log_softmax(z, axis=1)[np.arange(len(z)), y]
    return (w @ losses + l2 / 2 * np.sum(coef**2) + l1 * np.abs(coef).sum()) / w.sum()


def _mean_by_parts(of_rows, X):
    return sum(of_rows(np.asarray(X[i : i + 10_000], float)).sum() for i in range(0, len(X), 10_000)) / len(X)


def distortion(centroids, X):
    centroids = np.asarray(centroids, float)
    points = centroids - centroids[0]

    def errors(x):
        nearest = np.argmin(np.sum(points**2, axis=1) - 2 * (x - centroids[0]) @ points.T, axis=1)
        return (x - centroids[nearest]) ** 2

    return _mean_by_parts(errors, X)


def shared_gaussians(priors, means, cov, X, y):
    deviations = np.asarray(X, float) - np.asarray(means, float)[y]
    densities = scipy.stats.multivariate_normal(cov=np.asarray(cov, float)).logpdf(deviations)
    priors = np.asarray(priors, float)
    return -np.mean(densities + np.log(priors / priors.sum())[y])


def mixture(weights, means, cov, X):
    parts = zip(*(np.asarray(a, float) for a in (weights, means, cov)), strict=True)
    joint = [np.log(w / np.sum(weights)) + scipy.stats.multivariate_normal(mean, c).logpdf(X) for w, mean, c in parts]
    return -np.mean(scipy.special.logsumexp(joint, axis=0))


def reconstruction(components, mean, X):
    components = np.asarray(components, float)
    return _mean_by_parts(lambda x: (x - mean - (x - mean) @ components.T @ components) ** 2, X)


def independent_gaussians(priors, means, variances, X, y):
    priors, means, variances = (np.asarray(a, float) for a in (priors, means, variances))
    misfit = ((X - means[y]) ** 2 / variances[y]).sum(axis=1) + np.log(2 * np.pi * variances).sum(axis=1)[y]
    return np.mean(misfit / 2 - np.log(priors / priors.sum())[y])


def least_squares(coef, intercept, X, y, l2, l1):
    coef = np.asarray(coef, float)
    residuals = X.astype(float) @ coef + intercept - y
    return (residuals @ residuals / 2 + l2 / 2 * coef @ coef + l1 * np.abs(coef).sum()) / len(y)


def word_counts(shares, X, y):
    """The negative log posterior of each class's `shares` of the words, under a smoothing of 1."""
    shares = np.asarray(shares, float)
    counts = np.eye(len(shares))[y].T @ X.astype(float)
    return -np.sum((counts + 1) * np.log(shares / shares.sum(axis=1, keepdims=True))) / len(y)


def central_determinant(mean, cov, X):
    """The n-th root of the determinant of the covariance of the half of the rows that are nearest."""
    (m, n), X = X.shape, np.asarray(X, float)
    nearest = np.argsort(-scipy.stats.multivariate_normal(mean, cov).logpdf(X))[: (m + n + 1) // 2]
    return np.exp(np.linalg.slogdet(np.cov(X[nearest].T))[1] / n)


def quantisation(codebook, x):
    levels = np.sort(np.asarray(codebook, float))
    return np.mean((x - levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, x)]) ** 2)


def held_out_rmse(result, data):
    """Of predictions kept within the range of the ratings. An unknown id has factors and offset 0."""

    def rows(ids, factors, offsets, wanted):
        places = dict(zip(np.asarray(ids).tolist(), range(len(ids)), strict=True))
        table = np.vstack([np.column_stack([factors, offsets]), np.zeros(factors.shape[1] + 1)])
        return table[[places.get(i, -1) for i in wanted.tolist()]]

    users, items = rows(*result[:3], data["test_users"]), rows(*result[3:6], data["test_items"])
    predictions = np.sum(users[:, :-1] * items[:, :-1], axis=1) + users[:, -1] + items[:, -1] + result[6]
    return np.sqrt(np.mean((predictions.clip(data["values"].min(), data["values"].max()) - data["test_values"]) ** 2))


def implicit_feedback(x, theta, users, items, values, l2):
    x, theta = np.asarray(x, float), np.asarray(theta, float)
    scores = np.concatenate(
        [np.vecdot(x[i], theta[u]) for i, u in zip(*(np.array_split(a, 64) for a in (items, users)), strict=True)]
    )
    rated = np.sum((1 + values) * (1 - scores) ** 2 - scores**2)
    return (np.sum((x.T @ x) * (theta.T @ theta)) + rated + l2 * (np.sum(x**2) + np.sum(theta**2))) / 2


def recommended(lists, item_factors, user_factors, users, items, values):
    """Minus the mean score of the items in `lists`; infinite if one is rated or repeated."""
    pairs = np.arange(len(lists))[:, None] * len(item_factors) + lists
    if np.isin(pairs, users * len(item_factors) + items).any() or len(np.unique(pairs)) < pairs.size:
        return np.inf
    return -np.mean(np.einsum("unr,ur->un", item_factors[lists], user_factors, dtype=float))


def hinge(coef, intercept, X, y, C=1.0):
    coef, intercept = np.asarray(coef, float), np.asarray(intercept, float)
    return C * np.maximum(1 - (2 * y - 1) * (X.astype(float) @ coef + intercept), 0).sum() + coef @ coef / 2


def gaussian_expansion(X, vectors, coef, gamma):
    vectors, coef = np.asarray(vectors, float), np.asarray(coef, float)

    def of_part(x):
        return np.exp(gamma * (2 * x @ vectors.T - np.sum(x**2, axis=1)[:, None] - np.sum(vectors**2, axis=1))) @ coef

    return np.concatenate([of_part(x) for x in np.array_split(np.asarray(X, float), len(X) // 1000 + 1)])


def kernel_dual(vectors, coef, gamma):
    """The dual objective, with the sign that LIBSVM minimises."""
    coef = np.asarray(coef, float)
    return coef @ gaussian_expansion(vectors, vectors, coef, gamma) / 2 - np.abs(coef).sum()


def cosine_distortion(centroids, X):
    """Of sparse rows of length 1."""
    centroids = np.asarray(centroids, float)
    return np.mean(2 - 2 * (X @ (centroids.T / np.linalg.norm(centroids, axis=1))).max(axis=1))


def sparse_reconstruction(components, mean, X):
    components, mean, X = np.asarray(components, float), np.asarray(mean, float), X.astype(float)
    z, total = X @ components.T - components @ mean, X.power(2).sum() - np.sum(2 * X @ mean - mean @ mean)
    return (total - np.sum(z * (2 * z - z @ components @ components.T))) / X.shape[0]

"""The objectives in float64, from plain formulas. They judge every contender, and the tests use them too."""

import numpy as np
import scipy.special
import scipy.stats
from scipy.spatial.distance import cdist


def linear(coef, intercept, X, y, l2=1.0, w=None):
    """The cost of logistic regression if `coef` is a vector, else of softmax regression."""
    coef, w = np.asarray(coef, float), np.ones(len(X)) if w is None else np.asarray(w, float)
    z = np.asarray(X, float) @ coef + np.asarray(intercept, float)
    z = np.stack([np.zeros_like(z), z], axis=1) if z.ndim == 1 else z
    losses = -scipy.special.log_softmax(z, axis=1)[np.arange(len(z)), y]
    return (w @ losses + l2 / 2 * np.sum(coef**2)) / w.sum()


def distortion(centroids, X):
    parts = np.array_split(np.asarray(X, float), len(X) // 10_000 + 1)
    return sum(cdist(part, np.asarray(centroids, float), "sqeuclidean").min(axis=1).sum() for part in parts) / len(X)


def shared_gaussians(priors, means, cov, X, y):
    deviations = np.asarray(X, float) - np.asarray(means, float)[y]
    densities = scipy.stats.multivariate_normal(cov=np.asarray(cov, float)).logpdf(deviations)
    priors = np.asarray(priors, float)
    return -np.mean(densities + np.log(priors / priors.sum())[y])

"""Each algorithm as one would write it in plain PyTorch: the baseline on a device where no peer runs."""

import os

import numpy as np


def _timed(algorithm):
    """A contender from `algorithm(torch, tol, **tensors)`. Moving the data and the results is part of its time."""

    def contender(data, solver=None, tol=None):
        import torch

        device = "cuda" if os.environ.get("JAX_PLATFORMS") == "cuda" else "cpu"

        def fit():
            tensors = {name: torch.as_tensor(np.asarray(a), device=device) for name, a in data.items()}
            return tuple(a.detach().cpu().numpy() for a in algorithm(torch, tol or 1e-10, **tensors))

        return fit

    return contender


def _newton(torch, tol, X, y, counts):
    """Logistic regression for each row of `counts`, on centred columns."""
    mean = X.mean(0)
    A = torch.cat([X - mean, torch.ones_like(X[:, :1])], 1)
    ridge, theta = torch.ones_like(A[0]), A.new_zeros(len(counts), A.shape[1])
    ridge[-1] = 0
    for _ in range(50):
        p = torch.sigmoid(theta @ A.T)
        grad = (counts * (p - y)) @ A + ridge * theta
        step = torch.linalg.solve((A.T * (counts * p * (1 - p))[:, None]) @ A + torch.diag(ridge), grad)
        theta -= step
        if (grad * step).sum(1).max() < tol * len(X):
            break
    return theta[:, :-1], theta[:, -1] - theta[:, :-1] @ mean


@_timed
def linear(torch, tol, X, y):
    classes = int(y.max()) + 1
    if classes == 2:
        return [a[0] for a in _newton(torch, tol, X, y, X.new_ones(1, len(X)))]
    mean = X.mean(0)
    X, coef, intercept = X - mean, X.new_zeros(X.shape[1], classes), X.new_zeros(classes)
    optimizer = torch.optim.LBFGS(
        [coef.requires_grad_(), intercept.requires_grad_()],
        max_iter=5000,
        tolerance_grad=tol,
        tolerance_change=0,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def cost():
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(X @ coef + intercept, y) + (coef**2).sum() / (2 * len(X))
        value.backward()
        return value

    optimizer.step(cost)
    return coef, intercept - mean @ coef


bootstrap = _timed(_newton)


@_timed
def lloyd(torch, tol, X, y, starts):
    def nearest(centroids):
        return torch.addmm((centroids**2).sum(1), X, centroids.T, alpha=-2).min(1)

    def run(centroids):
        for _ in range(20):
            labels = nearest(centroids).indices
            counts = torch.bincount(labels, minlength=len(centroids))[:, None]
            means = torch.zeros_like(centroids).index_add_(0, labels, X) / counts.clamp(min=1)
            centroids = torch.where(counts > 0, means, centroids)
        return centroids

    return [min(map(run, starts), key=lambda centroids: float(nearest(centroids).values.double().sum()))]


def _class_means(torch, X, y):
    members = torch.nn.functional.one_hot(y).to(X.dtype).T
    return members.mean(1), members @ X / members.sum(1, keepdim=True), members


@_timed
def discriminant(torch, tol, X, y, starts):
    priors, means, _ = _class_means(torch, X, y)
    d = X - means[y]
    return priors, means, d.T @ d / len(X)


@_timed
def independent_gaussians(torch, tol, X, y, starts):
    priors, means, members = _class_means(torch, X, y)
    return priors, means, members @ (X - means[y]) ** 2 / members.sum(1, keepdim=True)


@_timed
def em(torch, tol, X, y, starts):
    means = starts[0]
    k, n = means.shape
    weights, cov = X.new_full((k,), 1 / k), torch.diag_embed(X.new_ones(k, n))
    for _ in range(20):
        factors = torch.linalg.inv(torch.linalg.cholesky(cov))
        peaks = weights.log() + factors.diagonal(dim1=1, dim2=2).log().sum(1)
        shares = torch.softmax(peaks[:, None] - (((X - means[:, None]) @ factors.mT) ** 2).sum(2) / 2, 0)
        counts = shares.sum(1)
        weights, means = counts / len(X), shares @ X / counts[:, None]
        d = X - means[:, None]
        cov = (shares[:, :, None] * d).mT @ d / counts[:, None, None]
    return weights, means, cov


@_timed
def principal_axes(torch, tol, X, y):
    d = X - X.mean(0)
    return torch.linalg.eigh(d.T @ d).eigenvectors[:, -32:].T, X.mean(0)


@_timed
def regression(torch, tol, X, y, l2, l1):
    d = X - X.mean(0)
    gram, pull = d.T @ d + torch.diag(l2 * torch.ones_like(X[0])), (y - y.mean()) @ d
    coef = ahead = torch.linalg.solve(gram, pull)
    if l1:
        rate = 1 / float(torch.linalg.eigvalsh(gram)[-1])
        for step in range(20_000):  # FISTA
            new = torch.nn.functional.softshrink(ahead - rate * (gram @ ahead - pull), rate * float(l1))
            if step % 16 == 15 and (new - ahead).abs().max() <= tol * new.abs().max():
                break
            coef, ahead = new, new + step / (step + 3) * (new - coef)
    return coef, y.mean() - X.mean(0) @ coef

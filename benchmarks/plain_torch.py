"""Large jobs as one would write them in plain PyTorch: the baseline on a device where no peer runs."""

import torch


def _newton(X, y):
    """Logistic regression, on centred columns."""
    mean = X.mean(0)
    A = torch.cat([X - mean, torch.ones_like(X[:, :1])], 1)
    ridge, theta = torch.ones_like(A[0]), torch.zeros_like(A[0])
    ridge[-1] = 0
    for _ in range(50):
        p = torch.sigmoid(A @ theta)
        grad = (p - y) @ A + ridge * theta
        step = torch.linalg.solve((A.T * (p * (1 - p))) @ A + torch.diag(ridge), grad)
        theta -= step
        if grad @ step < 1e-5 * len(X):
            break
    return theta[:-1], theta[-1] - theta[:-1] @ mean


def linear(X, y):
    classes = int(y.max()) + 1
    if classes == 2:
        return _newton(X, y)
    mean = X.mean(0)
    X, coef, intercept = X - mean, X.new_zeros(X.shape[1], classes), X.new_zeros(classes)
    optimizer = torch.optim.LBFGS(
        [coef.requires_grad_(), intercept.requires_grad_()],
        max_iter=5000,
        tolerance_grad=1e-6,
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


def lloyd(X, starts):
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


def principal_axes(X, y):
    d = X - X.mean(0)
    return torch.linalg.eigh(d.T @ d).eigenvectors[:, -32:].T, X.mean(0)


def lasso(X, y, l2, l1):
    d = X - X.mean(0)
    gram, pull = d.T @ d + torch.diag(l2 * torch.ones_like(X[0])), (y - y.mean()) @ d
    coef = ahead = torch.zeros_like(pull)
    rate = 1 / float(torch.linalg.eigvalsh(gram)[-1])
    for step in range(20_000):  # FISTA
        new = torch.nn.functional.softshrink(ahead - rate * (gram @ ahead - pull), rate * float(l1))
        if step % 16 == 15 and (new - ahead).abs().max() <= 1e-5 * new.abs().max():
            break
        coef, ahead = new, new + step / (step + 3) * (new - coef)
    return coef, y.mean() - X.mean(0) @ coef

"""The contenders for collaborative filtering. Each starts from columns of ids and values."""

import numpy as np
import scipy.sparse

from benchmarks.contenders import Call, Result

RANK, L2, SWEEPS = 32, 10.0, 10


def _columns(data):
    return data["users"], data["items"], data["values"]


def explicit(library, data, solver=None, tol=None, ours=()):
    """Output the ids, factors and offsets of the users, those of the items, and the mean."""
    if library == "jaxml":
        from jaxml import cofi

        def fit():
            model = cofi.fit(cofi.Ratings.from_triples(*_columns(data)), RANK, **dict(ours))
            x, theta, (mean, of_users, of_items) = model.params
            return Result(model, lambda model: (model.user_ids, theta, of_users, model.item_ids, x, of_items, mean))

        return fit
    import pandas as pd
    import surprise

    factors, rate, penalty = map(float, solver.split())

    def fit():  # it has no tolerance, so the number of epochs stands in for one
        table = surprise.Dataset.load_from_df(pd.DataFrame(dict(enumerate(_columns(data)))), surprise.Reader())
        train = table.build_full_trainset()
        model = surprise.SVD(int(factors), tol, lr_all=rate, reg_all=penalty, random_state=0).fit(train)
        users, items = [train.to_raw_uid(u) for u in train.all_users()], map(train.to_raw_iid, train.all_items())
        return users, model.pu, model.bu, list(items), model.qi, model.bi, train.global_mean

    return fit


def _confidences(data):
    return scipy.sparse.csr_matrix((1 + data["values"], (data["users"], data["items"])))


def _peer(data, solver, rank=RANK):
    from implicit.cpu.als import AlternatingLeastSquares

    return AlternatingLeastSquares(rank, L2, dtype=data["values"].dtype, use_cg=solver == "cg", iterations=SWEEPS)


def implicit(library, data, solver=None, jit=False, rank=RANK):
    """Output the factors of the items and of the users."""
    if library == "jaxml":
        from jaxml import cofi

        def call():
            settings = {"rank": rank, "l2": L2, "implicit": True, "max_steps": SWEEPS, "tol": 0}
            ratings = cofi.Ratings.from_triples(*_columns(data))
            return Call(cofi.fit, ratings, jit=jit, pick=lambda model: model.params[:2], **settings)

        return call() if jit else lambda: call()()
    from threadpoolctl import threadpool_limits

    def fit():
        # As its manual asks, BLAS gets one thread. The start is its usual one, made the same in both dtypes.
        with threadpool_limits(1, "blas"):
            model, table, rng = _peer(data, solver, rank), _confidences(data), np.random.default_rng(0)
            model.user_factors, model.item_factors = (
                rng.random((n, rank)).astype(model.dtype) / 100 for n in table.shape
            )
            model.fit(table, show_progress=False)
        return model.item_factors, model.user_factors

    return fit


def top_ten(library, data, solver=None):
    """Output the ten best items that each user has not rated, by the same factors."""
    factors, users = (data["item_factors"], data["user_factors"]), np.arange(len(data["user_factors"]))
    if library == "jaxml":
        from jaxml import cofi

        ratings = cofi.Ratings.from_triples(*_columns(data))
        model = cofi.fit(ratings, RANK, implicit=True, init=factors, max_steps=0, tol=0)
        return lambda: (np.asarray(model.recommend(users, 10)[0]),)
    model, table = _peer(data, solver), _confidences(data)
    model.item_factors, model.user_factors = factors
    return lambda: model.recommend(users, table, 10)[:1]


def posterior(library, data, solver=None):
    """Output a function that predicts the held-out ratings, which is not timed."""
    (users, items, values), test = _columns(data), (data["test_users"], data["test_items"])
    if library == "jaxml":
        from jaxml import cofi

        def fit():
            model = cofi.posterior(cofi.Ratings.from_triples(users, items, values), 16, samples=200)
            return lambda: Result(model, lambda model: [model.predict(*test)])

        return fit
    import myfm
    from sklearn.preprocessing import OneHotEncoder

    def fit():  # its 200 sweeps include the burn-in, where jaxml takes 25 more
        encoder = OneHotEncoder(handle_unknown="ignore")
        X = encoder.fit_transform(np.column_stack([users, items]))
        model = myfm.MyFMRegressor(16).fit(X, values, n_iter=200, group_shapes=list(map(len, encoder.categories_)))
        return lambda: [model.predict(encoder.transform(np.column_stack(test)))]

    return fit


def new_users(library, data, solver=None):
    """Output the scores of the ten best items for each of 100 new users, who come one at a time."""
    factors = data["item_factors"] / 10, data["user_factors"]
    histories = [(data["items"][own], data["values"][own]) for own in (data["users"] == user for user in range(100))]
    if library == "jaxml":
        from jaxml import cofi

        ratings = cofi.Ratings.from_triples(*_columns(data))
        model = cofi.fit(ratings, RANK, l2=L2, implicit=True, init=factors, max_steps=0, tol=0)

        def serve(items, values):
            return model.fold_in(cofi.Ratings.from_triples(np.full(len(items), -1), items, values)).recommend(-1)[1]
    else:
        model = _peer(data, solver)
        model.item_factors, model.user_factors = factors

        def serve(items, values):
            row = scipy.sparse.csr_matrix((1 + values, items, [0, len(items)]), (1, len(factors[0])))
            return model.recommend(0, row, 10, recalculate_user=True)[1]

    return lambda: [np.array([serve(*history) for history in histories])]

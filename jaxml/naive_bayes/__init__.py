"""Naive Bayes: Bayes' rule, with the columns taken as independent within each class.

    cost = -(Σ wᵢ·[log prior of yᵢ + Σⱼ log p(xᵢⱼ | yᵢ)] + smoothing·Σ log θ) / Σ wᵢ

θ runs over the probabilities of the discrete columns. A missing value is left out of the sum over j.

A Bernoulli flag is on above 0. All multinomial columns share one distribution. A category that the fit never saw counts
as missing, and a traced `X` with categorical columns needs `categories=`. Of sparse rows, `"multinomial"` and
`"bernoulli"` read the entries alone; other kinds take time in `m·n`.

>>> from jaxml import naive_bayes
>>> X = [["red", 1.0], ["red", 1.2], ["green", 3.0], ["green", None], [None, 3.4]]
>>> model = naive_bayes.fit(X, ["cherry", "cherry", "pear", "pear", "pear"], kind=["categorical", "gaussian"])
>>> model.predict([["red", None], ["blue", 3.1]]).tolist()
['cherry', 'pear']
"""

from jaxml.naive_bayes._fit import NaiveBayes, cost, fit, grad, log_likelihood
from jaxml.naive_bayes._tables import Params

__all__ = ["NaiveBayes", "Params", "cost", "fit", "grad", "log_likelihood"]

"""Quantization: replace a value, or a row, with the nearest of a few levels, the codebook.

`fit` is for the single values of any array, and `cost` and `grad` are its own:

    cost = Σ wᵢ·(xᵢ - nearest level)² / Σ wᵢ

>>> from jaxml import quantize
>>> model = quantize.fit([[0.0, 1.0], [8.0, 10.0]], 2)
>>> codes = model.encode([[0.0, 1.0], [8.0, 10.0]])
>>> codes.dtype.name, model.decode(codes).tolist()
('uint8', [[0.5, 0.5], [9.0, 9.0]])

`product` and `residual` are for rows, such as embeddings. Each row gets several codes, which can be searched:

>>> X = [[0.0, 0.0], [0.0, 4.0], [3.0, 0.0], [3.0, 4.0]]
>>> model = quantize.product(X, 2, levels=2)
>>> indices, distances = model.search([3.0, 1.0], model.encode(X), 2)
>>> indices.tolist(), distances.tolist()
([2, 3], [1.0, 9.0])
"""

from jaxml.quantize._fit import Quantizer, cost, fit, grad
from jaxml.quantize._vector_fit import product, residual
from jaxml.quantize._vector_model import VectorQuantizer

__all__ = ["Quantizer", "VectorQuantizer", "cost", "fit", "grad", "product", "residual"]

"""Scalar quantisation: stand each value of an array in for the nearest of a few levels, the codebook.

    cost = Σ wᵢ·(xᵢ - nearest level)² / Σ wᵢ

>>> from jaxml import quantize
>>> model = quantize.fit([[0.0, 1.0], [8.0, 10.0]], 2)
>>> codes = model.encode([[0.0, 1.0], [8.0, 10.0]])
>>> codes.dtype.name, model.decode(codes).tolist()
('uint8', [[0.5, 0.5], [9.0, 9.0]])
"""

from jaxml.quantize._fit import Quantizer, cost, fit, grad

__all__ = ["Quantizer", "cost", "fit", "grad"]

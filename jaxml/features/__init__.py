"""From a table as it comes to columns of numbers. `jaxml.chain` joins these to a model.

>>> from jaxml import features
>>> table = [["red", 1.0], ["blue", None], ["red", 3.0]]
>>> encoder = features.encode(table)
>>> encoder.output_names
('x0=blue', 'x0=red', 'x1')
>>> encoder.transform([["green", None]]).tolist()
[[0.0, 0.0, 2.0]]
"""

from jaxml.features._encode import Encoder, encode
from jaxml.features._on import On, on
from jaxml.features._polynomial import polynomial
from jaxml.features._power import Power, power
from jaxml.features._splines import Splines, splines
from jaxml.features._standardize import Standardizer, standardize
from jaxml.features._tfidf import Tfidf, tfidf

__all__ = [
    "Encoder",
    "On",
    "Power",
    "Splines",
    "Standardizer",
    "Tfidf",
    "encode",
    "on",
    "polynomial",
    "power",
    "splines",
    "standardize",
    "tfidf",
]

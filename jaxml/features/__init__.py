"""From a table as it comes to columns of numbers. `jaxml.chain` joins these to a model.

`encode` takes a categorical type as declared: each of its values is a level, even `"NA"`. If it is ordered (a pandas or
Arrow category with `ordered=True`, or a Polars `Enum`), the outputs are in that order. With `drop_first=True`
so are those of any pandas category. Other levels are sorted. Any other type is a guess by the file's reader, so
`encode` goes by the values:

- Null, NaN, empty text, `NA`, `N/A`, `n/a`, `#N/A`, `<NA>`, `NaN`, `nan`, `null` and `NULL` are missing. A category
  with gaps gets an output such as `town is missing`.
- Numbers or booleans as text, beside one of those words, stray spaces or decimal points, are numbers. Other digits as
  text, such as postcodes, are a category; but if every column is text, one with over 20 distinct integers is numbers.
- In a later table, `1.0` matches the level `"1"` and the reverse, as do booleans and dates. An unseen level gives
  zeros, as does a word in a column that was empty in the fit. After `drop_first=True` zeros stand for the first level,
  so it warns.

It warns of:

- amounts such as `1,096.00`, `$5.20`, `39.1 mm` or `3,14`, though up to five whole amounts with one unit pass as
  levels;
- whole lines of a file with another separator, and a level for nearly every row;
- two spellings of a level, such as `Adelie` and `adelie `, which stay separate;
- the text `NA`, unless a numeric column has it too and this one has no true nulls;
- integers as text beside blank cells or a word such as `?`;
- none of the fit's levels in ten or more later rows, or no number at all in thirty or more.

It refuses many numbers as text beside a few stray words, later text where the fit had numbers, dates, durations, and
more than `max_levels` levels.

For `tfidf`, a word is two or more letters, digits, underscores or combining marks, in lower case and composed form
(NFC). A null, or a text with no known word, is a row of zeros.

In a chain, the first step gets `X` as it is given, and later ones a JAX array. A NumPy function there cannot be traced,
so a search fits in turn and a bootstrap raises. A chain's `log_prob` is that of the transformed rows, so it cannot
compare transforms.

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

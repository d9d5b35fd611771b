"""Texts as sparse rows of weighted word counts."""

import array
import collections
import itertools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.linalg import nan_unless, safe_divide, safe_sqrt, segment_sum
from jaxml._core.backend.namespace import in_numpy, standard_modes, to_device, xp
from jaxml._core.info import closed_form
from jaxml._core.inputs import arrays, frames, settings
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.labels import Labels
from jaxml._core.inputs.results import as_numpy
from jaxml._core.inputs.vectors import as_weights
from jaxml._core.model import Model
from jaxml._core.saved import saved_as
from jaxml.features._words import LETTERS_AND_DIGITS, as_pattern, as_stop_words, terms_of


@saved_as("features.Tfidf")
@pytree
class Tfidf(Model):
    """A sorted `vocabulary`, with the `idf` of each of its terms. After a fit with traced weights, the vocabulary has
    the terms of all the texts, and `idf` is 0 for those that did not count."""

    feature_names: Names = static()
    ngrams: int = static()
    _terms: Labels = static()
    idf: Array
    # The defaults are the rule of format versions 1 and 2.
    _pattern: str | None = static(default=LETTERS_AND_DIGITS)
    _composes: bool = static(default=False)
    _stop_words: tuple[str, ...] = static(default=())

    _GAINS_FROM_VMAP = False

    @property
    def vocabulary(self) -> np.ndarray:
        return self._terms.values

    @property
    def output_names(self) -> Names:
        """The names of the columns of `transform`, which are the terms."""
        return tuple(self.vocabulary)

    @standard_modes()
    def transform(self, X: Any) -> Any:
        """Each text's counts times `idf`, scaled to length 1, as a SciPy CSR array or, if traced, a BCOO.

        A text with no known term is a row of zeros.
        """
        if self.batch_shape:
            raise TypeError("A sparse matrix has no batch axes. Pick one model, as in model[0].transform(texts).")
        place = self._terms.places
        terms = terms_of(self._pattern, self._composes, frozenset(self._stop_words), self.ngrams)
        known = ((i for i in map(place.get, terms(text)) if i is not None) for text in _texts(X, self.feature_names)[0])
        counts = _counts(known, place)
        owners = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))

        def normalised(idf: Array) -> Array:
            values = counts.data.astype(idf.dtype) * idf[counts.indices]
            return safe_divide(values, safe_sqrt(segment_sum(values**2, owners, counts.shape[0]))[owners])

        values = in_numpy(normalised, self.idf)
        if isinstance(values, np.ndarray):
            return scipy.sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)
        from jax.experimental.sparse import BCOO

        places = jnp.asarray(np.column_stack([owners, counts.indices]).astype(np.int32))
        return BCOO((values, places), shape=counts.shape, indices_sorted=True, unique_indices=True)

    def _sizes(self) -> dict[str, Any]:
        return {"terms": len(self._terms), "ngrams": self.ngrams}


def _texts(X: Any, wanted: Names = None) -> tuple[list[str], Names]:
    """From one column, with its name if it is a frame's. A null is an empty text."""
    if isinstance(X, str | bytes):
        raise TypeError("X must be a list or a column of texts. For one text, pass [text].")
    names = None
    if frames.is_frame(X):
        table, names = frames.lined_up("X", X, wanted)
        if len(names or ()) != 1:
            raise ValueError("X must be one column of texts. To pick one, use features.on(name, features.tfidf).")
        X = table[:, 0]
    values = frames.plain(X) if names is None else frames.series_values(X)
    if arrays.is_sparse(values) or not isinstance(values, list | tuple | np.ndarray):
        raise TypeError(f"X must be a list or a column of texts, not {type(X).__name__}.")
    texts = list(values[:, 0] if isinstance(values, np.ndarray) and values.shape[1:] == (1,) else values)
    for row, text in enumerate(texts):
        if isinstance(text, bytes) or np.iterable(text) != isinstance(text, str):
            raise TypeError(f"X holds {type(text).__name__} in row {row}, and each row must be one string.")
        if not isinstance(text, str):  # a file's reader takes a text such as 2024 for a number
            texts[row] = "" if frames.is_missing(text) else str(text)
    return texts, names


def _counts(rows: Iterable[Iterable[int]], place: dict[str, int]) -> Any:
    """How often each row holds each index. `place` may grow as they are read."""
    indices, starts = array.array("i"), array.array("q", [0])
    for row in rows:
        indices.extend(row)
        starts.append(len(indices))
    ends = np.asarray(starts, np.int32 if len(indices) < 2**31 else np.int64)
    counts = scipy.sparse.csr_array(
        (np.ones(len(indices), np.int32), np.array(indices), ends), (len(ends) - 1, len(place))
    )
    counts.sum_duplicates()
    return counts


@standard_modes()
def tfidf(
    texts: Any,
    *,
    ngrams: int = 1,
    min_count: int = 1,
    stop_words: Any = (),
    max_features: int | None = None,
    pattern: str | None = None,
    sample_weight: Any = None,
) -> Tfidf:
    """Learn a vocabulary, and each term's `idf = 1 + log((1 + m) / (1 + the texts that hold it))`.

    A word is a run of two or more letters, digits, underscores or combining marks, in lower case. Composed and
    decomposed spellings are one word.

    Args:
        texts: a list or a column of strings.
        ngrams: the most words in a term; 2 adds each pair of neighbours.
        min_count: the fewest texts that must hold a term.
        stop_words: words to leave out, before terms of several words are formed.
        max_features: keep only so many terms, those that occur most often. Of ties, the first in sorted order.
        pattern: a regular expression for a word in the lower-case text, such as `r"\\w+"` to keep single letters. If it
            has a group, that is the word.
        sample_weight: `[m]`; a text of weight 0 adds nothing, and an integer weight equals repeating the text.

    >>> model = tfidf(["Free prize!", "the prize draw"])
    >>> model.vocabulary.tolist(), model.transform(["a free lunch"]).toarray().tolist()
    (['draw', 'free', 'prize', 'the'], [[0.0, 1.0, 0.0, 0.0]])
    """
    ngrams, min_count = settings.count("ngrams", ngrams, most=10), settings.count("min_count", min_count)
    most = None if max_features is None else settings.count("max_features", max_features)
    pattern, stop_words = as_pattern(pattern), as_stop_words(stop_words)
    texts, names = _texts(texts)
    if not texts:
        raise ValueError("X is empty: it has no rows.")
    w = as_weights(sample_weight, len(texts), arrays.float_dtype(np.float64))
    place: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    terms_in = terms_of(pattern, True, frozenset(stop_words), ngrams)
    counts = _counts((map(place.__getitem__, terms_in(text)) for text in texts), place)
    terms = np.fromiter(place, object, len(place))

    def weigh(w: Array) -> tuple[Array, Array]:
        each = xp.repeat(w, np.diff(counts.indptr))
        holding, rows = (segment_sum(a, counts.indices, len(terms)) for a in (each, xp.maximum(each, 1) * (each > 0)))
        is_kept = rows >= min_count
        if most is not None and most < len(terms):
            uses, by_name = segment_sum(each * counts.data, counts.indices, len(terms)), np.argsort(terms)
            by_uses = xp.asarray(by_name)[xp.argsort(-(uses * is_kept)[by_name], stable=True)]
            is_kept &= xp.argsort(by_uses) < most
        return is_kept, nan_unless(xp.all(w >= 0), is_kept * (1 + xp.log((1 + xp.sum(w)) / (1 + holding))))

    is_kept, idf = in_numpy(weigh, w)
    kept = np.arange(len(terms)) if as_numpy(is_kept) is None else np.flatnonzero(is_kept)
    if not len(kept):
        word = "that matches pattern" if pattern else "of two or more characters"
        raise ValueError(
            f"No word {word}{', but for stop_words,' * bool(stop_words)} is in {min_count:,} or more of the texts."
        )
    kept = np.array(sorted(kept.tolist(), key=terms.__getitem__))
    info = in_numpy(closed_form, 0 * idf.sum(), None)
    return to_device(Tfidf(info, names, ngrams, Labels(terms[kept]), idf[kept], pattern, True, stop_words), w.dtype)

"""From a text to its terms."""

import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

LETTERS_AND_DIGITS = r"\b\w\w+\b"
_JOINERS = "\u200c\u200d"  # which stand inside words in Persian, Sinhala and other scripts
# Soft hyphens, variation selectors, and the second dot that İ leaves on its lower case.
_UNWRITTEN = re.compile("[\u00ad\ufe00-\ufe0f]|(?<=i)\u0307")


@functools.cache
def _word_with_marks() -> re.Pattern[str]:
    """Python's `\\w` leaves out combining marks, such as the vowel signs of Indic scripts."""
    planes = *range(0x300, 0x20000), *range(0xE0100, 0xE01F0)
    marks = [code for code in planes if unicodedata.category(chr(code))[0] == "M"]
    runs = zip(sorted(set(marks) - {c + 1 for c in marks}), sorted(set(marks) - {c - 1 for c in marks}), strict=True)
    part = r"[\w" + "".join(f"{chr(first)}-{chr(last)}" for first, last in runs) + "]"
    return re.compile(rf"\w(?:[{_JOINERS}]*{part}+)+")


def folded(text: str) -> str:
    """In lower case, with one spelling for a letter and its accents."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", _UNWRITTEN.sub("", text.lower()))


def terms_of(
    pattern: str | None, composes: bool, stop_words: frozenset[str], ngrams: int
) -> Callable[[str], list[str]]:
    """The function that gives a text's words, and then its runs of up to `ngrams` of them."""
    given = re.compile(pattern or LETTERS_AND_DIGITS)

    def terms(text: str) -> list[str]:
        rule = given if pattern or text.isascii() else _word_with_marks()
        words = rule.findall(folded(text) if composes else text.lower())
        words = [word for word in words if word and word not in stop_words] if pattern or stop_words else words
        return words + [" ".join(words[i : i + n]) for n in range(2, ngrams + 1) for i in range(len(words) - n + 1)]

    return terms


def as_pattern(pattern: Any) -> str | None:
    if pattern is None:
        return None
    if not isinstance(pattern, str) or not pattern:
        raise TypeError(f"pattern must be a regular expression as text, such as r'\\w+', not {pattern!r}.")
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"pattern is not a regular expression: {error}.") from None
    if groups > 1:
        raise ValueError(f"pattern has {groups} groups, and at most one can be the word. Write the others as (?:...).")
    return pattern


def as_stop_words(words: Any) -> tuple[str, ...]:
    if isinstance(words, str | bytes):
        raise TypeError(f"stop_words must be the words themselves, such as ['the', 'of'], not the text {words!r}.")
    words = [] if words is None else list(words)
    if others := [word for word in words if not isinstance(word, str)]:
        raise TypeError(f"stop_words must be strings, and holds {others[0]!r}.")
    return tuple(sorted(set(map(folded, words))))

"""Signs that text is not what it seems: a number, a missing value, a second spelling, or a whole line of a file."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# pandas reads these as missing. Polars reads them as text, and with them the rest of their column.
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL"])
# pandas reads these as missing too, but "None" is often meant as a level.
PERHAPS_MISSING = MISSING | {"None", "#NA", "-NaN", "-nan"}
BOOLEANS = {"true": True, "false": False}

NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")  # 007 is a code
_CURRENCY = "$¢£¥€₹₩₽₺₪฿₫₦"
_AMOUNT = re.compile(
    rf"(?P<before>[-−+(<>~≈≤≥' {_CURRENCY}]*|[A-Z]{{1,3}}[ $]\s*)"
    r"(?P<digits>[0-9]+([.,'’_\s][0-9]+)*)"
    rf"(?P<after>[-) ]*|\s*[^\W\d_]{{0,12}}[%‰°²³/.\"' {_CURRENCY}]*[^\W\d_]{{0,4}}[23]?)"
)
_STARTS_WITH_NUMBER = re.compile(r"(\D{1,4}\s|\W*)[0-9]")
FEW = 20  # distinct values, which may be codes
_FEW_AMOUNTS = 5  # such as doses, which may well be meant as levels
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas"}


def listed(items: Any, most: int = 6) -> str:
    """A few of `items`, for a message."""
    shown = [repr(item.item() if isinstance(item, np.generic) else item) for item in items[:most]]
    return ", ".join(shown) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def normal_form(word: str) -> str:
    """`word` without its capitals, stray spaces, full stop or Unicode form."""
    word = "".join(c for c in unicodedata.normalize("NFKC", word) if unicodedata.category(c) != "Cf")
    return " ".join(word.split()).removesuffix(".").casefold()


def two_spellings(words: Iterable[Any]) -> str | None:
    """The first texts among the distinct `words` that have the same `normal_form`, for a message."""
    groups = collections.defaultdict(list)
    for word in words:
        if isinstance(word, str):
            groups[normal_form(word)].append(word)
    return next((spellings(*group[:3]) for group in groups.values() if len(group) > 1), None)


def spellings(*words: str) -> str:
    """With escapes, if they would look alike on the screen."""
    alike = len({unicodedata.normalize("NFC", word) for word in words}) < len(words)
    return " and ".join((ascii if alike else repr)(str(word)) for word in words)


def amounts(words: Sequence[str], rows: int) -> str | None:
    """A sentence that says so, if the distinct `words` of a column are numbers with units or separators."""
    step = -(-len(words) // 1000) or 1
    some = [word.strip() for word in words[::step] if len(word) < 50]
    matches = [match for word in some if not NUMBER.fullmatch(word) and (match := _AMOUNT.fullmatch(word))]
    matches = [match for match in matches if not match[0].isdigit()]
    plain = sum(map(bool, map(NUMBER.fullmatch, some)))
    if not matches or len(matches) + plain < 0.8 * len(words[::step]):
        return None
    is_clear = any(not m["digits"].isdigit() or set(m[0]) & set(f"%−{_CURRENCY}") for m in matches)
    has_one_unit = len({(m["before"].strip("-+ "), m["after"].strip()) for m in matches}) == 1
    is_varied = len(words) > _FEW_AMOUNTS or len(words) == rows > 2
    if not (is_clear or (has_one_unit and is_varied and len(matches) > 1)):
        return None
    return (
        f"It looks like numbers written with a unit, a currency sign, a thousands separator or a decimal comma, such "
        f"as {matches[0][0]!r}. Convert it to numbers, or tell the file's reader (thousands=, decimal=)."
    )


def _numbers_with_text(words: Sequence[str]) -> str | None:
    found = [word for word in words if _STARTS_WITH_NUMBER.match(word)]
    mixed = [word for word in found if not word.strip().isdigit()]
    if len(words) <= FEW or len(found) < 0.8 * len(words) or not mixed:
        return None
    return f"It looks like amounts with a unit or separator, or dates or times: {mixed[0]!r}. Make it numbers."


def unsplit(name: Any, words: Sequence[str] = ()) -> str | None:
    """A sentence that says so, if a column's name, or else each of its values, is a line that was not split."""
    for separator, called in _SEPARATORS.items():
        in_name = isinstance(name, str) and separator in name and (separator != "," or name.count(",") > 1)
        in_values = len(words) > 1 and all(word.count(separator) > 1 for word in words[:100])
        if in_name or (in_values and separator != ","):
            return (
                f"It looks like whole lines of a file that is separated by {called}. "
                f"Read it with sep={separator!r} (pandas) or separator={separator!r} (Polars)."
            )
    return None


def likely_cause(name: Any, words: Sequence[str], rows: int) -> str | None:
    """Why a column that should be numbers, or several columns, was read as text."""
    is_split = words and isinstance(name, str) and not any(s in name and s in words[0] for s in _SEPARATORS)
    return unsplit(None if is_split else name, words) or amounts(words, rows) or _numbers_with_text(words)

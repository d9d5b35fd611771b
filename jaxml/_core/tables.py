"""Results that print as a table, in a terminal and in a notebook."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

_MOST_ROWS = 1000


class Table(NamedTuple):
    """`columns` by their headings, the format of each, and sentences to go below. The first column has the names."""

    columns: dict[str, list[Any]]
    formats: Sequence[str]
    notes: Sequence[str] = ()

    def _cells(self) -> tuple[list[list[str]], list[str]]:
        """The headings and then each row, and the notes."""
        rows = list(zip(*self.columns.values(), strict=True))
        more = [f"And {len(rows) - _MOST_ROWS:,} more rows, which to_dict() has."] * (len(rows) > _MOST_ROWS)
        cells = (
            [_shown(value, form) for value, form in zip(row, self.formats, strict=True)] for row in rows[:_MOST_ROWS]
        )
        return [[_shown(heading, "") for heading in self.columns], *cells], [*more, *self.notes]

    def text(self) -> str:
        lines, notes = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        table = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines]
        return "\n".join([*table, "", *notes] if notes else table)

    def html(self) -> str:
        (headings, *lines), notes = self._cells()

        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(row("td", line) for line in lines)
        table = f"<table><thead>{row('th', headings)}</thead><tbody>{body}</tbody></table>"
        below = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{below}</div>'  # or a $ would start a formula


def _shown(value: Any, form: str) -> str:
    text = format(value, form) if form else str(value)
    return text if text.isprintable() else ascii(text)


class Tabular:
    """A result with a `_table`, which is `None` if it is traced or a batch."""

    def _table(self) -> Table | None:
        raise NotImplementedError

    def __str__(self) -> str:
        return repr(self) if (table := self._table()) is None else table.text()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str | None:
        return None if (table := self._table()) is None else table.html()

"""Results that print as a table, in a terminal and in Jupyter."""

import html
from collections.abc import Sequence

_MOST_ROWS = 60


class Tabular:
    def table(self) -> tuple[str, Sequence[str], Sequence[Sequence[str]]]:
        """A title, the column headings and the rows."""
        raise NotImplementedError

    def _shown(self) -> tuple[str, list[Sequence[str]]]:
        title, headings, rows = self.table()
        if len(rows) > _MOST_ROWS:
            rows = [*rows[: _MOST_ROWS // 2], ["…"] * len(headings), *rows[-_MOST_ROWS // 2 :]]
        return title, [headings, *rows]

    def __repr__(self) -> str:
        title, rows = self._shown()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        )
        return "\n".join([title, *(f"  {line}".rstrip() for line in lines)])

    def _repr_html_(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            sides = ["left"] + ["right"] * (len(row) - 1)
            cells = (
                # Jupyter would typeset whatever lies between two dollar signs.
                f'<{tag} style="text-align:{side}">{html.escape(cell).replace("$", "<span>$</span>")}</{tag}>'
                for side, cell in zip(sides, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        title, (headings, *rows) = self._shown()
        body = "".join(line(row, "td") for row in rows)
        return f"<p>{html.escape(title)}</p><table><thead>{line(headings, 'th')}</thead><tbody>{body}</tbody></table>"

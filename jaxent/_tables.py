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
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
            for row in rows
        )
        return "\n".join([title, *(f"  {line}".rstrip() for line in lines)])

    def _repr_html_(self) -> str:
        def text(cell: str) -> str:
            # Jupyter would typeset whatever lies between two dollar signs.
            return html.escape(cell).replace("$", "<span>$</span>")

        def line(row: Sequence[str], tag: str) -> str:
            cells = (
                f'<{tag} style="text-align:{"right" if i else "left"}">{text(cell)}</{tag}>'
                for i, cell in enumerate(row)
            )
            return f"<tr>{''.join(cells)}</tr>"

        title, (headings, *rows) = self._shown()
        head, body = line(headings, "th"), "".join(line(row, "td") for row in rows)
        return f"<p>{text(title)}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>"

"""One table as CSV, JSON, Markdown and LaTeX. Whatever users called their models stays text in each."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from art_vit.evaluation import Share

Value = str | int | Share | None

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
    "\r": " ",
    "–": "--",
    "∞": r"$\infty$",
    "ε": r"$\varepsilon$",
    "×": r"$\times$",
}


@dataclass
class Table:
    """`name` is the stem of its files."""

    name: str
    title: str
    note: str
    columns: list[str]
    rows: Sequence[Sequence[Value]]

    @property
    def _lines(self) -> list[Sequence[Value]]:
        return [self.columns, *self.rows]

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.columns)) if any(row[i] not in (None, "") for row in self.rows)]
        columns, rows = [self.columns[i] for i in kept], [[row[i] for i in kept] for row in self.rows]
        return Table(self.name, self.title, self.note, columns, rows)

    def as_csv(self) -> str:
        """A share takes four columns, as fractions: itself, its interval and its number of images."""
        wide = [any(isinstance(row[i], Share) for row in self.rows) for i in range(len(self.columns))]
        suffixes = [("", " low", " high", " images") if is_share else ("",) for is_share in wide]
        lines = [[column + suffix for column, own in zip(self.columns, suffixes, strict=True) for suffix in own]]
        for row in self.rows:
            lines.append([])
            for value, own in zip(row, suffixes, strict=True):
                plain = _plain(value)
                lines[-1] += plain.values() if isinstance(plain, dict) else [plain] * len(own)
        text = io.StringIO()
        csv.writer(text).writerows([_not_a_formula(value) for value in line] for line in lines)
        return text.getvalue()

    def as_data(self) -> dict[str, Any]:
        rows = [[_plain(value) for value in row] for row in self.rows]
        return {"title": self.title, "note": self.note, "columns": self.columns, "rows": rows}

    def as_markdown(self) -> str:
        lines = [[_markdown(_text(value)) for value in line] for line in self._lines]
        lines.insert(1, ["---"] * len(self.columns))
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"**{_markdown(self.title)}**\n\n{table}\n\n{_markdown(self.note)}\n"

    def as_latex(self) -> str:
        """It needs the booktabs package."""
        head, *body = (" & ".join(_latex(_text(v)) for v in line) + r" \\" for line in self._lines)
        return "\n".join(
            [
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_latex(self.title)}. {_latex(self.note)}}}",
                rf"\begin{{tabular}}{{{'l' * len(self.columns)}}}",
                *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
                r"\end{tabular}",
                r"\end{table}",
                "",
            ]
        )


def _text(value: Value) -> str:
    return "" if value is None else str(value)


def _plain(value: Value) -> Any:
    if not isinstance(value, Share):
        return value
    return {"value": value.value, "low": value.low, "high": value.high, "images": value.count} if value.count else None


def _not_a_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.splitlines()))


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))

"""One table as CSV, JSON, Markdown and LaTeX. Whatever users called their models stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from art_vit.evaluation import Share


@dataclass(frozen=True)
class Robust(Share):
    """A robust accuracy, with the clean accuracy of the same images."""

    clean: float = 0.0

    def __str__(self) -> str:
        return f"{super().__str__()}, clean {self.clean:.1%}" if self.count else super().__str__()


Value = str | int | Share | None

_LATEX = {
    **{letter: rf"$\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδζηθικμνξπρστυφχψω"},
    "λ": r"$\lambda$",
    "Λ": r"$\Lambda$",
    **{letter: rf"$\{unicodedata.name(letter).split()[-1].title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"},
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
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
    "≠": r"$\neq$",
    "−": "$-$",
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
        columns = [self.columns[i] for i in kept]
        rows = [[row[i] for i in kept] for row in self.rows]
        return Table(self.name, self.title, self.note, columns, rows)

    def as_csv(self) -> str:
        """A share takes four columns, as fractions: itself, its interval and its number of images.

        Where they occur, the clean accuracy of the same images and a mark such as `void` take one more each.
        """
        rows = [[_fields(value) for value in row] for row in self.rows]
        used = [{key for row in rows for key in row[i]} | {"value"} for i in range(len(self.columns))]
        keys = [[key for key in ("value", "low", "high", "images", "clean", "mark") if key in each] for each in used]
        heads = zip(self.columns, keys, strict=True)
        lines: list[list[Any]] = [[name if key == "value" else f"{name} {key}" for name, own in heads for key in own]]
        lines += [[cell.get(key) for cell, own in zip(row, keys, strict=True) for key in own] for row in rows]
        text = io.StringIO()
        csv.writer(text).writerows([_not_a_formula(value) for value in line] for line in lines)
        return text.getvalue()

    def as_data(self) -> dict[str, Any]:
        rows = [[_plain(value) for value in row] for row in self.rows]
        return {"title": self.title, "note": self.note, "columns": self.columns, "rows": rows}

    def as_markdown(self) -> str:
        lines = [[markdown_text(_text(value)) for value in line] for line in self._lines]
        lines.insert(1, ["---"] * len(self.columns))
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"**{markdown_text(self.title)}**\n\n{table}\n\n{markdown_text(self.note)}\n"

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
    fields: dict[str, Any] = {"value": value.value, "low": value.low, "high": value.high, "images": value.count}
    if isinstance(value, Robust):
        fields["clean"] = value.clean
    if value.mark:
        fields["mark"] = value.mark
    return fields if value.count else None


def _fields(value: Value) -> dict[str, Any]:
    plain = _plain(value)
    return plain if isinstance(plain, dict) else {"value": plain}


def _not_a_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.splitlines()))


def _latex(text: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", text)))


def _latex_character(character: str) -> str:
    # pdfLaTeX sets the letters of Latin-1. Any other character would stop it, so it is spelled out.
    is_set = " " <= character <= "~" or (character.isalpha() and "À" <= character <= "ÿ" and character not in "ÐÞðþ")
    return _LATEX.get(character, character if is_set else f"{{[}}U+{ord(character):04X}{{]}}")

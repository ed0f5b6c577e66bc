"""One table as CSV, JSON, Markdown and LaTeX. Whatever users called their models stays text in each."""

import csv
import io
import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from art_vit.evaluation.intervals import PValue, Share


@dataclass(frozen=True)
class Entry(Share):
    """A study's figure, which is the mean of those `by_seed` where the study has several.

    :param clean: For a robust accuracy, the clean accuracy of the same images.
    """

    by_seed: Mapping[int | None, float] = field(default_factory=dict)
    clean: float | None = None
    is_best: bool = False

    @classmethod
    def over_seeds(cls, shares: Mapping[int | None, Share]) -> Self:
        """Seeds share their images, so they do not narrow the interval, whose ends are the means of theirs."""
        found = {seed: each for seed, each in shares.items() if each.count}
        if not found:
            return cls(math.nan, math.nan, math.nan, 0)
        values = {seed: each.value for seed, each in found.items()}
        mean, low, high = (
            statistics.mean(getattr(each, name) for each in found.values()) for name in ("value", "low", "high")
        )
        count = min(each.count for each in found.values())
        worst = max(found.values(), key=lambda each: (each.is_void, bool(each.mark)))
        return cls(mean, low, high, count, worst.mark, values)

    @property
    def spread(self) -> float | None:
        """The sample standard deviation over the seeds."""
        return statistics.stdev(self.by_seed.values()) if len(self.by_seed) > 1 else None

    @property
    def plus_minus(self) -> str:
        return "" if self.spread is None else f" ± {self.spread * 100:.1f}"

    @property
    def compact(self) -> str:
        if not self.count:
            return "–"
        if self.is_void:
            return self.mark
        return f"{self.value * 100:.1f}{self.plus_minus}" + (f" ({self.mark})" if self.mark else "")

    def __str__(self) -> str:
        return super().__str__().replace("%", f"%{self.plus_minus}")


Value = str | int | float | Share | PValue | None

_CSV_FIELDS = ("value", "low", "high", "images", "clean", "mark", "sd", "seeds", "best", "uncorrected")
# With graphicx, a table that is wider than the text is scaled to fit.
_LATEX_FIT = r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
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
    "`": r"\texttt{\char18}",
    '"': r"\texttt{\char34}",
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
    "±": r"$\pm$",
}


@dataclass
class Table:
    """`name` is the stem of its files.

    :param is_compact: In Markdown and LaTeX, each `Entry` is in per cent and has no interval.
    :param shown_as: The headings that Markdown, LaTeX and the page show in place of those in `columns`.
    """

    name: str
    title: str
    note: str
    columns: list[str]
    rows: Sequence[Sequence[Value]]
    is_compact: bool = False
    shown_as: Mapping[str, str] = field(default_factory=dict)

    @property
    def headings(self) -> list[str]:
        return [self.shown_as.get(name, name) for name in self.columns]

    @property
    def legend(self) -> str:
        """The note, and what the spreads and the bold figures mean."""
        entries = [value for row in self.rows for value in row if isinstance(value, Entry)]
        parts = [self.note]
        if (nb_seeds := max((len(each.by_seed) for each in entries), default=0)) > 1:
            parts.append(f"Each figure is the mean ± the standard deviation over {nb_seeds} seeds, on the same images.")
        if any(each.is_best for each in entries):
            parts.append("The highest figure among the rows that are compared is in bold.")
        return " ".join(filter(None, parts))

    @property
    def group_starts(self) -> set[int]:
        """The rows that begin a new run of rows with the same first value, in a table that has such runs."""
        firsts = [row[0] for row in self.rows]
        changes = {index for index in range(1, len(firsts)) if firsts[index] != firsts[index - 1]}
        return changes if len(set(firsts)) < len(firsts) else set()

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.columns)) if any(row[i] not in (None, "") for row in self.rows)]
        columns = [self.columns[i] for i in kept]
        rows = [[row[i] for i in kept] for row in self.rows]
        return replace(self, columns=columns, rows=rows)

    def as_csv(self) -> str:
        """A share takes four columns, as fractions: itself, its interval and its number of images.

        Each of the other `_CSV_FIELDS` takes one more where it occurs.
        """
        rows = [[_fields(value) for value in row] for row in self.rows]
        used = [{key for row in rows for key in row[i]} | {"value"} for i in range(len(self.columns))]
        keys = [[key for key in _CSV_FIELDS if key in each] for each in used]
        heads = zip(self.columns, keys, strict=True)
        lines: list[list[Any]] = [[name if key == "value" else f"{name} {key}" for name, own in heads for key in own]]
        lines += [[cell.get(key) for cell, own in zip(row, keys, strict=True) for key in own] for row in rows]
        text = io.StringIO()
        csv.writer(text).writerows([_not_a_formula(value) for value in line] for line in lines)
        return text.getvalue()

    def as_data(self) -> dict[str, Any]:
        rows = [[_plain(value) for value in row] for row in self.rows]
        return {"title": self.title, "note": self.legend, "columns": self.columns, "rows": rows}

    def as_markdown(self) -> str:
        lines = self._lines(markdown_text, "**{}**")
        lines.insert(1, ["---:" if is_numeric else "---" for is_numeric in self._are_numeric()])
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"**{markdown_text(self._caption)}**\n\n{table}\n\n{markdown_text(self.legend)}\n"

    def as_latex(self) -> str:
        """It needs the booktabs package."""
        head, *rows = (" & ".join(line) + r" \\" for line in self._lines(_latex, r"\textbf{{{}}}"))
        starts = self.group_starts
        body = [f"\\midrule\n{row}" if index in starts else row for index, row in enumerate(rows)]
        alignment = "".join("r" if is_numeric else "l" for is_numeric in self._are_numeric())
        return "\n".join(
            [
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_latex(self._caption)}.}}",
                rf"\label{{tab:{self.name}}}",
                r"\smallskip",
                rf"\sbox0{{\small\begin{{tabular}}{{{alignment}}}",
                *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
                r"\end{tabular}}",
                _LATEX_FIT,
                r"\usebox0\par\smallskip",
                rf"\parbox{{\linewidth}}{{\footnotesize {_latex(self.legend)}}}",
                r"\end{table}",
                "",
            ]
        )

    @property
    def _caption(self) -> str:
        return f"{self.title}, in per cent" if self.is_compact else self.title

    def _are_numeric(self) -> list[bool]:
        return [any(not isinstance(row[i], str | None) for row in self.rows) for i in range(len(self.columns))]

    def _lines(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        def text(value: Value) -> str:
            if not isinstance(value, Entry):
                return "" if value is None else escape(str(value))
            shown = escape(value.compact if self.is_compact else str(value))
            return bold.format(shown) if value.is_best else shown

        return [list(map(text, line)) for line in [self.headings, *self.rows]]


def with_best_marked(rows: Sequence[Sequence[Value]], but: int | None = None) -> list[list[Value]]:
    """Mark the highest sound figures of each column, unless all are equal. The column `but` is left as it is."""
    marked = [list(row) for row in rows]
    for index, column in enumerate(zip(*rows, strict=True)):
        sound = {
            i: each for i, each in enumerate(column) if isinstance(each, Entry) and each.count and not each.is_void
        }
        highest = max((each.value for each in sound.values()), default=0)
        best = [i for i, each in sound.items() if math.isclose(each.value, highest)]
        for i in best if len(best) < len(sound) and index != but else []:
            marked[i][index] = replace(sound[i], is_best=True)
    return marked


def _plain(value: Value) -> Any:
    if isinstance(value, PValue):
        return {"value": value.value, "uncorrected": value.uncorrected}
    if not isinstance(value, Share):
        return value
    fields: dict[str, Any] = {"value": value.value, "low": value.low, "high": value.high, "images": value.count}
    fields["mark"] = value.mark or None
    if isinstance(value, Entry):
        fields |= {"clean": value.clean, "best": value.is_best or None, "sd": value.spread}
        if None not in value.by_seed:
            fields |= {"seeds": len(value.by_seed), "by_seed": dict(value.by_seed)}
    return {key: each for key, each in fields.items() if each is not None} if value.count else None


def _fields(value: Value) -> dict[str, Any]:
    plain = _plain(value)
    return plain if isinstance(plain, dict) else {"value": plain}


def _not_a_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.splitlines()))


def _latex(text: str) -> str:
    # TeX would join two hyphens into a dash, and two apostrophes into a quotation mark.
    parts = re.split(r"(?<=-)(?=-)|(?<=')(?=')", unicodedata.normalize("NFC", text))
    return "{}".join("".join(map(_latex_character, part)) for part in parts)


def _latex_character(character: str) -> str:
    # pdfLaTeX sets the letters of Latin-1. Any other character would stop it, so it is spelled out.
    is_set = " " <= character <= "~" or (character.isalpha() and "À" <= character <= "ÿ" and character not in "ÐÞðþ")
    return _LATEX.get(character, character if is_set else f"{{[}}U+{ord(character):04X}{{]}}")

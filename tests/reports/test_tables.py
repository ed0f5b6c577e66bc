import csv
import io

import numpy as np

from art_vit.evaluation.intervals import share
from art_vit.reports.tables import Table

THREE_OF_FOUR = share(np.array([1, 1, 1, 0]))


def table(name):
    return Table("t", "Title", "Note", ["Model", "Robust"], [[name, THREE_OF_FOUR], ["empty", share(np.zeros(0))]])


def test_csv_keeps_numbers_exact_and_formulas_as_text():
    header, row, empty = csv.reader(io.StringIO(table('=SUM(1,"2")').as_csv()))
    assert header == ["Model", "Robust", "Robust low", "Robust high", "Robust images"]
    assert row[0] == '\'=SUM(1,"2")'
    assert list(map(float, row[1:])) == [0.75, THREE_OF_FOUR.low, THREE_OF_FOUR.high, 4]
    assert empty == ["empty", "", "", "", ""]


def test_latex_and_markdown_keep_names_as_text():
    assert r"R\&P\_\textbackslash{}input\{x\} & 75.0\% (17.9--99.5) \\" in table(r"R&P_\input{x}").as_latex()
    latex = table("σ ≤ 0.1 é 猫").as_latex()
    assert r"$\sigma$ $\leq$ 0.1 é {[}U+732B{]} &" in latex and max(latex) <= "ÿ"
    assert r"| a\|b \<i\> | 75.0% (17.9–99.5) |" in table("a|b\n<i>").as_markdown()

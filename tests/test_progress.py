import numpy as np
import pytest
from catalogue import SHAPE, cnn
from tiny import images

from art_vit.attacks import Square, white_box
from art_vit.plurals import counted
from art_vit.progress import progress


@pytest.mark.parametrize(
    ("title", "unit", "line"),
    [("RayS", "query", "RayS: 0 of 100 queries after"), ("Images", "image", "0 of 100 after")],
)
def test_a_log_counts_in_whole_numbers_and_names_the_unit_once(title, unit, line, capsys):
    progress(title=title, total=100, unit=unit, unit_scale=True).close()
    assert line in capsys.readouterr().err


def test_a_log_gets_plain_lines_and_no_bar(capsys):
    model = cnn()
    for attack in white_box("CW", model, 0.1, max_iter=1), white_box("PGD", model, 0.1), Square(model, max_queries=3):
        attack.generate(images(2, SHAPE), np.zeros(2, int))
    log = capsys.readouterr().err
    assert "Square: 6 of 6 queries" in log
    assert not {"\r", "\x1b", "|"} & set(log)


def test_a_noun_agrees_with_its_number():
    found = [counted(1, "image"), counted(0, "image"), counted(2000, "query"), counted(2, "pass")]
    assert found == ["1 image", "0 images", "2,000 queries", "2 passes"]

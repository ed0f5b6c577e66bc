import pytest

from art_vit.plurals import counted
from art_vit.progress import progress


@pytest.mark.parametrize(
    ("title", "unit", "line"),
    [("RayS", "query", "RayS: 0 of 100 queries after"), ("Images", "image", "0 of 100 after")],
)
def test_a_log_counts_in_whole_numbers_and_names_the_unit_once(title, unit, line, capsys):
    progress(title=title, total=100, unit=unit, unit_scale=True).close()
    assert line in capsys.readouterr().err


def test_a_noun_agrees_with_its_number():
    found = [counted(1, "image"), counted(0, "image"), counted(2000, "query"), counted(2, "pass")]
    assert found == ["1 image", "0 images", "2,000 queries", "2 passes"]

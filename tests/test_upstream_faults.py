"""Runs the reproductions in docs/upstream.md. Each passes while its fault exists."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest
from art import config
from catalogue import cnn

from art_vit.attacks import TorchAttack
from art_vit.randomness import seeded

PAGE = (Path(__file__).parent.parent / "docs" / "upstream.md").read_text(encoding="utf-8")
INTRODUCTION, *SECTIONS = PAGE.split("\n### ")


def code(text):
    (block,) = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return block


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: re.sub(r"\W+", "_", section.partition("\n")[0]))
def test_upstream_still_has_the_fault(section, tmp_path, monkeypatch):
    title, reproduction, names = section.partition("\n")[0], code(section), {}
    assert re.search(r"\b(assert|with raises)\b", reproduction) and "**Fix:**" in section and "**Here:**" in section
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(config, "ART_DATA_PATH", str(tmp_path))
    with seeded(0):
        exec(code(INTRODUCTION), names)
        try:
            exec(reproduction, names)
        except BaseException as error:
            error.add_note(
                f"With ART {version('adversarial-robustness-toolbox')} and torchattacks {version('torchattacks')}, "
                f"this no longer reproduces: {title}. If it is mended, drop our workaround and its section of the page."
            )
            raise


@pytest.mark.parametrize("name", ["CW", "FAB"])
def test_the_targeted_modes_that_undercount_hits_are_refused(name):
    with pytest.raises(ValueError, match="any wrong class"):
        TorchAttack(cnn(), name, targeted=True)

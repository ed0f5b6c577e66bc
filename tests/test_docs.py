import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def example_models():
    torch.manual_seed(0)
    names = {}
    exec(examples("docs/api.md")[0], names)
    return names


@pytest.mark.parametrize("page", ["api", "attacks", "threat-models", "architecture"])
def test_examples_run_on_the_example_models(page, example_models):
    names, blocks = dict(example_models), examples(f"docs/{page}.md")[page == "api" :]
    for block in blocks:
        exec(block, names)
    assert blocks and (names["cnn"].predict(names["x"]).argmax(1) == names["y"]).mean() > 0.7


@pytest.mark.pretrained
def test_the_readme_example():
    names = {}
    exec(examples("README.md")[0], names)
    assert names["result"].clean_accuracy == 1 and names["result"].robust_accuracy == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

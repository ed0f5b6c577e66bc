import re

import numpy as np
import pytest
from PIL import Image
from tiny import digits
from typer.testing import CliRunner

from art_vit import VisionClassifier
from art_vit.cli import app, main


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_offline_demo(tmp_path):
    printed = invoke("demo", "--offline", "--images", 12, "--queries", 30, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    fools_both = {
        row.split()[0]: float(re.findall(r"([\d.]+)%", row)[2]) for row in re.findall(r"^\w*SAGA .*", printed, re.M)
    }
    assert fools_both["BalancedSAGA"] >= max(fools_both["SAGA"], 25)
    assert (
        page.count("data:image/png") == 8 * 6 and "PRPerm 5%" in page and "http" not in re.sub('src="[^"]*"', "", page)
    )


def test_training_from_scratch_then_a_new_head_with_a_defence(tmp_path):
    x, y, test_x, test_y = digits()
    np.savez(tmp_path / "digits.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    np.savez(tmp_path / "parity.npz", x=x[:600], y=y[:600] % 2)
    shape = [f"--model-arg={text}" for text in ("img_size=8", "patch_size=4", "embed_dim=24", "depth=1", "in_chans=1")]
    first = ["finetune", "--model", "vit_tiny_patch16_224", "--from-scratch", *shape, "--data", tmp_path / "digits.npz"]
    first += ["--test-data", tmp_path / "digits.npz", "--epochs", 5, "--learning-rate", 0.01, "--out", tmp_path / "a"]
    printed = invoke(*first)
    accuracy = np.mean(
        VisionClassifier.from_pretrained(tmp_path / "a", precision="float32").predict(test_x).argmax(1) == test_y
    )
    assert accuracy > 0.5 and f"{accuracy:.1%}" in printed and invoke(*first) == printed
    second = [
        "finetune",
        "--model",
        tmp_path / "a",
        "--new-head",
        "--data",
        tmp_path / "parity.npz",
        "--defence",
        "SND:5%",
    ]
    invoke(*second, "--epochs", 3, "--learning-rate", 0.01, "--out", tmp_path / "b")
    parity = VisionClassifier.from_pretrained(tmp_path / "b")
    assert parity.nb_classes == 2 and np.mean(parity.predict(test_x).argmax(1) == test_y % 2) > 0.7
    with pytest.raises(ValueError, match="not empty"):
        invoke(*second, "--out", tmp_path)


def test_an_error_is_one_line(monkeypatch):
    monkeypatch.setattr("sys.argv", ["art-vit", "demo", "--offline", "--data", "photos"])
    with pytest.raises(SystemExit, match="Error: --offline"):
        main()


@pytest.mark.pretrained
def test_the_demo_on_a_users_photograph(tmp_path):
    from skimage.data import coffee

    Image.fromarray(coffee()).save(tmp_path / "<cup>.jpg")
    printed = invoke("demo", "--data", tmp_path, "--queries", 3, "--out", tmp_path / "page.html")
    assert "model-labelled" in printed and "&lt;cup&gt;.jpg" in (tmp_path / "page.html").read_text(encoding="utf-8")

import numpy as np
import pytest
from PIL import Image
from tiny import digits, images, tiny_vit
from typer.testing import CliRunner

from art_vit import VisionClassifier, finetune
from art_vit.cli import app
from art_vit.models import Pretrained


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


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


@pytest.fixture
def saved_model(tmp_path):
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": shape}
    Pretrained(tiny_vit(), (3, 16, 16), 5, (0.5,) * 3, (0.25,) * 3, config=config).save(tmp_path / "model")
    return tmp_path / "model"


def test_hardening_equals_the_python_call_and_reports_on_the_test_images(saved_model, tmp_path):
    x, model = images(40), VisionClassifier.from_pretrained(saved_model, precision="float32")
    y, data = model.predict(x).argmax(1), tmp_path / "data.npz"
    np.savez(data, x_val=x[:30], y_val=y[:30], x_test=x[30:], y_test=y[30:])
    command = ["finetune", "--model", saved_model, "--data", data, "--split", "val", "--out", tmp_path / "out"]
    options = "--norm 2 --trades-weight 2 --attack-steps 2 --images 20 --held-out 4 --last-blocks 1 --precision float32"
    with pytest.raises(ValueError, match="`norm` belongs to adversarial"):
        invoke(*command, *options.split())
    printed = invoke(*command, *options.split(), "--eps", "1/2", "--test-data", data)
    settings = {"trades_weight": 2, "attack_steps": 2, "max_images": 20, "held_out": 4, "last_blocks": 1}
    finetune(model, x[:30], y[:30], eps=0.5, norm=2, **settings)
    hardened = VisionClassifier.from_pretrained(tmp_path / "out", precision="float32").predict(x)
    np.testing.assert_allclose(hardened, model.predict(x), atol=1e-4)
    held_out, test = printed.split("On 10 of these test images")
    assert "On 4 held-out images" in held_out and "Trained on 16 images" in held_out and "L2 radius 0.5" in test
    assert "Before  100.0%" in test and f"After   {np.mean(hardened.argmax(1)[30:] == y[30:]):.1%}" in test


def test_hardening_on_a_folder_without_labels(saved_model, tmp_path):
    (tmp_path / "photos").mkdir()
    for index, image in enumerate((images(8) * 255).astype(np.uint8).transpose(0, 2, 3, 1)):
        Image.fromarray(image).save(tmp_path / "photos" / f"{index}.png")
    command = ["finetune", "--model", saved_model, "--data", tmp_path / "photos", "--out", tmp_path / "out"]
    for options in [], ["--eps", "4/255", "--new-head"]:
        with pytest.raises(ValueError, match="has no labels"):
            invoke(*command, *options)
    assert "labelled by the starting model" in invoke(*command, "--eps", "4/255")
    np.savez(tmp_path / "labelled.npz", x=images(8), y=np.arange(8) % 5)
    ignoring = ["--data", tmp_path / "labelled.npz", "--labels", "none", "--out", tmp_path / "other"]
    assert "labelled by the starting model" in invoke(*command, "--eps", "4/255", *ignoring)
    before, after = (VisionClassifier.from_pretrained(folder).model for folder in (saved_model, tmp_path / "out"))
    assert before.head.weight.equal(after.head.weight) and not before.pos_embed.equal(after.pos_embed)

"""Models and images as users bring them, followed all the way through a study."""

import numpy as np
import pytest
from PIL import Image

from art_vit.reports.cautions import cautions
from art_vit.studies import run_study

# Class 1 wins where the image is brighter than 0.5, so an image of brightness b is robust within |b - 0.5|.
FACTORY = """
from types import SimpleNamespace
import torch
from torch import nn

class Brightness(nn.Module):
    def __init__(self, form="tensor", dtype="float32"):
        super().__init__()
        self.form, self.dropout, self.norm = form, nn.Dropout(0.5), nn.BatchNorm1d(2)
        self.to(getattr(torch, dtype))

    def forward(self, x):
        score = 20 * (self.dropout(x) - 0.5).flatten(1).mean(1)
        logits = self.norm(torch.stack([-score, score], 1))
        if self.form == "flipping":
            return torch.where(torch.rand(len(x), 1) < 0.1, -logits, logits)
        return {
            "tensor": logits,
            "softmax": logits.softmax(1),
            "tuple": (logits, x),
            "dict": {"logits": logits},
            "object": SimpleNamespace(logits=logits),
            "constant": logits * 0 + logits.new_tensor([0, 1]),
        }[self.form]
"""
LEVELS = np.array([40, 120, 135, 215])
LABELS = np.array([0, 0, 1, 1])
HELD = [1, 0, 0, 1]


def grey(shape=(3, 16, 24), levels=LEVELS):
    return np.broadcast_to(levels[:, None, None, None], (len(levels), *shape)).astype(np.uint8)


@pytest.fixture
def run(tmp_path):
    def of(x=None, y=LABELS, *, shape=(3, 16, 24), args=None, data=None, **changes):
        (tmp_path / "mine.py").write_text(FACTORY)
        np.savez(tmp_path / "data.npz", x=grey(shape) if x is None else x, y=y)
        model = {"factory": f"{tmp_path / 'mine.py'}:Brightness", "input_shape": shape, "args": args or {}}
        study = {"models": {"mine": model}, "data": {"source": tmp_path / "data.npz", **(data or {})}}
        study |= {"eps": 0.1, "attacks": ["FGSM", "RayS"], "max_queries": 37, "precision": "float32"}
        return run_study(study | changes, tmp_path / "run", device="cpu")

    return of


def held(run):
    assert run.is_complete, run.failures
    return [result.value.held[np.argsort(result.columns["image"])].tolist() for result in run.select("attack")]


@pytest.mark.parametrize(
    "case",
    [
        *({"args": {"form": form}} for form in ("tensor", "tuple", "dict", "object")),
        *({"args": {"dtype": dtype}} for dtype in ("float16", "bfloat16")),
        {"shape": (1, 16, 24)},
        {"x": np.moveaxis(grey(), 1, 3)},
        {"x": grey() / 255},
        {"x": np.where(np.arange(24) == 0, [[[[-3e-8]]], *[[[[level / 255]]] for level in LEVELS[1:]]], grey() / 255)},
        {"y": LABELS[:, None]},
        {"y": np.eye(2)[LABELS]},
    ],
)
def test_every_form_of_one_model_and_its_images_gives_the_known_answer(run, case):
    """The factory hands the model over in train mode, where its dropout and BatchNorm would change the answer."""
    assert held(run(**case)) == [HELD, HELD]


def test_a_final_softmax_changes_no_query_attack_and_is_named_for_gradient_attacks(run):
    found = run(args={"form": "softmax"})
    assert held(found)[1] == HELD
    assert any("final softmax" in text for text in cautions(found))


@pytest.mark.parametrize("x", [grey() / 64 - 2, grey().astype(np.float32)])
def test_normalised_or_unscaled_floats_are_refused(run, x):
    with pytest.raises(ValueError, match=r"0…1|0\.\.1"):
        run(x)


def test_a_constant_model_ends_every_query_attack_within_its_budget(run):
    found = run(args={"form": "constant"}, attacks=["Square", "NES", "RayS", "SimBA", "HSJA", "GeoDA", "Boundary"])
    assert held(found) == [[1, 1]] * 7
    for result in found.select("attack"):
        assert 0 < result.columns["queries"].max() <= 37
        assert np.isfinite(result.columns["distance"]).all()
    assert any("no adversarial point" in text for text in cautions(found))


def test_answers_that_flip_at_random_are_no_weakness(run):
    levels = np.r_[5:15, 240:250]
    found = run(grey(levels=levels), levels // 128, args={"form": "flipping"}, attacks=["Square", "RayS"], draws=40)
    for result in found.select("attack"):
        assert result.value.robust_accuracy == pytest.approx(0.9, abs=0.04)
        assert result.value.shares["robust_accuracy_attacker_view"].value < 0.7


def test_images_that_are_all_wrong_count_as_lost(run):
    assert held(run(y=1 - LABELS, data={"select": "any"})) == [[0] * 4] * 2


def test_one_image_is_enough_and_none_is_refused(run):
    assert held(run(grey()[:1], LABELS[:1])) == [[1], [1]]
    with pytest.raises(ValueError, match="is empty"):
        run(grey()[:0], LABELS[:0])


def test_a_few_wordnet_folders_keep_imagenets_indices(tmp_path):
    for folder, mode in {"n02123045": "CMYK", "n01443537": "L"}.items():
        (tmp_path / "val" / folder).mkdir(parents=True)
        Image.new(mode, (40, 30)).save(tmp_path / "val" / folder / "a.JPEG")
    shape = {"img_size": 16, "patch_size": 8, "embed_dim": 12, "depth": 1, "pretrained": False}
    study = {"models": {"vit": {"source": "vit_tiny_patch16_224", "args": shape}}, "attacks": "FGSM"}
    found = run_study(study | {"data": {"source": tmp_path / "val", "select": "any"}}, tmp_path / "run")
    columns = found.select("attack")[0].columns
    assert dict(zip(columns["name"], columns["label"], strict=True)) == {"n02123045/a.JPEG": 281, "n01443537/a.JPEG": 1}

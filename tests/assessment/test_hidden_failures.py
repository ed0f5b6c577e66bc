"""What a mean could hide: copies of an image, a lost class, and an attacker who submits again."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import Linear, wrap
from torch import nn

from art_vit import assess, audit, evaluate
from art_vit.attacks import white_box
from art_vit.evaluation.figures import Figure
from art_vit.evaluation.requirements import Check, Requirement
from art_vit.reports import write_assessment

QUICK = {"eps": 8 / 255, "max_queries": 10, "threat_models": ["labels"], "verbose": False}


def verdict(result, folder):
    write_assessment(result, folder)
    return json.loads((folder / "verdict.json").read_bytes())


def test_copies_of_an_image_count_once(problem):
    case = problem(8, robust=1, wrong=0)
    rows = np.tile(np.arange(8), 25)
    # Rounding in another program must not make two images of one.
    x = case.x[rows] + np.linspace(0, 1e-5, 200, dtype=np.float32)[:, None, None, None]
    result = assess(case.model(), x, case.y[rows], require="clean>=80%", **QUICK)
    assert sorted(rows[result.images]) == list(range(8)) and result.checks[0].status == "too_few_images"
    assert "left out 192 copies" in " ".join(result.warnings)
    assert len(assess(case.model(), x, case.y[rows], max_images=6, **QUICK).images) == 6
    assert audit(case.model(), x, case.y[rows], **QUICK)["labels"].worst_case.share.count == 8


def test_a_class_that_is_never_right_is_named_and_can_fail_a_requirement(tmp_path):
    y = np.repeat([0, 1, 2], [30, 20, 10])
    x = np.random.default_rng(0).uniform(0.1, 0.2, (60, 3, 2, 2)).astype(np.float32)
    x[np.arange(60), y] += 0.6
    blind = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    blind[2].weight.data = torch.diag(torch.tensor([1.0, 1.0, 0.0]))
    require = ["labels>=60%", "labels>=50% for every class"]
    names = ["red", "green", "blue"]
    result = assess(wrap(blind, (3, 2, 2), 3), x, y, require=require, class_names=names, **QUICK)
    assert [check.status for check in result.checks] == ["met", "failed"] and "blue" in str(result.checks[1])
    found = verdict(result, tmp_path)
    (panel,) = found["results"]
    assert panel["baseline"] == 0.5 and "blue (10 images)" in " ".join(found["warnings"])
    for name, figure in panel["figures"].items():
        weakest = figure["weakest_class"]
        assert (weakest["name"], weakest["value"], weakest["images"]) == ("blue", 0, 10)
        assert figure["bound"] == (None if name == "clean" else "upper") and figure["persistent"] is None
    texts = [(tmp_path / name).read_text(encoding="utf-8") for name in ("index.html", "summary.md")]
    assert all("blue" in text and "commonest class" in text for text in [*texts, str(result)])


def test_every_class_includes_one_that_the_sample_missed():
    figure = Figure("labels", np.ones(100), 1, np.arange(100) % 2)
    requirement = Requirement.parse("labels >= 50 % per class")
    assert Check.of(requirement, figure).status == "met"
    check = Check.of(requirement, replace(figure, data_classes=[0, 1, 2]))
    assert check.status == "too_few_images" and "class 2" in check.explanation


def test_the_weakest_class_is_not_one_above_the_mean_however_few_its_images():
    figure = Figure("labels", np.r_[np.arange(100) < 80, 1], 1, np.r_[np.zeros(100, int), 1])
    assert figure.weakest_class.label == 0


def test_images_without_a_start_do_not_help_to_meet_a_requirement():
    figure = Figure("labels", np.ones(100), 1, np.arange(100) % 2, doubted=np.arange(100) < 30)
    statuses = [Check.of(Requirement("labels", least), figure).status for least in (0.5, 0.8)]
    assert statuses == ["met", "void"]


def test_a_random_model_has_the_share_that_withstands_ten_submissions(problem, tmp_path):
    class Flipping(Linear):
        def forward(self, x):
            logits = super().forward(x)
            return torch.where(torch.rand(len(x), 1) < 0.1, -logits, logits)

    case = problem(120, robust=1, wrong=0)
    require = ["labels>=70%", "labels>=70% over 10 submissions"]
    result = assess(case.model(Flipping(case.w)), case.x, case.y, require=require, **QUICK)
    assert [check.status for check in result.checks] == ["met", "failed"]
    figure = verdict(result, tmp_path)["results"][0]["figures"]["labels"]
    assert figure["value"] == pytest.approx(0.9, abs=0.03) and figure["persistent"]["submissions"] == 10
    assert figure["persistent"]["value"] == pytest.approx(0.9**10, abs=0.1)
    assert "over 10 submissions" in str(result) and "Over 10 submissions" in (tmp_path / "index.html").read_text(
        "utf-8"
    )
    with pytest.raises(ValueError, match="needs at least 10 draws"):
        assess(case.model(), case.x, case.y, require=require, draws=5, **QUICK)


def test_there_is_no_junit_file_without_a_requirement(problem, tmp_path):
    case = problem(10)
    for require in "clean>=5%", []:
        verdict(assess(case.model(), case.x, case.y, require=require, **QUICK), tmp_path)
        assert (tmp_path / "junit.xml").exists() == bool(require)


@pytest.mark.parametrize(("eps", "norm"), [(8 / 255, np.inf), (0.1, 2)])
def test_a_radius_for_unit_pixels_is_refused_on_grey_levels(problem, eps, norm):
    case = problem(4)
    model = case.model(clip_values=(0, 255), preprocessing=(0, 255))
    with pytest.raises(ValueError, match="units of the images"):
        assess(model, case.x * 255, case.y, eps=eps, norm=norm)
    with pytest.raises(ValueError, match="units of the images"):
        evaluate(model, white_box("PGD", model, eps, norm=norm), case.x * 255, case.y)


def test_a_radius_of_the_whole_range_is_refused(problem):
    case = problem(4)
    with pytest.raises(ValueError, match="Did you mean 1/255"):
        assess(case.model(), case.x, case.y, eps=1)

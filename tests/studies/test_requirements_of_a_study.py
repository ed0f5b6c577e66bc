import json

import numpy as np
import pytest
from typer.testing import CliRunner

from art_vit.cli import app
from art_vit.reports import write_report
from art_vit.reports.study_verdict import study_verdict
from art_vit.studies import load_run, load_study, run_study


def statuses(run):
    return {(check.subject, str(check.requirement)): check.status for check in study_verdict(run, []).checks}


def test_the_command_adds_to_the_files_requirements_and_exits_with_4(materials, tmp_path):
    (tmp_path / "study.toml").write_text(
        f"""
        require = ["clean>=50%"]
        eps = "16/255"
        max_queries = 10
        attacks = ["FGSM", "PGD"]
        models = ["{materials / "vit"}"]
        data = "{materials / "images.npz"}"
        """
    )
    command = ["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "run")]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    more = ["--require", "white_box>=60%", "--require", "labels>=99%"]
    result = CliRunner().invoke(app, command + more, catch_exceptions=False)
    assert result.exit_code == 4 and "white_box>=60%: failed" in result.output
    (found,) = json.loads((tmp_path / "run/report/verdict.json").read_bytes())["results"]
    assert [each["status"] for each in found["requirements"]] == ["met", "failed", "failed"]
    held = [each.value.held for each in load_run(tmp_path / "run").select("attack")]
    assert found["base"] == "all" and found["figures"]["white_box"]["value"] == np.min(held, axis=0).mean()
    page = (tmp_path / "run/report/index.html").read_text(encoding="utf-8")
    assert page.index("Not met") < page.index("how many still get") < page.index("Findings")


def test_a_requirement_brings_its_own_attacks(study, tmp_path):
    study |= {"require": ["queries>=1%"], "attacks": ["Square"], "eps": "1/255", "shard_size": 12}
    study["data"] |= {"images": 24, "clean_images": 24}
    subject = ("vit with SND 0.02 at L∞ 1/255", "queries>=1%")
    assert statuses(run_study(study, tmp_path, verbose=False)) == {subject: "met"}
    next(load_run(tmp_path).select("attack", defence="SND")[0].example_path.parent.glob("*.parquet")).unlink()
    assert list(statuses(load_run(tmp_path)).values()) == ["not_measured"]
    unaware = study_verdict(run_study(study | {"require": []}, tmp_path, verbose=False), []).panels[-1]
    assert unaware.subject == "vit with SND 0.02" and "no allowance" in unaware.figures[1].void[0]


@pytest.mark.parametrize(
    "weak",
    [
        {"attacks": {"name": "RayS", "max_queries": 1}},
        {"attacks": {"name": "RayS", "eps": "1/255"}},
        {"attacks": [], "audits": {"model": "vit", "threat_models": "labels", "max_queries": 1}},
    ],
)
def test_a_weak_attack_does_not_pass_the_gate(study, tmp_path, weak):
    study |= {"require": "labels>=50%", "eps": "100/255", "defences": [], "max_queries": 60, **weak}
    study["data"]["images"] = 24
    assert statuses(run_study(study, tmp_path, verbose=False))["vit at L∞ 100/255", "labels>=50%"] == "failed"


def test_a_setting_that_no_listed_attack_meets_is_checked_too(study, materials, tmp_path):
    study["models"]["other"] = materials / "other-vit"
    study |= {"attacks": {"name": "FGSM", "models": "vit"}, "defences": {"name": "SND", "models": "other"}}
    for require, radius in ("clean>=1%", ""), ("labels>=1%", " at L∞ 4/255"):
        found = statuses(run_study(study | {"require": require}, tmp_path, verbose=False))
        assert {subject for subject, _ in found} == {f"vit{radius}", f"other with SND 0.02{radius}"}


def test_a_requirement_on_the_mean_does_not_even_out_the_classes_and_a_constant_model_meets_none(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n\ndef first():\n    layer = torch.nn.Linear(4, 2)\n    layer.weight.data *= 0\n"
        "    layer.bias.data = torch.tensor([1.0, 0.0])\n    return torch.nn.Sequential(torch.nn.Flatten(), layer)\n"
    )
    x = np.random.default_rng(0).integers(0, 256, (400, 1, 2, 2), np.uint8)
    np.savez(tmp_path / "images.npz", x=x, y=(np.arange(400) < 8) * 1)
    model = {"factory": f"{tmp_path}/model.py:first", "input_shape": (1, 2, 2)}
    data = {"source": tmp_path / "images.npz", "clean_images": 30}
    run = run_study({"models": {"m": model}, "data": data, "require": "clean>=50%"}, tmp_path / "run", verbose=False)
    assert run.select("clean")[0].columns["label"].sum() < 4 and set(statuses(run).values()) == {"void"}


def test_a_requirement_needs_labels_and_distinct_images(study, materials, tmp_path):
    data = np.load(materials / "images.npz")
    rows = np.tile(np.argsort(data["y"])[[0, 1, 2, -3, -2, -1]], 20)
    np.savez(tmp_path / "copies.npz", x=data["x"][rows], y=data["y"][rows])
    study |= {"require": "clean>=80%", "attacks": [], "defences": [], "data": {"source": tmp_path / "copies.npz"}}
    run = run_study(study, tmp_path / "run", verbose=False)
    assert {result.nb_images for result in run.results} == {6} and set(statuses(run).values()) == {"too_few_images"}
    assert "too few images" in write_report(run).read_text(encoding="utf-8")
    study["data"]["labels"] = "none"
    with pytest.raises(ValueError, match="needs labelled images"):
        run_study(study, tmp_path / "unlabelled", verbose=False)


def test_a_requirement_is_a_share_of_all_images(study):
    study["require"] = "labels>=5%"
    assert load_study(study).data.select == "any"
    with pytest.raises(ValueError, match="share of all images"):
        load_study(study, select="correct")
    with pytest.raises(ValueError, match="require > #1: Write a requirement as"):
        load_study({**study, "require": "labels"})

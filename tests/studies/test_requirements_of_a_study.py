import json

import numpy as np
import pytest
from typer.testing import CliRunner

from art_vit.cli import app
from art_vit.reports.study_verdict import study_verdict
from art_vit.studies import load_run, load_study, run_study


def statuses(run):
    return {(check.subject, str(check.requirement)): check.status for check in study_verdict(run, []).checks}


def test_the_command_adds_to_the_files_requirements_and_exits_with_4(materials, tmp_path):
    (tmp_path / "study.toml").write_text(
        f"""
        require = ["clean>=50%"]
        eps = "16/255"
        attacks = ["FGSM", "PGD"]
        models = ["{materials / "vit"}"]
        data = "{materials / "images.npz"}"
        """
    )
    command = ["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "run")]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    more = ["--require", "white_box>=60%", "--require", "labels>=1%"]
    result = CliRunner().invoke(app, command + more, catch_exceptions=False)
    assert result.exit_code == 4 and "white_box>=60%: failed" in result.output
    (found,) = json.loads((tmp_path / "run/report/verdict.json").read_bytes())["results"]
    assert [each["status"] for each in found["requirements"]] == ["met", "failed", "not_measured"]
    held = [each.value.held for each in load_run(tmp_path / "run").select("attack")]
    assert found["base"] == "all" and found["figures"]["white_box"]["value"] == np.minimum(*held).mean()
    page = (tmp_path / "run/report/index.html").read_text(encoding="utf-8")
    assert page.index("Not met") < page.index("how many still get") < page.index("Findings")


def test_attacks_that_ignore_a_models_noise_meet_no_requirement(study, tmp_path):
    study |= {"require": ["queries>=1%"], "attacks": ["Square"], "eps": "1/255"}
    subject = ("vit with SND 0.02 at L∞ 1/255", "queries>=1%")
    assert statuses(run_study(study, tmp_path, verbose=False)) == {subject: "void"}
    study["attacks"].append("ScoreRegression")
    assert statuses(run_study(study, tmp_path, verbose=False)) == {subject: "met"}
    next(load_run(tmp_path).select("attack", defence="SND")[0].example_path.parent.glob("*.parquet")).unlink()
    assert list(statuses(load_run(tmp_path)).values()) == ["not_measured"]


def test_a_requirement_is_a_share_of_all_images(study):
    study["require"] = "labels>=5%"
    assert load_study(study).data.select == "any"
    with pytest.raises(ValueError, match="share of all images"):
        load_study(study, select="correct")
    with pytest.raises(ValueError, match="require > #1: Write a requirement as"):
        load_study({**study, "require": "labels"})

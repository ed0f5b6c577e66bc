"""What a study does with figures that cannot be trusted."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import digits

from art_vit.reports import write_report
from art_vit.reports.findings import findings
from art_vit.studies import load_run, run_study

FACTORY = """
import torch
from tiny import trained

class Digits(torch.nn.Module):
    def __init__(self, form, seed=0):
        super().__init__()
        self.form, self.net = form, trained("mlp", seed).model.plain

    def forward(self, x):
        x = (x * 255).round() / 255 if self.form == "rounding" else x
        logits = self.net((x - 0.3) / 0.4)
        return 0 * logits - torch.arange(10, device=x.device) if self.form == "constant" else logits
"""


@pytest.fixture
def digit_study(tmp_path):
    def of(*forms, **changes):
        (tmp_path / "digits.py").write_text(FACTORY)
        np.savez(tmp_path / "digits.npz", x=digits()[2][:100], y=digits()[3][:100])
        made = {"factory": f"{tmp_path / 'digits.py'}:Digits", "input_shape": (1, 8, 8)}
        models = {form: made | {"args": {"form": form, "seed": int(form == "other")}} for form in forms}
        study = {"models": models, "data": {"source": tmp_path / "digits.npz", "images": 30}, "eps": 0.1}
        return run_study(study | {"precision": "float32", "shard_size": 20, "draws": 3} | changes, tmp_path / "run")

    return of


def test_a_void_figure_is_marked_in_every_file_and_is_not_ranked(digit_study):
    run = digit_study("plain", "rounding", "other", attacks="FGSM", transfer={"attacks": "FGSM"})
    assert [bool(result.value.void) for result in load_run(run.folder).select("attack")] == [False, True, False]
    ranking, transfer = findings(run)
    assert not ranking.headline.startswith("rounding") and "rounding is not ranked" in ranking.detail
    assert "from rounding" not in transfer.headline + transfer.detail
    report = write_report(run).parent
    for name in (
        "index.html",
        *(f"tables/{t}.{s}" for t in ("summary-1", "details", "transfer-1") for s in ("csv", "md", "tex")),
    ):
        assert "void" in (report / name).read_text(encoding="utf-8"), name
    stored = json.loads((report / "results.json").read_bytes())
    assert "BPDA" in stored["void"]["rounding, FGSM, L∞ 0.1"][0]
    assert [row[3].get("mark") for row in stored["tables"]["summary-1"]["rows"]] == [None, "void", None]
    assert [row[3]["clean"] for row in stored["tables"]["summary-1"]["rows"]] == [1, 1, 1]


def test_a_void_attack_does_not_hide_one_that_leaves_nothing(digit_study):
    attacks = [{"name": "PGD", "models": "plain", **more} for more in ({}, {"bpda": "constant"})]
    run = digit_study("plain", "constant", attacks=attacks, eps=0.4)
    own, through = (result.value for result in run.select("attack"))
    assert own.robust_accuracy == 0 and through.void
    (found,) = findings(run)
    assert "keeps 0.0%" in found.headline


@pytest.mark.parametrize(("other", "is_void"), [("FGSM", True), ("audit", False)])
def test_the_table_and_the_verdict_agree_on_a_worst_case_with_a_void_attack(digit_study, other, is_void):
    attacks = [each | {"models": "plain"} for each in ({"name": "PGD", "bpda": "constant"}, {"name": other})]
    run = digit_study("plain", "constant", attacks=attacks, max_queries=20)
    assert run.select("attack")[0].value.void
    report = write_report(run).parent
    figure = json.loads((report / "verdict.json").read_bytes())["results"][0]["figures"]["white_box"]
    tables = json.loads((report / "results.json").read_bytes())["tables"].values()
    table = next(each for each in tables if "gradient attacks" in each["title"])
    entry = table["rows"][0][table["columns"].index("Worst case")]
    assert entry["value"] == pytest.approx(figure["value"]) and ("mark" in entry) == bool(figure["void"]) == is_void


@pytest.mark.parametrize("eps", [0.1, 0.5])
def test_a_model_on_which_queries_beat_the_gradients_is_not_ranked_under_gradients(digit_study, eps):
    attacks = [{"name": "PGD", "max_iter": 1, "eps_step": 0.001}, "Square"]
    run = digit_study("plain", attacks=attacks, max_queries=200, eps=eps)
    by_gradients, by_queries = (result.value for result in run.select("attack"))
    assert not by_gradients.void and by_queries.robust_accuracy < by_gradients.robust_accuracy - 0.1
    under_queries, under_gradients = findings(run)
    assert "keeps" in under_queries.headline and "void" in under_gradients.headline
    report = write_report(run).parent
    figure = json.loads((report / "verdict.json").read_bytes())["results"][0]["figures"]["white_box"]
    stored = json.loads((report / "results.json").read_bytes())
    # Where the queries leave nothing, the worst case of both cannot be too high.
    assert ("mark" in stored["tables"]["overall-1"]["rows"][0][-1]) == bool(figure["void"]) == (eps == 0.1)
    assert any("follow no gradient" in text and "PGD" in text for text in stored["warnings"])


def test_a_constant_model_is_not_the_most_robust_and_does_not_choose_the_images(digit_study):
    run = digit_study("constant", "plain", "other", attacks="RayS", max_queries=10)
    (found,) = findings(run)
    assert not found.headline.startswith("constant") and "constant is not ranked" in found.detail
    assert len(set(run.manifest["image_sets"]["attacked"]["labels"])) == 10
    assert run.select("attack", model="constant")[0].value.void


def test_unaware_attacks_are_named_in_the_headline_and_audit_adds_the_aware_ones(digit_study):
    settings = {"defences": "SND:0.1", "max_queries": 200, "eps": 0.15, "max_clean_cost": 0.5}
    run = digit_study("plain", attacks="Square", **settings)
    (unaware,), (plain,) = findings(run), run.select("attack", defence="SND")
    assert "no attack in this ranking allows for" in unaware.headline and '"audit"' in unaware.detail
    run = digit_study("plain", attacks={"name": "audit", "nb_gradients": 2}, **settings)
    found = {finding.subject.removeprefix("plain under "): finding for finding in findings(run)}
    rest = ["attacks with the undefended weights", "gradient attacks"]
    assert list(found) == ["query attacks", "attacks that see only labels", *rest]
    assert not any("allows for" in finding.headline for finding in found.values())
    left = {result.cell.attack: result.value.robust_accuracy for result in run.select("attack", defence="SND")}
    assert left["audit (nb_gradients=2) (queries)"] < plain.value.robust_accuracy


def test_attacks_from_another_model_and_a_fixed_target(digit_study):
    attacks = [{"name": "MEF", "max_iter": 3, "nb_copies": 2}, {"name": "GFCS"}, {"name": "PGD", "target": 3}]
    audits = {"model": "plain", "threat_models": "surrogate", "norm": 2, "eps": 1.5, "target": 3, "max_iter": 2}
    run = digit_study("plain", "other", attacks=attacks, audits=audits | {"nb_gradients": 2}, eps=0.4, max_queries=20)
    assert run.is_complete, run.failures
    mef, gfcs, aimed = run.select("attack", model="plain")
    assert mef.cell.threat == gfcs.cell.threat == "surrogate" and mef.value.robust_accuracy < 0.3
    hits = aimed.value.shares["target_hit_rate"]
    assert set(aimed.columns["target"]) == {3} and hits.count == 27 and hits.value > 0.8
    worst = run.select("audit")[0].value["surrogate"].worst_case
    assert worst.norm == 2 and 0.4 < worst.records["distance"].max() <= 1.5001 and worst.records["target_hit"].any()


@pytest.mark.slow
def test_corrected_cells_of_the_first_release_are_marked_and_computed_again(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "release/e4608a9/stored.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    old = {str(result.cell): result for result in load_run("run").results}
    outdated = {name for name, result in old.items() if result.is_outdated}
    assert {"strict, FGSM, L∞ 6/255", "a, SND 0.02, audit with 8 queries, L∞ 6/255"} <= outdated
    assert "a, clean accuracy" not in outdated
    assert f"{len(outdated)} results are outdated" in write_report("run").read_text(encoding="utf-8")
    assert "outdated" in Path("run/report/tables/details.csv").read_text(encoding="utf-8")
    shards = set(Path("run/cells").rglob("*.parquet"))
    for _ in range(2):
        new = {str(result.cell): result for result in run_study("study.toml", "run", device="cpu").results}
        assert {name for name in old if new[name].cell.key != old[name].cell.key} == outdated
    assert not any(result.is_outdated for result in new.values()) and all(path.is_file() for path in shards)

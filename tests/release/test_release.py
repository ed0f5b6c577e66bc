"""The two promises to users: their programs keep working, and what they stored still opens."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from art_vit import VisionClassifier, evaluate, finetune
from art_vit.attacks import white_box
from art_vit.defences import PatchDrop
from art_vit.reports import write_report
from art_vit.studies import load_run, run_study

RELEASE = Path(__file__).parent / "e4608a9"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASE / "stored.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def images():
    with np.load("images.npz") as data:
        return data["x"] / np.float32(255), data["y"]


def records(run):
    return {str(r.cell): {name: values.tolist() for name, values in r.columns.items()} for r in run.results}


def test_a_run_folder_opens_whole(stored):
    run = load_run("run")
    assert run.is_complete and records(run) == stored["records"]
    assert {result.cell.kind for result in run.results} == {"clean", "attack", "transfer", "ensemble_attacks", "audit"}
    assert all(result.value is not None for result in run.results)
    assert "Every kind of cell" in write_report(run).read_text(encoding="utf-8")


def test_the_study_file_resumes_its_run_and_no_shard_is_lost(stored):
    before = {path: path.read_bytes() for path in Path("run/cells").rglob("*.parquet")}
    clean_keys = [result.cell.key for result in load_run("run").select("clean")]
    run = run_study("study.toml", "run", device="cpu")
    assert run.is_complete and list(records(run)) == list(stored["records"])
    assert [result.cell.key for result in run.select("clean")] == clean_keys
    assert all(path.read_bytes() == content for path, content in before.items())


def test_pickled_estimators_give_their_answers(stored):
    estimators, (x, y) = pickle.loads(Path("estimators.pkl").read_bytes()), images()
    for name, estimator in estimators.items():
        np.testing.assert_allclose(estimator.predict(x[:4]), stored["answers"][name], atol=1e-4, err_msg=name)
    for name, estimator in estimators.items():
        result = evaluate(estimator, white_box("FGSM", estimator, 0.3), x, y, seed=0)
        assert result.robust_accuracy < result.clean_accuracy, name


def test_a_checkpoint_resumes_to_the_released_result(stored):
    model = VisionClassifier.from_pretrained("a", precision="float32", device="cpu", defences=PatchDrop(0.2))
    losses = finetune(model, *images(), nb_epochs=2, batch_size=4, learning_rate=0.01, checkpoint="checkpoint.pt")
    assert losses == pytest.approx(stored["losses"], rel=1e-3)


def test_a_model_folder_gives_its_answers(stored):
    model = VisionClassifier.from_pretrained("a", precision="float32")
    np.testing.assert_allclose(model.predict(images()[0][:4]), stored["answers"]["plain"], atol=1e-4)

import warnings

import numpy as np
import pytest
import torch
from endpoints import serving
from tiny import SHAPE, tiny_cnn, wrap

from art_vit.reports import write_report
from art_vit.reports.study_verdict import study_verdict
from art_vit.studies import dry_run, load_study, run_study


@pytest.fixture
def small(study, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return {**study, "defences": [], "eps": "16/255", "data": {**study["data"], "images": 4, "select": "any"}}


@pytest.mark.slow
def test_an_endpoint_is_a_model_whose_limit_and_changes_are_noticed(small, materials, tmp_path):
    pixels = np.load(materials / "images.npz")["x"]
    labels = (pixels.mean((1, 2, 3)) > 127.5).astype(int)
    np.savez(tmp_path / "images.npz", x=pixels, y=labels)
    small["data"]["source"], small["attacks"], small["require"] = tmp_path / "images.npz", ["audit"], "labels>=90%"
    with serving(lambda request: f"LABEL_{int(request.pixels.mean() > 127.5)}") as server:
        small["models"] = {"live": {"source": server.url, "args": {"max_calls": 720}}}
        run = run_study(small, tmp_path / "run", verbose=False)
        assert len(server.requests) <= 720 and "CallLimitError" in str(run.failures)
        assert [check.status for check in study_verdict(run, []).checks] == ["not_measured"]
        small["models"]["live"]["args"] = {}
        run = run_study(small, tmp_path / "run", verbose=False)
        assert run.is_complete and len(run.select("attack")) == 1
        assert run.select("clean")[0].value.value == 1 and run.select("attack")[0].value.held.sum() == 0
        assert "Not met: the requirement failed." in write_report(run).read_text(encoding="utf-8")
        server.answer = lambda request: "0"
        with pytest.raises(ValueError, match="have changed"):
            run_study(small | {"require": []}, tmp_path / "run", verbose=False)
        for changes, message in ({"attacks": ["PGD"]}, "only be queried"), ({"defences": ["SND"]}, "No defence can"):
            with pytest.raises(ValueError, match=message):
                dry_run(small | changes)


def test_an_onnx_file_gives_its_modules_answers_and_takes_gradient_attacks_and_defences(small, materials, tmp_path):
    pytest.importorskip("onnx2torch")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(tiny_cnn(), (torch.zeros(1, *SHAPE),), tmp_path / "cnn.onnx", dynamo=False)
    x = np.load(materials / "images.npz")["x"]
    np.savez(
        tmp_path / "x.npz", x=x, y=wrap(tiny_cnn(), preprocessing=(0.5, 0.02)).predict(x / np.float32(255)).argmax(1)
    )
    small["data"]["source"], small["attacks"], small["defences"] = tmp_path / "x.npz", ["FGSM"], ["SND"]
    small["models"] = {"cnn": {"source": tmp_path / "cnn.onnx", "mean": 0.5, "std": 0.02}}
    run = run_study(small, tmp_path / "run", verbose=False)
    assert run.is_complete and run.select("clean", defence="none")[0].value.value == 1
    assert run.select("attack", defence="none")[0].value.robust_accuracy < 1


@pytest.mark.parametrize("url", ["http://127.0.0.1:9/p?key=hush", "http://me:hush@127.0.0.1:9"])
def test_a_url_with_a_secret_is_refused_without_showing_it(small, url):
    with pytest.raises(ValueError, match="env:NAME") as refusal:
        load_study({**small, "models": [url]})
    assert "hush" not in str(refusal.value)

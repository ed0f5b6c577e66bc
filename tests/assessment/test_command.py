import json
import shlex
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from endpoints import Reply, serving
from PIL import Image
from tiny import Linear, images, tiny_vit
from typer.testing import CliRunner

from art_vit import VisionClassifier, assess
from art_vit.cli import app
from art_vit.defences import SmallNoise
from art_vit.models import Pretrained
from art_vit.reports import write_assessment


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def verdict(folder):
    return json.loads((folder / "verdict.json").read_text(encoding="utf-8"))


def class_folders(case, root):
    for index, (image, label) in enumerate(zip(case.x, case.y, strict=True)):
        (root / ["cat", "dog"][label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).round().astype(np.uint8)).save(root / ["cat", "dog"][label] / f"{index}.png")
    return root


@pytest.fixture
def onnx_command(problem, tmp_path):
    pytest.importorskip("onnx2torch")
    case = problem(40)
    with warnings.catch_warnings(action="ignore"):
        axes = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
        torch.onnx.export(Linear(case.w), (torch.zeros(1, 1, 4, 4),), tmp_path / "m.onnx", dynamo=False, **axes)
    data = class_folders(case, tmp_path / "data")
    return ["assess", tmp_path / "m.onnx", "--data", data, "--queries", 20, "--out", tmp_path / "out"]


def test_the_exit_status_and_the_files_tell_failed_from_too_few_images(onnx_command, tmp_path):
    requirements = ["clean>=70%", "labels>=90%", "white_box>=45%"]
    result = invoke(*onnx_command, *(word for each in requirements for word in ("--require", each)))
    assert result.exit_code == 4 and "labels>=90%: failed" in result.output and "45%: too few images" in result.output
    data = verdict(tmp_path / "out")
    (found,) = data["results"]
    assert (data["format_version"], data["met"], data["observed"]["has_gradients"]) == (1, False, True)
    assert [each["status"] for each in found["requirements"]] == ["met", "failed", "too_few_images"]
    assert [(found["figures"][name]["value"], found["figures"][name]["images"]) for name in ("clean", "white_box")] == [
        (0.9, 40),
        (0.5, 40),
    ]
    cases = ElementTree.parse(tmp_path / "out/junit.xml").findall("testsuite/testcase")
    assert [(case.get("name"), case.find("failure") is None) for case in cases] == list(
        zip(requirements, [True, False, False], strict=True)
    )
    for name in "summary.md", "index.html":
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        assert "Not met: 1 of 3 requirements failed, and 1 more could not be settled." in text
        assert "art-vit finetune" in text and "attack, 50 of" in text


def test_the_suggested_folder_for_hardening_is_not_in_use(onnx_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hardened").mkdir()
    invoke(*onnx_command, "--require", "labels>=90%")
    assert "--out hardened-2" in (tmp_path / "out/summary.md").read_text(encoding="utf-8")


def test_a_run_that_finished_no_image_does_not_read_as_a_robust_model(onnx_command, tmp_path):
    result = invoke(*onnx_command, "--max-minutes", 1e-6)
    page = (tmp_path / "out/index.html").read_text(encoding="utf-8")
    assert result.exit_code == 3 and "stopped before it had a result" in result.output
    assert "No image was finished" in page and "fewer queries" in page and "No attack fooled" not in page


def test_the_suggested_command_runs_and_meets_its_requirement(onnx_command, tmp_path):
    assert invoke(*onnx_command, "--eps", "1/255", "--threat-model", "white_box").exit_code == 0
    assert verdict(tmp_path / "out")["met"] is None
    suggested = shlex.split((tmp_path / "out/summary.md").read_text(encoding="utf-8").splitlines()[-1])
    assert "--require" in suggested and invoke(*suggested[1:]).exit_code == 0
    assert verdict(tmp_path / "out")["met"] is True


def test_a_bare_url_takes_its_size_and_classes_from_the_data_and_no_secret_is_written(problem, tmp_path, monkeypatch):
    case = problem(4, wrong=0)
    monkeypatch.setenv("MODEL_TOKEN", "hush-token")
    command = ["--data", class_folders(case, tmp_path / "data"), "--queries", 20, "--out", tmp_path / "out"]
    with serving(lambda request: {case.label_of(request.pixels): 1.0}) as server:
        command = ["assess", f"{server.url}/?key=hush-key", *command, "--token-env", "MODEL_TOKEN"]
        result = invoke(*command, "--require", "labels>=45%")
        assert result.exit_code == 4 and verdict(tmp_path / "out")["calls"] == len(server.requests)
        assert verdict(tmp_path / "out")["results"][0]["figures"]["labels"]["value"] == 0.5
        written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
        assert b"hush" not in written and "hush" not in result.output
        assert {request.pixels.shape for request in server.requests} == {(1, 4, 4)}
        server.answer = lambda request: Reply(b"no", 403)
        with pytest.raises(OSError, match=r"403.*does the rest"):
            invoke(*command)
    assert not (tmp_path / "out/verdict.json").exists()


def test_a_saved_folder_is_assessed_with_its_defences_until_others_replace_them(tmp_path):
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": shape}
    loaded = Pretrained(tiny_vit(), (3, 16, 16), 5, (0.5,) * 3, (0.25,) * 3, config=config)
    VisionClassifier.from_pretrained(loaded, defences=SmallNoise(0.05)).save_pretrained(tmp_path / "model")
    np.savez(tmp_path / "unlabelled.npz", x=images(3))
    command = ["assess", tmp_path / "model", "--data", tmp_path / "unlabelled.npz", "--out", tmp_path / "out"]
    command += ["--queries", 10, "--threat-model", "Labels"]
    for flags, expected in {
        (): ["SmallNoise"],
        ("--defence", "PRDrop:0.1"): ["PatchDrop"],
        ("--defence", "none"): [],
    }.items():
        invoke(*command, *flags)
        page = (tmp_path / "out/index.html").read_text(encoding="utf-8")
        assert verdict(tmp_path / "out")["observed"]["is_random"] == bool(expected)
        assert [name for name in ("SmallNoise", "PatchDrop") if name in page] == expected and "model-labelled" in page
    for option, message in {("--rate", 3): "does not apply", ("--require", "labels>=5%"): "no labels"}.items():
        with pytest.raises(ValueError, match=message):
            invoke(*command, *option)


def test_names_stay_text_in_every_file(problem, tmp_path):
    case, name = problem(6), "<b>a|b</b> & \x00*c*"
    model = case.model()
    model.class_names = [name, name + "!"]
    result = assess(model, case.x, case.y, eps=case.eps, require="labels>=5%", max_queries=20, verbose=False)
    page = write_assessment(result, tmp_path, name).read_text(encoding="utf-8")
    assert "<b>a|b" not in page and "Attacked: &lt;b&gt;a|b" in page
    assert (
        ElementTree.parse(tmp_path / "junit.xml").find("testsuite/testcase").get("classname").startswith("<b>a|b</b> &")
    )
    assert r"\<b\>a\|b\</b\>" in (tmp_path / "summary.md").read_text(encoding="utf-8")
    assert verdict(tmp_path)["results"][0]["model"] == name


def test_an_inference_server_tells_its_own_size_and_number_of_classes(problem, tmp_path):
    case = problem(4, wrong=0)
    np.savez(tmp_path / "images.npz", x=case.x, y=case.y)

    def answer(request):
        tensor = {"name": "x", "datatype": "FP32"}
        if request.method == "GET":
            return {"inputs": [{**tensor, "shape": [-1, 1, 4, 4]}], "outputs": [{**tensor, "shape": [-1, 2]}]}
        scores = case.model().predict(np.float32(json.loads(request.body)["inputs"][0]["data"]).reshape(-1, 1, 4, 4))
        return {"outputs": [{**tensor, "shape": list(scores.shape), "data": scores.ravel().tolist()}]}

    with serving(answer) as server:
        options = ["--data", tmp_path / "images.npz", "--queries", 12, "--out", tmp_path / "out"]
        assert invoke("assess", f"{server.url}/v2/models/m", *options).exit_code == 0
    found = verdict(tmp_path / "out")
    assert found["calls"] == len(server.requests) and found["results"][0]["figures"]["queries"]["value"] == 0.5

"""Each command takes each kind of model, and its exit status and its verdict files can be trusted."""

import json
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from endpoints import serving
from PIL import Image
from tiny import tiny_vit, wrap

from art_vit import Ensemble, VisionClassifier
from art_vit.cli import main
from art_vit.data import DataWarning
from art_vit.data.images import Geometry, geometry_of
from art_vit.defences import SmallNoise
from art_vit.estimators import open_onnx
from art_vit.files import locked
from art_vit.opening import plug_ins
from art_vit.opening.description import ModelDescription
from art_vit.opening.models import check_same_classes, open_model
from art_vit.studies import load_run

COLOURS = ["red", "green", "blue"]
OWN = """
import sys
import torch
from art_vit.defences import InputDefence

def build(gain=10.0):
    module = torch.nn.Sequential(torch.nn.AvgPool2d(4), torch.nn.Flatten(), torch.nn.Linear(3, 3, bias=False))
    module[2].weight.data = gain * torch.eye(3)
    return module

def blank():
    return build(0.0)

def leave():
    sys.exit()

class Leaving(InputDefence):
    def _randomise(self, x, generator):
        sys.exit(0)
"""
# Each image is brightest in the channel of its class, by 60 levels. The last three have the wrong label.
Y = np.arange(12) % 3
X = np.random.default_rng(0).integers(80, 84, (12, 3, 4, 4)) + 60 * np.eye(3, dtype=int)[Y][..., None, None]
LABELS = np.where(np.arange(12) < 9, Y, (Y + 1) % 3)
PIXELS = np.float32(X / 255)
NAMED = "--classes red,green,blue"
KINDS = {
    "factory": f"own.py:build --size 4 {NAMED}",
    "weights": f"own.py:blank --weights weights.pt --size 4 {NAMED}",
    "folder": "own.py:blank --weights wide",
    "onnx": f"model.onnx {NAMED}",
}
ASSESS = "--data images --queries 5 --threat-model white-box --precision float32 --all-images"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a line among the files of each kind, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    Path("own.py").write_text(OWN)
    for index, (image, label) in enumerate(zip(X, LABELS, strict=True)):
        Path("images", COLOURS[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image).transpose(1, 2, 0)).save(f"images/{COLOURS[label]}/{index}.png")
    torch.save(module().state_dict(), "weights.pt")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module(), (torch.zeros(1, 3, 4, 4),), "model.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": [0]}
        )
    for_255().save_pretrained("wide")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["art-vit", *line.split()])
        with pytest.raises(SystemExit) as end:
            main()
        printed = "".join(capsys.readouterr())
        return (1, printed + end.value.code) if isinstance(end.value.code, str) else (end.value.code, printed)

    return run


def module():
    return plug_ins.load(f"{Path('own.py').absolute()}:build")()


def for_255(**settings):
    """Fed 0…1, it would call every image blue."""
    scaling = [100, 100, 90], [255] * 3
    model = VisionClassifier(module(), None, (3, 4, 4), 3, clip_values=(0, 255), preprocessing=scaling, **settings)
    model.class_names = COLOURS
    return model


def result(folder="runs/assessment"):
    return json.loads(Path(folder, "verdict.json").read_text())["results"][0]


def figures():
    return {name: figure["value"] for name, figure in result()["figures"].items() if name in ("clean", "white_box")}


@pytest.mark.parametrize("kind", KINDS)
def test_assess_and_run_take_every_kind(kind, command):
    assert command(f"assess {KINDS[kind]} {ASSESS}")[0] == 0
    assert figures() == {"clean": 0.75, "white_box": 0.75}
    assert command(f"run --model {KINDS[kind]} --data images --attack FGSM --eps 60/255")[0] == 0
    run = load_run("runs/quick")
    assert run.select("clean")[0].value.value == 0.75 and run.select("attack")[0].value.robust_accuracy == 0


def test_export_takes_a_factory_and_its_weights(command):
    status, printed = command(f"export {KINDS['weights']} --out exported.onnx")
    assert status == 0, printed
    exported = open_onnx("exported.onnx")
    np.testing.assert_allclose(exported.predict(PIXELS), 10 * PIXELS.mean((2, 3)), atol=1e-4)
    assert exported.class_names == COLOURS


@pytest.mark.parametrize("kind", ["weights", "folder"])
def test_finetune_takes_a_factory_and_keeps_its_range_of_pixels(kind, command):
    assert command(f"finetune --model {KINDS[kind]} --data images --out trained")[0] == 0
    trained = VisionClassifier.from_pretrained("trained", model=module(), precision="float32")
    high = trained.clip_values[1]
    assert high == (255 if kind == "folder" else 1) and (trained.predict(PIXELS * high).argmax(1) == Y).all()


@pytest.mark.parametrize("surrogate", ["own.py:build", "model.onnx"])
def test_a_surrogate_is_of_any_kind_with_gradients(surrogate, command):
    line = f"assess {KINDS['onnx']} --data images --queries 20 --eps 60/255 --threat-model surrogate"
    assert command(f"{line} --surrogate {surrogate}")[0] == 0
    assert result()["figures"]["surrogate"]["value"] == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("finetune --model http://127.0.0.1:9/?key=hush --data images --out out", "cannot be trained: an endpoint"),
        ("finetune --model model.onnx --data images --out out", "cannot be trained: an ONNX file"),
        ("finetune --model own.py:build --size 4 --from-scratch --data images --out out", "factory"),
        ("export http://127.0.0.1:9 --out out.onnx", "cannot be exported"),
        ("export model.onnx --out model.onnx", "cannot be exported: an ONNX file"),
        ("assess model.onnx --data images --surrogate http://127.0.0.1:9", "cannot serve as a surrogate"),
        ("assess model.onnx --data images --defence none", "cannot be replaced or taken off"),
        ("assess model.onnx --data images --classes reds,greens,blues", "--classes"),
        ("assess model.onnx --data images --eps 1", "radius"),
        ("assess model.onnx --data images --eps 8/255/2", "not a number"),
        ("assess model.onnx --data images --split test", "has no splits"),
        ("assess model.onnx --data images --labels none --require labels>=5%", "no labels"),
        ("assess model.onnx --data images --std 0", "greater than 0"),
        ("assess weights.pt --data images", "--weights"),
        ("assess own.py:build --data images", "--size"),
        ("assess own.py:build --size 8 --data images", "fails on images"),
        ("assess own.py:build --size 4 --classes red,green --data images", "has 3 classes"),
        ("assess vit_tiny_patch16_224 --weights weights.pt --model-arg depht=1 --data images", "depht"),
        ("run --model model.onnx --data images --attack FGSM --rate 3", "for a model behind a URL"),
        ("assess 127.0.0.1:9/classify?key=hush --data images", "start it with http"),
        ("run --model me:hush@127.0.0.1:9 --data images --attack FGSM", "start it with http"),
        ("assess model.onnx --data http://127.0.0.1:9/?key=hush", "no such file"),
        ("assess own.py:leave --size 4 --data images", "SystemExit"),
        ("export own.py:build --size 4 --defence own.py:Leaving --out out.pt2", "exit"),
        ("assess own.py:build --size 4 --defence own.py:Leaving --data images", "exit"),
        ("assess script.py:build --size 4 --data images", "SystemExit"),
    ],
)
def test_what_cannot_work_gets_one_line_with_the_cause(line, cause, command):
    Path("script.py").write_text("raise SystemExit(0)")
    status, printed = command(line)
    assert status == 1 and cause.lower() in printed.splitlines()[-1].lower() and "hush" not in printed


def test_a_usage_error_repeats_no_key_and_our_own_bug_keeps_its_traceback(command, monkeypatch):
    status, printed = command("assess model.onnx http://127.0.0.1:9/?key=hush --data images")
    assert status == 2 and "127.0.0.1" in printed and "hush" not in printed
    monkeypatch.setattr("art_vit.commands.assess.open_model", lambda *_, **__: int("bug"))
    with pytest.raises(ValueError, match="invalid literal"):
        command("assess model.onnx --data images")


def test_defences_of_a_folder_for_other_pixels_are_scaled_and_none_takes_them_off(command):
    for_255(defences=SmallNoise(51)).save_pretrained("wide")
    description = ModelDescription(source="own.py:blank", weights="wide")
    for defences, sigma in (None, 0.2), (["SND:0.1"], 0.1):
        scores = open_model(description, defences=defences).classifier(precision="float32").predict(PIXELS[[0] * 2000])
        # A score is 10 times the mean of 16 pixels.
        assert scores.std(0) == pytest.approx(10 * sigma / 4, rel=0.1)
    assert command(f"run --model {KINDS['folder']} --data images --attack FGSM --defence none")[0] == 0
    (attacked,) = load_run("runs/quick").select("attack")
    assert not attacked.facts[0]["is_random"]


def test_a_defence_goes_on_each_member_of_an_ensemble(tmp_path):
    Ensemble([wrap(tiny_vit(seed, depth=1), defences=SmallNoise()) for seed in range(2)]).save_pretrained(tmp_path)
    model = open_model(ModelDescription(source=str(tmp_path)), defences=["PRDrop:0.1"]).classifier()
    assert [[type(each).__name__ for each in member.defences] for member in model.members] == [["PatchDrop"]] * 2


def test_the_l2_norm_has_a_default_radius_of_its_own(command):
    command(f"assess {KINDS['onnx']} {ASSESS} --norm 2")
    assert result()["eps"] == pytest.approx(5 * (48 / (3 * 224 * 224)) ** 0.5, rel=0.05)


@pytest.mark.parametrize("start", ["assess", "run --model"])
def test_no_verdict_outlives_a_failed_start_or_an_unchecked_requirement(start, command):
    line = f"{start} {KINDS['onnx']} --data images --queries 5 --require labels>=20%"
    verdict = Path("runs/assessment" if start == "assess" else "runs/quick/report", "verdict.json")
    status, printed = command(line)
    assert status == 0, printed
    earlier = verdict.read_bytes()
    for fault, status in {"--imgs 3": 2, "--images many": 2, "--size x": 1, "--labels z": 1, "--dry-run": 4}.items():
        verdict.write_bytes(earlier)
        assert command(f"{line} {fault}")[0] == status and not verdict.exists()
    verdict.write_bytes(earlier)
    with locked(Path(*verdict.parts[:2])):
        assert command(f"{line} --imgs 3")[0] == 2
    assert command(f"{line} --help")[0] == 0 and verdict.read_bytes() == earlier


def test_report_fails_on_an_unmet_requirement_and_assess_on_void_figures(command):
    assert command(f"run --model {KINDS['onnx']} --data images --require clean>=95%")[0] == 4
    assert command("report runs/quick")[0] == 4
    assert command(f"assess own.py:blank --size 4 {NAMED} {ASSESS}")[0] == 3


def test_flags_supply_the_data_and_the_requirement_that_a_study_file_lacks(command):
    Path("study.toml").write_text(f"[models.mine]\nsource = 'model.onnx'\nclass_names = {COLOURS}")
    assert command("run study.toml --data images --require clean>=20%")[0] == 0
    assert load_run("runs/study").select("clean")[0].value.value == 0.75


def test_the_page_of_an_assessment_tells_of_images_that_were_left_out(command):
    Path("images/some.csv").write_text("file,label\nred/0.png,red\ngreen/1.png,green\n")
    with pytest.warns(DataWarning):
        command(f"assess {KINDS['onnx']} {ASSESS} --labels some.csv")
    assert Path("runs/assessment/summary.md").read_text().count("names 2 of the 12 images") == 1


@pytest.mark.parametrize("names", ["Green,Red,Blue", "green,red,azure"])
def test_models_whose_classes_are_in_another_order_are_refused_in_any_spelling(names, command):
    first = open_model(ModelDescription(source="model.onnx", class_names=COLOURS))
    second = open_model(ModelDescription(source="model.onnx", class_names=names.split(",")))
    with pytest.raises(ValueError, match="another order"):
        check_same_classes({"first": first, "second": second})
    with pytest.raises(ValueError, match="another order"):
        Ensemble([first.classifier(), second.classifier()])


def test_a_study_reads_its_labels_by_real_names_and_not_by_placeholders(command):
    tables = {"anonymous": [f"LABEL_{index}" for index in range(3)], "named": COLOURS}
    text = "".join(f"[models.{name}]\nsource = 'model.onnx'\nclass_names = {each}\n" for name, each in tables.items())
    Path("study.toml").write_text(f"data = 'images'\nattacks = 'FGSM'\n{text}")
    assert command("run study.toml")[0] == 0
    assert [each.value.value for each in load_run("runs/study").select("clean")] == [0.75, 0.75]


def test_factories_in_two_folders_each_import_their_own_helper(tmp_path):
    for gain in 1, 2:
        (folder := tmp_path / f"v{gain}").mkdir()
        (folder / "own_layers.py").write_text(f"GAIN = {gain}")
        (folder / "model.py").write_text("from own_layers import GAIN\ndef build():\n    return GAIN")
    assert [plug_ins.load(f"{tmp_path}/v{gain}/model.py:build")() for gain in (1, 2, 1)] == [1, 2, 1]


def test_an_endpoint_has_a_default_limit_of_calls_that_a_flag_raises(command, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("art_vit.commands.assess.DEFAULT_MAX_CALLS", 150)
    monkeypatch.setattr("art_vit.opening.deployed.DEFAULT_MAX_CALLS", 150)
    with serving(lambda request: COLOURS[request.pixels.mean((1, 2)).argmax()]) as server:
        for line in f"assess {server.url} --data images", f"run --model {server.url} --data images --attack RayS":
            server.requests.clear()
            assert "--max-calls" in command(line)[1] and len(server.requests) <= 150
        server.requests.clear()
        command(f"assess {server.url} --data images --max-calls 300 --queries 20")
        assert 150 < len(server.requests) <= 300


@pytest.mark.pretrained
@pytest.mark.skipif("ART_VIT_PHOTOS" not in os.environ, reason="ART_VIT_PHOTOS names no folder of ImageNet photographs")
def test_a_checkpoint_has_one_clean_figure_as_a_folder_an_onnx_file_and_an_endpoint(command, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    model = VisionClassifier.from_pretrained("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", precision="float32")
    model.save_pretrained("vit")
    assert command("export vit --out vit.onnx")[0] == 0
    assert geometry_of(open_onnx("vit.onnx")) == geometry_of(model) == Geometry(crop_pct=0.9)
    Path("classes.txt").write_text("\n".join(model.class_names))
    common = f"--data {os.environ['ART_VIT_PHOTOS']} --images 24 --all-images --queries 5 --threat-model labels"
    found = []
    with serving(lambda request: model.predict(request.pixels[None] / np.float32(255))[0].tolist()) as server:
        endpoint = f"{server.url} --size 224 --crop-pct 0.9 --classes classes.txt --concurrency 1"
        for source in "vit --precision float32", "vit.onnx", endpoint:
            status, printed = command(f"assess {source} {common} --require clean>=40% --out out-{len(found)}")
            assert status == 0, printed
            found.append(result(f"out-{len(found)}")["figures"]["clean"])
    print("CLEAN", found)
    assert found[0]["images"] == 24 and found[0] == found[1] == found[2]

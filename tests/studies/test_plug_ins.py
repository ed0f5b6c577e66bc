"""Users' own attacks and defences, and ART's, in studies."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from art.defences.preprocessor import JpegCompression
from tiny import all_right, digits, trained
from typer.testing import CliRunner

from art_vit import VisionClassifier, evaluate
from art_vit.attacks import EnsembleAttack, TorchAttack, white_box
from art_vit.cli import app
from art_vit.data import open_dataset
from art_vit.evaluation import compare_defences, strongest_setting, trade_off
from art_vit.opening import plug_ins
from art_vit.opening.defence_names import split_defences
from art_vit.reports import write_report
from art_vit.runs.pool import Pool
from art_vit.studies import dry_run, load_study, run_study
from art_vit.studies.attack_names import make_attack, plugged_in

ROOT = Path(__file__).parents[2]
UNDECLARED = """
import numpy as np
import torch
from art.attacks import EvasionAttack
from art.defences.postprocessor import Postprocessor
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch

from {helper} import SIGN

class Brighten(EvasionAttack):
    _estimator_requirements = ()

    def __init__(self, estimator, eps, share=1.0):
        super().__init__(estimator=estimator)
        self.eps, self.share = eps, share

    def generate(self, x, y=None):
        return np.clip(x + SIGN * self.share * self.eps, 0, 1)

class Posterise(PreprocessorPyTorch):
    def __init__(self, levels=64):
        super().__init__(is_fitted=True)
        self.levels = levels

    def forward(self, x, y=None):
        return (x * self.levels).round() / self.levels, y

class Negate(Postprocessor):
    def __init__(self):
        super().__init__(is_fitted=True)

    def __call__(self, preds):
        return -preds
"""


@pytest.fixture
def own(tmp_path):
    """A file in a folder with an awkward name, which imports a second file."""
    folder, helper = tmp_path / "c++ (mine)", "helper_" + re.sub(r"\W", "_", tmp_path.name)
    folder.mkdir()
    (folder / "mine.py").write_text(UNDECLARED.format(helper=helper))
    (folder / f"{helper}.py").write_text("SIGN = 1\n")
    return folder / "mine.py"


def changes(run, materials, result):
    files = sorted(run.folder.glob(f"cells/{result.cell.key}/*.adversarial.npz"))
    clean = open_dataset(materials / "images.npz").load(result.columns["image"], (3, 16, 16))
    return np.concatenate([np.load(file)["x"] for file in files]) - clean


def test_the_example_files_run(materials, tmp_path):
    small = {"models": materials / "vit", "source": materials / "images.npz", "images": 4, "max_queries": 6}
    study = load_study(ROOT / "examples/plug-ins.toml", **small | {"models": str(materials / "vit")})
    assert "16 cells, with at most 192 queries" in dry_run(study)
    run = run_study(study, tmp_path)
    assert run.is_complete, run.failures
    settings = ["none", "PRPerm 0.05", "art:JpegCompression 50", "mine.py:Dim 0.2"]
    assert [result.cell.setting for result in run.select("attack", attack="mine.py:Stripes")] == settings
    page = write_report(run).read_text(encoding="utf-8")
    assert "BPDA, since the defence has no gradient" in page and "see only labels" in page and str(ROOT) not in page


def test_an_undeclared_attack_gets_the_radius_and_its_code_is_in_the_key(study, materials, own, tmp_path):
    study |= {"defences": [], "attacks": [{"name": f"{own}:Brighten", "share": "50%"}], "save": "exact"}
    run = run_study(study, tmp_path / "run")
    (first,) = run.select("attack")
    assert changes(run, materials, first).max() == pytest.approx(2 / 255, abs=1e-6)
    moved = shutil.copytree(own.parent, tmp_path / "moved")
    study["attacks"][0]["name"] = f"{moved / 'mine.py'}:Brighten"
    assert run_study(study, tmp_path / "run").select("attack")[0].cell.key == first.cell.key
    study["attacks"][0]["name"] = f"{own}:Brighten"
    next(own.parent.glob("helper_*.py")).write_text("SIGN = -1\n")
    (edited,) = run_study(study, tmp_path / "run").select("attack")
    assert changes(run, materials, edited).min() == pytest.approx(-2 / 255, abs=1e-6)


def test_a_defence_with_no_gradient_is_attacked_through_bpda(study, own, tmp_path):
    defences = [f"{own}:Posterise:200", f"{own}:Negate", "art:FeatureSqueezing:7+SND:0", "art:ClassLabels"]
    run = run_study(study | {"eps": 0.2, "defences": defences, "attacks": "PGD"}, tmp_path / "run")
    clean, attacked = ({r.cell.defence: r.value for r in run.select(kind)} for kind in ("clean", "attack"))
    assert (clean["mine.py:Negate"].value, clean["art:ClassLabels"].value) == (0, 1)
    for name in ("mine.py:Posterise", "art:FeatureSqueezing+SND"):
        assert attacked[name].clean_accuracy > 0.7 and attacked[name].robust_accuracy == 0


def test_arts_jpeg_gets_the_layout_and_the_range(study, materials, tmp_path):
    study |= {"defences": {"name": "art:JpegCompression", "quality": 10}, "attacks": "FGSM"}
    result = run_study(study, tmp_path).select("attack")[1]
    jpeg = JpegCompression((0, 1), 10, channels_first=True)
    model = VisionClassifier.from_pretrained(materials / "vit", precision="float32", defences=jpeg)
    x = open_dataset(materials / "images.npz").load(result.columns["image"], (3, 16, 16))
    direct = evaluate(model, white_box("FGSM", model, 4 / 255), x, result.columns["label"])
    assert direct.clean_accuracy < 1 and direct.held.tolist() == result.value.held.tolist()


def test_modules_and_entry_points_work_on_the_command_line_and_are_listed(materials, own, tmp_path, monkeypatch):
    own.rename(own.with_name("own_attacks.py"))
    (info := own.with_name("own-1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: own\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[art_vit.attacks]\nSunshine = own_attacks:Brighten\nBroken = absent:Attack\n"
        "[art_vit.defences]\nPoster = own_attacks:Posterise\n"
    )
    monkeypatch.setattr(sys, "path", [str(own.parent), *sys.path])
    sources = ["--model", materials / "vit", "--data", materials / "images.npz", "--images", 2, "--out", tmp_path / "r"]
    named = ["--attack", "sunshine", "--attack", "own_attacks:Brighten", "--defence", "Poster:8"]
    assert CliRunner().invoke(app, list(map(str, ["run", *sources, *named])), catch_exceptions=False).exit_code == 0
    assert "| vit | Poster 8 |" in (tmp_path / "r/report/tables/summary-1.md").read_text(encoding="utf-8")
    listed = CliRunner().invoke(app, ["list"]).output
    for line in (
        r"Sunshine +scores",
        r"Broken +cannot be used",
        r"RayS +labels +L∞ +radius, query budget",
        r"art:DeepFool +gradients +L2",
        r"PRDrop +a known family +rate +0.002 to 0.9",
        r"Poster +any model +levels",
    ):
        assert re.search(f"^{line}", listed, re.MULTILINE), line


def test_a_strength_is_searched_over_a_range_that_the_study_gives(study, own, tmp_path):
    defence = {"name": f"{own}:Posterise", "max_drop": 0, "strength_range": [200, 1]}
    (_, found) = run_study(study | {"defences": defence, "attacks": "FGSM"}, tmp_path / "run").select("clean")
    assert 1 <= int(found.cell.strength) < 100 and found.value.value > 0.8


def test_the_strength_functions_take_a_users_defence_and_arts():
    dim, model = plug_ins.load(f"{ROOT}/examples/mine.py:Dim"), trained("mlp")
    clean, (x, y) = (digits()[2][:100], digits()[3][:100]), all_right([model], 8)

    def fgsm(estimator):
        return white_box("FGSM", estimator, 0.1)

    jpeg = strongest_setting(model, JpegCompression, *clean, max_drop=0.02)
    assert 5 < jpeg.strength < 95 and jpeg.undefended_accuracy.value - jpeg.clean_accuracy.value <= 0.021
    curve = trade_off(model, dim, fgsm, x, y, strength_range=(0.1, 0.5))
    assert [point.strength for point in curve] == [None, 0.1, 0.2, 0.3, 0.4, 0.5]
    (setting,) = compare_defences(model, [dim], fgsm, x, y, max_drop=0.5)
    assert setting.strength == setting.classifier.defences[0].amount == 0.9
    with pytest.raises(ValueError, match="Give it a `strength_range`"):
        strongest_setting(model, lambda strength: [], x, y, max_drop=0.1)


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("attacks", "{own}:Brihgten", "Did you mean 'Brighten'"),
        ("attacks", "{own}:Posterise", "is not an attack"),
        ("attacks", "absent.py:Attack", "There is no file"),
        ("attacks", "absent:Attack", "No module named 'absent'"),
        ("defences", "collections:OrderedDict", "is not a defence|cannot be made|signature"),
        ("defences", "{own}:Negate:3", "takes no strength"),
        ("defences", "art:LabelSmoothing", "only in training"),
        ("defences", "art:JpegCompresion", "Did you mean 'JpegCompression'"),
    ],
)
def test_a_faulty_plug_in_is_named_before_any_work(study, own, tmp_path, key, name, message):
    with pytest.raises(ValueError, match=message):
        run_study(study | {key: name.format(own=own)}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_names_and_strengths_are_told_apart():
    text = "/a+b/mine.py:Dim:0.1 + art:JpegCompression=50+pkg.mod:Thing+snd:8/255"
    parts = [("/a+b/mine.py:Dim", "0.1"), ("art:JpegCompression", "50"), ("pkg.mod:Thing", None), ("SND", "8/255")]
    assert split_defences(text) == parts


@pytest.mark.slow
def test_plug_ins_reach_rays_workers_without_their_files(study, own, tmp_path, records, monkeypatch):
    study |= {"attacks": f"{own}:Brighten", "defences": f"{own}:Posterise:8"}
    local, start = records(run_study(study, tmp_path / "local")), Pool.start
    monkeypatch.setattr(Pool, "start", lambda *args: start(*args) or shutil.rmtree(own.parent))
    assert records(run_study(study, tmp_path / "ray", ray=True, workers=1)) == local


def test_a_subclass_keeps_a_norm_that_its_base_class_lacks():
    class Step(EnsembleAttack):
        attack_params = [*EnsembleAttack.attack_params, "norm"]

        def __init__(self, estimator, eps=0.5, norm=2, **settings):
            self.norm = norm
            super().__init__(estimator, eps, **settings)

        def _perturb(self, members, clean, labels, tick):
            return clean

    class Wrapped(TorchAttack):
        def __init__(self, estimator, eps=0.5, **settings):
            super().__init__(estimator, "PGDL2", eps=eps, **settings)

    for kind in Step, Wrapped:
        attack = make_attack(plugged_in(kind, "own.py:Own"), "Own", trained("mlp"), {"eps": 0.5}, {"norm": 2})
        assert attack.norm == 2

"""A run folder meets models and images that have changed, and files that are damaged."""

import json
import os

import pytest
from PIL import Image

from art_vit.data import DataError, DataWarning
from art_vit.reports import write_report
from art_vit.reports.cautions import cautions
from art_vit.studies import run_study
from art_vit.studies.worker import Worker

# Class 1 wins where the image is brighter than 0.5. All that may change lies in files beside the factory's.
FACTORY = """
from pathlib import Path
import numpy as np
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rule = compile(Path(__file__).with_name("rule.txt").read_text(), "rule", "eval")
        self.gain = torch.nn.Parameter(torch.tensor(20.0))

    def forward(self, x):
        z = self.gain * (x - 0.5).flatten(1).mean(1)
        entropy = lambda: torch.from_numpy(np.random.default_rng().normal(size=len(x))).float()
        z = eval(self.rule, {"torch": torch, "x": x, "z": z, "entropy": entropy})
        return torch.stack([0 * z, z], 1)
"""


class Project:
    def __init__(self, folder):
        self.folder, self.photos, self.out = folder, folder / "photos", folder / "run"
        (folder / "net.py").write_text(FACTORY)
        for level in (20, 40, 60, 120, 135, 200, 220, 240):
            self.draw(f"{level // 128}/{level}.png", level)

    def draw(self, name, level):
        (self.photos / name).parent.mkdir(exist_ok=True, parents=True)
        Image.new("L", (8, 8), level).save(self.photos / name, "PNG")

    def run(self, rule="z", select="correct", **changes):
        (self.folder / "rule.txt").write_text(rule)
        model = {"factory": f"{self.folder / 'net.py'}:Net", "input_shape": (1, 8, 8)}
        study = {"models": {"net": model}, "data": {"source": self.photos, "select": select}, "attacks": "FGSM"}
        study |= {"eps": 0.1, "draws": 2, "precision": "float32"}
        return run_study(study | changes, self.out, device="cpu", verbose=False)

    def forget_probes(self):
        """As the first release wrote it."""
        for path in self.out.glob("prepared/probes-*"):
            path.unlink()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def keys(run):
    assert run.is_complete, run.failures
    return [result.cell.key for result in run.results]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("z", "z + 0.5"),
        ("z", "z.detach() + 0 * z"),
        ("z", "torch.where(x.flatten(1).std(1) == 0, -z, z)"),
        ("z", "z + entropy()"),
        ("z + torch.randn(len(x))", "z + 1.1 * torch.randn(len(x))"),
        ("z + entropy()", "z + entropy() + 2"),
    ],
)
def test_a_model_that_behaves_differently_is_refused_until_it_is_restored(project, before, after):
    first = keys(project.run(before))
    with pytest.raises(ValueError, match="factory of net"):
        project.run(after)
    assert keys(project.run(before)) == first


@pytest.mark.parametrize("rule", ["z", "z + torch.randn(len(x))", "z + entropy()", "z * (entropy() + 2).sign()"])
def test_comments_rounding_and_draws_are_no_change(project, rule):
    first = keys(project.run(rule))
    (project.folder / "net.py").write_text("# A comment\n" + FACTORY.replace("20.0", "20.00002"))
    assert keys(project.run(f"({rule}) * (1 + 1e-5)")) == first


def test_a_model_that_left_the_study_and_changed_meanwhile_gets_new_results(project):
    first = keys(project.run())
    manifest = json.loads((project.out / "run.json").read_bytes())
    manifest["fingerprints"]["models"] = {}
    (project.out / "run.json").write_text(json.dumps(manifest))
    assert not set(keys(project.run("z + 0.5"))) & set(first)


def test_without_probes_the_stored_answers_show_a_change(project):
    first = keys(project.run())
    project.forget_probes()
    for _ in range(2):
        with pytest.raises(ValueError, match="factory of net"):
            project.run("z + 5")
    assert keys(project.run()) == first


def test_a_processor_that_the_first_release_misread_is_computed_again(project, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=2)
    transformers.ResNetForImageClassification(config).save_pretrained(project.folder / "hf")

    def run(is_bgr):
        settings = {"size": {"height": 8, "width": 8}, "do_center_crop": False, "do_flip_channel_order": is_bgr}
        settings["image_processor_type"] = "MobileViTImageProcessor"
        (project.folder / "hf/preprocessor_config.json").write_text(json.dumps(settings))
        return project.run(models={"hf": project.folder / "hf"}, select="any")

    capsys.readouterr()
    misread, shards = keys(run(False)), list(project.out.glob("cells/*/*.parquet"))
    project.forget_probes()
    right = run(True)
    assert not set(keys(right)) & set(misread) and all(path.is_file() for path in shards)
    assert "\r" not in capsys.readouterr().err
    assert any("misread" in text for text in cautions(right))


def test_an_overwritten_image_is_named_between_runs_and_during_one(project, monkeypatch):
    project.run()
    project.draw("0/40.png", 41)
    with pytest.raises(ValueError, match=r"the images or their labels \(0/40.png\)"):
        project.run()
    project.out, compute = project.folder / "second", Worker.compute
    monkeypatch.setattr(Worker, "compute", lambda *args: project.draw("0/40.png", 250) or compute(*args))
    (failure,) = project.run().failures.values()
    assert "40.png: was changed" in failure
    monkeypatch.undo()
    assert project.run().select("clean")[0].value.value == 7 / 8


@pytest.mark.parametrize("at_first", [1, 8])
def test_a_run_inside_its_data_resumes_once_a_truncated_image_is_removed(project, at_first):
    project.out, torn = project.photos / "runs/first", project.photos / "1/torn.png"
    torn.write_bytes((project.photos / "0/20.png").read_bytes()[:45])

    def run(count):
        return project.run(data={"source": project.photos, "images": count, "clean_images": count}, save="png")

    with pytest.raises(DataError, match=r"torn\.png.*remove this image"):
        run(at_first), run(9)
    torn.unlink()
    first = run(9)
    write_report(first)
    assert first.select("clean")[0].nb_images == 8 and keys(run(9)) == keys(first)


def test_torn_files_are_named_and_lose_no_figure(project, caplog):
    first = keys(project.run())
    (chosen,), (example,) = project.out.glob("prepared/*attacked-*"), project.out.glob("cells/*/*.example.npz")
    for path in (chosen, example):
        path.write_bytes(path.read_bytes()[:30])
    again = project.run()
    assert keys(again) == first and f"{chosen} is damaged" in caplog.text
    assert f"{example.name} is damaged" in write_report(again).read_text(encoding="utf-8")
    (probes,) = project.out.glob("prepared/probes-*")
    probes.write_bytes(b"")
    with pytest.raises(ValueError, match=f"{probes.name} is damaged. Delete it"):
        project.run()
    probes.unlink()
    assert keys(project.run()) == first


def test_latin_1_names_of_images_and_folders_reach_the_report(project):
    name = os.fsdecode(b"caf\xe9")
    try:
        project.draw(f"0/{name}.png", 30)
    except (OSError, UnicodeError):
        pytest.skip("This file system takes only UTF-8 names.")
    project.out = project.folder / f"{name} run"
    project.photos = project.photos.rename(project.folder / name)
    run = project.run()
    assert any(each.startswith("0/caf") for each in run.select("attack")[0].columns["name"])
    assert write_report(run).is_file()


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("z + 0 * (9 - z).sqrt().nan_to_num(0) + 0 * (8 - z).sqrt()", "NaN"),
        ("z if (z < 8).all() else {}[0]", "KeyError"),
    ],
)
def test_a_model_that_fails_while_images_are_chosen_is_named_with_the_image(project, rule, cause):
    with pytest.raises(ValueError, match=f"net failed on the image 1/240.png .*{cause}.*Mend the model"):
        project.run(rule)
    assert project.run().is_complete


def test_a_report_that_cannot_be_written_names_the_place_and_the_cure(project):
    run = project.run()
    (project.out / "report").write_text("in the way")
    with pytest.raises(OSError, match=r"report.*results are kept.*art-vit report"):
        write_report(run)


def test_warnings_about_the_data_reach_the_report_of_a_resumed_run_too(project):
    (project.photos / "some.csv").write_text("file,label\n0/20.png,0\n1/240.png,1\n")
    data = {"source": project.photos, "labels": "some.csv"}
    with pytest.warns(DataWarning, match="left out"):
        project.run(data=data)
    assert any("some.csv names 2 of the 8" in text for text in cautions(project.run(data=data)))


def test_a_radius_under_one_grey_level_is_warned_of_in_every_kind_of_cell(project):
    run = project.run(eps=0.001, transfer={"attacks": "FGSM"})
    (text,) = (each for each in cautions(run) if "grey level" in each)
    assert "net, FGSM" in text and "transfer of FGSM" in text


def test_under_a_requirement_an_unseen_edit_of_the_factorys_helper_is_measured_again(project):
    (project.folder / "calibration.py").write_text("LIMIT = 2")
    (project.folder / "net.py").write_text("import calibration\n" + FACTORY)

    def gated():
        run = project.run(select="any", require="white_box>=10%")
        return {result.cell.key for result in run.results if result.cell.kind in ("clean", "worst_case")}

    first = gated()
    assert len(first) == 2 and gated() == first
    (project.folder / "calibration.py").write_text("LIMIT = 2.5")
    assert not gated() & first


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_a_model_with_a_quantised_buffer_resumes(project):
    buffer = "self.register_buffer('table', torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8))"
    (project.folder / "net.py").write_text(FACTORY.replace("self.gain =", f"{buffer}\n        self.gain ="))
    assert keys(project.run()) == keys(project.run())

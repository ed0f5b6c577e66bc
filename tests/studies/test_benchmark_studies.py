"""The study files in benchmarks/studies."""

import re
from pathlib import Path

import numpy as np
import pytest
import timm

from art_vit.attacks.adapters.presets import STEPS
from art_vit.attacks.declaration import ATTACKS
from art_vit.reports.findings import findings
from art_vit.studies import load_study, run_study
from art_vit.studies.cells import check_size
from art_vit.studies.validation import validated

FOLDER = Path(__file__).parents[2] / "benchmarks/studies"
README = (FOLDER / "README.md").read_text(encoding="utf-8")
every_file = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.toml")), ids=lambda path: path.stem)

THIN = {"embed_dim": 8, "depth": 1, "num_heads": 1}
STAND_INS = {
    "swin": ("swin_tiny_patch4_window7_224", {"embed_dim": 4, "depths": (1, 1), "num_heads": (1, 1)}),
    "cait": ("cait_s24_224", THIN),
    "deit": ("deit_small_patch16_224", THIN),
    "vit": ("vit_tiny_patch16_224", THIN),
    "": ("test_resnet", {}),
}


def all_weights(study):
    """Every table that names a model, as a dict to change in place."""
    copies = [model["second_copy"] for model in study["models"].values() if model["second_copy"]]
    substitutes = [attack["substitute"]["model"] for attack in study["attacks"] if attack["substitute"]]
    return [*study["models"].values(), *copies, *substitutes]


@every_file
def test_a_file_is_valid_listed_and_names_models_that_exist_or_have_a_command(path):
    study = load_study(path)
    check_size(study)
    assert f"`{path.name}`" in README
    for source in (weights["source"] for weights in all_weights(study.model_dump())):
        if Path(source).is_absolute():
            assert Path(source.replace("/../..", "/UP")).is_relative_to(FOLDER.absolute() / "UP/checkpoints")
            assert re.search(rf"(train |checkpoints/){Path(source).name.removesuffix('-copy')}\s", README)
        elif "/" not in source:
            assert timm.get_pretrained_cfg(source).has_weights


def test_the_training_commands_name_real_checkpoints():
    names = re.findall(r"train \S+ +(\S+\.\S+) ", README)
    assert len(names) == 6
    assert all(timm.get_pretrained_cfg(name).has_weights for name in names)


def thinned(path, tmp_path):
    """The study with thin, untrained models of the same families, on four random images."""
    study, side = load_study(path).model_dump(), 32 if "cifar" in path.name else 224
    for weights in all_weights(study):
        source, args = next(each for key, each in STAND_INS.items() if key in Path(weights["source"]).name)
        patches = {"img_size": 32, "patch_size": 4} if side == 32 and args else {}
        weights |= {"source": source, "input_shape": (3, side, side)}
        weights["args"] = {**args, **patches, "num_classes": 10, "pretrained": False}
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8))
    study["data"] = {"source": tmp_path / "x.npz", "images": 1, "clean_images": 1, "select": "any"}
    return study | {"precision": "float32"}


@pytest.mark.slow
@every_file
def test_every_cell_of_a_file_builds_and_it_runs_shrunk(path, tmp_path):
    study = thinned(path, tmp_path)
    planned = validated(load_study(study), "cpu").draft
    study |= {"draws": 1, "clean_draws": 1}
    for defence in study["defences"]:
        defence["strengths"] = None
    for attack in study["attacks"]:
        if ATTACKS[attack["name"]].declaration.has_budget:
            attack["max_queries"] = 4
        elif attack["name"] in STEPS:
            attack["max_iter"] = 1
        else:
            attack |= {"share": 1.0, "nb_rounds": 1, "nb_epochs": 1}
    for transfer in study["transfer"]:
        transfer |= {"attacks": ["FGSM"], "input_shape": transfer["input_shape"] and (3, 48, 48)}
    for comparison in study["ensemble_attacks"]:
        comparison |= {"nb_gradients": 2, "held_out": 1}
    for audit in study["audits"]:
        audit |= {"max_queries": 4, "max_iter": 1, "nb_gradients": 1}
    run = run_study(study, tmp_path / "run", device="cpu", verbose=False)
    assert run.is_complete, run.failures
    assert {(r.cell.kind, r.cell.model) for r in run.results} == {(cell.kind, cell.model) for cell in planned}
    assert findings(run)

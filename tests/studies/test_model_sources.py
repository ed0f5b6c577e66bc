import json
import shutil

import numpy as np
import pytest
import torch
from tiny import tiny_vit

from art_vit.studies import load_study, run_study
from art_vit.studies.validation import validated

ARCHITECTURE = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2, "num_classes": 5}
FACTORY = f"""
import timm

def build(depth):
    return timm.create_model("vit_tiny_patch16_224", **{ARCHITECTURE} | {{"depth": depth}})
"""


@pytest.fixture
def quick(study):
    return study | {"defences": [], "attacks": "FGSM", "eps": "1/255"}


def from_file(path):
    return {"source": "vit_tiny_patch16_224", "args": ARCHITECTURE, "weights": path, "mean": 0.5, "std": 0.25}


def test_a_folder_a_state_dict_and_a_factory_give_one_result(quick, materials, tmp_path, records):
    state = {f"module.{key}": value for key, value in tiny_vit().state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "weights.pt")
    (tmp_path / "mine.py").write_text(FACTORY)
    factory = {**from_file(materials / "vit/model.safetensors"), "source": None, "input_shape": [3, 16, 16]}
    factory |= {"factory": f"{tmp_path / 'mine.py'}:build", "args": {"depth": 2}}
    expected = records(run_study(quick, tmp_path / "folder"))
    for name, model in {"state": from_file(tmp_path / "weights.pt"), "factory": factory}.items():
        assert records(run_study(quick | {"models": {"vit": model}}, tmp_path / name)) == expected
    (tmp_path / "mine.py").write_text(FACTORY.replace('"depth": depth', '"depth": depth, "act_layer": "relu"'))
    with pytest.raises(ValueError, match="factory of vit"):
        run_study(quick | {"models": {"vit": factory}}, tmp_path / "factory")


@pytest.mark.parametrize(
    ("content", "message"),
    [(tiny_vit, "never unpickled"), (lambda: tiny_vit(depth=1).state_dict(), "does not fit the model")],
)
def test_a_pickled_module_and_missing_weights_are_refused(quick, tmp_path, content, message):
    torch.save(content(), tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=message):
        run_study(quick | {"models": {"vit": from_file(tmp_path / "weights.pt")}}, tmp_path / "run")


def test_models_with_other_classes_are_refused(quick, tmp_path):
    other = {"source": "vit_tiny_patch16_224", "args": {**ARCHITECTURE, "num_classes": 7, "pretrained": False}}
    with pytest.raises(ValueError, match="numbers of classes differ"):
        run_study(quick | {"models": {**quick["models"], "other": other}}, tmp_path)


def test_an_edit_to_a_layer_beside_the_factory_is_noticed(quick, tmp_path):
    layers = "from torch import nn\n\nclass Flat(nn.Flatten): ...\n"
    (tmp_path / "my_layers.py").write_text(layers)
    (tmp_path / "mine.py").write_text(
        "import torch\nfrom my_layers import Flat\n\ndef build():\n    torch.manual_seed(0)\n"
        "    return torch.nn.Sequential(Flat(), torch.nn.Linear(768, 5))\n"
    )
    model = {"factory": f"{tmp_path / 'mine.py'}:build", "input_shape": [3, 16, 16], "mean": 0.5, "std": 0.25}
    quick |= {"models": {"mine": model}, "data": {**quick["data"], "select": "any"}}
    run_study(quick, tmp_path / "run")
    (tmp_path / "my_layers.py").write_text(layers.replace("...", "forward = lambda self, x: -x.flatten(1)"))
    with pytest.raises(ValueError, match="factory of mine"):
        run_study(quick, tmp_path / "run")


@pytest.mark.parametrize("width", [24, 48])
def test_squashing_changes_a_models_fingerprint_only_where_it_changes_an_image(quick, materials, tmp_path, width):
    config = shutil.copytree(materials / "vit", tmp_path / "squashing") / "config.json"
    content = json.loads(config.read_text())
    content["pretrained_cfg"]["crop_mode"] = "squash"
    config.write_text(json.dumps(content))
    np.savez(tmp_path / "x.npz", x=np.zeros((2, 24, width, 3), np.uint8), y=[0, 1])
    quick |= {"models": [str(materials / "vit"), str(config.parent)], "data": tmp_path / "x.npz"}
    cropping, squashing = validated(load_study(quick), "cpu").fingerprints.values()
    assert (cropping == squashing) == (width == 24)

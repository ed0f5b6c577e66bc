import json
import os
import shutil
import stat
from pathlib import Path

import families
import numpy as np
import pytest
import timm
import torch
from art.defences.postprocessor import HighConfidence, Rounded
from art.defences.preprocessor import FeatureSqueezing, JpegCompression
from art.estimators.classification import PyTorchClassifier
from tiny import SHAPE, enliven, images, tiny_cnn, tiny_vit, wrap
from torch import nn

from art_vit import Ensemble, VisionClassifier, defences
from art_vit.defences import AAA, InputDefence, PatchDrop, SmallNoise
from art_vit.defences.foreign import OnProbabilities
from art_vit.estimators import GradientAveraging, load_classifier
from art_vit.models import ModelLoadError, load_pretrained
from art_vit.randomness import seeded

X = images()


def load(folder, **settings):
    return load_classifier(folder, precision="float32", device="cpu", **settings)


def drawn(classifier, x=X):
    with seeded(3):
        return classifier.predict(x)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def saved(tmp_path):
    wrap(tiny_vit(), defences=[SmallNoise(0.1), PatchDrop(0.3)]).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


class Dim(InputDefence):
    def __init__(self, factor=0.9, **kwargs):
        self.factor = factor
        super().__init__(apply_fit=False, **kwargs)

    def _randomise(self, x, generator):
        return x * self.factor


def test_everything_comes_back_but_the_seed(tmp_path):
    chosen = [
        SmallNoise(9.0, seed=987654321, apply_fit=False),
        defences.RandomResizePad(12),
        defences.PatchShuffle(0.2, patch_size=4),
        defences.PatchPermutation(0.2),
        PatchDrop(0.2, fixed_count=True),
        defences.AttentionPerturbation([0.1, 0.3]),
        defences.ActivationNoise(0.2, layers=np.array([1])),
        defences.RandomFeatureNoise(0.1, layers=range(1), relative=True),
        AAA(2.0, temperature=1.5),
        OnProbabilities(HighConfidence(0.05)),
    ]
    stock = [JpegCompression((0, 255), 70, channels_first=True), FeatureSqueezing(np.array([0, 255]), 5)]
    pixels = {"clip_values": (0, 255), "preprocessing": ((120, 110, 100), (60, 50, 70))}
    model = wrap(tiny_vit(), defences=chosen, preprocessing_defences=stock, seed=987654321, **pixels)
    model.class_names, model.crop_pct, model.interpolation = ["猫", "b", "c", "d", "e"], 0.8, "bilinear"
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    np.testing.assert_array_equal(drawn(again, X * 255), drawn(model, X * 255))
    assert list(map(type, again.defences)) == list(map(type, model.defences)) and not again.defences[2].apply_fit
    assert (again.class_names, again.crop_pct, again.interpolation) == (model.class_names, 0.8, "bilinear")
    files = contents(tmp_path)
    assert sorted(files) == ["config.json", "model.safetensors"]
    assert b"seed" not in files["config.json"] and b"987654321" not in files["config.json"]
    assert not np.array_equal(again.predict(X * 255), load(tmp_path).predict(X * 255))

    plain = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    mean, std = (torch.tensor(plain.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    by_timm = plain((torch.from_numpy(X) - mean) / std).detach()
    np.testing.assert_allclose(load(tmp_path, defences=None).predict(X * 255), by_timm, atol=1e-4)


def test_defences_replace_the_stored_ones(saved):
    assert load(saved, defences=[]).defences == load(saved, defences=None).defences == []
    assert repr(load(saved, defences=PatchDrop(0.1)).defences) == repr([PatchDrop(0.1)])
    np.testing.assert_array_equal(load(saved, seed=1).predict(X), load(saved, seed=1).predict(X))


def test_the_defences_survive_a_new_head_and_a_new_size(saved, tmp_path):
    loaded = load_pretrained(saved, img_size=8)
    loaded.replace_head(3)
    loaded.save(tmp_path / "other")
    again = load(tmp_path / "other")
    assert len(again.defences) == 2 and again.predict(images(2, (3, 8, 8))).shape == (2, 3)


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("cifar-resnet", "swin") else pytest.param(name, marks=pytest.mark.slow)
        for name in families.FAMILIES
        if name not in ("hybrid", "bit", "torchvision", "torchvision-resnet")
    ],
)
def test_a_librarys_module_needs_no_help_to_load(family, tmp_path):
    model = wrap(families.build(family), families.SHAPE, preprocessing=(0.4, 0.3), defences=defences.ActivationNoise())
    model.save_pretrained(tmp_path)
    x = images(2, families.SHAPE)
    np.testing.assert_allclose(drawn(load(tmp_path), x), drawn(model, x), atol=1e-4)
    if family.startswith("hf-"):
        plain = type(model.model.plain).from_pretrained(tmp_path)
        assert torch.equal(plain(torch.from_numpy(x)).logits, model.model.plain(torch.from_numpy(x)).logits)
        edit(tmp_path, lambda config: config.update(transformers_weights="../other.safetensors"))
        with pytest.raises(ModelLoadError, match="outside the folder"):
            load(tmp_path)


def test_a_vit_from_its_class_with_a_head_put_on_by_hand(tmp_path):
    module = timm.models.VisionTransformer(16, 4, embed_dim=24, depth=1, num_heads=3, mlp_ratio=1.5, qkv_bias=False)
    module.head = nn.Linear(24, 5)
    model = wrap(enliven(module))
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict(X), model.predict(X))


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss()])
def test_a_single_score(loss, tmp_path):
    model = wrap(tiny_vit(num_classes=1), nb_classes=2, loss=loss)
    model.class_names = ["healthy", "ill"]
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict(X), model.predict(X))
    assert load(tmp_path).class_names == ["healthy", "ill"]


def test_a_changed_timm_module_is_refused_and_the_cure_works(saved):
    def changed(seed):
        module = tiny_vit(seed)
        module.blocks[0].mlp.act = nn.ReLU()
        return module

    model, before = wrap(changed(1)), contents(saved)
    with pytest.raises(ValueError, match="own_module=True"):
        model.save_pretrained(saved)
    assert contents(saved) == before
    model.save_pretrained(saved, own_module=True)
    np.testing.assert_array_equal(load(saved, model=changed(2)).predict(X), model.predict(X))


def test_a_module_of_ones_own_with_channels_last(tmp_path):
    def module(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Flatten(), nn.Linear(768, 5))

    settings = {"channels_first": False, "preprocessing": tuple(images(2, (16, 16, 3), low=0.2))}
    model, x = wrap(module(0), (16, 16, 3), defences=defences.RandomResizePad(9), **settings), np.moveaxis(X, 1, 3)
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(drawn(load(tmp_path, model=module(1)), x), drawn(model, x))
    with pytest.raises(ModelLoadError, match="model=module"):
        load(tmp_path)
    with pytest.raises(ModelLoadError, match="do not fit"):
        load(tmp_path, model=tiny_cnn())


def test_a_defence_of_ones_own_needs_ones_word(tmp_path):
    model = wrap(tiny_vit(), defences=Dim(0.5))
    model.save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match=r"'Dim'.*defence_classes"):
        load(tmp_path)
    np.testing.assert_array_equal(load(tmp_path, defence_classes=[Dim]).predict(X), model.predict(X))
    assert load(tmp_path, defences=[]).defences == []


def test_what_would_come_back_changed_is_not_saved(tmp_path):
    class Squared(Dim):
        def __init__(self, factor):
            super().__init__(factor**2)

    class Forgetful(Dim):
        def __init__(self, percent):
            super().__init__(percent / 100)

    class Counting(VisionClassifier):
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)

    for model, cause in [
        (wrap(tiny_vit(), defences=Squared(0.5)), "Squared"),
        (wrap(tiny_vit(), defences=Forgetful(50)), "self.percent"),
        (Counting(tiny_vit(), input_shape=SHAPE, nb_classes=5), "`predict` of its own"),
        (GradientAveraging(wrap(tiny_vit())), "estimator inside"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            model.save_pretrained(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rule", ["random", "consensus"])
def test_an_ensemble(rule, tmp_path):
    stock = PyTorchClassifier(
        tiny_cnn(), nn.CrossEntropyLoss(), SHAPE, 5, clip_values=(0, 1), postprocessing_defences=Rounded(1)
    )
    inner = Ensemble([wrap(tiny_vit(img_size=8), (3, 8, 8), defences=PatchDrop(0.3))], input_shape=SHAPE)
    ensemble = Ensemble([inner, stock], rule)
    ensemble.save_pretrained(tmp_path)
    again = Ensemble.from_pretrained(tmp_path, models=[None, tiny_cnn(1)], precision="float32")
    np.testing.assert_array_equal(drawn(again), drawn(ensemble))
    with pytest.raises(ModelLoadError, match=r"Ensemble\.from_pretrained"):
        VisionClassifier.from_pretrained(tmp_path)
    (tmp_path / "member-0").rename(tmp_path.with_name(f"elsewhere-{rule}"))
    (tmp_path / "member-0").symlink_to(tmp_path.with_name(f"elsewhere-{rule}"))
    with pytest.raises(ModelLoadError, match="leaves"):
        load(tmp_path)


def first_defence(**changes):
    return lambda config: config["art_vit"]["estimator"]["defences"][0].update(changes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda config: config["art_vit"].update(format=2), "Upgrade"),
        (lambda config: config.update(art_vit=None), "damaged"),
        (lambda config: config["art_vit"]["estimator"].pop("defences"), "defences: Field required"),
        (lambda config: config["art_vit"].update(weights="../model.safetensors"), "weights: Extra"),
        (lambda config: config["art_vit"].update(std=[0]), "std"),
        (lambda config: config["art_vit"].update(mean=["a"]), "mean"),
        (lambda config: config["art_vit"].update(input_shape=[3, 10**6, 10**6]), "too large"),
        (lambda config: config["art_vit"].update(nb_classes=7), "7 classes"),
        (lambda config: config["art_vit"]["estimator"].update(clip_values=[1, 0]), "clip_values"),
        (lambda config: config["model_args"].update(depth="two"), "could not be loaded"),
        (first_defence(name="os.system"), "unknown defence"),
        (first_defence(name="art:VideoCompression"), "unknown defence"),
        (first_defence(settings={"sigma": -1}), "sigma"),
        (first_defence(settings={"strength": 1}), "strength"),
        (first_defence(settings={"seed": 1}), "seed"),
    ],
)
def test_a_damaged_folder_is_refused(saved, change, cause):
    edit(saved, change)
    with pytest.raises(ModelLoadError, match=cause):
        load(saved)


def test_a_pickle_never_stands_in_for_the_weights(saved):
    (saved / "model.safetensors").unlink()
    torch.save(tiny_vit().state_dict(), saved / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match="lost its weights"):
        load(saved)


@pytest.mark.parametrize("failing_move", range(4))
def test_a_failure_leaves_the_earlier_model(saved, failing_move, monkeypatch):
    before, moves, move = contents(saved), iter(range(99)), Path.replace

    def replace(source, target):
        if next(moves) == failing_move:
            raise OSError("No space left on device")
        return move(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(OSError, match="No space"):
        wrap(tiny_vit(1)).save_pretrained(saved)
    assert contents(saved) == before and len(list(saved.iterdir())) == 2


def test_other_files_stay_and_the_umask_holds(saved, tmp_path):
    (saved / "notes.txt").write_text("mine")
    umask = os.umask(0o027)
    try:
        wrap(tiny_vit(1)).save_pretrained(saved)
    finally:
        os.umask(umask)
    assert load(saved).defences == [] and (saved / "notes.txt").read_text() == "mine"
    assert {stat.S_IMODE((saved / name).stat().st_mode) for name in ("config.json", "model.safetensors")} == {0o640}
    (tmp_path / "config.json").write_text('{"port": 80}')
    with pytest.raises(FileExistsError, match="does not belong to a model"):
        wrap(tiny_vit()).save_pretrained(tmp_path)


@pytest.mark.parametrize("nb_members", [None, 2])
def test_the_old_model_or_the_new_one_loads_wherever_a_save_is_killed(nb_members, tmp_path, monkeypatch):
    def made(seed):
        members = [
            wrap(tiny_vit(seed + index, depth=1), preprocessing=(seed / 9, 1)) for index in range(nb_members or 1)
        ]
        return Ensemble(members, "majority") if nb_members else members[0]

    old, new, folder, states = made(0), made(5), tmp_path / "model", []
    old.save_pretrained(folder)
    move = os.replace

    def keeping_the_state(*paths):
        states.append(shutil.copytree(folder, tmp_path / f"killed-{len(states)}"))
        move(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", keeping_the_state)
        new.save_pretrained(folder)
    assert len(states) > 3
    for state in states:
        np.testing.assert_allclose(load_classifier(state, precision="float32").predict(X), old.predict(X), atol=1e-5)
    new.save_pretrained(states[-1])
    for state in folder, states[-1]:
        np.testing.assert_allclose(load_classifier(state, precision="float32").predict(X), new.predict(X), atol=1e-5)
    assert not list(folder.glob(".*"))


def test_a_crop_mode_is_read_from_timm_and_survives_saving(tmp_path):
    wrap(tiny_vit(depth=1)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["art_vit"]
    config["pretrained_cfg"] |= {"crop_mode": "border", "mean": [0.2, 0.4, 0.6]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    load(tmp_path).save_pretrained(tmp_path / "again")
    again = load(tmp_path / "again")
    assert (again.crop_mode, again.crop_fill) == ("border", (0.2, 0.4, 0.6))

"""A folder in transformers' format gives the logits of transformers' own processor and model, or is refused."""

import json
import os
import stat

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny import enliven

from art_vit import VisionClassifier
from art_vit.data import prepare_image
from art_vit.data.images import geometry_of
from art_vit.models import ModelLoadError, load_pretrained

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)).resize((192, 96))
VIT = {
    "image_size": 32,
    "patch_size": 8,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
MODELS = {
    "ViT": VIT,
    "ResNet": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]},
    "Dinov2": {"image_size": 32, "patch_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
}
COLOURS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
SQUARE = {"height": 32, "width": 32}
CASES = {
    "defaults only": ("ViT", None, {"size": 32}),
    "no rescaling": (
        "ViT",
        "ViT",
        {"size": 32, "do_rescale": False, "image_mean": [99, 110, 120], "image_std": [50, 60, 70]},
    ),
    "another factor": ("ViT", "ViT", {"size": 32, "rescale_factor": 1 / 127.5, **COLOURS}),
    "no mean": ("ViT", "ViT", {"size": 32, "do_normalize": False, "image_mean": None}),
    "an unused crop": ("ViT", "ViT", {"size": 32, "crop_size": 24}),
    "a crop by default": ("ViT", "DeiT", {"size": 40, "crop_size": 32}),
    "CLIP's defaults": ("Dinov2", "Bit", {"size": {"shortest_edge": 40}, "crop_size": SQUARE}),
    "BGR": ("ResNet", "MobileViT", {"size": {"shortest_edge": 40}, "crop_size": SQUARE}),
    "BGR into a ViT": ("ViT", "MobileViT", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
    "a crop by share": ("ResNet", None, {"size": {"shortest_edge": 28}}),
    "no crop at 384": ("ResNet", "ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875, **COLOURS}),
    "divided twice": (
        "ResNet",
        "EfficientNet",
        {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5, **COLOURS},
    ),
    "a fixed share": ("ResNet", "Levit", {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}),
}


def write(folder, architecture, kind, settings, nb_classes=4, **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{architecture}Config")(num_labels=nb_classes, **MODELS[architecture])
    enliven(transformers.AutoModelForImageClassification.from_config(config)).save_pretrained(folder, **options)
    named = {"image_processor_type": f"{kind}ImageProcessor"} if kind else {}
    (folder / "preprocessor_config.json").write_text(json.dumps({**named, **settings}))


@torch.no_grad()
def theirs(folder):
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(PHOTO, return_tensors="pt")
    return transformers.AutoModelForImageClassification.from_pretrained(folder)(**pixels).logits.numpy()


def ours(folder):
    model = VisionClassifier.from_pretrained(folder, precision="float32")
    x = prepare_image(PHOTO, model.input_shape, **geometry_of(load_pretrained(folder))._asdict())
    return model.predict(x[None])


def check(folder):
    expected, loaded, again = theirs(folder), load_pretrained(folder), folder / "again"
    loaded.save(again)
    # Pillow and torchvision may round a resized pixel differently.
    for found in ours(folder), ours(again), *([theirs(again)] if loaded.config is None else []):
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_every_setting_of_the_processor(case, tmp_path):
    write(tmp_path, *CASES[case])
    check(tmp_path)


@pytest.mark.parametrize("architecture", ["ViT", "Dinov2"])
def test_the_newer_layout_of_weights(architecture, tmp_path):
    write(tmp_path, architecture, "ViT", {"size": 32}, save_original_format=False)
    check(tmp_path)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("architecture", ["test_resnet", "vit_tiny_patch16_224"])
def test_timm_wrapper(architecture, original, tmp_path):
    arguments = {"img_size": 32, "embed_dim": 6, "depth": 1} if "vit" in architecture else None
    data = {"input_size": [3, 32, 32], "mean": [0.3, 0.5, 0.6], "std": [0.2, 0.3, 0.4], "crop_pct": 0.8}
    config = transformers.TimmWrapperConfig(
        architecture=architecture, model_args=arguments, num_labels=4, pretrained_cfg=data
    )
    enliven(transformers.TimmWrapperForImageClassification(config)).save_pretrained(
        tmp_path, save_original_format=original
    )
    check(tmp_path)


def test_a_folder_that_the_first_release_saved(tmp_path):
    write(tmp_path, "ResNet", None, {"size": SQUARE, "crop_pct": 0.875, "resample": 3, **COLOURS})
    loaded = load_pretrained(tmp_path)
    assert (loaded.input_shape, loaded.crop_pct, loaded.mean) == ((3, 32, 32), 0.875, (0.3, 0.5, 0.6))


def test_one_label_means_two_classes(tmp_path):
    write(tmp_path, "ViT", "ViT", {"size": 32}, nb_classes=1)
    np.testing.assert_allclose(ours(tmp_path), [[0, theirs(tmp_path).item()]], atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("ViT", {"size": 32, "do_pad": True, "pad_size": {"height": 48, "width": 48}}, "does more than"),
        ("Siglip2", {}, "does not turn an image"),
        ("ViT", {"size": 10**5}, "too large"),
    ],
)
def test_other_processors_are_refused(kind, settings, message, tmp_path):
    write(tmp_path, "ViT", kind, settings)
    with pytest.raises(ModelLoadError, match=message):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("architecture", ["ViT", "ResNet"])
def test_saved_weights_have_the_umasks_mode(architecture, tmp_path):
    write(tmp_path, architecture, "ViT", {"size": 32})
    usual = os.umask(0o027)
    try:
        load_pretrained(tmp_path).save(tmp_path / "again")
    finally:
        os.umask(usual)
    assert stat.S_IMODE((tmp_path / "again/model.safetensors").stat().st_mode) == 0o640


def write_adapter(folder, layer, down, up, **settings):
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6, **settings}))
    parts = {f"base_model.model.{layer}.lora_A.weight": down, f"base_model.model.{layer}.lora_B.weight": up}
    save_file(parts, folder / "adapter_model.safetensors")


@pytest.mark.parametrize("architecture", ["ViT", "Dinov2"])
def test_an_adapter_beside_its_base_model_is_applied(architecture, tmp_path):
    for name in "adapted", "merged":
        write(tmp_path / name, architecture, "ViT", {"size": 32})
    weights = load_file(tmp_path / "merged/model.safetensors")
    key = next(key for key in weights if key.endswith("value.weight"))
    down, up = torch.randn(2, 8), torch.randn(8, 2)
    before = theirs(tmp_path / "merged")
    save_file(weights | {key: weights[key] + 3 * up @ down}, tmp_path / "merged/model.safetensors", {"format": "pt"})
    write_adapter(tmp_path / "adapted", key.removesuffix(".weight"), down, up)
    expected = theirs(tmp_path / "merged")
    assert np.abs(expected - before).max() > 0.01
    np.testing.assert_allclose(ours(tmp_path / "adapted"), expected, atol=3e-3)
    with pytest.raises(ValueError, match="holds an adapter"):
        load_pretrained(tmp_path / "adapted").save(tmp_path / "adapted")


@pytest.mark.parametrize(("layer", "settings"), [("classifier", {"use_dora": True}), ("absent", {})])
def test_an_adapter_that_cannot_be_merged_is_refused(layer, settings, tmp_path):
    write(tmp_path, "ViT", "ViT", {"size": 32})
    write_adapter(tmp_path, layer, torch.ones(2, 8), torch.ones(4, 2), **settings)
    with pytest.raises(ModelLoadError, match="merge_and_unload"):
        load_pretrained(tmp_path)

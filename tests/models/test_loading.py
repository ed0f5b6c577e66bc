import json

import huggingface_hub
import numpy as np
import pytest
import torch
from families import SHAPE, build
from tiny import images

from art_vit import VisionClassifier
from art_vit.models import ModelLoadError, load_pretrained


@pytest.mark.parametrize("family", ["hf-vit", "hf-swin"])
def test_a_transformers_folder_gives_transformers_logits(family, tmp_path):
    model, x = build(family), images(2, SHAPE)
    model.config.id2label = dict(enumerate("abcde"))
    model.save_pretrained(tmp_path)
    processor = {"size": 32, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.2, 0.2]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    expected = model((torch.tensor(x) - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / 0.2).logits.detach()
    load_pretrained(tmp_path).save(tmp_path / "again")
    for folder in (tmp_path, tmp_path / "again"):
        loaded = VisionClassifier.from_pretrained(folder, precision="float32")
        assert (loaded.input_shape, loaded.class_names) == (SHAPE, list("abcde"))
        np.testing.assert_allclose(loaded.predict(x), expected, atol=1e-4)


def test_a_new_head_is_saved_and_loaded(tmp_path):
    loaded = load_pretrained("vit_tiny_patch16_224", pretrained=False, img_size=32, depth=1)
    loaded.replace_head(3, ["a", "b", "c"])
    loaded.save(tmp_path)
    before, after = (VisionClassifier.from_pretrained(source) for source in (loaded, tmp_path))
    assert after.class_names == ["a", "b", "c"]
    np.testing.assert_array_equal(after.predict(images(2, SHAPE)), before.predict(images(2, SHAPE)))


def test_errors_name_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cases = {"resnet5O": "Did you mean 'resnet50", "someone/some-model": "network", tmp_path: "config.json"}
    for name, message in cases.items():
        with pytest.raises(ModelLoadError, match=message):
            VisionClassifier.from_pretrained(name)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "timm/resnet18.a1_in1k"])
def test_real_weights_recognise_a_cup_until_attacked(name):
    from PIL import Image
    from skimage.data import coffee

    from art_vit import evaluate
    from art_vit.attacks import BalancedSAGA
    from art_vit.data import prepare_image

    model = VisionClassifier.from_pretrained(name)
    x = prepare_image(Image.fromarray(coffee()), model.input_shape)[None]
    label = model.predict(x).argmax(1)
    assert model.class_names[label[0]] in ("espresso", "cup")
    attention = "rollout" if "vit" in name else None
    result = evaluate(model, BalancedSAGA(model, 4 / 255, 5, attention=attention, verbose=False), x, label)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)

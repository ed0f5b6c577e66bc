import numpy as np
import pytest
from tiny import images, tiny_vit, wrap

from art_vit.models import Pretrained


@pytest.fixture(scope="session")
def materials(tmp_path_factory):
    """Two ViT folders, and 8-bit images labelled by the first ViT."""
    folder = tmp_path_factory.mktemp("materials")
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": shape}
    for seed, name in enumerate(["vit", "other-vit"]):
        Pretrained(tiny_vit(seed), (3, 16, 16), 5, (0.5,) * 3, (0.25,) * 3, config=config).save(folder / name)
    x = (images(24) * 255).round().astype(np.uint8)
    y = wrap(tiny_vit(), preprocessing=(0.5, 0.25)).predict(x / np.float32(255)).argmax(1)
    np.savez(folder / "images.npz", x=x, y=y)
    return folder


@pytest.fixture
def study(materials):
    return {
        "eps": "4/255",
        "max_queries": 12,
        "draws": 3,
        "shard_size": 4,
        "precision": "float32",
        "data": {"source": materials / "images.npz", "images": 8, "clean_images": 8},
        "models": {"vit": materials / "vit"},
        "defences": ["SND"],
        "attacks": ["FGSM", "Square"],
    }


@pytest.fixture(scope="session")
def records():
    """Everything that a run measured, in a form that `==` compares."""

    def of(run):
        assert run.is_complete, run.failures
        return {str(r.cell): {name: values.tolist() for name, values in r.columns.items()} for r in run.results}

    return of

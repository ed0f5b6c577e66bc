"""The models and images that the demo runs on, and how much work it does on them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from PIL import Image

from art_vit.checks import import_extra
from art_vit.data import open_dataset, prepare_image
from art_vit.data.streams import ImageStream
from art_vit.estimators import VisionClassifier
from art_vit.estimators.views import Answers
from art_vit.evaluation.effort import Effort
from art_vit.models import load_pretrained
from art_vit.randomness import seeded
from art_vit.training import finetune

VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
CNN = "timm/resnet18.a1_in1k"
# Each shows a scene of its own, so the other half of the motorcycle's stereo pair is left out. Everyday subjects lead.
_PHOTOGRAPHS = [
    ("scikit-image", "coffee.png motorcycle_left.png rocket.jpg camera.png astronaut.png chelsea.png"),
    ("scikit-learn", "china.jpg flower.jpg"),
    ("matplotlib", "grace_hopper.jpg"),
    ("scikit-image", "coins.png clock_motion.png page.png text.png brick.png grass.png gravel.png"),
    ("scikit-image", "moon.png hubble_deep_field.jpg retina.jpg ihc.png"),
]
_NB_TRAINING_DIGITS = 1400


@dataclass
class Scene:
    """`eps` is the radius of the assessments. `ensemble_eps` and `ensemble_steps` are for SAGA and BalancedSAGA.

    `effort` has counts, and not a time, so that a seed gives the same work on every machine.
    """

    vit: VisionClassifier
    cnn: VisionClassifier
    x: np.ndarray
    y: np.ndarray
    names: list[str]
    vit_name: str
    cnn_name: str
    description: str
    eps: float
    ensemble_eps: float
    ensemble_steps: int
    effort: Effort
    warnings: list[str] = field(default_factory=list)


def photograph_scene(data: str | None, count: int, precision: str, device: str | None) -> Scene:
    paths = shipped_photographs()[:count] if data is None else []
    vit, cnn = (VisionClassifier.from_pretrained(name, precision=precision, device=device) for name in (VIT, CNN))
    if data is None:
        x = np.array([prepare_image(Image.open(path), vit.input_shape) for path in paths])
        y = None
        names = [path.name for path in paths]
        source = "that come with the installed libraries"
        warnings = [
            "The photographs are no random sample, and many show nothing that ImageNet has a class for. The model is "
            "unsure of those, so an attack or a defence changes its answer easily. Give your own with --data."
        ]
    else:
        own = open_dataset(data, class_names=vit.class_names, nb_classes=vit.nb_classes)
        chosen = np.random.default_rng(0).permutation(len(own))[:count]
        x = ImageStream(own, vit)[chosen]
        y = None if own.labels is None else own.labels[chosen]
        names = [own.names[index] for index in chosen]
        source = f"chosen at random from {data}"
        warnings = []
    description = f"ViT-tiny, pretrained on ImageNet, is assessed on {len(x)} photographs {source}."
    if y is None:
        y = Answers(vit).labels(x, 32)
        description += " They are model-labelled: the right answer is the one that the undefended ViT gives."
    effort = Effort(max_queries=16, max_iter=3, nb_gradients=2, draws=3)
    return Scene(vit, cnn, x, y, names, "ViT-tiny", "ResNet-18", description, 8 / 255, 2 / 255, 5, effort, warnings)


def digit_scene(count: int, precision: str, device: str | None) -> Scene:
    digits = import_extra("sklearn.datasets", "demo").load_digits()
    x = (digits.images[:, None] / 16).astype(np.float32)
    y = digits.target
    training, held_out = np.split(np.arange(len(x)), [_NB_TRAINING_DIGITS])
    shapes: dict[str, dict[str, Any]] = {
        "vit_tiny_patch16_224": {"img_size": 8, "patch_size": 2, "embed_dim": 48, "depth": 2, "num_heads": 3},
        "resnet56_cifar": {"depth": 8},
    }
    models = []
    for name, arguments in shapes.items():
        with seeded(0, name):
            loaded = load_pretrained(name, pretrained=False, num_classes=10, in_chans=1, **arguments)
        loaded.input_shape = (1, 8, 8)
        loaded.class_names = list("0123456789")
        models.append(VisionClassifier.from_pretrained(loaded, precision=precision, device=device))
        finetune(models[-1], x[training], y[training], nb_epochs=15 if "vit" in name else 5, learning_rate=3e-3)
    chosen = np.random.default_rng(0).permutation(held_out)[:count]
    return Scene(
        models[0],
        models[1],
        x[chosen],
        y[chosen],
        [f"Image {index}" for index in chosen],
        "a small ViT",
        "a small ResNet",
        f"A small ViT, just trained on scikit-learn's digits, is assessed on {len(chosen)} unseen digits.",
        eps=32 / 255,
        ensemble_eps=32 / 255,
        ensemble_steps=10,
        effort=Effort(max_queries=200, max_iter=10, nb_gradients=4, draws=5),
    )


def shipped_photographs() -> list[Path]:
    folders = {
        "scikit-image": Path(import_extra("skimage.data", "demo").data_dir),
        "scikit-learn": Path(str(import_extra("sklearn.datasets", "demo").__file__)).parent / "images",
        "matplotlib": Path(matplotlib.get_data_path(), "sample_data"),
    }
    paths = [folders[library] / name for library, names in _PHOTOGRAPHS for name in names.split()]
    return [path for path in paths if path.exists()]

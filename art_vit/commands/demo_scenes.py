"""The models and images that the demo runs on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from art_vit.checks import import_extra
from art_vit.data import DataError, balanced_order, open_dataset, prepare_image
from art_vit.data.streams import ImageStream
from art_vit.estimators import VisionClassifier
from art_vit.estimators.training import Images
from art_vit.estimators.views import Answers
from art_vit.models import load_pretrained
from art_vit.progress import progress
from art_vit.randomness import seeded
from art_vit.training import finetune

_SKIMAGE_PHOTOS = ("chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "camera.png", "astronaut.png")


@dataclass
class Scene:
    """Both models get all of `x` right. `eps` is the radius for gradient attacks, and `query_eps` for Square."""

    vit: VisionClassifier
    cnn: VisionClassifier
    x: np.ndarray
    y: np.ndarray
    names: list[str]
    description: str
    eps: float
    query_eps: float


def photograph_scene(data: str | None, count: int, precision: str, device: str | None) -> Scene:
    shipped = _shipped_photographs() if data is None else {}
    vit, cnn = (
        VisionClassifier.from_pretrained(name, precision=precision, device=device)
        for name in ("google/vit-base-patch16-224", "timm/resnet50.a1_in1k")
    )
    images: Images
    if data is None:
        labels, names, order = None, list(shipped), np.arange(len(shipped))
        images = np.array([prepare_image(Image.open(path), vit.input_shape) for path in shipped.values()])
    else:
        own = open_dataset(data, class_names=vit.class_names, nb_classes=vit.nb_classes)
        labels, names, images = own.labels, list(own.names), ImageStream(own, vit)
        order = np.arange(len(own)) if labels is None else balanced_order(labels, seed=0)
    kept = []
    for index in progress(order[: 25 * count], "Labelling", leave=False):
        x = images[np.array([index])]
        answers = {int(Answers(model).labels(x, 1)[0]) for model in (vit, cnn)}
        if len(answers) == 1 and (labels is None or labels[index] in answers):
            kept.append((x[0], answers.pop(), names[index]))
        if len(kept) == count:
            break
    if not kept:
        problem = "disagree on every image" if labels is None else "never both give an image its label"
        raise DataError(f"The two models {problem}. The demo needs photographs of ImageNet's classes.")
    source = "that ship with scikit-image and scikit-learn" if data is None else f"from {data}"
    labelled = (
        "They are model-labelled: the label is the class on which both models agree"
        if labels is None
        else "Both models give each its label"
    )
    description = f"ViT-B/16 and ResNet-50, pretrained on ImageNet, on {len(kept)} photographs {source}. {labelled}."
    x, y, kept_names = zip(*kept, strict=True)
    return Scene(vit, cnn, np.array(x), np.array(y), list(kept_names), description, eps=2 / 255, query_eps=0.05)


def digit_scene(count: int, precision: str, device: str | None) -> Scene:
    digits = import_extra("sklearn.datasets", "demo").load_digits()
    x, y = (digits.images[:, None] / 16).astype(np.float32), digits.target
    shapes: dict[str, dict[str, Any]] = {
        "vit_tiny_patch16_224": {"img_size": 8, "patch_size": 2, "embed_dim": 48, "depth": 2, "num_heads": 3},
        "resnet56_cifar": {"depth": 8},
    }
    models = []
    for name, arguments in shapes.items():
        with seeded(0, name):
            loaded = load_pretrained(name, pretrained=False, num_classes=10, in_chans=1, **arguments)
        loaded.input_shape, loaded.class_names = (1, 8, 8), list("0123456789")
        models.append(VisionClassifier.from_pretrained(loaded, precision=precision, device=device))
        finetune(models[-1], x[:1400], y[:1400], nb_epochs=15 if "vit" in name else 5, learning_rate=3e-3)
    right = np.all([Answers(model).labels(x[1400:], 128) == y[1400:] for model in models], axis=0)
    kept = 1400 + np.flatnonzero(right)[:count]
    description = (
        f"A small ViT and a small ResNet, just trained on scikit-learn's digits, on {len(kept)} held-out digits "
        "that both get right."
    )
    return Scene(
        models[0], models[1], x[kept], y[kept], [f"Image {i}" for i in kept], description, eps=0.1, query_eps=0.15
    )


def _shipped_photographs() -> dict[str, Path]:
    skimage_folder = Path(import_extra("skimage.data", "demo").data_dir)
    sklearn_folder = Path(str(import_extra("sklearn.datasets", "demo").__file__)).parent / "images"
    paths = [*sorted(sklearn_folder.glob("*.jpg")), *(skimage_folder / name for name in _SKIMAGE_PHOTOS)]
    return {path.name: path for path in paths if path.exists()}

"""`art-vit export`."""

from pathlib import Path
from typing import Any

import numpy as np

from art_vit.data import open_dataset, select_balanced
from art_vit.data.streams import ImageStream
from art_vit.errors import UserError
from art_vit.estimators import Ensemble, VisionClassifier, export_model, load_classifier
from art_vit.estimators.inputs import real_classes
from art_vit.estimators.serving.exporting import check_target
from art_vit.studies import plug_ins
from art_vit.studies.names import make_defence, split_defences

_DEFAULT_IMAGES = 256


def run_export(
    model: str,
    out: Path,
    *,
    data: str | None,
    images: int | None,
    split: str | None,
    labels: str | None,
    defences: list[str],
    defence_classes: list[str],
) -> None:
    check_target(out)
    if data is None and (images, split, labels) != (None, None, None):
        raise UserError("--images, --split and --labels only apply to --data. Give --data too, or leave them out.")
    if defences and defence_classes:
        raise UserError("--defence replaces the folder's defences, so --defence-class would do nothing.")
    classifier = _opened(model, defences, [plug_ins.load(reference) for reference in defence_classes])
    x, y = (None, None) if data is None else _images(classifier, data, images or _DEFAULT_IMAGES, split, labels)
    check = export_model(classifier, out, x, y)
    shape = ", ".join(map(str, classifier.input_shape))
    bounds = classifier.clip_values
    pixels = "" if bounds is None else f" from {np.min(bounds[0]):g} to {np.max(bounds[1]):g}"
    print(f"Wrote {out}. It takes float32 pixels (N, {shape}){pixels}, and holds {_contents(classifier)}.")
    print(check)


def _opened(model: str, defences: list[str], classes: list[type]) -> VisionClassifier | Ensemble:
    settings: dict[str, Any] = {"precision": "float32", "device": "cpu"}
    if not defences:
        return load_classifier(model, defence_classes=classes, **settings)
    plain = load_classifier(model, defences=None, **settings)
    parts = [part for text in defences for part in split_defences(text)]
    if not parts:
        return plain
    if isinstance(plain, Ensemble):
        raise UserError(f"{model} is an ensemble, whose members have their own defences. Leave out --defence.")
    if not np.array_equal(plain.clip_values, (0, 1)):
        raise UserError(f"--defence is for pixels in 0…1, and {model} takes others. Use `export_model` in Python.")
    return plain.with_defences([make_defence(name, strength, min(plain.input_shape[1:])) for name, strength in parts])


def _images(
    classifier: VisionClassifier | Ensemble, source: str, count: int, split: str | None, labels: str | None
) -> tuple[np.ndarray, np.ndarray | None]:
    if classifier.clip_values is None or not np.isfinite(classifier.clip_values).all():
        raise UserError("The model was saved without `clip_values`, so --data cannot be scaled for it.")
    classes: dict[str, Any] = {"class_names": classifier.class_names, "nb_classes": real_classes(classifier)}
    data = open_dataset(source, split=split, labels=labels, **classes)
    chosen = select_balanced(np.zeros(len(data), np.int64) if data.labels is None else data.labels, count, 0)
    low, high = classifier.clip_values
    x = low + (high - low) * ImageStream(data, classifier)[chosen]
    return x, None if data.labels is None else data.labels[chosen]


def _contents(classifier: VisionClassifier | Ensemble) -> str:
    if isinstance(classifier, Ensemble):
        return f"the {classifier.rule} rule over members with " + "; ".join(map(_contents, classifier.members))
    return " + ".join(type(defence).__name__ for defence in classifier.defences) or "no defence"

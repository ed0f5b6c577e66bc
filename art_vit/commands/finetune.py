"""`art-vit finetune`."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from art_vit.data import DataError, open_dataset
from art_vit.data.streams import ImageStream
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.views import Answers
from art_vit.models import load_pretrained
from art_vit.randomness import seeded
from art_vit.studies.names import make_defence, split_defences
from art_vit.training.finetuning import finetune


def run_finetune(
    *,
    model: str,
    data: str,
    out: Path,
    defences: list[str],
    new_head: bool,
    from_scratch: bool,
    model_args: list[str],
    test_data: str | None,
    precision: str,
    device: str | None,
    seed: int,
    **training: Any,
) -> None:
    checkpoint = out / "checkpoint.pt"
    if out.exists() and any(not path.name.startswith(".") for path in out.iterdir()) and not checkpoint.exists():
        raise ValueError(f"{out} is not empty and holds no checkpoint to resume. Choose another folder.")
    with seeded(seed, "initial weights"):
        loaded = load_pretrained(model, pretrained=not from_scratch, **dict(map(_model_argument, model_args)))
        if new_head or from_scratch or not loaded.nb_classes:
            train = open_dataset(data, split="train")
            if train.labels is not None:
                loaded.replace_head(len(train.class_names or []) or int(train.labels.max()) + 1, train.class_names)
        else:
            train = open_dataset(data, split="train", class_names=loaded.class_names, nb_classes=loaded.nb_classes)
    if train.labels is None:
        raise DataError(f"{data} has no labels. Sort the images into class folders, or add a labels.csv.")
    test = None
    if test_data is not None:
        test = open_dataset(test_data, class_names=loaded.class_names, nb_classes=loaded.nb_classes)
        if test.labels is None:
            raise DataError(f"{test_data} has no labels, so it cannot measure accuracy.")
    size = min(loaded.input_shape[1:])
    chosen = [make_defence(name, strength, size) for text in defences for name, strength in split_defences(text)]
    classifier = VisionClassifier.from_pretrained(
        loaded, defences=chosen, seed=seed, precision=precision, device=device
    )
    losses = finetune(
        classifier, ImageStream(train, classifier), train.labels, checkpoint=checkpoint, seed=seed, **training
    )
    loaded.save(out)
    print(f"Trained on {len(train)} images; last epoch's loss {losses[-1]:.3f}. The model is in {out}.")
    if test is not None:
        answers = Answers(classifier)
        labels = np.concatenate([answers.labels(batch, 128) for batch in ImageStream(test, classifier).batches(128)])
        defended = ", with the defences on" if chosen else ""
        print(f"Accuracy on {len(test)} images of {test_data}{defended}: {(labels == test.labels).mean():.1%}")


def _model_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"Write --model-arg as NAME=VALUE, such as img_size=32, not {text!r}.")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except json.JSONDecodeError:
        return name, value

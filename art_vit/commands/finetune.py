"""`art-vit finetune`."""

from pathlib import Path
from typing import Any

import numpy as np

from art_vit.commands.model_options import model_argument
from art_vit.data import DataError, Dataset, open_dataset
from art_vit.data.streams import ImageStream
from art_vit.errors import UserError
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.saving import estimator_settings
from art_vit.estimators.stored_defences import restored_defence
from art_vit.estimators.views import Answers
from art_vit.models import load_pretrained
from art_vit.plurals import counted
from art_vit.randomness import seeded
from art_vit.studies.names import make_defence, parse_number, split_defences
from art_vit.threats.geometry import norm_order
from art_vit.training import Hardening, finetune
from art_vit.training.batches import limited
from art_vit.training.checkpoints import Weights, copied_weights, with_weights
from art_vit.training.hardening import before_and_after
from art_vit.training.recipe import DEFAULT_LEARNING_RATE
from art_vit.training.watch import Examination

_MOST_TEST_IMAGES_ATTACKED = 500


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
    save_defences: bool | None = None,
    split: str = "train",
    labels: str | None = None,
    test_labels: str | None = None,
    eps: str | None = None,
    learning_rate: float | None = None,
    **training: Any,
) -> None:
    checkpoint = out / "checkpoint.pt"
    radius = None if eps is None else parse_number(eps)
    if out.exists() and any(not path.name.startswith(".") for path in out.iterdir()) and not checkpoint.exists():
        raise UserError(f"{out} is not empty and holds no checkpoint to resume. Choose another folder.")
    if test_labels is not None and test_data is None:
        raise UserError("--test-labels only applies to --test-data. Give --test-data too, or leave it out.")
    with seeded(seed, "initial weights"):
        loaded = load_pretrained(model, pretrained=not from_scratch, **dict(map(model_argument, model_args)))
        if loaded.estimator is not None and not loaded.estimator.takes_plain_images:
            raise UserError(f"{model} was saved for pixels that are not in 0…1. Fine-tune it in Python.")
        needs_head = new_head or from_scratch or not loaded.nb_classes
        if needs_head:
            train = open_dataset(data, split=split, labels=labels)
            if train.labels is not None:
                loaded.replace_head(len(train.class_names or []) or int(train.labels.max()) + 1, train.class_names)
        else:
            train = open_dataset(
                data, split=split, labels=labels, class_names=loaded.class_names, nb_classes=loaded.nb_classes
            )
    if train.labels is None and (needs_head or radius is None):
        other_way = "" if needs_head else " With --eps, a model can be hardened without labels."
        raise DataError(f"{data} has no labels. Sort the images into class folders, or add a labels.csv.{other_way}")
    if needs_head and training.get("method") == "fare":
        raise UserError("FARE does not train the head, so a new one would stay random. Choose another --method.")
    test = None
    if test_data is not None:
        test_labels = test_labels or (labels if test_data == data else None)
        test = open_dataset(test_data, labels=test_labels, class_names=loaded.class_names, nb_classes=loaded.nb_classes)
        if test.labels is None:
            raise DataError(f"{test_data} has no labels, so it cannot measure accuracy.")
    size = min(loaded.input_shape[1:])
    chosen = [make_defence(name, strength, size) for text in defences for name, strength in split_defences(text)]
    stored = () if loaded.estimator is None else loaded.estimator.defences
    if stored and not defences:
        chosen = [restored_defence(defence) for defence in stored]
    if save_defences and not chosen:
        raise UserError("There is no defence to save. Give --defence, or leave out --save-defences.")
    classifier = VisionClassifier.from_pretrained(
        loaded, defences=chosen, seed=seed, precision=precision, device=device
    )
    # The folder of a plain run has always loaded undefended, and scripts add the defences themselves.
    saves_defences = (radius is not None or bool(stored)) if save_defences is None else save_defences
    loaded.estimator = estimator_settings(classifier) if saves_defences and chosen else None
    start = {} if radius is None or test is None else copied_weights(classifier)
    losses = finetune(
        classifier,
        ImageStream(train, classifier),
        train.labels,
        eps=radius,
        learning_rate=DEFAULT_LEARNING_RATE if learning_rate is None else learning_rate,
        checkpoint=checkpoint,
        seed=seed,
        **training,
    )
    loaded.save(out)
    count = min(len(train), training.get("max_images") or len(train))
    count -= len(losses.held_out) if isinstance(losses, Hardening) else 0
    print(f"Trained on {counted(count, 'image')}. The last epoch's loss was {losses[-1]:.3f}. The model is in {out}.")
    if chosen:
        names = " + ".join(type(defence).__name__ for defence in chosen)
        print(
            f"It loads with {names} on."
            if saves_defences
            else f"It loads without {names}. To store defences with a model, use --save-defences."
        )
    if test is not None:
        answers = Answers(classifier)
        verdicts = np.concatenate([answers.labels(batch, 128) for batch in ImageStream(test, classifier).batches(128)])
        defended = ", with the defences on" if chosen else ""
        print(
            f"Accuracy on {counted(len(test), 'image')} of {test_data}{defended}: "
            f"{(verdicts == test.labels).mean():.1%}"
        )
        if radius is not None:
            norm = norm_order(training.get("norm") or "inf")
            _attack_test_images(classifier, start, test, radius, norm, training["batch_size"], seed)


def _attack_test_images(
    classifier: VisionClassifier, start: Weights, test: Dataset, eps: float, norm: float, batch_size: int, seed: int
) -> None:
    assert test.labels is not None
    chosen = limited(np.zeros(len(test), np.int64), _MOST_TEST_IMAGES_ATTACKED, seed)
    examination = Examination(ImageStream(test, classifier)[chosen], test.labels[chosen], eps, norm, batch_size, seed)
    with with_weights(classifier, start):
        before = examination.of(classifier)
    print(f"On {len(chosen)} of these test images, under {examination.described(classifier)}:")
    print(before_and_after(before, examination.of(classifier)))
    if classifier.defences:
        print("Both rows have the defences on, and are means over several draws, where the accuracy above is one draw.")

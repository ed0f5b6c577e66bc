"""Adversarial fine-tuning with its defaults, beside ART's trainers at the same CPU time."""

import argparse
import math
import time
from collections.abc import Callable

import numpy as np
import torch
from art.defences.trainer import AdversarialTrainerFBFPyTorch, AdversarialTrainerMadryPGD
from common import hardware, labelled_images, print_row

from art_vit import VisionClassifier, finetune
from art_vit.models import load_pretrained
from art_vit.opening.spelling import parse_number
from art_vit.randomness import seeded
from art_vit.training.watch import Examination

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("data", help="images with a training and a test split")
parser.add_argument("--eps", type=parse_number, default=8 / 255)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--out", help="a folder for the hardened model")
arguments = parser.parse_args()

loaded = load_pretrained(arguments.model)
model = VisionClassifier.from_pretrained(loaded, precision="float32", device="cpu")
(x, y), test = (labelled_images(arguments.data, model, split) for split in ("train", "test"))
one_hot = np.eye(model.nb_classes, dtype=np.float32)[y]
shuffled = np.random.default_rng(0).permutation(len(x))
examination = Examination(*test, arguments.eps, np.inf, batch_size=256, seed=0)


def cpu_seconds(work: Callable[..., object], *args: object, **kwargs: object) -> float:
    start = time.process_time()
    with seeded(0, "training"):
        work(*args, **kwargs)
    return time.process_time() - start


def report(name: str, classifier: VisionClassifier, epochs: float, seconds: float) -> None:
    shares = examination.of(classifier).shares
    print_row(name, f"{epochs:.1f}", f"{seconds:.0f}", shares["clean_accuracy"], shares["robust_accuracy"])


def with_optimizer(kind: type[torch.optim.Optimizer], **settings: float) -> VisionClassifier:
    fresh = load_pretrained(arguments.model)
    optimizer = kind(fresh.module.parameters(), **settings)
    return VisionClassifier.from_pretrained(fresh, precision="float32", device="cpu", optimizer=optimizer)


def fast_is_better_than_free() -> tuple[VisionClassifier, Callable[..., None]]:
    """With the optimizer of its paper. The trainer sets the learning rate itself."""
    classifier = with_optimizer(torch.optim.SGD, lr=0.21, momentum=0.9, weight_decay=5e-4)
    return classifier, AdversarialTrainerFBFPyTorch(classifier, eps=arguments.eps).fit


def madry() -> tuple[VisionClassifier, Callable[..., None]]:
    classifier = with_optimizer(torch.optim.AdamW, lr=3e-3, weight_decay=0.05)
    return classifier, AdversarialTrainerMadryPGD(classifier, eps=arguments.eps, eps_step=arguments.eps / 4).fit


print(f"{len(test[0])} test images, {examination.described(model)}; {hardware(model.device)}")
print_row("Training", "Epochs", "CPU seconds", "Clean accuracy", "Robust accuracy")
report("None", model, 0, 0)
budget = cpu_seconds(finetune, model, x, y, eps=arguments.eps, nb_epochs=arguments.epochs)
if arguments.out:
    loaded.save(arguments.out)
report("`finetune`", model, arguments.epochs, budget)
for name, make in {"ART's FBF": fast_is_better_than_free, "ART's Madry PGD": madry}.items():
    trial = shuffled[:1024]
    affordable = len(trial) * budget / cpu_seconds(make()[1], x[trial], one_hot[trial], nb_epochs=1)
    epochs = math.ceil(affordable / len(x))
    chosen, (classifier, fit) = shuffled[: round(affordable / epochs)], make()
    seconds = cpu_seconds(fit, x[chosen], one_hot[chosen], nb_epochs=epochs)
    report(name, classifier, affordable / len(x), seconds)

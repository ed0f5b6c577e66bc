"""The share of images on which SAGA and BalancedSAGA fool both ViT-B/16 and ResNet-50."""

import argparse

import numpy as np
from common import CNN, VIT, first_correct, hardware, print_row

from art_vit.attacks.gradient.balanced_saga import BalancedSAGA
from art_vit.attacks.gradient.saga import SAGA
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.ensemble import Ensemble
from art_vit.estimators.views import Answers
from art_vit.evaluation.intervals import share

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="labelled ImageNet photographs")
parser.add_argument("--images", type=int, default=32)
arguments = parser.parse_args()

members = [VisionClassifier.from_pretrained(name) for name in (VIT, CNN)]
ensemble = Ensemble(members)
x, y = first_correct(arguments.data, members, arguments.images)
print(f"{len(x)} images, {members[0].precision}, {hardware(ensemble.device)}")
common = {"batch_size": 64 if ensemble.device.type == "cuda" else 4, "verbose": False}
print_row("Attack", "ε", "Fools the ViT", "Fools the CNN", "Fools both")
for attack in (
    BalancedSAGA(ensemble, 1 / 255, **common),
    SAGA(ensemble, 1 / 255, weights=[0.9, 0.1], **common),
    BalancedSAGA(ensemble, 0.062, **common),
):
    x_adv = attack.generate(x, y)
    assert np.abs(x_adv - x).max() <= attack.eps + 1e-6
    fooled = np.array([Answers(member).labels(x_adv, 8) != y for member in members])
    print_row(type(attack).__name__, f"{attack.eps:.4f}", *map(share, fooled), share(fooled.all(0)))

"""The share of images on which SAGA and BalancedSAGA fool all members of an ensemble, in 10 steps."""

import argparse

import numpy as np
from common import CNN, VIT, first_correct, hardware, print_row
from torch import Tensor

from art_vit import Ensemble, VisionClassifier
from art_vit.attacks import SAGA, BalancedSAGA
from art_vit.estimators.views import Answers
from art_vit.evaluation.intervals import share


class AllFooled(Exception):
    """Carries the examples."""


class UntilFooled(BalancedSAGA):
    """BalancedSAGA keeps its best point, so it may as well stop at one that fools all members."""

    def _balanced(self, log_weights: Tensor, member_margins: Tensor, gradients: Tensor, size: float, x: Tensor, moved):
        # Half precision misreads a margin by tenths, so a verdict has to confirm it.
        if (member_margins < 0).all() and all(
            (Answers(member).labels(x.numpy(force=True), len(x)) != self.labels).all()
            for member in self.member_estimators()
        ):
            raise AllFooled(x.numpy(force=True))
        return super()._balanced(log_weights, member_margins, gradients, size, x, moved)

    def generate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        batches = [slice(start, start + self.batch_size) for start in range(0, len(x), self.batch_size)]
        return np.concatenate([self._examples(x[rows], y[rows]) for rows in batches])

    def _examples(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        self.labels = y
        try:
            return super().generate(x, y)
        except AllFooled as stop:
            return stop.args[0]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="labelled images")
parser.add_argument("--models", nargs=2, default=[VIT, CNN], help="a ViT and a CNN")
parser.add_argument("--images", type=int, default=32)
parser.add_argument("--skip", type=int, default=0, help="leave out this many of the images that both get right")
parser.add_argument("--eps", type=float, nargs="+", default=[1], help="in grey levels")
parser.add_argument("--attacks", nargs="+", choices=["BalancedSAGA", "SAGA"], default=["BalancedSAGA", "SAGA"])
arguments = parser.parse_args()

members = [VisionClassifier.from_pretrained(name) for name in arguments.models]
ensemble = Ensemble(members)
x, y = first_correct(arguments.data, members, arguments.images, arguments.skip)
print(f"{len(x)} images, {members[0].precision}, {hardware(ensemble.device)}")
common = {"batch_size": 64 if ensemble.device.type == "cuda" else 1, "verbose": False}
print_row("Attack", "ε", "Fools the ViT", "Fools the CNN", "Fools both", "Fails on images")
for levels in arguments.eps:
    attacks = {
        "BalancedSAGA": UntilFooled(ensemble, levels / 255, **common),
        "SAGA": SAGA(ensemble, levels / 255, weights=[0.9, 0.1], **common),
    }
    for name in arguments.attacks:
        x_adv = attacks[name].generate(x, y)
        assert np.abs(x_adv - x).max() <= levels / 255 + 1e-6
        fooled = np.array([Answers(member).labels(x_adv, 8) != y for member in members])
        failures = arguments.skip + np.flatnonzero(~fooled.all(0))
        print_row(name, f"{levels:g}/255", *map(share, fooled), share(fooled.all(0)), failures.tolist())

"""How often a model just below a requirement passes it, with early stopping."""

import argparse
import functools

import numpy as np
from art.estimators.classification import BlackBoxClassifierNeuralNetwork
from common import print_row

from art_vit import assess
from art_vit.evaluation.intervals import share as share_of
from art_vit.evaluation.requirements import Check, Requirement

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=20_000, help="of each row that draws the images' outcomes")
parser.add_argument("--assessments", type=int, default=200, help="of the row that runs assess itself")
arguments = parser.parse_args()

BELOW, DRAWS, SHARD = 0.001, 10, 64
random = np.random.default_rng(0)


@functools.cache
def status(least: float, held: int, count: int, is_final: bool) -> str:
    share = share_of(np.full(count, held / DRAWS / count), is_final=is_final)
    return Check(Requirement("labels", least), share).status


def drawn(least: float, nb_images: int, is_random: bool) -> float:
    """On a random model, each image has its own chance of holding."""
    mean, shape = least - BELOW, (arguments.runs, nb_images)
    chances = random.beta(mean, 1 - mean, shape) if is_random else random.random(shape) < mean
    totals, passed = random.binomial(DRAWS, chances).cumsum(1), 0
    for run in totals:
        looks = (
            status(least, int(run[n - 1]), n, n == nb_images) for n in [*range(SHARD, nb_images, SHARD), nb_images]
        )
        passed += next((look for look in looks if look != "too_few_images"), "") == "met"
    return passed / arguments.runs


def assessed(least: float, nb_images: int) -> float:
    """The model tells bright from dark, so an image is robust exactly if it is more than the radius from grey."""
    model = BlackBoxClassifierNeuralNetwork(
        lambda x: np.eye(2)[(x.mean((1, 2, 3)) > 0.5).astype(int)], (1, 2, 2), 2, clip_values=(0, 1)
    )
    passed = 0
    for seed in range(arguments.assessments):
        y = random.integers(2, size=nb_images)
        grey = 0.5 + (2 * y - 1) * np.where(random.random(nb_images) < least - BELOW, 0.2, 0.01)
        # Identical images would count once.
        x = grey[:, None, None, None] + random.uniform(-0.005, 0.005, (nb_images, 1, 2, 2))
        settings = {"max_queries": 8, "draws": 1, "seed": seed, "verbose": False}
        passed += bool(assess(model, x, y, eps=0.05, require=f"labels>={least}", **settings).met)
    return passed / arguments.assessments


SIZES = (20, 200, 1000)
print_row("Requirement", "Model", *(f"{size} images" for size in SIZES))
for least in (0.1, 0.5, 0.9):
    for is_random in (False, True):
        rates = (f"{drawn(least, size, is_random):.1%}" for size in SIZES)
        print_row(f"{least:.0%}", "random" if is_random else "not random", *rates)
print_row("50%", "through `assess`", "", f"{assessed(0.5, 200):.1%}", "")

"""What the best recipe of each kind leaves under each threat model, at costs of 1, 3 and 10 points of clean accuracy.

Every model gets the same further training, and a cost is counted from the one that got it with no attack and no
defence. One half of the test images chooses the recipes, and the other half scores them.
"""

import argparse
import bisect
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import ClassTokenOnly, hardware, labelled_images, print_row
from joblib import Memory

from art_vit import VisionClassifier, evaluate, finetune
from art_vit.attacks.gradient.rival_descent import RivalDescent
from art_vit.defences import ModelDefence
from art_vit.defences.building import range_of
from art_vit.evaluation import Evaluation, EvaluationWarning, attackers_of, judge, paired_p_value
from art_vit.evaluation.strength import clean_accuracy
from art_vit.models import load_pretrained
from art_vit.opening.defence_names import defence_kind, make_defence, split_defences

EPS, MOVES = 8 / 255, "Shift:2+Mirror"
RADII = {"none": (0, 1, 2, 4), MOVES: (0, 1, 2, 4, 8)}
GU = ("PRPerm", "PRDrop", "PAttnPert", "PNI", "SND", "R&P")
GU_TRAINED = {"SND": 0.1, "PAttnPert": 0.5}
# A radius that changes nothing, so that the reference gets the optimizer and the loss of all the others.
NO_RADIUS = 1e-3
ATTACKS = {
    "labels": ("LabelRegression", "RayS"),
    "queries": ("ScoreRegression", "NES, probes of ε on a coarse grid", "Square"),
    "white_box": ("BalancedSAGA", "RivalDescent", "APGD-CE"),
}
ONLY_WITHOUT_NOISE = ("RayS", "Square")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a timm ViT")
parser.add_argument("data", help="images with a training and a test split")
parser.add_argument("--work", type=Path, required=True, help="a folder for this model and data. Run again to resume")
parser.add_argument("--images", type=int, default=200, help="how many are attacked")
parser.add_argument("--queries", type=int, default=1000)
parser.add_argument("--epochs", type=int, default=2)
arguments = parser.parse_args()
remembered = Memory(arguments.work / f"{arguments.epochs}-epochs", verbose=0).cache
warnings.simplefilter("ignore", EvaluationWarning)

start = VisionClassifier.from_pretrained(arguments.model, precision="float32")
side = start.input_shape[1]
train, (x_test, y_test) = (labelled_images(arguments.data, start, split) for split in ("train", "test"))
halves = np.array_split(np.random.default_rng(0).permutation(len(x_test)), 2)
HALVES = {name: (x_test[half], y_test[half]) for name, half in zip(("choosing", "scoring"), halves, strict=True)}


class Recipe(NamedTuple):
    radius: float = 0  # of 255, in training
    trained_with: str = "none"
    served_with: str = "none"

    def __str__(self) -> str:
        return f"radius {self.radius}/255, trained with {self.trained_with}, served with {self.served_with}"


def build(defences: str, weights: dict | None = None) -> VisionClassifier:
    chosen = [make_defence(name, strength, side) for name, strength in split_defences(defences)]
    loaded = load_pretrained(arguments.model)
    if weights is not None:
        loaded.module.load_state_dict(weights)
    if not any(isinstance(defence, ModelDefence) for defence in chosen):
        loaded.module.blocks[-1] = ClassTokenOnly(loaded.module.blocks[-1])
    return VisionClassifier.from_pretrained(loaded, defences=chosen, precision="float32")


@remembered
def trained(radius: float, defences: str, epochs: int) -> dict:
    model = build(defences)
    finetune(model, *train, eps=(radius or NO_RADIUS) / 255, nb_epochs=epochs, held_out=64, verbose=False)
    return {name.replace(".block.", "."): value for name, value in model.model.plain.state_dict().items()}


def served(recipe: Recipe) -> VisionClassifier:
    return build(recipe.served_with, trained(recipe.radius, recipe.trained_with, arguments.epochs))


@remembered
def clean(recipe: Recipe, half: str) -> float:
    return clean_accuracy(served(recipe), *HALVES[half], draws=2 if half == "choosing" else 5).value


def cost(recipe: Recipe, half: str = "choosing") -> float:
    return round(100 * (clean(Recipe(), half) - clean(recipe, half)), 6)


def strongest(weights: Recipe, name: str, points: float, least: float = 0) -> Recipe | None:
    """Those weights, served with as much of one defence as the cost allows."""
    strengths = [each for each in range_of(defence_kind(name)).ladder(side) if each >= least][::2]
    ladder = [weights._replace(served_with=f"{name}:{strength}") for strength in strengths]
    fitting = bisect.bisect_right(ladder, points, key=cost)
    return ladder[fitting - 1] if fitting else None


@remembered
def left_by_regression(recipe: Recipe, count: int, queries: int) -> float:
    model, (x, y) = served(recipe), HALVES["choosing"]
    attack = attackers_of("queries", model, eps=EPS, max_queries=queries)["ScoreRegression"]
    return evaluate(model, attack, x[:count], y[:count], seed=0).robust_accuracy


@remembered
def attacked(recipe: Recipe, count: int, queries: int, steps: int, gradients: int) -> dict[str, Evaluation]:
    """An attacker may do all that those before it do. Each image keeps its best example, judged on further draws."""
    model, (x, y) = served(recipe), (part[:count] for part in HALVES["scoring"])
    best, held = x.copy(), judge(model, x, x, y, eps=EPS, seed=1).held
    ever_right, results = held > 0, {}
    for threat, names in ATTACKS.items():
        attacks = attackers_of(threat, model, eps=EPS, max_queries=queries, max_iter=steps, nb_gradients=gradients)
        attacks["RivalDescent"] = RivalDescent(model, EPS, np.inf, 3, max_iter=steps // 2, nb_draws=gradients)
        voids = []
        for name in names:
            # Regression learns from all its images together, so it also gets those that have fallen.
            rows = np.flatnonzero(ever_right if "Regression" in name else held > 0)
            if len(rows) and (model.is_deterministic or name not in ONLY_WITHOUT_NOISE):
                result = evaluate(model, attacks[name], x[rows], y[rows], eps=EPS, seed=0)
                better = result.held < held[rows]
                best[rows[better]], held[rows[better]] = result.x_adv[better], result.held[better]
                voids.append(result.void)
        results[threat] = judge(model, x, best, y, eps=EPS, seed=2)
        results[threat].void = voids[0] if voids and all(voids) else []
    return results


def report(label: str, recipe: Recipe) -> dict[str, Evaluation]:
    results = attacked(recipe, arguments.images, arguments.queries, 20, 8)
    costs = (f"{cost(recipe, half):.1f}" for half in HALVES)
    robust = (result.shares["robust_accuracy"] for result in results.values())
    unattacked = f"{results['labels'].clean_accuracy:.1%}"
    print_row(label, recipe, f"{clean(recipe, 'scoring'):.1%}", *costs, unattacked, *robust)
    return results


def hardened(defences: str, points: float) -> Recipe:
    """The largest radius that the cost allows. If none does, the cheapest; its row shows that it costs more."""
    recipes = [Recipe(radius, defences, defences) for radius in RADII[defences] if radius]
    return [min(recipes, key=cost), *(recipe for recipe in recipes if cost(recipe) <= points)][-1]


def of_gu(name: str, is_trained: bool, points: float) -> Recipe | None:
    if is_trained:
        return strongest(Recipe(0, f"{name}:{GU_TRAINED[name]}"), name, points, least=GU_TRAINED[name] / 2)
    return strongest(Recipe(), name, points)


def compare(points: float) -> None:
    gu = next(recipe for kind in ranking if (recipe := of_gu(*kind, points)))
    theirs, ours = report(f"{points}: Gu et al.", gu), report(f"{points}: moves", hardened(MOVES, points))
    p = paired_p_value(ours["queries"].held, theirs["queries"].held)
    print(f"Those two under queries, paired: p = {p:.2g}")


print(f"L∞ 8/255, {arguments.images} images, {arguments.queries} queries an attack; {hardware(start.device)}")
print(f"The starting model gets {clean_accuracy(start, *HALVES['scoring']).value:.1%} of the scoring half right.")
print_row("Weights", "Cost on the choosing half", "On the scoring half")
for recipe in *(Recipe(radius, moves, moves) for moves in RADII for radius in RADII[moves]), Recipe(0, MOVES):
    print_row(recipe, *(f"{cost(recipe, half):.1f}" for half in HALVES))

print_row("Gu et al.'s defences at 3 points", "Left by ScoreRegression on the choosing half")
left = {}
for kind in *((name, False) for name in GU), *((name, True) for name in GU_TRAINED):
    if candidate := of_gu(*kind, 3):
        left[kind] = left_by_regression(candidate, 128, arguments.queries)
        print_row(candidate, f"{left[kind]:.1%}")
ranking = sorted(left, key=left.__getitem__, reverse=True)

print_row("Kind", "Recipe", "Clean", "Cost on the choosing half", "On the scoring half", "No attack", *ATTACKS)
for points in 3, 10, 1:
    compare(points)
report("3: hardened", hardened("none", 3))
best, few = hardened(MOVES, 10), min(64, arguments.images)
usual = attacked(best, arguments.images, arguments.queries, 20, 8)
for threat, harder in attacked(best, few, 4 * arguments.queries, 40, 16).items():
    before, after = usual[threat].held[:few].mean(), harder.shares["robust_accuracy"]
    print(f"The best recipe on {few} images, {threat}: {before:.1%}; at 4× the effort, {after}.", flush=True)
if noisy := strongest(hardened("none", 3), ranking[0][0], 3):
    report("3: hardened, and Gu et al.", noisy)
for recipe in best, best._replace(served_with=f"{MOVES}+AAA"):
    share = left_by_regression(recipe, 128, arguments.queries)
    print(f"On the choosing half, ScoreRegression leaves {share:.1%} of: {recipe}.", flush=True)
report("10: hardened", hardened("none", 10))

"""Table 1 of Gu et al. on one of their ViTs: Square with their settings, and attackers who allow for the defence."""

import argparse
import bisect
import functools
import warnings

from common import SMALL_VIT, first_correct, hardware, labelled_images, print_row

from art_vit import VisionClassifier, evaluate
from art_vit.attacks import BalancedSAGA, ScoreRegression, Square
from art_vit.defences.building import range_of
from art_vit.evaluation import judge
from art_vit.evaluation.strength import clean_accuracy
from art_vit.opening.defence_names import DEFENCES, make_defence, split_defences
from art_vit.opening.spelling import parse_number

SIX = ["SND", "PNI", "R&P", "PRDrop", "PAttnPert", "PRPerm"]
# What the paper's 100 steps of Square cost.
QUERIES = 202

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--model", default=SMALL_VIT)
parser.add_argument("--defences", nargs="+", default=["none", *SIX], help="give a strength as in PRPerm:0.05")
parser.add_argument("--max-drop", type=parse_number, default="1%", help="sets the strengths that are not given")
parser.add_argument("--eps", nargs="+", type=parse_number, default=[0.03])
parser.add_argument("--images", type=int, default=100)
parser.add_argument("--clean-images", type=int, help="those for clean accuracy; all by default")
parser.add_argument("--draws", type=int, default=3)
columns = ["clean", "square", "regression", "weights"]
parser.add_argument("--columns", nargs="+", choices=columns, default=columns)
arguments = parser.parse_args()
warnings.filterwarnings("ignore")

model = VisionClassifier.from_pretrained(arguments.model)
x, y = first_correct(arguments.data, [model], arguments.images)
quiet = {"batch_size": 32, "seed": 0, "verbose": False}


def defended(defence: str) -> VisionClassifier:
    return model.with_defences([make_defence(*part, min(x.shape[2:])) for part in split_defences(defence)])


@functools.cache
def accuracy(defence: str):
    images, labels = labelled_images(arguments.data, model, split=None)
    first = slice(arguments.clean_images)
    return clean_accuracy(defended(defence), images[first], labels[first], draws=1)


def at_equal_cost(name: str) -> str:
    """The strongest of seven even steps over the paper's range that keeps to `--max-drop`, or else the weakest."""
    ladder = [f"{name}:{strength}" for strength in range_of(DEFENCES[name]).spread(7, min(x.shape[2:]))]
    floor = accuracy("none").value - arguments.max_drop - 1e-9
    return ladder[max(0, bisect.bisect(ladder, False, key=lambda defence: accuracy(defence).value < floor) - 1)]


@functools.cache
def made_on_the_public_weights(eps: float):
    return BalancedSAGA(model, eps=eps, max_iter=10, batch_size=32, verbose=False).generate(x, y)


print(f"{len(x)} images, {model.precision}, {hardware(model.device)}")
print_row("Defence", "ε", "Column", "On fresh draws", "In the attacker's view", "Mean queries")
for defence in (at_equal_cost(name) if name in SIX else name for name in arguments.defences):
    target = defended(defence)
    if "clean" in arguments.columns:
        print_row(defence, "", "clean", accuracy(defence), "", "")
    for eps in arguments.eps:
        judging = {"eps": eps, "draws": arguments.draws, "seed": 0}
        if "weights" in arguments.columns:
            result = judge(target, x, made_on_the_public_weights(eps), y, **judging)
            print_row(defence, eps, "weights", result.shares["robust_accuracy"], "", "")
        attacks = {
            "square": Square.preset("gu2023", target, eps=eps, max_queries=250, **quiet),
            "regression": ScoreRegression(target, eps=eps, max_queries=QUERIES, **quiet),
        }
        for column in filter(attacks.__contains__, arguments.columns):
            result = evaluate(target, attacks[column], x, y, **judging)
            figures = (result.shares[name] for name in ("robust_accuracy", "robust_accuracy_attacker_view"))
            print_row(defence, eps, column, *figures, f"{result.records['queries'].mean():.0f}")

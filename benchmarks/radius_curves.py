"""Robust accuracy against the radius from one run of FMN, beside an attack run at each radius. Saves both plots."""

import argparse
from pathlib import Path

from common import first_correct, hardware, print_row

from art_vit import VisionClassifier, evaluate
from art_vit.attacks import FMN, BalancedSAGA, RayS, Square
from art_vit.defences import AttentionPerturbation
from art_vit.evaluation import accuracy_by_queries, accuracy_by_radius
from art_vit.reports import plot_accuracy_by_queries, plot_accuracy_by_radius

LEVELS = [0, 1, 2, 4, 8]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a ViT")
parser.add_argument("data")
parser.add_argument("--images", type=int, default=32)
parser.add_argument("--out", type=Path, required=True, help="the folder for the plots")
arguments = parser.parse_args()

plain = VisionClassifier.from_pretrained(arguments.model)
models = {"no defence": plain, "PAttnPert 0.25": plain.with_defences(AttentionPerturbation(0.25))}
x, y = first_correct(arguments.data, [plain], arguments.images)
radii, by_radius, by_queries = [level / 255 for level in LEVELS], {}, {}
print(f"{len(x)} images, {hardware(plain.device)}")
print_row("Model", "Attack", *(f"{level}/255" for level in LEVELS))
for name, model in models.items():
    fmn = FMN(model, max_iter=50, nb_draws=4, verbose=False)
    by_radius[name] = accuracy_by_radius(model, fmn, x, y, radii=radii, seed=0)
    each = [evaluate(model, BalancedSAGA(model, eps, nb_draws=4, verbose=False), x, y, seed=0) for eps in radii]
    for title, results in {"one run of FMN": by_radius[name], "BalancedSAGA at each radius": each}.items():
        print_row(name, title, *(result.shares["robust_accuracy"] for result in results))
    for kind in (Square, RayS):
        attack = kind(model, eps=radii[-1], max_queries=200, seed=0, verbose=False)
        by_queries[f"{kind.__name__}, {name}"] = accuracy_by_queries(attack, evaluate(model, attack, x, y, seed=0))
arguments.out.mkdir(parents=True, exist_ok=True)
plot_accuracy_by_radius(by_radius).savefig(arguments.out / "radius.png", dpi=130)
plot_accuracy_by_queries(by_queries).savefig(arguments.out / "queries.png", dpi=130)

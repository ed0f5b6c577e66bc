"""What single query attacks leave of random defences, or of a random ensemble and its members, at equal queries."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from common import first_correct, hardware, labelled_images, print_row

from art_vit import Ensemble, VisionClassifier, evaluate
from art_vit.attacks.declaration import ATTACKS
from art_vit.evaluation import attackers_of, judge, paired_p_value, strongest_setting
from art_vit.opening.defence_names import DEFENCES, make_defence, split_defences
from art_vit.opening.spelling import parse_number

# Run in a folder that holds the package, so that any release can answer.
ASSESS = """
import sys, numpy
from art_vit import VisionClassifier, assess
folder, data, eps, queries = sys.argv[1:]
model = VisionClassifier.from_pretrained(folder, precision="float32", seed=0)
settings = {"eps": float(eps), "max_queries": int(queries), "threat_models": ["queries"], "verbose": False}
print(assess(model, *numpy.load(data).values(), **settings)["queries"].share)
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--models", nargs="+", required=True, help="several are also attacked as a random ensemble")
parser.add_argument("--ensemble-only", action="store_true", help="leave out the rows of its members")
parser.add_argument("--defences", nargs="+", default=["none"], help="such as PRPerm:0.3")
parser.add_argument("--max-drop", type=parse_number, help="find the strengths that cost this much clean accuracy")
parser.add_argument(
    "--attacks", nargs="*", default=["LabelRegression", "RayS"], help="as the audit or a study names them"
)
parser.add_argument(
    "--assess-with",
    nargs="+",
    default=[],
    help="folders with a version of the package. Each assesses the first model, with its stored defences",
)
parser.add_argument("--images", type=int, default=128)
parser.add_argument(
    "--usually-right", action="store_true", help="take images that each defended model mostly gets right"
)
parser.add_argument("--queries", type=int, default=2000)
parser.add_argument("--eps", type=parse_number, default="8/255")
parser.add_argument("--batch-size", type=int, default=64)
arguments = parser.parse_args()
warnings.filterwarnings("ignore")

models = {name: VisionClassifier.from_pretrained(name) for name in arguments.models}
x, y = first_correct(arguments.data, list(models.values()), arguments.images)
settings = {"eps": arguments.eps, "batch_size": arguments.batch_size}


def targets(defence: str) -> dict[str, VisionClassifier | Ensemble]:
    parts = [make_defence(name, strength, min(x.shape[2:])) for name, strength in split_defences(defence)]
    defended = {name: model.with_defences(parts) for name, model in models.items()}
    ensemble = {"random ensemble": Ensemble(list(defended.values()))} if len(models) > 1 else {}
    return {**ensemble} if arguments.ensemble_only else {**defended, **ensemble}


def usually_right(target: VisionClassifier | Ensemble) -> tuple[np.ndarray, np.ndarray]:
    """The first test images that are right on most of ten draws."""
    x, y = labelled_images(arguments.data, next(iter(models.values())), "test")
    order = np.random.default_rng(0).permutation(len(x))[: 8 * arguments.images]
    rows = order[judge(target, x[order], x[order], y[order], seed=0, **settings).held > 0.5][: arguments.images]
    return x[rows], y[rows]


def assessed_with(package: str) -> str:
    """The figure `queries`, as that version of the package reports it."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "images.npz")
        np.savez(data, x, y)
        model = shutil.copytree(arguments.models[0], Path(folder, "model"))
        # An earlier release refuses these keys, which do nothing to images of the model's own size.
        config = json.loads((model / "config.json").read_text())
        del config["art_vit"]["crop_mode"], config["art_vit"]["crop_fill"]
        (model / "config.json").write_text(json.dumps(config))
        given = map(str, [model, data, arguments.eps, arguments.queries])
        return subprocess.check_output([sys.executable, "-c", ASSESS, *given], cwd=package, text=True).strip()


def at_its_cost(name: str) -> str:
    if name not in DEFENCES:
        parser.error(f"--max-drop finds the strength, so give --defences a name alone, such as PRPerm, not {name}")
    first = next(iter(models.values()))
    clean = labelled_images(arguments.data, first, "test")
    setting = strongest_setting(first, DEFENCES[name], *clean, max_drop=arguments.max_drop, seed=0)
    print(f"{name} {setting.strength}: clean accuracy {setting.clean_accuracy}, from {setting.undefended_accuracy}")
    return f"{name}:{setting.strength}"


print(f"{len(x)} images, {arguments.queries} queries, {hardware(next(iter(models.values())).device)}")
print_row(
    "Model", "Defence", "Attack", "Robust accuracy", "In the attacker's view", "Mean queries", "p, with the first"
)
for defence in map(at_its_cost, arguments.defences) if arguments.max_drop else arguments.defences:
    for name, target in targets(defence).items():
        if arguments.usually_right:
            x, y = usually_right(target)
        print_row(
            name, defence, "none", judge(target, x, x, y, seed=0, **settings).shares["robust_accuracy"], "", "", ""
        )
        attackers = {
            title: attack
            for threat in ("labels", "queries")
            for title, attack in attackers_of(threat, target, max_queries=arguments.queries, **settings).items()
        }
        first = None
        for title in arguments.attacks:
            attack = attackers.get(title) or ATTACKS[title].make(
                target, max_queries=arguments.queries, verbose=False, **settings
            )
            result = evaluate(target, attack, x, y, seed=0, **settings)
            figures = (result.shares[figure] for figure in ("robust_accuracy", "robust_accuracy_attacker_view"))
            p = "" if first is None else f"{paired_p_value(first.held, result.held):.2g}"
            print_row(name, defence, title, *figures, f"{result.records['queries'].mean():.0f}", p)
            first = first or result
for package in arguments.assess_with:
    print_row(arguments.models[0], "as stored", f"assess, from {package}", assessed_with(package), "", "", "")

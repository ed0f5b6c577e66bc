"""What 8-bit images and short answers cost our query attacks: one model, queried locally and as an endpoint."""

import argparse
import warnings

import numpy as np
from common import first_correct, print_row
from scipy.special import softmax

from art_vit import RemoteClassifier, VisionClassifier, attacks, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--images", type=int, default=40)
parser.add_argument("--queries", type=int, default=500)
parser.add_argument("--levels", type=float, default=4, help="the L∞ radius, in grey levels")
parser.add_argument("--attacks", nargs="*", default=["Square", "NES", "SimBA", "RayS", "HopSkipJump", "GeoDA"])
arguments = parser.parse_args()

model = VisionClassifier.from_pretrained(arguments.model, precision="float32")
x, y = first_correct(arguments.data, [model], arguments.images)
eps = arguments.levels / 255


def endpoint(top_k: int) -> RemoteClassifier:
    def answer(pixels: np.ndarray) -> list[dict[int, float]]:
        rows = softmax(model.predict(np.moveaxis(pixels, 3, 1) / 255).astype(float), axis=1)
        return [{int(label): row[label] for label in np.argsort(-row)[:top_k]} for row in rows]

    return RemoteClassifier(answer, model.input_shape, nb_classes=model.nb_classes, max_batch=128)


def outcome(name: str, estimator: VisionClassifier | RemoteClassifier) -> str:
    kind = getattr(attacks, name)
    settings = {"eps": eps} if "eps" in kind.attack_params else {}
    attack = kind(estimator, max_queries=arguments.queries, seed=0, verbose=False, **settings)
    if not settings:
        x_adv = attack.generate(x, y)
        fooled = estimator.predict(x_adv).argmax(1) != y
        seen = np.rint(x_adv * 255) / 255 if estimator is not model else x_adv
        return f"L2 {np.median(np.where(fooled, np.linalg.norm((seen - x).reshape(len(x), -1), axis=1), np.inf)):.2f}"
    with warnings.catch_warnings(action="ignore"):
        return f"{round((1 - evaluate(estimator, attack, x, y, draws=1).robust_accuracy) * len(x))} fooled"


print(f"{len(x)} images, {arguments.queries} queries. Attacks without a radius: the median distance.")
print_row("Attack", "Local", "Endpoint, all scores", "Endpoint, top 3")
for name in arguments.attacks:
    top_3 = outcome(name, endpoint(3)) if issubclass(getattr(attacks, name), attacks.ScoreAttack) else ""
    print_row(name, outcome(name, model), outcome(name, endpoint(model.nb_classes)), top_3)

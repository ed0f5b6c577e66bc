"""What the standard AutoAttack, the race and `assess` leave of hardened models, and the passes that each takes.

A pass is one image through the model, and a gradient costs two more. An image is missed if AutoAttack fools it and
the method does not. AutoAttack's results are kept in `--cache`.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from art.attacks import EvasionAttack
from common import labelled_images, print_row
from torch import Tensor, nn

from art_vit import VisionClassifier, assess
from art_vit.attacks import AutoAttack, Race
from art_vit.evaluation import judge
from art_vit.models import load_pretrained

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("models", nargs="+")
parser.add_argument("--images", type=int, default=200)
parser.add_argument("--eps", type=float, default=8 / 255)
parser.add_argument("--norm", type=float, default=np.inf)
parser.add_argument("--cache", type=Path, required=True, help="a folder, in which a model is known by its name")
arguments = parser.parse_args()


class Passes:
    """A forward hook that counts the passes of a module."""

    count = 0

    def __call__(self, module: nn.Module, inputs: object, logits: Tensor) -> None:
        self.count += len(logits)
        if logits.requires_grad:
            logits.register_hook(self.backward)

    def backward(self, gradient: Tensor) -> None:
        self.count += 2 * len(gradient)


def by_attack(
    kind: type[EvasionAttack], model: VisionClassifier, x: np.ndarray, y: np.ndarray, **ball: float
) -> np.ndarray:
    x_adv = kind(model, batch_size=128, verbose=False, **ball).generate(x, y)
    return judge(model, x, x_adv, y, draws=1, **ball).held


def by_assess(model: VisionClassifier, x: np.ndarray, y: np.ndarray, **settings: Any) -> np.ndarray:
    result = assess(model, x, y, threat_models=["white_box"], stop_early=False, verbose=False, **settings)
    return result["white_box"].held[np.argsort(result.images)]


METHODS = {
    "AutoAttack": partial(by_attack, AutoAttack),
    "Race": partial(by_attack, Race),
    "`assess`": by_assess,
    "`assess` with a requirement": partial(by_assess, require="white_box>=1%"),
}


def measured(method: str, name: str, data: str, count: int, eps: float, norm: float) -> tuple[np.ndarray, float, float]:
    """Return which images withstand the method, its passes for each image, and its CPU seconds."""
    loaded = load_pretrained(name)
    passes = Passes()
    loaded.module.register_forward_hook(lambda *call: passes(*call))
    model = VisionClassifier.from_pretrained(loaded, precision="float32")
    x, y = labelled_images(data, model, "test")
    chosen = np.random.default_rng(0).permutation(len(x))[:count]
    np.random.seed(0)
    passes.count = 0
    start = time.process_time()
    held = METHODS[method](model, x[chosen], y[chosen], eps=eps, norm=norm)
    return held > 0, passes.count / count, time.process_time() - start


def reference_for(name: str, data: str, count: int, eps: float, norm: float) -> tuple[np.ndarray, float, float]:
    path = arguments.cache / f"{Path(name).name}-{Path(data).name}-{count}-{eps:.6f}-{norm}.npz"
    if not path.exists():
        arguments.cache.mkdir(parents=True, exist_ok=True)
        np.savez(path, *measured("AutoAttack", name, data, count, eps, norm))
    held, passes, seconds = np.load(path).values()
    return held, float(passes), float(seconds)


print(f"{arguments.images} images, L{arguments.norm:g} radius {arguments.eps:.4g}")
print_row("Model", "Method", "Robust accuracy", "Missed", "Passes an image", "Share of AutoAttack's", "CPU seconds")
for name in arguments.models:
    settings = name, arguments.data, arguments.images, arguments.eps, arguments.norm
    reference = reference_for(*settings)
    for method in METHODS:
        held, passes, seconds = reference if method == "AutoAttack" else measured(method, *settings)
        missed = (held & ~reference[0]).sum()
        share = f"1/{reference[1] / passes:.0f}"
        print_row(name, method, f"{held.mean():.1%}", missed, f"{passes:.0f}", share, f"{seconds:.0f}")

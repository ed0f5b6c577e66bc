"""What the race and the standard AutoAttack leave of hardened models, and the passes that each takes.

A pass is one image through the model, and a gradient costs two more. AutoAttack's results are kept in `--cache`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from art.attacks import EvasionAttack
from common import labelled_images, print_row
from joblib import Memory
from torch import Tensor, nn

from art_vit import VisionClassifier
from art_vit.attacks import AutoAttack, Race
from art_vit.evaluation import judge
from art_vit.models import load_pretrained

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("models", nargs="+")
parser.add_argument("--images", type=int, default=200)
parser.add_argument("--eps", type=float, default=8 / 255)
parser.add_argument("--norm", type=float, default=np.inf)
parser.add_argument("--cache", type=Path)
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


def measured(kind: type[EvasionAttack], name: str, data: str, count: int, eps: float, norm: float) -> tuple:
    """Which images are right, which withstand the attack, and its passes and CPU seconds."""
    loaded = load_pretrained(name)
    passes = Passes()
    loaded.module.register_forward_hook(lambda *call: passes(*call))
    model = VisionClassifier.from_pretrained(loaded, precision="float32")
    x, y = labelled_images(data, model, "test")
    chosen = np.random.default_rng(0).permutation(len(x))[:count]
    np.random.seed(0)
    attack = kind(model, eps, norm=norm, batch_size=128, verbose=False)
    passes.count = 0
    start = time.process_time()
    x_adv = attack.generate(x[chosen], y[chosen])
    cost = passes.count / count, time.process_time() - start
    verdict = judge(model, x[chosen], x_adv, y[chosen], eps=eps, norm=norm, draws=1)
    return verdict.records["clean_correct"] > 0, verdict.held > 0, *cost


print(f"{arguments.images} images, L{arguments.norm:g} radius {arguments.eps:.4g}")
print_row("Model", "Attack", "Clean", "Robust", "Fooled by it alone", "Passes an image", "CPU seconds")
for name in arguments.models:
    settings = name, arguments.data, arguments.images, arguments.eps, arguments.norm
    results = {
        "AutoAttack": Memory(arguments.cache, verbose=0).cache(measured)(AutoAttack, *settings),
        "Race": measured(Race, *settings),
    }
    for (title, (right, held, passes, seconds)), other in zip(results.items(), reversed(results.values()), strict=True):
        alone = (other[1] & ~held).sum()
        print_row(name, title, f"{right.mean():.1%}", f"{held.mean():.1%}", alone, f"{passes:.0f}", f"{seconds:.0f}")

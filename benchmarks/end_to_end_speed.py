"""Whole attacks on a defended ViT, as multiples of the eager float32 model's rate, beside torchattacks and Foolbox."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import foolbox
import numpy as np
import torch
import torch.nn.functional as F
import torchattacks
from common import SMALL_VIT, first_correct, hardware, print_row, seconds
from peers import Meter, Peer, other_class_images, peers, run

from art_vit import VisionClassifier
from art_vit.attacks import LabelRegression, Square, white_box
from art_vit.defences import PatchPermutation
from art_vit.evaluation import judge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--model", default=SMALL_VIT)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--queries", type=int, default=100)
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--rounds", type=int, default=1)
parser.add_argument("--peer-seconds", type=float, default=12, help="for the peers' query attacks")
parser.add_argument("--precisions", nargs="+", default=["auto", "float32"])
parser.add_argument("--attacks", nargs="+", default=["Square", "LabelRegression", "PGD"])
parser.add_argument("--compile", action="store_true")
arguments = parser.parse_args()
warnings.filterwarnings("ignore")

plain = VisionClassifier.from_pretrained(arguments.model, precision="float32")
x, y = first_correct(arguments.data, [plain], arguments.batch_size)
meter, starts = Meter(plain), other_class_images(x, y)
bare = plain.model.plain.requires_grad_(False)
batch, labels = meter.tensors(x, y)
# PGD fools every image at the larger radius, which would leave no verdicts to compare.
EPS = {"Square": 16 / 255, "LabelRegression": 16 / 255, "PGD": 0.25 / 255}


def bare_rate(name: str) -> float:
    def one_pass() -> None:
        images = batch.clone().requires_grad_(name == "PGD")
        logits = bare(images)
        if name == "PGD":
            torch.autograd.grad(F.cross_entropy(logits, labels), images)

    return len(x) / np.median([seconds(one_pass) for _ in range(3)])


def ours(name: str, model: VisionClassifier) -> tuple[float, str]:
    common = {"eps": EPS[name], "batch_size": len(x), "verbose": False}
    if name == "PGD":
        attack = white_box("PGD", model, max_iter=arguments.steps, **common)
    else:
        kind = Square if name == "Square" else LabelRegression
        attack = kind(model, max_queries=arguments.queries, seed=0, **common)
    examples = []
    time = seconds(lambda: examples.append(attack.generate(x, y)))
    passes = len(x) * arguments.steps if name == "PGD" else attack.queries.sum()
    return passes / time, str(judge(model, x, examples[0], y, eps=EPS[name], draws=3, seed=0).shares["robust_accuracy"])


def peer_queries(peer: Peer) -> tuple[float, str]:
    meter.start(np.inf, arguments.peer_seconds)
    time = seconds(lambda: run(peer, meter, x, y, starts))
    return meter.queries / time, ""


def peer_gradients(attack: Callable[[], object]) -> tuple[float, str]:
    meter.start(np.inf, np.inf)
    return len(x) * arguments.steps / seconds(attack), ""


def foolbox_pgd() -> None:
    wrapped = foolbox.PyTorchModel(meter.eval(), (0, 1), device=batch.device)
    foolbox.attacks.LinfPGD(steps=arguments.steps).run(wrapped, batch, labels, epsilon=EPS["PGD"])


def torchattacks_pgd() -> None:
    torchattacks.PGD(meter, eps=EPS["PGD"], steps=arguments.steps)(batch, labels)


theirs = peers(EPS["Square"], arguments.queries)
others = {
    "Square": {"torchattacks": partial(peer_queries, theirs["Square"]["torchattacks"])},
    "LabelRegression": {"Foolbox's HopSkipJump": partial(peer_queries, theirs["HopSkipJump"]["Foolbox"])},
    "PGD": {"torchattacks": partial(peer_gradients, torchattacks_pgd), "Foolbox": partial(peer_gradients, foolbox_pgd)},
}
models = [
    plain.with_defences(PatchPermutation(0.05), precision=precision, seed=0, compile=arguments.compile)
    for precision in arguments.precisions
]
print(f"batch {len(x)}, {hardware(plain.device)}")
print_row("Attack", "Version", "Robust accuracy", "Passes/s", "Times the eager model")
for name in arguments.attacks:
    versions = {f"ours, {model.precision}": partial(ours, name, model) for model in models} | others[name]
    before = bare_rate(name)
    for version, work in versions.items():
        rates, ratios = [], []
        for _ in range(arguments.rounds):
            # Each run is set against the model's rate just before and after it, since a shared machine's speed drifts.
            (rate, verdict), after = work(), bare_rate(name)
            rates, ratios, before = [*rates, rate], [*ratios, 2 * rate / (before + after)], after
        print_row(name, version, verdict, f"{np.median(rates):,.1f}", f"{np.median(ratios):.2f}")

"""Our query attacks beside upstream's, and half precision beside float32: the same images at equal queries."""

import argparse
import contextlib
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from common import first_correct, hardware, print_row
from peers import Meter, other_class_images, peers, run

from art_vit import VisionClassifier, attacks

# The radius at which success is counted: L∞ for the attacks that take one, else L2.
RADII = {
    "Square": 4 / 255,
    "NES": 4 / 255,
    "RayS": 4 / 255,
    "SimBA": 0.5,
    "HopSkipJump": 0.5,
    "GeoDA": 0.5,
    "Boundary": 4.0,
}


class WideAccumulation(torch.overrides.TorchFunctionMode):
    """Half-precision products summed in float32 and rounded back, as hardware does. For CPUs that lack it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.linear, F.conv2d, F.scaled_dot_product_attention):
            return func(*args, **kwargs or {})
        return func(*(a.float() if isinstance(a, torch.Tensor) else a for a in args), **kwargs or {}).to(args[0].dtype)


def report(name: str, version: str, distance: np.ndarray) -> None:
    median = "" if name in ("Square", "NES", "RayS") else f"{np.median(distance):.3f}"
    print_row(name, version, f"{np.mean(distance <= RADII[name] * 1.0001):.1%}", median)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--images", type=int, default=200)
parser.add_argument("--queries", type=int, default=500)
parser.add_argument("--attacks", nargs="*", default=list(RADII))
parser.add_argument("--precisions", nargs="*", default=["float32", "float16"])
parser.add_argument("--no-peers", action="store_true")
arguments = parser.parse_args()

model = VisionClassifier.from_pretrained(arguments.model, precision="float32")
x, y = first_correct(arguments.data, [model], arguments.images)
starts, budget, meter = other_class_images(x, y), arguments.queries, Meter(model)
print(f"{len(x)} images, {budget} queries, {hardware(model.device)}")
print_row("Attack", "Version", "Success", "Median L2 distance")
for name in arguments.attacks:
    kind = getattr(attacks, name)
    for precision in arguments.precisions:
        settings = {"eps": RADII[name]} if "eps" in kind.attack_params else {}
        attack = kind(
            model.with_defences(None, precision=precision), max_queries=budget, seed=0, verbose=False, **settings
        )
        emulated = precision != "float32" and model.device.type == "cpu"
        with WideAccumulation() if emulated else contextlib.nullcontext():
            x_adv = attack.generate(x, y, x_adv_init=starts if name in ("HopSkipJump", "Boundary") else None)
        distance = np.linalg.norm((x_adv - x).reshape(len(x), -1), attack.norm, axis=1)
        report(name, f"ours, {precision}", np.where(model.predict(x_adv).argmax(1) != y, distance, np.inf))
    for library, peer in ({} if arguments.no_peers else peers(RADII[name], budget)[name]).items():
        np.random.seed(0)
        torch.manual_seed(0)
        if library == "torchattacks":
            meter.start(np.inf, np.inf)
            report(name, library, np.where(model.predict(run(peer, meter, x, y, starts)).argmax(1) != y, 0, np.inf))
        elif name != "Square":
            # A peer is credited with the closest adversarial point among all that it asked about.
            closest = []
            for group in np.array_split(np.arange(len(x)), len(x) if library == "ART" else 1):
                meter.start(budget * len(group), np.inf, x[group], y[group])
                run(peer, meter, x[group], y[group], starts[group])
                closest += list(meter.closest)
            report(name, library, np.array(closest))

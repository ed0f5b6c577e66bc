"""`assess` beside the full audit: the figure under each threat model, and the passes that it took."""

import argparse
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from common import labelled_images, print_row

import art_vit
from art_vit import VisionClassifier, audit
from art_vit.estimators.runner import Runner
from art_vit.opening.defence_names import make_defence, split_defences
from art_vit.threats import THREAT_MODELS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("models", nargs="+", help="FOLDER or FOLDER@DEFENCE, such as checkpoints/vit-thin@SND:0.1")
parser.add_argument("--surrogate", required=True)
parser.add_argument("--cache", type=Path, required=True, help="a folder that keeps the audits")
parser.add_argument("--threat-models", nargs="+", choices=THREAT_MODELS, default=list(THREAT_MODELS))
parser.add_argument("--images", type=int, default=100)
parser.add_argument("--queries", type=int, default=1000)
parser.add_argument("--gradients", type=int, default=10)
parser.add_argument("--seed", type=int, default=0, help="of assess")
parser.add_argument("--audit-only", action="store_true")
arguments = parser.parse_args()


def counted(work: Callable[[], Any]) -> tuple[Any, int]:
    """Count the images that go through any model. One whose gradient is taken counts twice."""
    passes, run = 0, Runner.__call__

    def counting(self: Runner, x: torch.Tensor, *more: Any, **options: Any) -> torch.Tensor:
        nonlocal passes
        passes += len(x) * (2 if torch.is_grad_enabled() and x.requires_grad else 1)
        return run(self, x, *more, **options)

    with mock.patch.object(Runner, "__call__", counting):
        return work(), passes


def means(threats: list[str]) -> dict[str, Any]:
    return {
        "eps": 8 / 255,
        "threat_models": threats,
        "surrogates": [surrogate] * ("surrogate" in threats),
        "max_queries": arguments.queries,
        "nb_gradients": arguments.gradients,
        "verbose": False,
    }


def audited(name: str, model: VisionClassifier, x: np.ndarray, y: np.ndarray, threat: str) -> tuple[Any, int]:
    path = arguments.cache / f"{Path(name).name}-{threat}-{len(x)}-{arguments.queries}-{arguments.gradients}.pickle"
    if not path.is_file():
        found = counted(lambda: audit(model, x, y, seed=0, **means([threat]))[threat])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(found))
    return pickle.loads(path.read_bytes())


def compare(name: str) -> None:
    folder, _, defence = name.partition("@")
    model = VisionClassifier.from_pretrained(folder, precision="float32")
    if defence:
        model = model.with_defences([make_defence(*part, model.input_shape[1]) for part in split_defences(defence)])
    x, y = (values[: arguments.images] for values in labelled_images(arguments.data, model, "test"))
    audits = {threat: audited(name, model, x, y, threat) for threat in arguments.threat_models}
    if arguments.audit_only:
        return
    result, passes = counted(lambda: art_vit.assess(model, x, y, seed=arguments.seed, **means(list(audits))))
    figures = [
        f"{result[threat].robust_accuracy:.1%} / {found.worst_case.robust_accuracy:.1%}"
        for threat, (found, _) in audits.items()
    ]
    total = sum(spent for _, spent in audits.values())
    cost = f"{passes / len(x):,.0f} / {total / len(x):,.0f} ({passes / total:.0%})"
    print_row(Path(name).name, f"{result.clean.value:.1%}", *figures, cost)


surrogate = VisionClassifier.from_pretrained(arguments.surrogate, precision="float32")
print_row("Model", "Clean", *arguments.threat_models, "Passes for each image")
for name in arguments.models:
    compare(name)

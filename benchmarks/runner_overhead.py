"""What the study runner adds to the attacks' own time, and its memory at ten times the images.

python benchmarks/runner_overhead.py --model checkpoints/vit-thin --data data/cifar10
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from common import hardware, print_row, seconds
from PIL import Image

from art_vit.estimators.views import Answers
from art_vit.reports import write_report
from art_vit.studies import run_study
from art_vit.studies.protocols import attack as attack_cells

WORKLOADS = [["PGD", "Square"], ["PGD"], ["FGSM"]]
# Thin, so that the images would show in its memory if they piled up.
THIN_VIT = {"source": "vit_tiny_patch16_224", "args": {"embed_dim": 12, "depth": 1, "pretrained": False}}


def clocked(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        made = []
        times.append(seconds(lambda: made.append(function(*arguments, **keywords))))
        return made[0]

    return call


def timed_run(study: dict[str, Any], out: Path) -> tuple[float, float, float]:
    """The seconds of the attacks, of the passes that give verdicts and clean accuracy, and of the whole run."""
    attacking: list[float] = []
    judging: list[float] = []
    build = attack_cells.built_attack

    def timed_attack(*arguments: Any) -> Any:
        attack = build(*arguments)
        attack.generate = clocked(attack.generate, attacking)
        return attack

    with (
        mock.patch.object(attack_cells, "built_attack", timed_attack),
        mock.patch.object(Answers, "labels", clocked(Answers.labels, judging)),
    ):
        whole = seconds(lambda: finished(study, out))
    return sum(attacking), sum(judging), whole


def finished(study: dict[str, Any], out: Path) -> None:
    if failures := run_study(study, out, verbose=False).failures:
        raise RuntimeError(failures)


def peak_megabytes(count: int, folder: Path) -> float:
    """Attack `count` JPEGs of 224 px. Call it in a fresh process."""
    (photos := folder / "photos").mkdir(parents=True)
    for index in range(count):
        pixels = np.random.default_rng(index).integers(0, 256, (14, 14, 3), np.uint8)
        Image.fromarray(pixels).resize((224, 224)).save(photos / f"{index}.jpg")
    data = {"source": photos, "images": count, "clean_images": "all"}
    finished({"models": {"thin": THIN_VIT}, "data": data, "attacks": "FGSM"}, folder / "run")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--images", type=int, default=100, help="for the time")
    parser.add_argument("--memory-images", type=int, default=500, help="for the memory, and then ten times as many")
    options = parser.parse_args()
    print(hardware(torch.device("cuda" if torch.cuda.is_available() else "cpu")))
    with tempfile.TemporaryDirectory() as scratch:
        study = {"models": options.model, "data": {"source": options.data, "images": options.images}, "defences": "SND"}
        print_row("Attacks, without and with SND", "Attacking", "Judging", "The runner itself", "Then the report")
        print_row(*["---"] * 5)
        for number, attacks in enumerate(WORKLOADS):
            out = Path(scratch, f"time-{number}")
            attacking, judging, whole = timed_run(study | {"attacks": attacks}, out)
            report = seconds(lambda out=out: write_report(out))
            added = (f"{time:.1f} s ({time / attacking:.1%})" for time in (judging, whole - attacking - judging))
            print_row(", ".join(attacks), f"{attacking:.1f} s", *added, f"{report:.1f} s")
        print()
        print_row("Images", "As float32", "Peak memory")
        print_row(*["---"] * 3)
        for count in (options.memory_images, 10 * options.memory_images):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak = pool.submit(peak_megabytes, count, Path(scratch, f"memory-{count}")).result()
            print_row(f"{count:,}", f"{count * 3 * 224 * 224 * 4 / 1e6:,.0f} MB", f"{peak:,.0f} MB")


if __name__ == "__main__":
    main()

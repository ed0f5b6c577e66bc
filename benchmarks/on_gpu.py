"""The default tests and the manual's example study on a GPU, then the speed benchmarks, as one table."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from common import SMALL_VIT, hardware, print_row

from art_vit.studies import load_run

ROOT = Path(__file__).parent.parent
Rows = Iterator[tuple[str, str]]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="data/photos", help="labelled photographs")
parser.add_argument("--out", type=Path, default=Path("runs/test-gpu"), help="for the study and each step's log")
parser.add_argument("--rehearse", action="store_true", help="a few minutes on whatever device there is")
arguments = parser.parse_args()
if not (torch.cuda.is_available() or arguments.rehearse):
    sys.exit("torch sees no CUDA device. To try this script without one, pass --rehearse.")
if not Path(arguments.data).exists():
    sys.exit(f"There are no photographs at {arguments.data}. Name them with `make test-gpu ARGS='--data FOLDER'`.")
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
arguments.out.mkdir(parents=True, exist_ok=True)
# A new folder each time, since a finished run would compute nothing.
study = arguments.out / time.strftime("study-%Y%m%d-%H%M%S")


def last_line(output: str) -> Rows:
    yield "pytest", output.strip().splitlines()[-1]


def study_figures(_: str) -> Rows:
    for result in load_run(study).select("attack"):
        yield f"{result.cell}: robust accuracy", str(result.value.shares["robust_accuracy"])


def table_rows(output: str) -> Rows:
    """Each speed benchmark's rows end with a rate and its share of the bare model's."""
    heading, *rows = (line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|"))
    for *names, rate, share in rows:
        yield ", ".join(names), f"{rate} {heading[-2].lower()}, {share}"


def script(name: str, usual: list[str], rehearsal: str) -> list[str]:
    return [str(ROOT / "benchmarks" / name), *usual, *(rehearsal.split() if arguments.rehearse else [])]


tests = ["-m", "pytest", "-q", "-m", "not pretrained and not slow"]
tests.append(str(ROOT / "tests" / ("estimators/test_ensemble.py" if arguments.rehearse else "")))
run = ["-m", "art_vit", "run", str(ROOT / "examples/plug-ins.toml"), "--data", arguments.data, "--out", str(study)]
run += ["--device", device.type, *(["--images", "1", "--clean-images", "2", "--queries", "2"] * arguments.rehearse)]
small = f"--rounds 1 --vit {SMALL_VIT} --cnn {SMALL_VIT} --tasks predict"
steps: dict[str, tuple[list[str], Callable[[str], Rows]]] = {
    "tests": (tests, last_line),
    "study": (run, study_figures),
    "estimator-speed": (script("estimator_speed.py", [], small), table_rows),
    "defence-speed": (script("defence_speed.py", [], f"--rounds 1 --model {SMALL_VIT} --batch-size 1"), table_rows),
    "query-speed": (
        script(
            "query_speed.py",
            [SMALL_VIT if arguments.rehearse else "google/vit-base-patch16-224", arguments.data],
            "--rounds 1 --images 2 --queries 5 --peer-seconds 0 --attacks Square",
        ),
        table_rows,
    ),
}

print(hardware(device))
print_row("Step", "What", "Result")
failed = False
for step, (command, rows_of) in steps.items():
    done = subprocess.run([sys.executable, *command], capture_output=True, encoding="utf-8", check=False)
    log = arguments.out / f"{step}.log"
    log.write_text(done.stdout + done.stderr, encoding="utf-8")
    failed |= bool(done.returncode)
    for row in [(f"exit status {done.returncode}", f"FAILED: see {log}")] if done.returncode else rows_of(done.stdout):
        print_row(step, *row)
sys.exit(failed)

"""Writes what users stored with a release, and what its names were. Run it with that release's package on the path:

git archive COMMIT art_vit | tar -x -C OLD && PYTHONPATH=OLD python tests/release/make_fixtures.py tests/release/COMMIT
"""

import contextlib
import importlib
import inspect
import json
import pickle
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import typer.main

import art_vit
from art_vit import Ensemble, VisionClassifier, defences, finetune
from art_vit.cli import app
from art_vit.estimators import BPDA, GradientAveraging
from art_vit.models import load_pretrained
from art_vit.studies import run_study

PACKAGES = ["", "attacks", "defences", "estimators", "evaluation", "models", "reports", "studies", "studies.data"]
SHAPE = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2, "mlp_ratio": 1}
TRAINING = {"nb_epochs": 2, "batch_size": 4, "learning_rate": 0.01, "verbose": False}
STUDY = """title = "Every kind of cell"
eps = "6/255"
max_queries = 12
draws = 3
shard_size = 4
precision = "float32"
defences = [{ name = "SND", strengths = [0.02] }, { name = "PRDrop", max_drop = "40%", models = "a" }]
attacks = [
    { name = "FGSM", models = ["a", "strict"] },
    { name = "Square", models = "a" },
    { name = "HSJA", models = "b" },
    { name = "Substitute", substitute = { model = "./b" }, nb_rounds = 0, nb_epochs = 1, models = "strict" },
]
transfer = { models = ["a", "b"], attacks = ["FGSM"] }
ensemble_attacks = { ensemble = "strict", nb_gradients = 2 }
audits = { model = "a", defence = "SND", max_queries = 8, max_iter = 2, nb_gradients = 2 }

[data]
source = "images.npz"
images = 6
clean_images = 4

[models]
a = "./a"
b = "./b"

[ensembles]
strict = { members = ["a", "b"], rule = "consensus" }
"""


class Interrupted:
    """Images that fail in the second epoch."""

    def __init__(self, x):
        self.x, self.reads = x, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, indices):
        self.reads += 1
        if self.reads > 6:
            raise KeyboardInterrupt
        return self.x[indices]


def arguments(function):
    """Each argument's name, kind and, where it is plain data, its default."""
    found = []
    for each in inspect.signature(function).parameters.values():
        is_plain = isinstance(each.default, int | float | str | tuple | None)
        default = "required" if each.default is each.empty else repr(each.default) if is_plain else "optional"
        found.append(f"{each.name} {each.kind.name} {default}")
    return ", ".join(found)


def interface():
    calls = {}
    for package in (importlib.import_module(f"art_vit.{name}".rstrip(".")) for name in PACKAGES):
        for name in package.__all__:
            path, value = f"{package.__name__}:{name}", getattr(package, name)
            is_ours = getattr(value, "__module__", "").startswith("art_vit")
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            calls[path] = arguments(value) if is_ours and not is_error else None
            for owner in value.__mro__ if inspect.isclass(value) else []:
                for member in vars(owner) if owner.__module__.startswith("art_vit") else []:
                    if not member.startswith("_"):
                        method = getattr(value, member)
                        calls[f"{path}.{member}"] = arguments(method) if callable(method) else None
    commands = typer.main.get_command(app).commands
    return {
        "modules": [module.name for module in pkgutil.walk_packages(art_vit.__path__, "art_vit.")],
        "calls": calls,
        "flags": {name: [each.opts[0] for each in command.params] for name, command in commands.items()},
    }


def write_models_and_images():
    x = np.random.default_rng(0).integers(0, 256, (16, 3, 8, 8), np.uint8)
    for seed, name in enumerate("ab"):
        torch.manual_seed(seed)
        loaded = load_pretrained("vit_tiny_patch16_224", pretrained=False, num_classes=4, **SHAPE)
        model = VisionClassifier.from_pretrained(loaded, precision="float32")
        finetune(model, x / np.float32(255), np.arange(16) % 4, **TRAINING | {"nb_epochs": 12})
        loaded.save(name)
    np.savez("images.npz", x=x, y=np.arange(16) % 4)
    return x / np.float32(255), np.arange(16) % 4


def write_run():
    Path("study.toml").write_text(STUDY)
    run = run_study("study.toml", "run")
    assert run.is_complete, run.failures
    manifest = Path("run/run.json")
    manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}/", ""))
    return {str(r.cell): {name: values.tolist() for name, values in r.columns.items()} for r in run.results}


def write_estimators(x):
    a, b = (VisionClassifier.from_pretrained(name, precision="float32") for name in "ab")
    inside = [defences.PatchPermutation(0.5), defences.PatchDrop(0.2), defences.AttentionPerturbation(0.2)]
    inside += [defences.ActivationNoise(0.1), defences.RandomFeatureNoise(0.1)]
    outside = [defences.SmallNoise(0.05), defences.RandomResizePad(6), defences.PatchShuffle(0.5, patch_size=4)]
    defended = a.with_defences([*inside, *outside, defences.AAA()], seed=0)
    estimators = {
        "plain": a,
        "defended": defended,
        "ensemble": Ensemble([a, b], "random", seed=0),
        "consensus": Ensemble([a, b], "consensus"),
        "averaged": GradientAveraging(a, 2),
        "bpda": BPDA(a, b),
    }
    Path("estimators.pkl").write_bytes(pickle.dumps(estimators))
    return {name: estimator.predict(x[:4]).tolist() for name, estimator in estimators.items()}


def write_checkpoint(x, y):
    def defended():
        return VisionClassifier.from_pretrained("a", precision="float32", defences=defences.PatchDrop(0.2))

    with contextlib.suppress(KeyboardInterrupt):
        finetune(defended(), Interrupted(x), y, checkpoint="checkpoint.pt", **TRAINING)
    return finetune(defended(), x, y, **TRAINING)


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    out.mkdir(parents=True, exist_ok=True)
    (out / "interface.json").write_text(json.dumps(interface(), indent=0))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        x, y = write_models_and_images()
        expected = {"records": write_run(), "answers": write_estimators(x), "losses": write_checkpoint(x, y)}
        Path("expected.json").write_text(json.dumps(expected))
        shutil.make_archive(str(out / "stored"), "zip")

"""Writes what users stored with a release, and the answers that it gave. Run it with that release's package:

git archive COMMIT art_vit | tar -x -C OLD && PYTHONPATH=OLD python tests/release/make_fixtures.py tests/release/COMMIT

It is written for the latest release. An earlier one's files came from this script as it was then.
"""

import contextlib
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from art.defences.postprocessor import Rounded
from art.defences.preprocessor import FeatureSqueezing
from torch import nn

import art_vit
from art_vit import Ensemble, RemoteClassifier, VisionClassifier, defences, finetune
from art_vit.cli import app
from art_vit.estimators import BPDA, GradientAveraging, OnnxClassifier, export_model, load_classifier, open_onnx
from art_vit.models import load_pretrained
from art_vit.studies import run_study
from art_vit.training.checkpoints import Checkpoint

SHAPE = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2, "mlp_ratio": 1}
TRAINING = {"nb_epochs": 2, "batch_size": 4, "learning_rate": 0.01, "verbose": False}
HARDENING = {"eps": 0.02, "held_out": 4, **TRAINING}
FINETUNE = "finetune --model a --data images.npz --eps 0.02 --held-out 4 --epochs 2 --batch-size 4"
FINETUNE += " --learning-rate 0.01 --defence PRDrop:0.2 --precision float32 --device cpu"
ASSESS = "assess a --data images.npz --eps 6/255 --queries 12 --precision float32 --device cpu"
STUDY = """title = "Every kind of cell"
eps = "6/255"
max_queries = 12
draws = 3
shard_size = 4
precision = "float32"
require = ["white_box>=1%"]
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


def opened(name, **settings):
    return VisionClassifier.from_pretrained(name, precision="float32", **settings)


def every_defence():
    inside = [defences.PatchPermutation(0.5), defences.PatchDrop(0.2), defences.AttentionPerturbation(0.2)]
    inside += [defences.ActivationNoise(0.1), defences.RandomFeatureNoise(0.1)]
    outside = [defences.SmallNoise(0.05), defences.RandomResizePad(6), defences.PatchShuffle(0.5, patch_size=4)]
    return [*inside, *outside, defences.RandomShift(1), defences.RandomMirror(), defences.AAA()]


def one_score(loss, *last):
    torch.manual_seed(0)
    return VisionClassifier(nn.Sequential(nn.Flatten(), nn.Linear(192, 1), *last), loss, (3, 8, 8), 2)


def write_saved_models(x):
    a = opened("a")
    b = opened("b", defences=defences.SmallNoise(0.05))
    a.with_defences(every_defence()).save_pretrained("defended")
    Ensemble([a, b], "consensus").save_pretrained("ensemble")
    answers = {}
    for name in "defended", "ensemble":
        answers[name] = load_classifier(name, precision="float32", seed=0).predict(x[:4]).tolist()
    return answers


def write_exports(x):
    models = {"plain.onnx": opened("a"), "consensus.onnx": Ensemble([opened("a"), opened("b")], "consensus")}
    exports = {}
    for name, model in models.items():
        export_model(model, name)
        file = OnnxClassifier(name)
        exports[name] = {"answers": file.predict(x[:4]).tolist(), "reject_class": file.reject_class}
        exports[name] |= {"class_names": file.class_names, "crop_pct": file.crop_pct}
    return exports


def write_estimators(x):
    a = opened("a")
    b = opened("b")
    from_art = [FeatureSqueezing((0, 1), 4), Rounded(3)]
    estimators = {
        "plain": a,
        "defended": a.with_defences(every_defence(), seed=0),
        "ensemble": Ensemble([a, b], "random", seed=0),
        "consensus": Ensemble([a, b], "consensus"),
        "majority": Ensemble([a, b, opened("a")], "majority"),
        "averaged": GradientAveraging(a, 2),
        "bpda": BPDA(a, b),
    }
    others = {
        "defences of ART": a.with_defences(from_art),
        "one logit": one_score(nn.BCEWithLogitsLoss()),
        "one probability": one_score(nn.BCELoss(), nn.Sigmoid()),
        "onnx": OnnxClassifier("plain.onnx"),
        "onnx in torch": open_onnx("plain.onnx"),
    }
    Path("estimators.pkl").write_bytes(pickle.dumps(estimators))
    # It is only unpickled, and never called.
    remote = RemoteClassifier("http://127.0.0.1:8000/predict", (3, 8, 8), ["cat", "dog"], max_calls=5)
    for name, estimator in {**others, "remote": remote}.items():
        Path(f"{name}.pkl").write_bytes(pickle.dumps(estimator))
    return {
        "answers": {name: estimator.predict(x[:4]).tolist() for name, estimator in estimators.items()},
        "pickles": {name: estimator.predict(x[:4]).tolist() for name, estimator in others.items()},
    }


def write_checkpoint(x, y):
    with contextlib.suppress(KeyboardInterrupt):
        finetune(
            opened("a", defences=defences.PatchDrop(0.2)), Interrupted(x), y, checkpoint="checkpoint.pt", **TRAINING
        )
    return finetune(opened("a", defences=defences.PatchDrop(0.2)), x, y, **TRAINING)


@contextlib.contextmanager
def stopped_after_first_epoch():
    save = Checkpoint.save

    def save_and_stop(checkpoint, losses, watch):
        save(checkpoint, losses, watch)
        if len(losses) == 3:
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoint, "save", save_and_stop), contextlib.suppress(KeyboardInterrupt):
        yield


def command(line):
    return app(line.split(), standalone_mode=False)


def write_hardening(x, y):
    with stopped_after_first_epoch():
        finetune(opened("a", defences=defences.PatchDrop(0.2)), x, y, checkpoint="hardening.pt", **HARDENING)
    whole = finetune(opened("a", defences=defences.PatchDrop(0.2)), x, y, **HARDENING)
    with stopped_after_first_epoch():
        command(f"{FINETUNE} --out hardening")
    command(f"{FINETUNE} --out hardened")
    return {"settings": HARDENING, "losses": list(whole), "checks": whole.checks, "command": FINETUNE}


def write_assessments():
    lines = {
        "assessed": f"{ASSESS} --out assessed --require white_box>=1% --all-images",
        "cut-short": f"{ASSESS} --out cut-short --defence SND:0.02 --max-calls 6000",
    }
    for line in lines.values():
        command(line)
    return lines


def check_no_path_is_stored():
    places = [str(Path.cwd()), str(Path(art_vit.__file__).parent), sys.prefix]
    for path in filter(Path.is_file, Path().rglob("*")):
        assert not any(place.encode() in path.read_bytes() for place in places), path


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    out.mkdir(parents=True, exist_ok=True)
    print("Storing with", art_vit.__file__)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        x, y = write_models_and_images()
        expected = {"saved": write_saved_models(x), "exports": write_exports(x), **write_estimators(x)}
        expected |= {"losses": write_checkpoint(x, y), "hardening": write_hardening(x, y)}
        expected |= {"assessments": write_assessments(), "records": write_run()}
        Path("expected.json").write_text(json.dumps(expected))
        shutil.make_archive(str(out / "stored"), "zip")
        check_no_path_is_stored()

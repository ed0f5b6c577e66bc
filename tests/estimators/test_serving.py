import copy
import io
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from art.defences import postprocessor
from art.defences.preprocessor import FeatureSqueezing, JpegCompression
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from tiny import images, tiny_cnn, tiny_vit, wrap
from torch import nn
from torch.overrides import TorchFunctionMode

from art_vit import Ensemble, defences
from art_vit.defences import AAA, InputDefence, PatchDrop, SmallNoise
from art_vit.defences.foreign import ClassLabels, OnProbabilities
from art_vit.estimators import ExportError, OnnxClassifier, export_model
from art_vit.estimators.serving import checking
from art_vit.randomness import seeded

X = images(8)
RANDOM = [
    SmallNoise(0.05),
    defences.RandomResizePad(12),
    defences.PatchShuffle(0.2, patch_size=4),
    defences.RandomShift(2),
    defences.RandomMirror(),
    defences.PatchPermutation(0.2),
    PatchDrop(0.2),
    PatchDrop(0.2, fixed_count=True),
    defences.AttentionPerturbation(0.2),
    defences.ActivationNoise(0.1),
    defences.RandomFeatureNoise(0.1, relative=True),
]
FIXED = [
    AAA(0.3),
    AAA(temperature=2.0),
    FeatureSqueezing((0, 1), 3),
    ClassLabels(),
    postprocessor.Rounded(1),
    OnProbabilities(postprocessor.HighConfidence(0.2)),
    OnProbabilities(postprocessor.ReverseSigmoid(0.3)),
]
JPEG = JpegCompression((0, 1), channels_first=True)


def vit(*chosen, **settings):
    return wrap(tiny_vit(depth=1), defences=list(chosen), **{"preprocessing": (0.4, 0.3), **settings})


def answer(module, x=X):
    return module(torch.from_numpy(x)).numpy()


@pytest.mark.parametrize(
    "defence", [*RANDOM, *FIXED, JPEG, postprocessor.ClassLabels()], ids=lambda d: type(d).__name__
)
def test_the_module_answers_as_predict_does_under_the_same_draws(defence):
    model = vit(defence)
    with seeded(1):
        expected = model.predict(X)
    module = model.to_module()
    with seeded(1):
        np.testing.assert_allclose(answer(module), expected, atol=1e-4)
    assert np.abs(expected - vit().predict(X)).max() > 1e-3


def test_the_module_stands_alone_and_draws_afresh():
    model = vit(SmallNoise(0.05, seed=1), PatchDrop(0.3), AAA(), seed=0)
    module = model.to_module()
    answer(module)
    stored = io.BytesIO()
    torch.save(module, stored)
    loaded = [torch.load(io.BytesIO(stored.getvalue()), weights_only=False) for _ in range(2)]
    modules = [module, module, model.to_module(), copy.deepcopy(module), *loaded, copy.deepcopy(module).double()]
    with seeded(1):
        expected = model.predict(X)
    for weight in model.model.parameters():
        weight.data.zero_()
    rows = set()
    for each in modules:
        with seeded(1):
            np.testing.assert_allclose(answer(each), expected, atol=1e-4)
        torch.manual_seed(0)
        rows |= {row.tobytes() for row in answer(each, X[[0, 0]])}
    assert len(rows) == 2 * len(modules) and not any(part.training for part in module.modules())
    assert {tensor.device.type for tensor in module.to("meta").state_dict().values()} == {"meta"}


@pytest.mark.parametrize("rule", ["majority", "consensus", "random"])
def test_an_ensembles_rule(rule):
    members = [vit(AAA(0.3)), wrap(nn.Sequential(tiny_cnn(), nn.Softmax(1)), (3, 8, 8))]
    ensemble = Ensemble(members, rule)
    if rule != "random":
        np.testing.assert_allclose(answer(ensemble.to_module()), ensemble.predict(X), atol=1e-4)
        return
    drawn = answer(ensemble.to_module(), X[[0] * 400])
    each = [Ensemble([member], input_shape=X.shape[1:]).predict(X[:1]) for member in members]
    counts = [np.isclose(drawn, scores, atol=1e-4).all(1).sum() for scores in each]
    assert sum(counts) == 400 and min(counts) > 140


@pytest.mark.parametrize(("end", "loss"), [(nn.Identity(), None), (nn.Sigmoid(), None), (nn.Sigmoid(), nn.BCELoss())])
def test_a_single_score(end, loss):
    model = wrap(nn.Sequential(tiny_vit(num_classes=1), end), nb_classes=2, loss=loss)
    np.testing.assert_allclose(answer(model.to_module()), model.predict(X), atol=1e-4)


def test_modules_that_release_aa1961b_pickled_give_their_answers():
    """The file holds images, and for each module the answers that it gave under `seeded(1)`."""
    stored = torch.load(Path(__file__).parents[1] / "release/aa1961b/modules.pt", weights_only=False)
    for name, (module, expected) in stored["modules"].items():
        for each in module, copy.deepcopy(module):
            with seeded(1):
                torch.testing.assert_close(each(stored["x"]), expected, atol=1e-4, rtol=0, msg=name)
    defended = stored["modules"]["defended"][0]
    assert defended.class_names == list("abc") and not torch.equal(defended(stored["x"]), defended(stored["x"]))


class NumpyNoise(InputDefence):
    def _randomise(self, x, generator):
        return x + torch.from_numpy(np.random.default_rng().normal(0, 0.1, x.shape[1:])).float()


class RareFlip(InputDefence):
    def _randomise(self, x, generator):
        return x.flip(3) if random.random() < 1e-3 else x


class OneDraw(InputDefence):
    def _randomise(self, x, generator):
        return x + torch.randn(x.shape[1:], generator=generator)


class Branching(PreprocessorPyTorch):
    def forward(self, x, y=None):
        return (x if x.mean() > 0.5 else 1 - x), y


@pytest.mark.parametrize(
    ("defence", "cause"),
    [
        (NumpyNoise(), "NumpyNoise .* frozen"),
        (RareFlip(), "RareFlip .* frozen"),
        (OneDraw(), "OneDraw makes one draw"),
        (JPEG, "JpegCompression runs in NumPy"),
        pytest.param(Branching(), "Branching cannot be written", marks=pytest.mark.slow),
    ],
)
def test_a_defence_that_a_graph_cannot_hold_is_refused_by_name(defence, cause, tmp_path):
    (tmp_path / "model.pt2").write_text("earlier")
    with pytest.raises(ExportError, match=cause):
        export_model(vit(defence, PatchDrop(0.2)), tmp_path / "model.pt2")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def stand_in_for_the_file(fault):
    """What a faulty file would answer to the batches of one process."""
    served = vit(*{"undefended": [], "weaker": [SmallNoise(0.05)]}.get(fault, [SmallNoise(0.2)]))

    def call(batch):
        with seeded(0 if fault == "call" else None, float(batch.sum())):
            return served.predict(batch)

    def run(content, suffix, batches):
        with seeded(0 if fault == "process" else None):
            return [call(batch) for batch in batches]

    return run


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("undefended", "distributed"), ("weaker", "distributed"), ("call", "each call"), ("process", "each process")],
)
def test_the_check_finds_a_faulty_file(fault, cause, monkeypatch):
    monkeypatch.setattr(checking, "_run", stand_in_for_the_file(fault))
    with pytest.raises(ExportError, match=cause):
        checking.check_file(b"", ".onnx", vit(SmallNoise(0.2)), None, None)


def test_the_check_passes_a_right_file_and_compares_fixed_scores(monkeypatch):
    monkeypatch.setattr(checking, "_run", stand_in_for_the_file(None))
    assert checking.check_file(b"", ".onnx", vit(SmallNoise(0.2)), None, None).is_random
    monkeypatch.setattr(checking, "_run", stand_in_for_the_file("undefended"))
    with pytest.raises(ExportError, match="differ"):
        checking.check_file(b"", ".onnx", vit(preprocessing=(0.41, 0.3)), None, None)


def run_file(path, x):
    if path.suffix == ".pt2":
        return answer(torch.export.load(path).module(), x)
    return OnnxClassifier(path).predict(x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_a_file_gives_the_scores_of_the_defences_that_draw_nothing(name, tmp_path):
    members = [vit(FIXED[2], FIXED[0]), vit(FIXED[3]), vit(FIXED[4]), vit(FIXED[5]), vit(FIXED[6])]
    model = Ensemble([*members, wrap(tiny_cnn(), (3, 8, 8))], "consensus")
    check = export_model(model, tmp_path / name, X, np.zeros(len(X), int))
    assert not check.is_random and check.file_accuracy == (model.predict(X).argmax(1) == 0).mean()
    for count in 1, 5:
        np.testing.assert_allclose(run_file(tmp_path / name, X[:count]), model.predict(X[:count]), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_a_file_holds_every_random_defence(name, tmp_path):
    """Each member has one defence, and a constant would give it one answer where a draw gives many."""
    chosen = [*RANDOM, postprocessor.GaussianNoise(0.1)]
    members = [wrap(tiny_vit(depth=1), defences=defence, seed=0) for defence in chosen]
    for index, member in enumerate(members):
        member.model.plain.head.bias.data[0] += 50 * index  # so that an answer tells which member gave it
    model = Ensemble(members, "random", seed=0)
    assert export_model(model, tmp_path / name).is_random
    found, expected = run_file(tmp_path / name, X[[0] * 3000]), model.predict(X[[0] * 3000])
    for index, defence in enumerate(chosen):
        ours, files = (scores[np.abs(scores[:, 0] - 50 * index) < 25] for scores in (expected, found))
        spread = ours.std(0).mean()
        assert files.std(0).mean() == pytest.approx(spread, rel=0.3), defence
        assert np.abs(files.mean(0) - ours.mean(0)).mean() < 0.4 * spread, defence


class MakesTensors(PreprocessorPyTorch):
    def forward(self, x, y=None):
        ramp = (
            torch.linspace(0, 1, 16) * torch.full((16,), 0.5) + torch.arange(16) / 32 + torch.zeros(x.shape[0], 1, 1, 1)
        )
        return x * ramp.to(x.device) + torch.tensor([0.1, 0.2, 0.3], device=x.device).view(3, 1, 1), y


def test_a_pt2_file_runs_on_another_device(tmp_path, monkeypatch):
    monkeypatch.setattr("art_vit.estimators.serving.exporting.check_file", lambda *_: None)
    model = wrap(tiny_cnn(), defences=[MakesTensors(), SmallNoise(0), defences.RandomShift(0), FIXED[2], AAA()])
    export_model(Ensemble([model, model], "random"), tmp_path / "model.pt2")
    module = torch.export.load(tmp_path / "model.pt2").module()
    np.testing.assert_allclose(answer(module), model.predict(X), atol=1e-4)
    module.to("meta")
    used = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            operands = [each for each in args if isinstance(each, torch.Tensor) and each.dim()]
            if "rand" in str(func) or (len(operands) > 1 and "type_as" not in str(func)):
                used.update(each.device.type for each in (*operands, result) if isinstance(each, torch.Tensor))
            return result

    with Watch():
        scores = module(torch.from_numpy(X).to("meta"))
    assert scores.shape == (len(X), 5) and scores.is_meta and used == {"meta"}


EXPORT = """
import os, resource, signal, subprocess, sys, torch
from art_vit import VisionClassifier
from art_vit.estimators import export_model

model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 50))
if sys.argv[2] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
else:
    subprocess.run = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
export_model(VisionClassifier(model, input_shape=(3, 16, 16), nb_classes=50), sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize(("fault", "status"), [("full", 1), ("killed", -9)])
def test_a_failed_export_leaves_only_the_earlier_file(fault, status, tmp_path):
    (tmp_path / "model.pt2").write_text("earlier")
    process = subprocess.run(
        [sys.executable, "-c", EXPORT, tmp_path / "model.pt2", fault], capture_output=True, text=True
    )
    assert process.returncode == status and (fault == "killed" or "Free some space" in process.stderr)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]

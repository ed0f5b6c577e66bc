import copy
import inspect
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from art.defences.postprocessor import Rounded
from art.defences.preprocessor import SpatialSmoothing
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.classification import PyTorchClassifier
from tiny import SHAPE, images, tiny_cnn, tiny_vit, wrap
from torch import nn

from art_vit import VisionClassifier
from art_vit.defences import PatchDrop, SmallNoise
from art_vit.estimators.precision import full_precision, resolve_precision


class Smoothing(PreprocessorPyTorch):
    def forward(self, x, y=None):
        return nn.functional.avg_pool2d(x, 3, 1, 1), y


X, Y = images(), np.array([0, 1, 2, 3, 4, 0])
ONE_HOT = np.eye(5, dtype=np.float32)[Y]
PIPELINES = {
    "plain": {},
    "normalised": {"preprocessing": ([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])},
    "numpy": {"preprocessing_defences": SpatialSmoothing(channels_first=True), "preprocessing": (0.5, 0.25)},
    "torch": {"preprocessing_defences": Smoothing(device_type="cpu")},
    "post": {"postprocessing_defences": Rounded(2), "preprocessing": None},
}


def pair(make, optimizer=False, **settings):
    for kind in (PyTorchClassifier, VisionClassifier):
        model = make()
        sgd = torch.optim.SGD(model.parameters(), 0.05) if optimizer else None
        yield kind(model, nn.CrossEntropyLoss(), SHAPE, 5, sgd, clip_values=(0, 1), device_type="cpu", **settings)


def test_takes_arts_arguments_in_order():
    theirs = list(inspect.signature(PyTorchClassifier.__init__).parameters)
    assert list(inspect.signature(VisionClassifier.__init__).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize("make", [tiny_vit, tiny_cnn])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_agrees_with_art(make, pipeline):
    stock, ours = pair(make, **PIPELINES[pipeline])
    assert ours.layer_names == stock.layer_names
    for call in (
        lambda c: c.predict(X, batch_size=4),
        lambda c: c.loss_gradient(X, ONE_HOT),
        lambda c: c.loss_gradient(X, ONE_HOT * 0.5 + 0.1),
        lambda c: c.class_gradient(X),
        lambda c: c.class_gradient(X, 2),
        lambda c: c.class_gradient(X, Y),
        lambda c: c.compute_loss(X, ONE_HOT),
        lambda c: c.compute_loss(X, Y, reduction="mean"),
        lambda c: c.get_activations(X, 0, batch_size=4),
        lambda c: c.get_activations(X, stock.layer_names[-1]),
    ):
        expected, found = call(stock), call(ours)
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [tiny_vit, tiny_cnn])
def test_fit_agrees_with_art(make):
    results = []
    for classifier in pair(make, optimizer=True, **PIPELINES["normalised"]):
        before = classifier.predict(X)
        torch.manual_seed(0)
        classifier.fit(X, Y, batch_size=3, nb_epochs=2)
        results.append(classifier.predict(X))
        assert not np.allclose(before, results[-1], atol=1e-2)
    np.testing.assert_allclose(*results, atol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_model_in_train_mode_is_left_alone(precision):
    model = tiny_cnn().train()
    model[0].bias.requires_grad = False
    model[0].weight.grad = torch.ones_like(model[0].weight)
    state, classifier = copy.deepcopy(model.state_dict()), wrap(model, precision=precision)
    np.testing.assert_allclose(classifier.predict(X), wrap(tiny_cnn()).predict(X), atol=0.03)
    classifier.loss_gradient(X, Y), classifier.class_gradient(X), classifier.get_activations(X, 1)
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert (model[0].weight.grad == 1).all() and model[-1].weight.grad is None
    assert model[0].weight.requires_grad and not model[0].bias.requires_grad


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_close_and_follows_the_weights(precision):
    model = tiny_vit()
    exact, half = wrap(model), wrap(model, precision=precision)
    assert 0 < np.abs(half.predict(X) - exact.predict(X)).max() < 0.1
    assert (np.sign(half.loss_gradient(X, Y)) == np.sign(exact.loss_gradient(X, Y))).mean() > 0.97
    with full_precision():
        np.testing.assert_array_equal(half.predict(X), exact.predict(X))
    model.norm.bias.data += 1
    np.testing.assert_allclose(half.predict(X), exact.predict(X), atol=0.1)
    model.head = nn.Linear(24, 5)
    np.testing.assert_allclose(half.predict(X), exact.predict(X), atol=0.1)


def test_tiny_gradients_survive_float16():
    model = tiny_vit()
    model.head.bias.data[0] = 25
    exact, half = (wrap(model, precision=precision).loss_gradient(X, Y * 0) for precision in ("float32", "float16"))
    assert np.abs(exact).max() < 1e-8
    assert np.linalg.norm(half - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_are_judged_in_float32(dtype):
    model = tiny_vit().to(dtype)
    gradient = wrap(model).loss_gradient(X, Y)
    np.testing.assert_array_equal(gradient, wrap(copy.deepcopy(model).float()).loss_gradient(X, Y))
    assert gradient.dtype == np.float32 and gradient.any() and model.head.weight.dtype == dtype


def test_auto_precision_follows_the_hardware(monkeypatch):
    assert resolve_precision("auto", torch.device("cuda")) == "float16"
    for has_it, expected in (True, "bfloat16"), (False, "float32"):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda has_it=has_it: {"avx512_bf16": has_it})
        assert wrap(tiny_vit(), precision="auto").precision == expected


@pytest.mark.parametrize(
    "box", [lambda z: (z, None), lambda z: {"logits": z, "x": 1}, lambda z: SimpleNamespace(logits=z)]
)
def test_finds_the_vit_and_the_logits_in_a_wrapper(box):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(tiny_vit())

        def forward(self, x):
            return box(self.inner(x.mul_(1)))

    np.testing.assert_array_equal(wrap(Wrapper()).predict(X), wrap(tiny_vit()).predict(X))
    found, expected = (wrap(m, defences=[PatchDrop(0.3)], seed=0).predict(X) for m in (Wrapper(), tiny_vit()))
    np.testing.assert_array_equal(found, expected)


def test_pickles_without_side_files(tmp_path, monkeypatch):
    monkeypatch.setattr("art.config.ART_DATA_PATH", str(tmp_path))
    classifier = wrap(tiny_vit(), defences=[PatchDrop(0.2), SmallNoise(0.1)], seed=0, precision="bfloat16")
    classifier.predict(X)
    copies = pickle.loads(pickle.dumps(classifier)), copy.deepcopy(classifier)
    expected = classifier.predict(X)
    for other in copies:
        np.testing.assert_array_equal(other.predict(X), expected)
    assert not list(tmp_path.iterdir())


def test_a_clone_has_weights_of_its_own():
    _, classifier = pair(tiny_cnn, optimizer=True)
    before, clone = classifier.predict(X), classifier.clone_for_refitting()
    fresh = clone.predict(X)
    clone.fit(X, Y, nb_epochs=1)
    assert not np.allclose(fresh, before) and not np.allclose(clone.predict(X), fresh)
    np.testing.assert_array_equal(classifier.predict(X), before)


def test_forms_of_input_that_mean_the_same():
    classifier = wrap(tiny_vit())
    expected = classifier.loss_gradient(X, ONE_HOT)
    for x, y in (X.astype(np.float64), Y), (X, Y[:, None]), (X, list(Y)), (torch.tensor(X), torch.tensor(Y)):
        np.testing.assert_array_equal(classifier.loss_gradient(x, y), expected)
    assert classifier.predict(X[:0]).shape == (0, 5)
    assert classifier.predict(X[::-1] * 0 - 3e-8).shape == (6, 5)
    assert wrap(tiny_vit(), clip_values=None).predict(X * 4 - 2).shape == (6, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.fit(X * 255, Y), "divide them by 255"),
        (lambda c: c.fit(X * 4 - 2, Y), "look normalised"),
        (lambda c: c.fit(X * np.nan, Y), "NaN"),
        (lambda c: c.predict(X[0]), "batch axis"),
        (lambda c: c.predict(X.transpose(0, 2, 3, 1)), "channels_first"),
        (lambda c: c.predict(X[:, :, :8]), "Resize"),
        (lambda c: c.loss_gradient(X, Y + 1), "Label 5 is not a class"),
        (lambda c: c.loss_gradient(X, Y[:3]), "one label for each image"),
        (lambda c: c.get_activations(X, "blocs"), "Did you mean 'blocks'"),
        (lambda c: wrap(tiny_vit(), nb_classes=7).predict(X), "`nb_classes` is 7"),
        (lambda c: wrap(tiny_vit(), precision="half"), "`precision`"),
        (lambda c: wrap(tiny_vit(), cuda_graphs=True), "CUDA device"),
        (lambda c: c.with_defences(None, device="cuda:99"), "cannot be used"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(wrap(tiny_vit()))


def test_nan_outputs_are_no_class():
    model = tiny_vit()
    model.head.bias.data[0] = np.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        wrap(model).predict(X)


def test_preprocessors_run_on_the_estimators_device():
    smoothing = Smoothing(device_type="cpu")
    classifier = VisionClassifier(tiny_cnn(), None, SHAPE, 5, preprocessing_defences=smoothing, device="meta")
    assert {step.device.type for step in classifier.preprocessing_operations} == {"meta"}
    assert smoothing.device.type == "cpu"


@pytest.mark.slow
def test_import_loads_no_study_or_report_library():
    heavy = "{'pyarrow', 'pydantic', 'typer', 'matplotlib', 'ray', 'transformers', 'torchattacks'}"
    code = f"import sys, art, timm; old = set(sys.modules); import art_vit; print({heavy} & (set(sys.modules) - old))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"compile": True}, {"cuda_graphs": True}])
def test_on_a_gpu(settings):
    expected = wrap(tiny_vit()).predict(X)
    classifier = VisionClassifier(tiny_vit(), None, SHAPE, 5, device="cuda", precision="auto", **settings)
    for _ in range(3):
        np.testing.assert_allclose(classifier.predict(X, batch_size=2), expected, atol=0.03)
    defended = classifier.with_defences([PatchDrop(0.3), SmallNoise(0.1)])
    assert len(np.unique(defended.predict(X[[0] * 4], batch_size=1), axis=0)) == 4
    assert defended.loss_gradient(X, Y).any()

import pickle
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from tiny import SHAPE, images, tiny_cnn, tiny_vit, wrap

from art_vit import VisionClassifier, evaluate
from art_vit.attacks import Square, white_box
from art_vit.estimators import OnnxClassifier, open_onnx
from art_vit.estimators.onnx import NoGradientsWarning, conversion
from art_vit.models import ModelLoadError

X = np.rint(images(5, (3, 4, 6)) * 255) / np.float32(255)
WEIGHTS = np.random.default_rng(1).normal(size=(72, 4)).astype(np.float32)
LOGITS = X.reshape(5, -1) @ WEIGHTS
node = helper.make_node


@pytest.fixture
def linear(tmp_path):
    """Writes a file of `before` (image to x), a linear layer (x to z) and `after` (z to scores)."""

    def write(shape=("N", 3, 4, 6), dtype=TensorProto.FLOAT, before=None, after=None, weights=WEIGHTS, **saving):
        rows = shape[0] if isinstance(shape[0], int) else -1
        constants = {"w": weights, "flat": np.array([rows, 72]), "white": np.float32(255), "half": np.float32(0.5)}
        nodes = [
            *(before or [node("Identity", ["image"], ["x"])]),
            node("Reshape", ["x", "flat"], ["rows"]),
            node("MatMul", ["rows", "w"], ["z"]),
            *(after or [node("Identity", ["z"], ["scores"])]),
        ]
        graph = helper.make_graph(
            nodes,
            "linear",
            [helper.make_tensor_value_info("image", dtype, shape)],
            [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [shape[0], weights.shape[1]])],
            [numpy_helper.from_array(np.array(value), name) for name, value in {**constants, "on": True}.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        onnx.save(model, tmp_path / "model.onnx", **saving)
        return tmp_path / "model.onnx"

    return write


FROM_BYTES = [
    node("Transpose", ["image"], ["first"], perm=[0, 3, 1, 2]),
    node("Cast", ["first"], ["levels"], to=TensorProto.FLOAT),
    node("Div", ["levels", "white"], ["x"]),
]


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ({}, {}),
        ({"shape": (1, 3, 4, 6)}, {}),
        ({"shape": (2, 3, 4, 6), "save_as_external_data": True}, {}),
        ({"shape": ("N", 3, "H", "W")}, {"input_shape": (3, 4, 6)}),
        ({"shape": ("N", 4, 6, 3), "dtype": TensorProto.UINT8, "before": FROM_BYTES}, {}),
        ({"shape": (3, 4, 6, 3), "before": FROM_BYTES}, {"preprocessing": (0, 1 / 255)}),
        ({"dtype": TensorProto.DOUBLE, "before": [node("Cast", ["image"], ["x"], to=TensorProto.FLOAT)]}, {}),
    ],
)
def test_every_kind_of_input_gives_the_scores_and_gradients(linear, file, options):
    path = linear(**file)
    runtime, converted = OnnxClassifier(path, **options), open_onnx(path, class_names=list("abcd"), **options)
    path.unlink()
    assert isinstance(converted, VisionClassifier) and converted.class_names == list("abcd")
    for estimator in (runtime, converted, *pickle.loads(pickle.dumps([runtime, converted]))):
        assert estimator.predict(X) == pytest.approx(LOGITS, abs=1e-4)
        assert estimator.quantised == (file.get("dtype") == TensorProto.UINT8)
    assert converted.class_gradient(X, 2).reshape(5, 72) == pytest.approx(np.tile(WEIGHTS[:, 2], (5, 1)), abs=1e-4)


@pytest.mark.parametrize(("make", "opset"), [(tiny_vit, 20), (tiny_cnn, 18)])
def test_an_exported_model_is_attacked_as_the_original_is(tmp_path, make, opset):
    x, path, preprocessing = images(4), tmp_path / "model.onnx", ((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(make(), (torch.zeros(1, *SHAPE),), path, opset_version=opset, dynamo=False)
    original, converted = wrap(make(), preprocessing=preprocessing), open_onnx(path, preprocessing=preprocessing)
    y = original.predict(x).argmax(1)
    assert converted.loss_gradient(x, y) == pytest.approx(original.loss_gradient(x, y), abs=1e-4)
    x_adv = white_box("PGD", converted, 0.3, max_iter=10, verbose=False).generate(x, y)
    assert (original.predict(x_adv).argmax(1) != y).any()


@pytest.mark.parametrize("operator", ["Identity", "Sigmoid"])
def test_one_score_stands_for_two_classes(linear, operator):
    path = linear(weights=WEIGHTS[:, 1:2], after=[node(operator, ["z"], ["scores"])])
    z = LOGITS[:, 1]
    expected = [0 * z, z] if operator == "Identity" else [1 / (1 + np.exp(z)), 1 / (1 + np.exp(-z))]
    for estimator in (OnnxClassifier(path), open_onnx(path)):
        assert estimator.predict(X) == pytest.approx(np.transpose(expected), abs=1e-4)


def test_a_file_that_does_not_convert_says_why_and_takes_queries(linear):
    with pytest.warns(NoGradientsWarning, match="Asinh"):
        estimator = open_onnx(linear(after=[node("Asinh", ["z"], ["scores"])]))
    assert "Asinh" in estimator.why_no_gradients and estimator.is_deterministic
    attack = Square(estimator, eps=0.3, max_queries=200, seed=0, verbose=False)
    assert evaluate(estimator, attack, X, LOGITS.argmax(1), draws=1).robust_accuracy == 0


def test_a_conversion_that_changes_the_scores_is_refused(linear, monkeypatch):
    path = linear(after=[node("Softmax", ["z"], ["scores"])])
    assert isinstance(open_onnx(path), VisionClassifier)
    wrong = onnx.load(path)
    wrong.graph.initializer[0].CopyFrom(numpy_helper.from_array(WEIGHTS * 1.01, "w"))
    rewrite = conversion.with_older_operators
    monkeypatch.setattr(conversion, "with_older_operators", lambda model, *rest: rewrite(wrong, *rest))
    with pytest.warns(NoGradientsWarning, match="differ from onnxruntime's"):
        assert isinstance(open_onnx(path), OnnxClassifier)


NOISE = node("RandomNormal", [], ["noise"], shape=[1, 4], seed=1.0)
BRANCH = helper.make_graph([NOISE], "branch", [], [helper.make_tensor_value_info("noise", TensorProto.FLOAT, [1, 4])])


@pytest.mark.parametrize(
    "after",
    [
        [NOISE, node("Add", ["z", "noise"], ["scores"])],
        [node("If", ["on"], ["n"], then_branch=BRANCH, else_branch=BRANCH), node("Add", ["z", "n"], ["scores"])],
        [node("Dropout", ["z", "half", "on"], ["scores"], seed=1)],
    ],
)
def test_a_random_graph_keeps_its_noise_and_never_replays_it(linear, after):
    with pytest.warns(NoGradientsWarning, match="random numbers"):
        estimator = open_onnx(linear(after=after))
    first, second = (pickle.loads(pickle.dumps(estimator)).predict(X[[0] * 20]) for _ in range(2))
    assert not estimator.is_deterministic and (first != first[0]).any() and (first != second).any()


def test_bad_files(linear, tmp_path):
    for content in (b"", b"not a model", linear().read_bytes()[:500]):
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(ModelLoadError, match=r"bad\.onnx"):
            open_onnx(tmp_path / "bad.onnx")
    with pytest.raises(ModelLoadError, match="cannot run"):
        open_onnx(linear(after=[node("NoSuchOperator", ["z"], ["scores"])]))
    with pytest.raises(ValueError, match="has 4 classes"):
        open_onnx(linear(), class_names=["a", "b"])
    with pytest.raises(FloatingPointError, match="NaN"):
        OnnxClassifier(linear(weights=WEIGHTS * np.nan)).predict(X)

"""ONNX files as other tools write them. onnxruntime, run on one image at a time, or NumPy gives the truth."""

import json
import os
import warnings

import numpy as np
import onnx
import pytest
import torch
import torchvision
from onnx import helper, numpy_helper
from scipy.special import expit, softmax
from tiny import SHAPE, images, tiny_vit, wrap

from art_vit import VisionClassifier
from art_vit.estimators import OnnxClassifier, open_onnx
from art_vit.estimators.onnx.graph import new_session
from art_vit.models import ModelLoadError

pytestmark = pytest.mark.filterwarnings("ignore")
X = images(5, (3, 7, 6))
MEANS = X.mean((2, 3))
W = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
WEIGHTS = {
    "w": W,
    "head": W[:, :1],
    "kernel": np.random.default_rng(1).normal(size=(3, 3, 2, 3)).astype(np.float32),
    "step": np.float32(1 / 255),
    "zero": np.uint8(0),
    "middle": np.uint8(128),
    "one": np.float32(1),
    "one_row": np.array([1, 3]),
}
POOLED = "pooled = GlobalAveragePool(x) means = Flatten(pooled)"
LOGITS = f"{POOLED} z = MatMul(means, w)"


@pytest.fixture
def graph(tmp_path):
    def write(body, outputs="float[N, 3] z", image="float[N, 3, 7, 6]", opset=13, metadata=None):
        header = f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.ml": 1]>'
        model = onnx.parser.parse_model(f"{header} g ({image} x) => ({outputs}) {{ {body} }}")
        model.graph.initializer.extend(numpy_helper.from_array(np.array(each), name) for name, each in WEIGHTS.items())
        helper.set_model_props(model, metadata or {})
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


def one_by_one(path, x=X):
    session = new_session(onnx.load(path))
    return np.concatenate([session.run(None, {"x": image[None]})[0] for image in x])


def assert_scores(path, expected, converts=True, **options):
    converted = open_onnx(path, **options)
    assert isinstance(converted, VisionClassifier) == converts, getattr(converted, "why_no_gradients", None)
    for estimator in OnnxClassifier(path, **options), converted:
        np.testing.assert_allclose(estimator.predict(X), expected, rtol=1e-4, atol=1e-4)
    return converted


@pytest.mark.parametrize(
    ("body", "converts"),
    [
        ("q, s, o = DynamicQuantizeLinear(means) v = DequantizeLinear(q, s, o) z = MatMul(v, w)", False),
        ("top = ReduceMax(means) v = Div(means, top) z = MatMul(v, w)", True),
        ("row = Reshape(means, one_row) z = MatMul(row, w)", True),
    ],
)
def test_an_images_scores_do_not_depend_on_its_batch_mates(graph, body, converts):
    path = graph(f"{POOLED} {body}")
    assert_scores(path, one_by_one(path), converts)


def test_a_fixed_batch_that_mixes_its_images_is_filled_with_one(graph):
    body = f"{POOLED} top = ReduceMax(means) z = Div(means, top)"
    assert_scores(graph(body, "float[2, 3] z", "float[2, 3, 7, 6]"), MEANS / MEANS.max(1, keepdims=True))
    assert not OnnxClassifier(graph(LOGITS)).needs_single_images


@pytest.mark.parametrize(
    ("tail", "output"),
    [
        ("e = Sigmoid(z) q = QuantizeLinear(e, step, zero) p = DequantizeLinear(q, step, zero)", "float"),
        ("e = Sigmoid(z) p = QuantizeLinear(e, step, zero)", "uint8"),
        ("n = Neg(z) e = Exp(n) d = Add(e, one) p = Reciprocal(d)", "float"),
        ("e = Sigmoid(z) p = Min(e, one)", "float"),
    ],
)
def test_a_single_probability_is_known_behind_other_operators(graph, tail, output):
    path = graph(f"{POOLED} z = MatMul(means, head) {tail}", f"{output}[N, 1] p")
    p = expit(MEANS @ W[:, :1])
    np.testing.assert_allclose(open_onnx(path).predict(X), np.hstack([1 - p, p]), atol=1 / 255)


def test_a_single_score_is_a_logit_where_a_layer_follows_the_sigmoid_and_is_refused_where_it_is_neither(graph):
    z = expit(MEANS) @ W[:, :1]
    assert_scores(graph(f"{POOLED} s = Sigmoid(means) z = MatMul(s, head)", "float[N, 1] z"), np.hstack([0 * z, z]))
    with pytest.raises(ModelLoadError, match="logit or a probability"):
        open_onnx(graph(f"{POOLED} z = MatMul(means, head) p = Sigmoid(z) y = Div(p, step)", "float[N, 1] y"))


def test_the_scores_are_told_from_features_labels_and_confidences(graph):
    p = expit(MEANS @ W @ W[:, :1])
    one_score = graph(f"{LOGITS} y = MatMul(z, head) p = Sigmoid(y)", "float[N, 3] z, float[N, 1] p")
    assert_scores(one_score, np.hstack([1 - p, p]))
    extras = "c = ReduceMax<axes = [1]>(z) label = ArgMax<axis = 1>(z)"
    outputs = "float[N, 3] means, int64[N, 1] label, float[N, 1] c, float[N, 3] z"
    assert_scores(graph(f"{LOGITS} {extras}", outputs), MEANS @ W)
    for body, outputs in [
        (f"{LOGITS} y = MatMul(means, head)", "float[N, 3] z, float[N, 1] y"),
        (f"{LOGITS} {extras}", "int64[N, 1] label, float[N, 1] c"),
    ]:
        with pytest.raises(ValueError, match="Name one as `output`"):
            open_onnx(graph(body, outputs))
    with pytest.raises(ModelLoadError, match="holds labels"):
        open_onnx(graph(f"{LOGITS} {extras}", "float[N, 3] means, int64[N, 1] label"))


@pytest.mark.parametrize(
    ("labels", "key", "names"),
    [('strings = ["r", "g", "b"]', "string", ["r", "g", "b"]), ("int64s = [0, 1, 2]", "int64", None)],
)
def test_scores_in_a_map_are_read_with_their_labels(graph, labels, key, names):
    body = f"{LOGITS} p = Softmax(z) label = ArgMax<axis = 1>(p) m = ai.onnx.ml.ZipMap<classlabels_{labels}>(p)"
    path = graph(body, f"int64[N, 1] label, seq(map({key}, float)) m")
    assert assert_scores(path, softmax(MEANS @ W, axis=1)).class_names == names


@pytest.mark.parametrize(
    ("metadata", "options", "inputs"),
    [
        ({"Image.BitmapPixelFormat": "Bgr8", "Image.ColorSpaceGamma": "SRGB"}, {}, MEANS[:, ::-1]),
        ({"image.bitmappixelformat": "BGR8"}, {"preprocessing": ((0, 0, 1), 1)}, (MEANS - [0, 0, 1])[:, ::-1]),
        ({"Image.NominalPixelRange": "NominalRange_0_255"}, {}, 255 * MEANS),
        ({"Image.NominalPixelRange": "NominalRange_0_255"}, {"preprocessing": (0, 1 / 255)}, 255 * MEANS),
        ({"Image.NominalPixelRange": "Normalized_1_1"}, {}, 2 * MEANS - 1),
        ({"Image.NominalPixelRange": "NominalRange_16_235"}, {}, 16 + 219 * MEANS),
    ],
)
def test_onnxs_metadata_on_pixels_is_followed(graph, metadata, options, inputs):
    assert_scores(graph(LOGITS, metadata=metadata), inputs @ W, **options)


@pytest.mark.parametrize("folder", [".", "onnx"])
def test_transformers_settings_beside_the_file_are_followed(graph, tmp_path, folder):
    model = onnx.load(graph(LOGITS, image="float[N, C, H, W]"))
    model.graph.input[0].name = model.graph.node[0].input[0] = "pixel_values"
    path = tmp_path / folder / "model.onnx"
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    processor = {"size": {"height": 7, "width": 6}, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.5, 0.5]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit", "id2label": dict(enumerate("rgb"))}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    opened = assert_scores(path, (MEANS - [0.1, 0.2, 0.3]) / 0.5 @ W)
    assert (opened.class_names, opened.crop_mode) == (["r", "g", "b"], "squash")
    (tmp_path / "preprocessor_config.json").write_text("{")
    with pytest.raises(ModelLoadError, match="cannot be used"):
        open_onnx(path)
    assert_scores(path, MEANS @ W, input_shape=(3, 7, 6), preprocessing=(0, 1))


@pytest.mark.parametrize("key", ["BitmapPixelFormat", "ColorSpaceGamma", "NominalPixelRange"])
def test_pixels_that_we_cannot_supply_are_refused(graph, key):
    with pytest.raises(ModelLoadError, match=key):
        open_onnx(graph(LOGITS, metadata={f"Image.{key}": "Linear"}))


@pytest.mark.parametrize("names", ["{2: 'b', 0: 'r', 1: 'g'}", '{"0": "r", "1": "g", "2": "b"}', '["r", "g", "b"]'])
def test_stored_class_names_and_sizes_are_followed(graph, names):
    path = graph(LOGITS, image="float[N, 3, H, W]", metadata={"names": names, "imgsz": "[7, 6]"})
    opened = OnnxClassifier(path)
    assert (opened.class_names, opened.input_shape) == (["r", "g", "b"], (3, 7, 6))
    with pytest.raises(ValueError, match="another order"):
        OnnxClassifier(path, class_names=["b", "g", "r"])


@pytest.mark.parametrize(
    ("layer", "opset"),
    [
        ("a = Conv(x, kernel) b = MaxPool<kernel_shape = [2, 2]>(a)", 7),
        ('b = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, kernel)', 13),
        ('b = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, kernel)', 11),
        ('b = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3, 3], strides = [2, 2]>(x)', 9),
        ('b = AveragePool<auto_pad = "SAME_UPPER", kernel_shape = [3, 3], strides = [2, 2]>(x)', 7),
        ("q = QuantizeLinear(kernel, step, middle) k = DequantizeLinear(q, step, middle) b = Conv(x, k)", 13),
        ("h = Cast<to = 10>(kernel) k = Cast<to = 1>(h) a = Conv(x, k) b = Mish(a)", 18),
    ],
)
def test_old_operators_automatic_padding_and_compressed_weights_convert(graph, layer, opset):
    path = graph(f"{layer} pooled = GlobalAveragePool(b) z = Flatten(pooled)", opset=opset)
    assert_scores(path, one_by_one(path))


def small_swin():
    torch.manual_seed(0)
    return torchvision.models.SwinTransformer([2, 2], 8, [2], [1], [3, 3], num_classes=5).eval()


@pytest.mark.parametrize(
    ("make", "opset", "dtype"),
    [
        (tiny_vit, 23, torch.float32),
        (tiny_vit, 17, torch.float16),
        (small_swin, 12, torch.float32),
    ],
)
def test_exports_get_the_gradients_of_their_module(tmp_path, make, opset, dtype):
    x = images(4)
    path = tmp_path / "model.onnx"
    is_new = opset > 20
    batch = {"dynamic_shapes": ({0: "N"},)} if is_new else {"dynamic_axes": {"x": {0: "N"}}}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.tensor(x, dtype=dtype),)
        torch.onnx.export(
            make().eval().to(dtype), example, path, input_names=["x"], opset_version=opset, dynamo=is_new, **batch
        )
    assert is_new == any(node.op_type == "Attention" for node in onnx.load(path).graph.node)
    converted = open_onnx(path, SHAPE)
    expected = wrap(make().to(dtype).float()).class_gradient(x, 1)
    np.testing.assert_allclose(converted.class_gradient(x, 1), expected, atol=2e-3 * abs(expected).max())


def test_weights_behind_a_link_are_read_and_change_the_identity(graph, tmp_path):
    path = graph(LOGITS)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "snapshot").mkdir()
    for name in "model.onnx", "weights":
        os.symlink(tmp_path / name, tmp_path / "snapshot" / name)
    assert_scores(tmp_path / "snapshot/model.onnx", MEANS @ W)
    identity = OnnxClassifier(path).identity
    assert identity == OnnxClassifier(path).identity != OnnxClassifier(path, preprocessing=(0, 2)).identity
    (tmp_path / "weights").write_bytes((tmp_path / "weights").read_bytes().replace(W.tobytes(), (2 * W).tobytes()))
    assert OnnxClassifier(path).identity != identity

    model = onnx.load(path, load_external_data=False)
    for location in "../weights", str(tmp_path / "weights"), "missing":
        model.graph.initializer[0].external_data[0].value = location
        (tmp_path / "snapshot/other.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ModelLoadError, match="not in its folder"):
            open_onnx(tmp_path / "snapshot/other.onnx")


def test_a_processors_order_of_channels_holds_under_the_users_preprocessing(graph, tmp_path):
    pytest.importorskip("transformers")
    model = onnx.load(graph(LOGITS, image="float[N, C, H, W]"))
    model.graph.input[0].name = model.graph.node[0].input[0] = "pixel_values"
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mobilevit"}))
    processor = {"image_processor_type": "MobileViTImageProcessor", "size": 288, "crop_size": 256}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    assert_scores(tmp_path / "model.onnx", MEANS[:, ::-1] @ W, input_shape=(3, 7, 6), preprocessing=(0, 1))

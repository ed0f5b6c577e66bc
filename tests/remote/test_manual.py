import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import SHAPE, tiny_cnn

from art_vit import VisionClassifier

PAGE = (Path(__file__).parents[2] / "docs/deployed-models.md").read_text(encoding="utf-8")
ENDPOINT_EXAMPLE, FUNCTION_EXAMPLE, ONNX_EXAMPLE = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore")
def test_the_endpoint_example(serve, monkeypatch):
    monkeypatch.setenv("MODEL_TOKEN", "a-token")
    server = serve(lambda request: "dog" if request.pixels.mean() > 128 else "cat")
    names = {"url": server.url, "x": np.full((1, 3, 32, 32), 126 / 255, np.float32), "y": np.array([0])}
    exec(ENDPOINT_EXAMPLE, names)
    assert (names["result"].clean_accuracy, names["result"].robust_accuracy) == (1, 0)
    assert names["model"].calls == len(server.requests)
    exec(FUNCTION_EXAMPLE, names)
    assert (names["result"].clean_accuracy, names["result"]["labels"].robust_accuracy) == (1, 0)


def test_the_onnx_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(tiny_cnn(), (torch.zeros(1, *SHAPE),), "model.onnx", dynamo=False)
    names = {}
    exec(ONNX_EXAMPLE, names)
    assert isinstance(names["model"], VisionClassifier) and names["model"].input_shape == SHAPE

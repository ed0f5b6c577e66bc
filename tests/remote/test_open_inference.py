import base64
import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from endpoints import Reply, Request, flaky
from tiny import images

from art_vit import RemoteClassifier, evaluate
from art_vit.attacks import Square
from art_vit.estimators.remote import BadAnswerError, RemoteError

X = np.rint(images(5, (3, 4, 6)) * 255) / np.float32(255)
WEIGHTS = np.random.default_rng(1).normal(size=(72, 4))
SCORES = {"name": "scores", "datatype": "FP32", "shape": [-1, 4]}
LABEL = {"name": "label", "datatype": "BYTES", "shape": [-1, 1]}
NAMES = ["a", "b", "c", "d"]


def model(datatype, shape, to_nchw=lambda x: x, outputs=(SCORES,)):
    def answer(request):
        if request.path.endswith("/config"):
            return Reply(status=404)
        if request.method == "GET":
            return {"inputs": [{"name": "image", "datatype": datatype, "shape": shape}], "outputs": outputs}
        assert request.path.endswith("/infer")
        (tensor,) = json.loads(request.body)["inputs"]
        assert (tensor["name"], tensor["datatype"]) == ("image", datatype)
        assert all(size in (-1, sent) for size, sent in zip(shape, tensor["shape"], strict=True))
        scores = to_nchw(np.reshape(tensor["data"], tensor["shape"])).reshape(-1, 72) @ WEIGHTS
        data = {"scores": scores.ravel().tolist(), "label": [NAMES[index] for index in scores.argmax(1)]}
        return {"outputs": [{**o, "shape": [len(scores), o["shape"][1]], "data": data[o["name"]]} for o in outputs]}

    return answer


def decoded(files):
    return np.stack([Request(0, "", "", {}, base64.b64decode(file)).pixels for file in files.ravel()]) / 255


@pytest.mark.parametrize(
    ("answer", "options", "calls"),
    [
        (model("FP32", [-1, 3, 4, 6]), {}, 1),
        (model("FP32", [-1, 3, 4, 6], outputs=[LABEL, SCORES]), {"max_batch": 2}, 3),
        (model("FP64", [3, 3, 4, 6], lambda x: x / 4 + 0.5), {"preprocessing": (0.5, 0.25)}, 2),
        (model("FP32", [3, 4, 6]), {}, 5),
        (model("UINT8", [-1, -1, -1, 3], lambda x: x.transpose(0, 3, 1, 2) / 255), {"input_shape": (3, 4, 6)}, 1),
        (model("BYTES", [-1, 1], decoded), {"input_shape": (3, 4, 6)}, 1),
    ],
)
def test_the_input_follows_the_metadata(serve, answer, options, calls):
    server = serve(flaky(answer))
    remote = RemoteClassifier(f"{server.url}/v2/models/m/versions/2/infer", concurrency=1, **options)
    assert remote.predict(X) == pytest.approx(X.reshape(5, -1) @ WEIGHTS, abs=1e-5)
    assert (remote.input_shape, remote.nb_classes, remote.answers) == ((3, 4, 6), 4, "scores")
    assert remote.calls == len(server.requests)
    assert sum(request.method == "POST" for request in server.requests) == calls + remote.failed_calls
    assert server.requests[0].path == "/v2/models/m/versions/2"


def test_an_output_of_labels(serve):
    server = serve(model("FP32", [-1, 3, 4, 6], outputs=[LABEL, SCORES]))
    remote = RemoteClassifier(f"{server.url}/gateway", class_names=NAMES[::-1], protocol="oip", output="label")
    assert (3 - remote.predict(X).argmax(1) == (X.reshape(5, -1) @ WEIGHTS).argmax(1)).all()
    assert remote.answers == "labels"


@pytest.mark.parametrize(
    ("answer", "options", "message"),
    [
        (model("FP32", [-1, 3, -1, -1]), {}, "Give `input_shape`"),
        (model("FP32", [-1, 3, 4, 6]), {"input_shape": (3, 8, 8)}, "does not fit"),
        (model("FP32", [-1, 3, 8, 3]), {}, "Give layout"),
        (model("FP32", [-1, 72]), {}, "images need"),
        (model("UINT8", [-1, 3, 4, 6]), {"preprocessing": (0.5, 0.5)}, "Leave out `preprocessing`"),
        (model("FP32", [-1, 3, 4, 6]), {"class_names": NAMES[:3]}, "4 by the model"),
        (model("FP32", [-1, 3, 4, 6], outputs=[{**LABEL, "shape": [-1, 4]}, SCORES]), {}, "Name one as `output`"),
        (model("FP32", [-1, 3, 4, 6], outputs=[{**LABEL, "datatype": "FP32"}, SCORES]), {}, "Name one as `output`"),
        (lambda request: b"<html>", {}, "lists no tensors"),
    ],
)
def test_unusable_metadata(serve, answer, options, message):
    with pytest.raises((ValueError, BadAnswerError), match=message):
        RemoteClassifier(f"{serve(answer).url}/v2/models/m", **options)


def test_an_answer_with_rows_missing(serve):
    metadata, short = model("FP32", [-1, 3, 4, 6]), {"outputs": [{**SCORES, "shape": [1, 4], "data": [1, 2, 3, 4]}]}
    server = serve(lambda request: short if request.body else metadata(request))
    with pytest.raises(BadAnswerError, match="a row for each of 2 images"):
        RemoteClassifier(f"{server.url}/v2/models/m").predict(X[:2])


@pytest.mark.parametrize(("datatype", "has_config"), [("FP32", True), ("FP16", True), ("FP16", False)])
def test_tritons_largest_batch_and_binary_float16(serve, datatype, has_config):
    dtype = np.dtype(datatype.replace("FP", "float"))
    output = {**SCORES, "datatype": datatype}
    metadata = model(datatype, [-1, 3, 4, 6], outputs=[output])
    pages = {"/v2": {"extensions": ["binary_tensor_data"]}}
    if has_config:
        pages = {"/v2/models/m/config": {"max_batch_size": 2}}

    def answer(request):
        if request.method == "GET" or datatype == "FP32":
            return pages.get(request.path) or metadata(request)
        length = int(request.headers["Inference-Header-Content-Length"])
        message = json.loads(request.body[:length])
        assert message["inputs"][0]["parameters"] == {"binary_data_size": len(request.body) - length}
        assert message["outputs"][0]["parameters"] == {"binary_data": True}
        scores = (np.frombuffer(request.body[length:], dtype).reshape(-1, 72) @ WEIGHTS).astype(dtype)
        described = {**output, "shape": scores.shape, "parameters": {"binary_data_size": scores.nbytes}}
        return json.dumps({"outputs": [described]}).encode() + scores.tobytes()

    server = serve(answer)
    remote = RemoteClassifier(f"{server.url}/v2/models/m", retries=0)
    assert remote.predict(X) == pytest.approx(X.reshape(5, -1) @ WEIGHTS, abs=0.02)
    assert sum(request.method == "POST" for request in server.requests) == (3 if has_config else 1)


@pytest.mark.parametrize("metadata", [{"name": "m", "inputs": [], "outputs": []}, {"name": "m", "inputs": None}])
@pytest.mark.parametrize("layout", [None, "NHWC"])
def test_metadata_without_tensors_works_with_the_users_size(serve, metadata, layout):
    def answer(request):
        if request.method == "GET":
            return metadata
        (tensor,) = json.loads(request.body)["inputs"]
        x = np.reshape(tensor["data"], tensor["shape"])
        scores = (x.transpose(0, 3, 1, 2) if layout else x).reshape(-1, 72) @ WEIGHTS
        return {"outputs": [{**SCORES, "shape": scores.shape, "data": scores.ravel().tolist()}]}

    url = f"{serve(answer).url}/v2/models/m"
    remote = RemoteClassifier(url, (3, 4, 6), NAMES, layout=layout)
    assert remote.predict(X)[:, :4] == pytest.approx(X.reshape(5, -1) @ WEIGHTS, abs=1e-5)
    with pytest.raises(ValueError, match="does not state the size"):
        RemoteClassifier(url, class_names=NAMES)


@pytest.mark.parametrize(
    ("name", "row", "nb_classes", "expected"),
    [
        ("y", [0, 0, 1, 0], 4, [0, 0, 1, 0]),
        ("y", [3, 90, 7, 0], 4, [3, 90, 7, 0]),
        ("y", [2, 0, 1, 3], 4, [0, 0, 1, 0]),
        ("y", [1, 0], 4, [0, 1, 0, 0]),
        ("y", [1, 0], 2, [1, 0]),
        ("top_indices", [1, 0], 2, [0, 1]),
    ],
)
def test_wide_integers_are_one_hot_rows_votes_or_rankings(serve, name, row, nb_classes, expected):
    output = {"name": name, "datatype": "INT64", "shape": [-1, len(row)]}
    metadata = model("FP32", [-1, 3, 4, 6], outputs=[output])
    server = serve(lambda request: {"outputs": [{**output, "data": row}]} if request.body else metadata(request))
    assert RemoteClassifier(f"{server.url}/v2/models/m", nb_classes=nb_classes).predict(X[:1]).tolist() == [expected]


def test_a_notice_in_place_of_tensors_is_retried(serve):
    answer = model("FP32", [-1, 3, 4, 6])
    notices = [b"Service busy", {"error": "no free instance"}]
    server = serve(lambda request: notices.pop() if request.body and notices else answer(request))
    remote = RemoteClassifier(f"{server.url}/v2/models/m")
    assert remote.predict(X) == pytest.approx(X.reshape(5, -1) @ WEIGHTS, abs=1e-5) and remote.failed_calls == 2


RUNTIME = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class Linear(MLModel):
    async def predict(self, payload):
        x = NumpyCodec.decode_input(payload.inputs[0]).transpose(0, 3, 1, 2) / 255
        scores = (x.reshape(len(x), -1) @ np.load("weights.npy")).astype(np.float32)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("scores", scores)])
"""


@pytest.fixture
def mlserver(tmp_path):
    """MLServer pins packages that we cannot, so it has an environment of its own."""
    program = Path(os.environ.get("MLSERVER", Path(__file__).parents[2] / ".venv/mlserver/bin/mlserver"))
    if not program.exists():
        pytest.skip("needs MLServer: run `make test-slow`, or name its program in $MLSERVER")
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = dict(
            zip(("http_port", "grpc_port", "metrics_port"), (s.getsockname()[1] for s in sockets), strict=True)
        )
    settings = {"host": "127.0.0.1", **ports, "parallel_workers": 0, "tracing_server": None, "kafka_enabled": False}
    inputs = [{"name": "image", "datatype": "UINT8", "shape": [-1, 4, 6, 3]}]
    described = {"name": "linear", "implementation": "runtime.Linear", "inputs": inputs, "outputs": [SCORES]}
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    for each in described, {"name": "bare", "implementation": "runtime.Linear"}:
        (tmp_path / each["name"]).mkdir()
        (tmp_path / each["name"] / "model-settings.json").write_text(json.dumps(each))
        (tmp_path / each["name"] / "runtime.py").write_text(RUNTIME)
    np.save(tmp_path / "weights.npy", WEIGHTS)
    url, log = f"http://127.0.0.1:{ports['http_port']}", tmp_path / "log"
    environment = {"PATH": os.environ["PATH"], "OTEL_SDK_DISABLED": "true", "OMP_NUM_THREADS": "1"}
    # `timeout` ends the server even if the tests are killed.
    command = ["timeout", "-k", "5", "300", program, "start", "."]
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            while not all(is_ready(f"{url}/v2/models/{name}/ready") for name in ("linear", "bare")):
                assert process.poll() is None, log.read_text()
                time.sleep(0.5)
            yield url, f"http://127.0.0.1:{ports['metrics_port']}/metrics", psutil.Process(process.pid)
        finally:
            process.terminate()


def is_ready(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


@pytest.mark.slow
def test_against_mlserver(mlserver):
    url, metrics, process = mlserver
    remote, expected = RemoteClassifier(f"{url}/v2/models/linear", max_batch=2), X.reshape(5, -1) @ WEIGHTS
    assert remote.predict(X) == pytest.approx(expected, abs=1e-5)
    y, attack = expected.argmax(1), Square(remote, eps=64 / 255, max_queries=100, seed=0, verbose=False)
    result = evaluate(remote, attack, X, y, draws=1)
    assert result.robust_accuracy == 0 and ((result.x_adv.reshape(5, -1) @ WEIGHTS).argmax(1) != y).all()
    (counter,) = (
        line for line in httpx.get(metrics).text.splitlines() if line.startswith("model_infer_request_success_t")
    )
    assert float(counter.split()[-1]) == remote.calls - 1  # one call read the metadata
    undeclared = RemoteClassifier(f"{url}/v2/models/bare", (3, 4, 6), NAMES, layout="NHWC", preprocessing=(0, 1 / 255))
    assert undeclared.predict(X)[:, :4] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(RemoteError, match="status 404"):
        RemoteClassifier(f"{url}/v2/models/missing")
    connections = [c for child in process.children(recursive=True) for c in child.net_connections()]
    assert {end.ip.removeprefix("::ffff:") for c in connections for end in (c.laddr, c.raddr) if end} == {"127.0.0.1"}

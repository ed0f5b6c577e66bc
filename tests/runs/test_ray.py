"""`assess` and studies on a Ray cluster of two nodes, both on loopback."""

import contextlib
import ipaddress
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
from endpoints import flaky, serving
from tiny import wrap

from art_vit import RemoteClassifier, assess
from art_vit.defences import SmallNoise
from art_vit.opening import plug_ins
from art_vit.runs.cluster import RayOptions, discreet_ray, ray_session
from art_vit.runs.pool import Pool, WorkerDied, ray_pool
from art_vit.studies import run_study

psutil = pytest.importorskip("psutil")
cluster_utils = pytest.importorskip("ray.cluster_utils")
pytestmark = pytest.mark.slow

SHAPE = (1, 4, 4)
SETTINGS = {"eps": 8 / 255, "max_queries": 20, "max_iter": 2, "nb_gradients": 2, "draws": 3, "verbose": False}
# It notes each arrival in a worker. Once two workers hold a shard each, one kills itself in the middle of its own.
MODEL = """
import contextlib, os, signal, time
from pathlib import Path
import ray, torch

class Mine(torch.nn.Module):
    def __init__(self, notes):
        super().__init__()
        self.notes, self.nb_calls = notes, None
        self.weight = torch.nn.Parameter(torch.tensor([1.0, -1.0]).repeat_interleave(8))

    def __setstate__(self, state):
        super().__setstate__(state)
        if ray.is_initialized() and (context := ray.get_runtime_context()).get_actor_id():
            self.nb_calls = [0]
            with Path(self.notes, f"worker-{context.get_node_id()}-{os.getpid()}").open("a") as file:
                file.write("arrived")

    def forward(self, x):
        if self.nb_calls and not Path(self.notes, "killed").exists():
            self.nb_calls[0] += 1
            while len(list(Path(self.notes).glob("worker-*"))) < 2:
                time.sleep(0.05)
            if self.nb_calls[0] > 20:
                with contextlib.suppress(FileExistsError):
                    Path(self.notes, "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
        score = x.flatten(1) @ self.weight
        return torch.stack([-score, score], 1)
"""


@pytest.fixture(scope="module")
def cluster():
    """Two nodes of one CPU each, which this process has joined."""
    # The path of Ray's sockets must be short.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setenv("no_proxy", "*")
        with discreet_ray(on_loopback=True):
            nodes = cluster_utils.Cluster()
            try:
                for _ in range(2):
                    nodes.add_node(include_dashboard=False, resources={"TPU": 0})
                assert nodes.address.startswith("127.0.0.1:")
                with ray_session(nodes.address):
                    yield nodes
            finally:
                nodes.shutdown()


def label_of(pixels):
    return int(pixels[..., :2, :].sum(dtype=int) > pixels[..., 2:, :].sum(dtype=int))


def labelled_images(count):
    pixels = np.random.default_rng(0).integers(90, 166, (count, *SHAPE), np.uint8)
    return pixels / np.float32(255), np.array(list(map(label_of, pixels)))


def check_one_worker_died_and_each_got_the_model_once(notes):
    arrivals = list(notes.glob("worker-*"))
    assert (notes / "killed").exists()
    assert [path.read_text() for path in arrivals] == ["arrived"] * 3
    assert len({path.name.split("-")[1] for path in arrivals}) == 2


def test_an_assessment_that_loses_a_worker_matches_one_process(cluster, tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    model = wrap(plug_ins.load(f"{tmp_path}/mine.py:Mine")(str(tmp_path)), SHAPE, 2, defences=SmallNoise(0.02))
    x, y = labelled_images(260)
    here = assess(model, x, y, **SETTINGS)
    there = assess(model, x, y, out=tmp_path / "out", ray_address="auto", **SETTINGS)
    check_one_worker_died_and_each_got_the_model_once(tmp_path)
    assert 0 < there["white_box"].robust_accuracy < there.clean_accuracy
    assert there.images.tolist() == here.images.tolist()
    assert all(there[name].held.tolist() == figure.held.tolist() for name, figure in here.threat_models.items())


def test_a_study_that_loses_a_worker_matches_one_process(cluster, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODEL)
    x, y = labelled_images(16)
    np.savez(tmp_path / "images.npz", x=x, y=y)
    model = {"factory": f"{tmp_path}/mine.py:Mine", "input_shape": SHAPE, "args": {"notes": str(tmp_path)}}
    study = {"models": {"mine": model}, "data": tmp_path / "images.npz", "eps": "8/255", "shard_size": 4}
    study |= {"defences": "SND:0.02", "attacks": ["PGD", "Square"], "max_queries": 30, "draws": 3}
    here = run_study(study, tmp_path / "here", device="cpu")
    start = Pool.start
    # The workers must get the model and its class through Ray.
    monkeypatch.setattr(Pool, "start", lambda *args: start(*args) or (tmp_path / "mine.py").unlink())
    there = run_study(study, tmp_path / "there", device="cpu", ray_address="auto")
    check_one_worker_died_and_each_got_the_model_once(tmp_path)
    assert there.is_complete and records(there) == records(here)


def records(run):
    return {str(r.cell): {name: values.tolist() for name, values in r.columns.items()} for r in run.results}


def test_workers_keep_to_an_endpoints_limit(cluster):
    x, y = labelled_images(260)
    settings = {**SETTINGS, "max_queries": 2, "draws": 1, "ray_address": "auto", "workers": 1}
    with serving(flaky(lambda request: label_of(request.pixels), 200)) as server:
        endpoint = RemoteClassifier(server.url, SHAPE, nb_classes=2, max_calls=1500, max_wait=0.01)
        result = assess(endpoint, x, y, **settings)
    assert result.calls == endpoint.calls == len(server.requests) <= endpoint.max_calls == 1500
    assert result.stopped == "calls" and result.clean_accuracy == 1


def test_another_process_joins_by_the_address(cluster):
    script = "import sys; from art_vit.runs.cluster import ray_session\n"
    script += "with ray_session(sys.argv[1]) as ray: print(len(ray.nodes()))"
    assert subprocess.check_output([sys.executable, "-c", script, cluster.address], text=True).split()[-1] == "2"


def test_the_cluster_stays_on_loopback_and_has_no_dashboard(cluster):
    addresses, commands = set(), []
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            commands.extend(process.cmdline())
            addresses.update(end.ip for each in process.net_connections() for end in each[3:5] if end)
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
    assert any("raylet" in part for part in commands)
    assert not any(part.endswith("dashboard.py") for part in commands)


@pytest.mark.parametrize(("repeats", "deaths"), [(True, 3), (False, 1)])
def test_a_job_that_kills_its_worker_fails_alone(cluster, tmp_path, repeats, deaths):
    with ray_pool(RayOptions(address="auto", workers=1), repeats=repeats) as pool:
        pool.start(lambda number: number * 2 if number else (tmp_path / str(os.getpid())).touch() or os._exit(1))
        results = dict(pool.map([(0,), (1,)]))
    assert isinstance(results[0,], WorkerDied) and results[1,] == 2
    assert len(list(tmp_path.iterdir())) == deaths


# This comes last, since it ends the second node.
def test_the_job_of_a_lost_machine_goes_to_another(cluster, tmp_path):
    def work(number):
        (tmp_path / str(os.getpid())).touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return number * 2

    def jobs():
        yield from [(1,), (2,)]
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
        (tmp_path / "go").touch()

    with ray_pool(RayOptions(address="auto")) as pool:
        pool.start(work)
        assert dict(pool.map(jobs())) == {(1,): 2, (2,): 4}

import contextlib
import ipaddress
import os
import shutil
import subprocess
import sys

import pytest

from art_vit.runs.cluster import ray_session
from art_vit.runs.pool import Pool
from art_vit.studies import load_run, run_study

psutil = pytest.importorskip("psutil")
pytest.importorskip("ray")
pytestmark = pytest.mark.slow

# It waits until two workers each hold a shard, and then kills the first in the middle of its shard.
FACTORY = """
import os, signal, time
from pathlib import Path
import timm
from torch import nn

class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.vit = timm.create_model("local-dir:{folder}", pretrained=True)

    def forward(self, x):
        if os.getpid() != {driver}:
            notes = Path("{notes}")
            (notes / f"worker-{{os.getpid()}}").touch()
            while len(list(notes.glob("worker-*"))) < 2:
                time.sleep(0.05)
            try:
                (notes / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        return self.vit((x - 0.5) / 0.25)
"""


def test_two_workers_on_loopback_match_the_local_runner_though_one_is_killed(
    study, materials, tmp_path, records, monkeypatch
):
    files = shutil.copytree(materials, tmp_path / "files")
    (files / "mine.py").write_text(FACTORY.format(folder=files / "vit", driver=os.getpid(), notes=tmp_path))
    study["models"] = {"vit": {"factory": f"{files / 'mine.py'}:Mine", "input_shape": [3, 16, 16]}}
    study["defences"] = ["SND", "PRDrop"]
    local = records(run_study(study, tmp_path / "local", device="cpu"))
    addresses, commands, dispatch = set(), [], Pool.map

    def watched(*arguments):
        shutil.rmtree(files)  # The workers must get the model and its class through Ray.
        yield from dispatch(*arguments)
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                commands.extend(process.cmdline())
                addresses.update(end.ip for each in process.net_connections() for end in each[3:5] if end)

    monkeypatch.setattr(Pool, "map", watched)
    assert records(run_study(study, tmp_path / "ray", device="cpu", ray=True, workers=2)) == local
    assert (tmp_path / "killed").exists()
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
    assert any("raylet" in part for part in commands)
    assert not any(part.endswith("dashboard.py") for part in commands)


def test_another_process_joins_a_cluster_by_its_address(study, tmp_path, records):
    study["data"] = {**study["data"], "images": 4}
    local = run_study(study, tmp_path / "local", device="cpu")
    script = "import sys, art_vit.studies as s; s.run_study(s.load_run(sys.argv[1]).manifest['study'], sys.argv[2], "
    script += "ray_address=sys.argv[3], device='cpu')"
    with ray_session(None, 1) as ray:
        address = ray.get_runtime_context().gcs_address
        assert address.startswith("127.0.0.1:")
        subprocess.run([sys.executable, "-c", script, local.folder, tmp_path / "ray", address], check=True)
    assert records(load_run(tmp_path / "ray")) == records(local)

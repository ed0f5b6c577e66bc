import subprocess
import sys
from unittest import mock

import pytest
from art.attacks.evasion import FastGradientMethod
from typer.testing import CliRunner

from art_vit.cli import app
from art_vit.studies import load_run, run_study


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def quick(materials, tmp_path):
    sources = ["--model", materials / "vit", "--data", materials / "images.npz"]
    return ["run", *sources, "--attack", "FGSM", "--images", 4, "--eps", "8/255", "--out", tmp_path / "run"]


def test_a_quick_run_ends_in_a_report_that_can_be_rebuilt(quick, tmp_path):
    assert "vit, SND 0.02, FGSM" in invoke(*quick, "--defence", "SND", "--dry-run").output
    assert not (tmp_path / "run").exists()
    assert invoke(*quick, "--defence", "SND").exit_code == 0
    assert invoke("report", tmp_path / "run", "--out", tmp_path / "again").exit_code == 0
    assert (tmp_path / "again/results.json").read_bytes() == (tmp_path / "run/report/results.json").read_bytes()


def test_the_exit_status_and_the_report_tell_of_a_failed_cell(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(FastGradientMethod, "generate", lambda *args: 1 / 0)
    assert invoke(*quick).exit_code == 3
    assert "failed with ZeroDivisionError" in (tmp_path / "run/report/index.html").read_text()


def test_ctrl_c_says_how_to_go_on(quick, monkeypatch):
    monkeypatch.setattr(FastGradientMethod, "generate", mock.Mock(side_effect=KeyboardInterrupt))
    result = invoke(*quick)
    assert result.exit_code == 130
    assert "same command again to do the rest" in result.output


def test_a_study_file_takes_no_further_attacks(tmp_path):
    with pytest.raises(ValueError, match="Add them there"):
        invoke("run", tmp_path / "study.toml", "--attack", "PGD")


KILLED_WHILE_WRITING = """
import os, signal
import pyarrow.parquet as pq
from art_vit.cli import main

write, calls = pq.write_table, []

def dying(table, file, **options):
    calls.append(table)
    if len(calls) == 8:
        file.write(b"PAR1 half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    write(table, file, **options)

pq.write_table = dying
main()
"""


@pytest.mark.slow
def test_after_kill_9_the_same_command_gives_the_result_of_an_unbroken_run(materials, tmp_path, records):
    (study := tmp_path / "study.toml").write_text(
        f"""
        models = '{materials / "vit"}'
        data = {{ source = '{materials / "images.npz"}', clean_images = 4 }}
        defences = "PRDrop"
        attacks = ["Square", {{ name = "art:SquareAttack", max_iter = 3 }}]
        max_queries = 20
        shard_size = 4
        """
    )
    arguments = ["run", study, "--images", "8", "--out", tmp_path / "run"]
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, *arguments]).returncode == -9
    assert len(list(tmp_path.glob("run/cells/*/*.parquet"))) == 7
    assert invoke(*arguments).exit_code == 0
    resumed = load_run(tmp_path / "run")
    assert records(resumed) == records(run_study(resumed.manifest["study"], tmp_path / "unbroken"))

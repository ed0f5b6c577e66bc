import json
import subprocess
import sys

import pytest

from art_vit import assess
from art_vit.errors import UserError
from art_vit.files import locked
from art_vit.runs.folder import VERDICT_FILES, claimed, clear_verdict
from art_vit.studies import run_study

OUR_VERDICT = json.dumps({"format_version": 1, "met": True, "headline": "Met."})


def fill(folder, names, text="text"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()}


def test_an_assessment_that_fails_at_once_leaves_no_verdict_and_keeps_the_work(tmp_path):
    kept = {"progress/0123456789abcdef/0-8-0123456789abcdef/result.npz", "notes.txt"}
    fill(tmp_path, [*VERDICT_FILES, *kept])
    with pytest.raises(UserError):
        assess(None, [], [], eps=0.1, require="nonsense", out=tmp_path)
    assert files_in(tmp_path) == kept


def test_a_study_that_fails_at_once_leaves_no_report_and_keeps_the_work(tmp_path):
    kept = {"prepared/images-0123456789abcdef.json", "report/notes.txt"}
    fill(tmp_path, [*(f"report/{name}" for name in [*VERDICT_FILES, "results.json", "tables/summary.csv"]), *kept])
    with pytest.raises(UserError):
        run_study({"no_such_key": 1}, tmp_path)
    assert files_in(tmp_path) == kept


def test_a_verdict_that_was_copied_without_the_work_is_cleared(tmp_path):
    fill(tmp_path, VERDICT_FILES, OUR_VERDICT)
    clear_verdict(tmp_path)
    assert not files_in(tmp_path)


@pytest.mark.parametrize("kind", ["assessment", "run"])
def test_a_users_files_of_the_same_names_stay(tmp_path, kind):
    names = {*VERDICT_FILES, "progress/chart.png", "prepared/data.csv", "run.json", "report/index.html"}
    fill(tmp_path, names, "{}")
    clear_verdict(tmp_path)
    with pytest.raises(UserError, match=f"holds no {kind}"), claimed(tmp_path, kind):
        pass
    assert files_in(tmp_path) == names
    assert not list(tmp_path.glob(".*"))


def test_a_folder_that_another_run_holds_stays(tmp_path):
    fill(tmp_path, VERDICT_FILES, OUR_VERDICT)
    with locked(tmp_path):
        clear_verdict(tmp_path)
        with pytest.raises(UserError, match="Another run is using"), claimed(tmp_path, "assessment"):
            pass
    assert files_in(tmp_path) == set(VERDICT_FILES)


def test_clearing_imports_no_torch_and_makes_no_folder(tmp_path):
    code = "import sys, art_vit.runs.folder as f; f.clear_verdict(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "new"], check=True)
    assert not (tmp_path / "new").exists()

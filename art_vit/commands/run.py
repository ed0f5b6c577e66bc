"""`art-vit run` and `art-vit report`."""

import logging
import sys
from pathlib import Path
from typing import Any

from art_vit.commands import INCOMPLETE, INTERRUPTED, NOT_MET, Again, dry_run_status
from art_vit.opening.description import listed
from art_vit.plurals import counted
from art_vit.reports import write_report
from art_vit.reports.cautions import cautions
from art_vit.reports.findings import findings, scope
from art_vit.reports.next_steps import Commands
from art_vit.reports.study_verdict import study_verdict
from art_vit.studies import Run, dry_run, load_study, run_study
from art_vit.studies.schema import Study
from art_vit.studies.study_file import read_study


def described_study(content: Path | dict[str, Any], changes: dict[str, Any]) -> Study:
    # Replacing a file's requirements could open a gate that it holds shut.
    if "require" in changes and isinstance(content, Path):
        changes = {**changes, "require": [*listed(read_study(content).get("require", [])), *changes["require"]]}
    return load_study(content, **changes)


def run_and_report(study: Study, out: Path, again: Again, only_estimate: bool, **where: Any) -> int:
    """Return the exit status."""
    log = logging.getLogger("art_vit")
    handler = logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        if only_estimate:
            print(dry_run(study, device=where["device"]))
            return dry_run_status(bool(study.require))
        run = run_study(study, out, **where)
    except KeyboardInterrupt:
        print(f"\nStopped. Finished work is kept in {out}. Run the same command again to do the rest.", file=sys.stderr)
        return INTERRUPTED
    finally:
        log.removeHandler(handler)
    status = report_on(run, None, Commands(again))
    if run.failures:
        print(
            f"{len(run.failures)} of {counted(len(run.results), 'cell')} failed, and the warnings say why. Once "
            "that is mended, run the same command to try again.",
            file=sys.stderr,
        )
    return status or (INCOMPLETE if run.failures else 0)


def report_on(run: Run, out: Path | None, commands: Commands | None = None) -> int:
    """Write and print the report. Return the exit status that the requirements call for."""
    page = write_report(run, out, commands=commands)
    print(scope(run), *(f"{f.subject}: {f.headline} {f.detail}" for f in findings(run)), sep="\n\n")
    for text in cautions(run):
        print(f"Warning: {text}", file=sys.stderr)
    verdict = study_verdict(run, [])
    if verdict.checks:
        print("", verdict.headline, *verdict.checks, sep="\n")
    print(f"\nThe report is {page}")
    return NOT_MET if run.manifest["study"].get("require") and not verdict.met else 0

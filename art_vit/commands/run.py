"""`art-vit run`."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from art_vit.commands.again import again
from art_vit.commands.report import INCOMPLETE, INTERRUPTED, NOT_MET, dry_run_status, report_on
from art_vit.plurals import counted
from art_vit.reports.next_steps import Commands
from art_vit.studies import dry_run, load_study, run_study
from art_vit.studies.schema import Study


def described_study(content: Path | dict[str, Any], changes: dict[str, Any]) -> Study:
    # Replacing a file's requirements could open a gate that it holds shut.
    if "require" in changes and isinstance(content, Path):
        others = {key: value for key, value in changes.items() if key != "require"}
        changes = {**changes, "require": [*load_study(content, **others).require, *changes["require"]]}
    return load_study(content, **changes)


def run_and_report(study: Study, out: Path, *, only_estimate: bool, given: Mapping[str, Any], **where: Any) -> int:
    """Return the exit status. `given` is for `again`."""
    log = logging.getLogger("art_vit")
    handler = logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        if only_estimate:
            print(dry_run(study, device=where["device"]))
            return dry_run_status(study.require)
        run = run_study(study, out, **where)
    except KeyboardInterrupt:
        print(f"\nStopped. Finished work is kept in {out}. Run the same command again to do the rest.", file=sys.stderr)
        return INTERRUPTED
    finally:
        log.removeHandler(handler)
    verdict = report_on(run, None, Commands(again("run", given)))
    if run.failures:
        print(
            f"{len(run.failures)} of {counted(len(run.results), 'cell')} failed, and the warnings say why. Once "
            "that is mended, run the same command to try again.",
            file=sys.stderr,
        )
    if study.require and not verdict.met:
        return NOT_MET
    return INCOMPLETE if run.failures else 0

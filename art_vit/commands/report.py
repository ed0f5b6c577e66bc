"""`art-vit report`."""

import sys
from collections.abc import Sized
from pathlib import Path

from art_vit.reports import write_report
from art_vit.reports.cautions import cautions
from art_vit.reports.findings import findings, scope
from art_vit.reports.next_steps import Commands
from art_vit.reports.study_verdict import study_verdict
from art_vit.reports.verdict import Verdict
from art_vit.studies import Run, load_run

# The exit statuses beyond 0, 1 for an error and 2 for a mistyped command.
INCOMPLETE = 3
NOT_MET = 4
INTERRUPTED = 130


def dry_run_status(requirements: Sized) -> int:
    if not len(requirements):
        return 0
    print("A dry run checks no requirement. Leave out --dry-run to get a verdict.", file=sys.stderr)
    return NOT_MET


def report_on(run: Run | Path, out: Path | None, commands: Commands | None = None) -> Verdict:
    run = run if isinstance(run, Run) else load_run(run)
    page = write_report(run, out, commands=commands)
    print(scope(run), *(f"{f.subject}: {f.headline} {f.detail}" for f in findings(run)), sep="\n\n")
    for text in cautions(run):
        print(f"Warning: {text}", file=sys.stderr)
    verdict = study_verdict(run, [])
    if verdict.checks:
        print("", verdict.headline, *verdict.checks, sep="\n")
    print(f"\nThe report is {page}")
    return verdict

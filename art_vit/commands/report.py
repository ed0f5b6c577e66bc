"""`art-vit report`."""

import sys
from pathlib import Path

from art_vit.reports import write_report
from art_vit.reports.cautions import cautions
from art_vit.reports.findings import findings, scope
from art_vit.reports.next_steps import Commands
from art_vit.reports.study_verdict import study_verdict
from art_vit.reports.verdict import Verdict
from art_vit.studies import Run, load_run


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

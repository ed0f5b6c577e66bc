"""`art-vit run`."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from art_vit.commands.again import again
from art_vit.commands.report import report_on
from art_vit.estimators.remote import RemoteError
from art_vit.plurals import counted
from art_vit.reports.next_steps import Commands
from art_vit.studies import dry_run, load_study, run_study
from art_vit.studies.schema import Study

SOME_CELLS_FAILED = 3
NOT_MET = 4
INTERRUPTED = 130


def described_study(
    file: Path | None,
    *,
    models: list[str],
    data: str | None,
    defences: list[str],
    attacks: list[str],
    weights: str | None,
    **settings: Any,
) -> Study:
    changes = {key: value for key, value in settings.items() if value is not None}
    if file is not None:
        changes |= {"source": data} if data else {}
        if "require" in changes:
            # Replacing the file's requirements could open a gate that it holds shut.
            added = changes.pop("require")
            changes["require"] = [*load_study(file, **changes).require, *added]
        return load_study(file, **changes)
    named = {Path(weights).stem: {"source": models[0], "weights": weights}} if weights else models
    return load_study({"models": named, "data": data, "defences": defences, "attacks": attacks}, **changes)


def run_and_report(study: Study, out: Path, *, only_estimate: bool, given: Mapping[str, Any], **where: Any) -> int:
    """Return the exit status. `given` is for `again`."""
    log = logging.getLogger("art_vit")
    handler = logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        if only_estimate:
            print(dry_run(study, device=where["device"]))
            return 0
        run = run_study(study, out, **where)
    except RemoteError as error:
        raise OSError(str(error)) from None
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
    return NOT_MET if verdict.met is False else SOME_CELLS_FAILED * bool(run.failures)

"""Telling a run's folder from a user's, holding it, and clearing its verdict. This module imports no torch."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from art_vit.errors import UserError
from art_vit.files import FolderInUse, locked

Kind = Literal["assessment", "run"]
PROGRESS = "progress"
UNREADABLE = "unreadable-image.txt"
VERDICT_FILES = ("junit.xml", "summary.md", "index.html", "verdict.json")
_REPORT_FILES = ("tables/*.csv", "tables/*.md", "tables/*.tex", "figures/*.pdf", "results.json", *VERDICT_FILES)
_KEY = re.compile("[0-9a-f]{16}")


def clear_verdict(out: str | Path) -> None:
    """Remove an earlier assessment's verdict or study's report from `out`, so that none outlives a failed start.

    A folder that is missing, is not ours, or is held by another run stays as it is.
    """
    folder = Path(out).expanduser()
    if _holds(folder, "assessment") or _holds(folder, "run"):
        with suppress(FolderInUse), locked(folder):
            _remove_verdict(folder)


def check_usable(folder: Path, kind: Kind) -> None:
    """Refuse a folder that holds anything but a run of this kind."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give a folder for the {kind}.")
    if _visible_names(folder) and not _holds(folder, kind):
        raise UserError(f"{folder} is not empty and holds no {kind}. Choose another folder.")


@contextmanager
def claimed(folder: Path, kind: Kind) -> Iterator[None]:
    """Hold the folder for a run of this kind, with its earlier verdict removed."""
    check_usable(folder, kind)
    with locked(folder):
        # This marks the folder as ours, whatever the user then puts beside it.
        (folder / (PROGRESS if kind == "assessment" else "prepared")).mkdir(exist_ok=True)
        _remove_verdict(folder)
        yield


def _remove_verdict(folder: Path) -> None:
    stale = [folder / name for name in VERDICT_FILES] if _holds(folder, "assessment") else []
    if _holds(folder, "run"):
        stale += [path for pattern in _REPORT_FILES for path in (folder / "report").glob(pattern)]
    for path in stale:
        path.unlink(missing_ok=True)


def _holds(folder: Path, kind: Kind) -> bool:
    """Whether we wrote the folder. Users have files of the same names, so the content decides."""
    if kind == "assessment":
        return _is_store(folder / PROGRESS) or _has_keys(folder / "verdict.json", {"format_version", "met", "headline"})
    return (
        _is_store(folder / "prepared")
        or (folder / UNREADABLE).is_file()
        or _has_keys(folder / "run.json", {"format_version", "cells"})
    )


def _is_store(folder: Path) -> bool:
    names = _visible_names(folder)
    return folder.is_dir() and (not names or any(map(_KEY.search, names)))


def _has_keys(path: Path, keys: set[str]) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and keys <= content.keys()


def _visible_names(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("[!.]*")]

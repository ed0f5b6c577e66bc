"""Reading users' text, writing so that a crash leaves the old files or the new, and locking a run's folder."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from art_vit.errors import UserError

LOCK = ".run.lock"


class FolderInUse(UserError):
    """Another run holds the folder's lock."""


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a file that a user wrote."""
    if path.stat().st_size > max_bytes:
        raise UserError(f"{path} is larger than the {max_bytes:,} bytes that such a file may have.")
    with suppress(UnicodeDecodeError):
        text = path.read_text(encoding="utf-8-sig")
        if "\0" not in text:  # UTF-16 without its mark can pass for UTF-8.
            return text
    raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and hold it, or raise `FolderInUse`. The operating system frees the lock when its holder dies."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK, timeout=0).acquire()
    except filelock.Timeout:
        raise FolderInUse(f"Another run is using {folder}. Wait for it, or choose another folder.") from None
    with lock:
        yield


@contextmanager
def drafted(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` if the block ends well.

    :param suffix: The draft's suffix, for a library that picks the format by it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial{suffix}")
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        # A full disk names no file, and the draft means nothing to the user.
        raise OSError(error.errno, f"{error.strerror}. Free some space or choose another folder", str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield an open file, which takes the place of `path` if the block ends well."""
    with drafted(path) as draft, draft.open("wb") as file:
        yield file


@contextmanager
def replacing_files(folder: Path, last: str) -> Iterator[Path]:
    """Yield an empty folder, whose files then take their places in `folder`, all or none. Other files there stay.

    :param last: The name of the file that makes the others usable. It leaves first and arrives last.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new = work / "new"
    old = work / "old"
    try:
        new.mkdir()
        yield new
        _move_in(new, folder, old, last)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        # Earlier files that could not be put back are not thrown away.
        shutil.rmtree(new if any(path.is_file() for path in old.rglob("*")) else work, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def _move_in(new: Path, folder: Path, old: Path, last: str) -> None:
    names = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
    names.sort(key=lambda name: (name.name != last, len(name.parts)))
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder. Save the model somewhere else.")
        # safetensors makes its files readable by their owner alone, whatever the umask.
        shutil.copymode(new / last, new / name)
        _flush(new / name)
    moves = [(folder / name, old / name) for name in names if os.path.lexists(folder / name)]
    moves += [(new / name, folder / name) for name in reversed(names)]
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())

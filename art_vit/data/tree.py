"""A folder's contents, listed when first needed, without what tools leave behind."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from .errors import reading

# HEIC is listed so that a phone's photographs are reported when Pillow cannot read them, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif"),
)
_STRAY_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
# The files that mark a run folder, and a saved model. Their pictures and tables are results, not data.
_OUTPUT_MARKS = (("run.json",), (".run.lock",), ("config.json", "model.safetensors"), ("config.json", "checkpoint.pt"))


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


class Folder:
    def __init__(self, path: Path, parent: "Folder | None" = None) -> None:
        self.path = path
        self.name = path.name
        self._ancestors: tuple[Path, ...] = (*(parent._ancestors if parent else ()), path.resolve())

    @cached_property
    def _entries(self) -> "dict[str, Folder | None]":
        """The visible entries in sorted order; None stands for a file. Links are followed, except back up."""
        with reading(self.path, "Make the folder readable."), os.scandir(self.path) as listing:
            visible = [entry for entry in listing if not entry.name.startswith(".") and entry.name not in _STRAY_NAMES]
        entries: dict[str, Folder | None] = {}
        for entry in sorted(visible, key=lambda entry: entry.name):
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                entries[entry.name] = None
            elif Path(entry).resolve() not in self._ancestors and not _is_output(Path(entry)):
                entries[entry.name] = Folder(Path(entry), self)
        return entries

    @property
    def files(self) -> list[str]:
        return [name for name, folder in self._entries.items() if folder is None]

    @cached_property
    def folders(self) -> "dict[str, Folder]":
        """The sub-folders that hold images, at any depth."""
        below = self._entries.items()
        return {name: folder for name, folder in below if folder and any(map(is_image, folder.files_below()))}

    @property
    def has_loose_images(self) -> bool:
        return any(map(is_image, self.files))

    def files_below(self, *, into_image_folders: bool = True) -> Iterator[str]:
        """The relative path of every visible file."""
        for name, folder in self._entries.items():
            if folder is None:
                yield name
            elif into_image_folders or name not in self.folders:
                yield from (f"{name}/{file}" for file in folder.files_below())

    @cached_property
    def images(self) -> list[str]:
        return list(filter(is_image, self.files_below()))


def _is_output(folder: Path) -> bool:
    return any(all(os.path.isfile(folder / name) for name in marks) for marks in _OUTPUT_MARKS)

"""A folder's contents, listed when first needed, without what tools leave behind, and the search for an image."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from art_vit.spelling import composed, writable

from .errors import DataError, reading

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

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for image in self.images:
            name = composed(posixpath.basename(image))
            by_name[name].append(image)
            by_name[posixpath.splitext(name)[0]].append(image)
        return dict(by_name)

    def matches(self, cell: str) -> list[str]:
        """The images below whose path ends as a table's `cell` does, with or without the extension."""
        wanted = composed(posixpath.normpath(cell.replace("\\", "/")))
        found = self._by_name.get(posixpath.basename(wanted), [])
        parent = posixpath.dirname(wanted)
        if not parent:
            return found
        return [image for image in found if composed((self.path / image).parent.as_posix()).endswith(f"/{parent}")]

    def names_image(self, cell: str) -> bool:
        return is_image(cell) or bool(self.matches(cell))

    def find(self, cell: str, start: Path, place: str) -> Path:
        """The file at the path `cell` from `start`, else the one image whose path ends so."""
        file = Path(cell.replace("\\", "/")).as_posix()  # Windows separates folders by backslashes
        for spelling in (file, unicodedata.normalize("NFC", file), unicodedata.normalize("NFD", file)):
            if os.path.isfile(start / spelling):
                return start / spelling
        found = self.matches(cell)
        if len(found) > 1:
            raise DataError(f"{place}: {cell!r} may be {found[0]!r} or {found[1]!r}. Give its path from {start}.")
        if found:
            return self.path / found[0]
        odd = next((image for image in self.images if writable(image) != image), None)
        raise DataError(
            f"{place}: there is no file {file!r} in {start}. "
            "Give the image's path from that folder, with its extension, or delete the row."
            + (f" The name of {odd} is not in UTF-8, so no table can give it: rename the file." if odd else "")
        )


def _is_output(folder: Path) -> bool:
    return any(all(os.path.isfile(folder / name) for name in marks) for marks in _OUTPUT_MARKS)

"""The files around a folder of images that may hold its labels."""

import posixpath
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from art_vit.spelling import bare, composed

from .errors import reading
from .request import FILE_HEADINGS, is_id_heading
from .splits import split_hinted
from .tables import TABLE_SUFFIXES
from .tree import Folder, is_image

SHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_SIDECAR_SUFFIXES = (".txt", ".cls", ".xml", ".json")
_SAYS_LABELS = re.compile(r"(label|annot|ground.?truth|target|^y[._]).*(txt|csv|tsv|jsonl?|npy|npz|mat|xml|pkl|pt)$")
# Prose, and the table of made-up labels that a competition ships for its test images.
_NOT_LABELS = re.compile("readme|licen[cs]e|credits|sample.?sub")


class Surroundings:
    """`trail` leads from the folder that the user named to the one that holds the classes or the images."""

    def __init__(self, trail: list[Folder], split_folder: Folder | None) -> None:
        self.root = trail[0]
        self.folder = trail[-1]
        self.split_folder = split_folder
        self._trail = trail

    @cached_property
    def _files(self) -> list[Path]:
        """What is not an image, in the folder and beside the way to it, unless it belongs to another split."""
        files = [self.folder.path / file for file in self.folder.files_below() if not is_image(file)]
        for above in self._trail[:-1]:
            files += [above.path / file for file in above.files_below(into_image_folders=False) if not is_image(file)]
        own = split_hinted(self.split_folder.name) if self.split_folder else None
        files = [file for file in files if not _NOT_LABELS.match(file.name.lower())]
        return [file for file in files if not own or self.is_in_split(file) or self.split_of(file) in (None, own)]

    def name(self, file: Path) -> str:
        return file.relative_to(self.root.path).as_posix()

    def split_of(self, file: Path) -> str | None:
        """The split that the path of `file` suggests, as in `train.csv` or `labels/val/a.txt`."""
        parts = self.name(file).split("/") if file.is_relative_to(self.root.path) else [file.name]
        if len(parts) > 1 and self.folder.matches(file.stem):  # named after an image, which may be called anything
            parts.pop()
        return next(filter(None, map(split_hinted, reversed(parts))), None)

    def is_in_split(self, file: Path) -> bool:
        return self.split_folder is not None and file.is_relative_to(self.split_folder.path)

    @cached_property
    def sidecars(self) -> dict[str, list[Path]]:
        """The files that are named after each image, as in YOLO's `labels/` and Pascal VOC's `Annotations/`."""
        found = defaultdict(list)
        for file in self._files:
            if file.suffix.lower() in _SIDECAR_SUFFIXES:
                for image in self.folder.matches(file.stem) if not is_image(file.stem) else []:
                    found[image].append(file)
        return dict(found)

    def tables(self) -> list[Path]:
        """The tables that name the images."""
        sidecars = {file for files in self.sidecars.values() for file in files}
        tables = [file for file in self._files if file.suffix.lower() in TABLE_SUFFIXES and file not in sidecars]
        return [table for table in tables if not is_image(table.stem) and self._names_images(table)]

    def unreadable(self) -> list[Path]:
        """Files that may well hold the labels, although they cannot be matched to the images."""
        near = [file for file in self._files if not self.split_folder or self.split_of(file) or self.is_in_split(file)]
        return [
            file for file in near if file.suffix.lower() in SHEET_SUFFIXES or _SAYS_LABELS.search(file.name.lower())
        ]

    def _names_images(self, table: Path) -> bool:
        if table.suffix.lower() == ".parquet":
            return True
        # Only a search: a table in another encoding is found here, and gets its cure when it is read.
        with reading(table, "Make it readable, or move it away."):
            lines = table.read_text(encoding="utf-8", errors="ignore").replace("\0", "").splitlines()
        cells = {cell.strip() for line in lines for cell in (*re.split(r'[,;\t|"]', line), *line.split()[:1])}
        has_ids = any(bare(cell) in FILE_HEADINGS or is_id_heading(cell) for cell in cells if len(cell) < 20)
        names = {posixpath.basename(composed(cell).replace("\\", "/")) for cell in cells}
        named = {name for name in names if (has_ids or not name.isdigit()) and self.folder.matches(name)}
        if table.suffix.lower() not in (".txt", ".json") and any(map(is_image, named)):
            return True
        # Prose may mention an image, and any word may be one's name without the extension.
        images = {image for name in named for image in self.folder.matches(name)}
        return 2 * len(images) >= max(1, min(len(self.folder.images), sum(map(bool, lines))))

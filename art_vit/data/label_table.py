"""Images that a table lists with their labels."""

import os
import unicodedata
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from art_vit.spelling import bare

from .dataset import Dataset
from .errors import DataError
from .folders import ImageFiles
from .labels import WORDNET_ID, Labelling, several_labels, whole_number
from .layout import plainly_splits
from .request import FILE_HEADINGS, OR_NONE, Request, choose_labels, is_id_heading, may_hold_labels, usual_label_heading
from .tables import HEADER_CURE, Record, Table, read_table
from .tree import Folder

_TRUE_FALSE = {"true": 1, "false": 0}


class Row(NamedTuple):
    place: str
    image: Path
    label: str


class LabelTable:
    """A table, with the columns that hold its files and its splits."""

    def __init__(self, path: Path, folder: Folder) -> None:
        self.path = path
        self._table = table = read_table(path, folder.names_image)
        if not table.records:
            raise DataError(f"{path}: lists no images. Add a row such as 'cat.jpg,281' for each.")
        self._file_column = _find_file_column(table, folder)
        self._split_column = _column_called(table, "split")
        taken = (self._file_column, self._split_column)
        self._others = {column: heading for column, heading in enumerate(table.headings) if column not in taken}
        self._filled = [column for column in self._others if any(record.cells[column] for record in table.records)]
        self._candidates = {
            column: self._others[column] for column in self._filled if may_hold_labels(self._others[column])
        }

    @property
    def has_splits(self) -> bool:
        return self._split_column is not None

    @property
    def may_hold_labels(self) -> bool:
        return bool(self._candidates)

    def rows(self, request: Request, folder: Folder, *, vouched: bool = False) -> list[Row]:
        """The rows of the wanted split. `vouched` says that the user gave this table as the labels."""
        records = self._table.records
        if self._split_column is not None:
            splits = [self._split_of(record, self._split_column) for record in records]
            chosen = request.choose_split(set(splits), self.path)
            records = [record for record, split in zip(records, splits, strict=True) if split == chosen]
        rows: dict[Path, Row] = {}
        for record, label in zip(records, self._labels(records, request, vouched), strict=True):
            file = self._cell(record, self._file_column, "file")
            place = f"{self.path}, {record.place}"
            image = folder.find(file, self.path.parent, place)
            if first := rows.get(image):
                cause = "Several labels for one image are not supported. " if first.label != label else ""
                raise DataError(f"{place}: {file!r} is already on {first.place}. {cause}Delete one of the rows.")
            rows[image] = Row(record.place, image, label)
        return list(rows.values())

    def stated_splits(self, folder: Folder) -> dict[Path, str]:
        """The split of each image that is there and has one."""
        found: dict[Path, str] = {}
        if self._split_column is None:
            return found
        for record in self._table.records:
            with suppress(DataError):
                image = folder.find(self._cell(record, self._file_column, "file"), self.path.parent, record.place)
                found[Path(os.path.normpath(image))] = self._split_of(record, self._split_column)
        return found

    def labelling(self, rows: list[Row], request: Request) -> Labelling:
        def locate(index: int) -> str:
            return f"{self.path}, {rows[index].place}"

        texts = [row.label for row in rows]
        if request.ignores_labels:
            return Labelling()
        if request.labels is None and self._is_one_hot:
            # Its headings name the classes that a split lacks too. Roboflow adds one for images without a class.
            names = [name for name in self._candidates.values() if bare(name) != "unlabeled" or name in texts]
            position = {name: position for position, name in enumerate(names)}
            return request.model.from_indices(np.array([position[text] for text in texts]), locate, names)
        return request.model.from_cells(texts, locate)

    def _split_of(self, record: Record, column: int) -> str:
        return unicodedata.normalize("NFKC", self._cell(record, column, "split")).lower().rstrip(".")

    def _labels(self, records: list[Record], request: Request, vouched: bool) -> list[str]:
        if request.ignores_labels:
            return [""] * len(records)
        if request.labels is None and self._is_one_hot:
            return [self._marked(record) for record in records]
        column = self._label_column(request.labels, vouched)
        return [self._cell(record, column, "label") for record in records]

    def _label_column(self, wanted: str | None, vouched: bool) -> int:
        table = self._table
        headings = list(self._others.values())
        if wanted is None and not usual_label_heading(headings):
            unnamed = bare(table.headings[self._file_column]) not in FILE_HEADINGS
            filled = self._filled
            if len(filled) == 1 and (table.header_place is None or (vouched and unnamed)):
                return filled[0]
            wordnet = [column for column in filled if WORDNET_ID.fullmatch(table.records[0].cells[column])]
            if len(wordnet) == 1 and table.header_place is None:
                return wordnet[0]
        heading = choose_labels(headings, wanted, self.path, f"Or {HEADER_CURE[0].lower()}{HEADER_CURE[1:]} ")
        if heading is None:
            raise DataError(f"{self.path}: has no column of labels. {HEADER_CURE} {OR_NONE}")
        if wanted is None or headings.count(heading) > 1:
            _column_called(table, bare(heading))  # refuses twins
        return table.headings.index(heading)

    @cached_property
    def _is_one_hot(self) -> bool:
        """Whether there is a column of zeros and ones for each class, give or take a slip that `_marked` reports."""
        table = self._table
        if len(self._candidates) < 2 or table.header_place is None or usual_label_heading(table.headings):
            return False
        slips = [sum(_mark(each.cells[column]) is None for each in table.records) for column in self._candidates]
        return max(slips) <= max(len(table.records) > 2, len(table.records) // 10)

    def _marked(self, record: Record) -> str:
        place = f"{self.path}, {record.place}"
        for column, heading in self._candidates.items():
            if _mark(record.cells[column]) is None:
                raise DataError(
                    f"{place}: {heading!r} is {record.cells[column]!r}, not 0 or 1. "
                    "Correct it, or set labels to the column to read."
                )
        marked = [heading for column, heading in self._candidates.items() if _mark(record.cells[column])]
        if len(marked) > 1:
            raise several_labels(f"{place}, {record.cells[self._file_column]}", marked)
        if not marked:
            raise DataError(f"{place}: no class is marked with 1. Mark one, or set labels to the column to read.")
        return marked[0]

    def _cell(self, record: Record, column: int, field: str) -> str:
        if not record.cells[column]:
            shown = ",".join(record.cells)[:80]
            raise DataError(
                f"{self.path}, {record.place}: the {field} is missing in {shown!r}. Fill it in or delete the row."
            )
        return record.cells[column]


def open_label_table(path: Path, request: Request) -> Dataset:
    folder = Folder(path.parent)
    table = LabelTable(path, folder)
    rows = table.rows(request, folder, vouched=True)
    if not table.has_splits:
        rows = _in_one_split(rows, path, request)
    return images_of(rows, path.parent, table.labelling(rows, request))


def _in_one_split(rows: list[Row], table: Path, request: Request) -> list[Row]:
    """Where the folders at some depth of the rows' paths are splits, return the rows of the wanted one."""
    paths = (Path(os.path.relpath(row.image, table.parent)).parent.parts for row in rows)
    for folders in zip(*paths, strict=False):
        names = set(folders)
        if len(names) > 1 and plainly_splits(names, request.model):
            chosen = request.choose_split(names, table)
            return [row for row, folder in zip(rows, folders, strict=True) if folder == chosen]
    return rows


def images_of(rows: list[Row], root: Path, labelling: Labelling) -> Dataset:
    paths = (row.image.relative_to(root) if row.image.is_relative_to(root) else row.image for row in rows)
    return ImageFiles(root, [path.as_posix() for path in paths], labelling)


def _mark(cell: str) -> int | None:
    number = _TRUE_FALSE.get(cell.lower(), whole_number(cell))
    return number if number in (0, 1) else None


def _column_called(table: Table, heading: str) -> int | None:
    columns = [column for column, each in enumerate(table.headings) if bare(each) == heading]
    if len(columns) > 1:
        raise DataError(f"{table.path}, {table.header_place}: two columns are called {heading!r}. Rename one.")
    return columns[0] if columns else None


def _find_file_column(table: Table, folder: Folder) -> int:
    for heading in FILE_HEADINGS:
        if (column := _column_called(table, heading)) is not None:
            return column
    # Numbers may be labels or row numbers, so a column of them must be called an id.
    found = [
        column
        for column, cell in enumerate(table.records[0].cells)
        if folder.names_image(cell) and (not cell.isdigit() or is_id_heading(table.headings[column]))
    ]
    if not found:
        raise DataError(f"{table.path}: no column names the images. {HEADER_CURE}")
    return max(found, key=lambda column: len({record.cells[column] for record in table.records}))

"""Images that a CSV file lists with their labels."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .dataset import Dataset
from .errors import DataError, reading
from .folders import ImageFiles, is_image
from .labels import ModelClasses
from .splits import choose_split

# Headings are compared in lower case, without spaces or punctuation. Of several, the earliest here wins.
_FILE_HEADINGS = (
    "file",
    "filename",
    "filepath",
    "path",
    "imagepath",
    "imagefile",
    "imagename",
    "image",
    "img",
    "imageid",
)
_LABEL_HEADINGS = (
    "label",
    "labels",
    "truelabel",
    "class",
    "classid",
    "classindex",
    "classname",
    "wnid",
    "category",
    "target",
)
_DELIMITERS = ",;\t|"


class _Layout(NamedTuple):
    delimiter: str
    lines_before_rows: int
    headings: list[str]


class _Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str


def open_label_table(path: Path, split: str | None, model: ModelClasses) -> Dataset:
    with reading(path, "Save it as 'CSV UTF-8'.", UnicodeDecodeError):
        lines = list(io.StringIO(path.read_text(encoding="utf-8-sig")))
    rows = list(_read_rows(path, lines, _find_layout(path, lines)))
    if not rows:
        raise DataError(f"{path}: lists no images. Add a row such as 'cat.jpg,281' for each.")
    if any(row.split for row in rows):
        chosen = choose_split({row.split for row in rows}, split, path)
        rows = [row for row in rows if row.split == chosen]
    _check_files(path, rows)
    labelling = model.from_text([row.label for row in rows], lambda index: f"{path}, line {rows[index].line}")
    return ImageFiles(path.parent, [row.file for row in rows], labelling)


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _find_layout(path: Path, lines: list[str]) -> _Layout:
    """Find the header, below any title. Its delimiter is the one that sets a file and a label column apart."""
    header_seen = False
    for number, line in enumerate(lines):
        readings = {}
        for delimiter in _DELIMITERS:
            with reading(f"{path}, line {number + 1}", "Save the table as CSV.", csv.Error):
                readings[delimiter] = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        for delimiter, cells in readings.items():
            headings = [_heading(cell) for cell in cells]
            if set(headings) & set(_FILE_HEADINGS) and set(headings) & set(_LABEL_HEADINGS):
                return _Layout(delimiter, number + 1, headings)
            if not header_seen and len(cells) == 2 and is_image(cells[0].strip()):  # two columns need no header
                return _Layout(delimiter, number, ["file", "label"])
        split_cells = [cell.strip() for cells in readings.values() if len(cells) > 1 for cell in cells]
        if any(map(is_image, split_cells)):  # a row of data must not pass for a title
            break
        header_seen |= any(_heading(cell) in _FILE_HEADINGS for cell in split_cells)
    raise DataError(
        f"{path}: no line names a 'file' and a 'label' column. Start the table with the header 'file,label', "
        "and separate the columns by commas, semicolons or tabs."
    )


def _find_column(path: Path, layout: _Layout, accepted: tuple[str, ...]) -> int | None:
    for heading in accepted:
        if layout.headings.count(heading) > 1:
            raise DataError(f"{path}, line {layout.lines_before_rows}: two columns are called {heading!r}. Rename one.")
        if heading in layout.headings:
            return layout.headings.index(heading)
    return None


def _read_rows(path: Path, lines: list[str], layout: _Layout) -> Iterator[_Row]:
    wanted = {"file": _FILE_HEADINGS, "label": _LABEL_HEADINGS, "split": ("split",)}
    columns = {
        field: column
        for field, accepted in wanted.items()
        if (column := _find_column(path, layout, accepted)) is not None
    }
    for line, cells in _read_cells(path, lines, layout):
        if not any(cells) or [_heading(cell) for cell in cells] == layout.headings:  # joined tables repeat the header
            continue
        if (
            cells[0].startswith("#")
            and not os.path.isfile(path.parent / cells[0])
            and not any(map(is_image, cells[1:]))
        ):
            continue
        if any(cells[len(layout.headings) :]):
            raise DataError(
                f"{path}, line {line}: has {len(cells)} cells for {len(layout.headings)} columns. "
                f"Put double quotes around a value that contains {layout.delimiter!r}."
            )
        values = {field: cells[column] if column < len(cells) else "" for field, column in columns.items()}
        for field, value in values.items():
            if not value:
                shown = layout.delimiter.join(cells)[:80]
                raise DataError(
                    f"{path}, line {line}: the {field} is missing in {shown!r}. Fill it in or delete the row."
                )
        file = _as_on_disk(path.parent, values["file"])
        yield _Row(line, file, values["label"], values.get("split", "").lower())


def _as_on_disk(folder: Path, file: str) -> str:
    """Windows separates folders by backslashes, and macOS stores an accent apart from its letter."""
    file = Path(file.replace("\\", "/")).as_posix()
    spellings = (file, unicodedata.normalize("NFC", file), unicodedata.normalize("NFD", file))
    return next((spelling for spelling in spellings if os.path.isfile(folder / spelling)), file)


def _read_cells(path: Path, lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Each record below the header, with the number of its first line."""
    body = (line.rstrip(" \n") + "\n" for line in lines[layout.lines_before_rows :])
    # Without strict, a quote that is never closed swallows the rows below it.
    reader = csv.reader(body, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = layout.lines_before_rows + reader.line_num + 1
        with reading(f"{path}, line {line}", "Close each double quote right at the end of its cell.", csv.Error):
            cells = next(reader, None)
        if cells is None:
            return
        yield line, [cell.strip() for cell in cells]


def _check_files(path: Path, rows: list[_Row]) -> None:
    first_lines: dict[str, int] = {}
    for row in rows:
        if not os.path.isfile(path.parent / row.file):
            raise DataError(
                f"{path}, line {row.line}: there is no file {row.file!r} in {path.parent}. "
                "Give the image's path from that folder, with its extension, or delete the row."
            )
        if (first := first_lines.setdefault(row.file, row.line)) != row.line:
            raise DataError(
                f"{path}, line {row.line}: {row.file!r} is already on line {first}. Delete one of the rows."
            )

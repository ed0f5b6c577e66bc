"""From a CSV, text, JSON or Parquet file to headings and rows of text."""

import csv
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from art_vit.plurals import counted
from art_vit.spelling import bare

from .errors import DataError, reading
from .request import FILE_HEADINGS, OR_NONE, is_label_heading
from .tree import is_image

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".jsonl", ".ndjson", ".json", ".parquet")
HEADER_CURE = "Start the table with the header 'file,label', and separate the columns by commas, semicolons or tabs."
_DELIMITERS = ",;\t|"


class Record(NamedTuple):
    place: str  # such as "line 3"
    cells: list[str]  # one for each heading


class Table(NamedTuple):
    path: Path
    headings: list[str]  # "1", "2" and so on where there is no header
    header_place: str | None
    records: list[Record]


class _Layout(NamedTuple):
    delimiter: str
    lines_before_rows: int
    headings: list[str]
    has_header: bool = True


def read_table(path: Path, names_image: Callable[[str], bool]) -> Table:
    """Read the table at `path`. `names_image` tells a row of data from a title or a header."""
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise DataError(f"{path}: labels are not read from this kind of file. Save it as CSV. {OR_NONE}")
    if suffix == ".parquet":
        from .parquet import read_rows

        return _from_objects(path, {f"row {number}": row for number, row in enumerate(read_rows(path))})
    encoding = "'CSV UTF-8'" if suffix in TEXT_SUFFIXES else "UTF-8"
    with reading(path, f"Save it as {encoding}.", UnicodeDecodeError):
        text = path.read_text(encoding="utf-8-sig")
    lines = list(io.StringIO(text))
    if suffix == ".json":
        content = _parse_json(text, path)
        if isinstance(content, dict) and any(map(names_image, content)):
            content = [
                {"file": file, **(value if isinstance(value, dict) else {"label": value})}
                for file, value in content.items()
            ]
        if not isinstance(content, list):
            raise _not_a_list(path)
        return _from_objects(path, {f"entry {number}": each for number, each in enumerate(content, 1)})
    if suffix not in TEXT_SUFFIXES:
        filled = [(f"line {number}", line) for number, line in enumerate(lines, 1) if line.strip()]
        return _from_objects(path, {place: _parse_json(line, f"{path}, {place}") for place, line in filled})
    layout = _find_layout(path, lines, names_image)
    header_place = f"line {layout.lines_before_rows}" if layout.has_header else None
    return Table(path, layout.headings, header_place, list(_read_records(path, lines, layout)))


def _parse_json(text: str, place: object) -> object:
    with reading(place, "Correct the JSON.", ValueError, RecursionError):
        return json.loads(text)


def _not_a_list(place: object) -> DataError:
    return DataError(
        f'{place}: is not a list of entries such as {{"file": "a.jpg", "label": 1}}. Save it so, or as CSV. {OR_NONE}'
    )


def _from_objects(path: Path, objects: dict[str, Any]) -> Table:
    for place, entry in objects.items():
        if not isinstance(entry, dict):
            raise _not_a_list(f"{path}, {place}")
    headings = list(dict.fromkeys(key for entry in objects.values() for key in entry))
    records = [Record(place, [_as_cell(entry.get(key)) for key in headings]) for place, entry in objects.items()]
    return Table(path, headings, "its keys", records)


def _as_cell(value: object) -> str:
    if isinstance(value, list):  # written as several labels are in a CSV cell
        return "|".join(map(str, value))
    return "" if value is None else str(value).strip()


def _find_layout(path: Path, lines: list[str], names_image: Callable[[str], bool]) -> _Layout:
    """Find the header, below any title. Its delimiter is the one that sets a file and a label column apart."""
    for number, readings in enumerate(_readings(path, lines, _DELIMITERS)):
        for delimiter, cells in readings.items():
            if _has_file_heading(cells) and any(map(is_label_heading, cells)):
                return _Layout(delimiter, number + 1, cells)
        if any(is_image(cell) for cells in readings.values() if len(cells) > 1 for cell in cells):
            break  # a row of data must not pass for a title
    return _layout_of_first_row(path, lines, names_image)


def _layout_of_first_row(path: Path, lines: list[str], names_image: Callable[[str], bool]) -> _Layout:
    """Where the headings are unusual or absent, the first row that names an image shows the layout."""
    above: dict[str, list[_Layout]] = {delimiter: [] for delimiter in _DELIMITERS + " "}
    for number, readings in enumerate(_readings(path, lines, _DELIMITERS + " ")):
        for delimiter, cells in readings.items():
            # A title has spaces too, so there the image must come first.
            if len(cells) > 1 and any(map(names_image, cells[:1] if delimiter == " " else cells)):
                named = [header for header in above[delimiter] if _has_file_heading(header.headings)]
                fitting = [header for header in above[delimiter] if len(header.headings) == len(cells)]
                numbered = _Layout(delimiter, number, [str(column + 1) for column in range(len(cells))], False)
                return (named or fitting or [numbered])[-1]
        if is_image(line := lines[number].strip()) and not line.startswith("#"):  # a mere list of files
            return _Layout("\t", number, ["1"], False)
        for delimiter, cells in readings.items():
            if sum(map(bool, cells)) > 1:
                above[delimiter].append(_Layout(delimiter, number + 1, cells))
    if any(names_image(line.strip()) for line in lines[:2]):  # a list of files without their extensions
        return _Layout("\t", 0, ["file"], False)
    raise DataError(f"{path}: no line names a 'file' and a 'label' column. {HEADER_CURE}")


def _readings(path: Path, lines: list[str], delimiters: str) -> Iterator[dict[str, list[str]]]:
    """The cells of each line, as each delimiter would cut it."""
    for number, line in enumerate(lines, 1):
        with reading(f"{path}, line {number}", "Save the table as CSV.", csv.Error):
            readers = {
                each: csv.reader([line.rstrip(" \n")], delimiter=each, skipinitialspace=True) for each in delimiters
            }
            readings = {each: [cell.strip() for cell in next(reader, [])] for each, reader in readers.items()}
        yield readings


def _has_file_heading(cells: list[str]) -> bool:
    return any(bare(cell) in FILE_HEADINGS for cell in cells)


def _read_records(path: Path, lines: list[str], layout: _Layout) -> Iterator[Record]:
    width = len(layout.headings)
    header = [bare(heading) for heading in layout.headings]
    for line, cells in _read_cells(path, lines, layout):
        repeats_header = layout.has_header and [bare(cell) for cell in cells] == header  # as in joined tables
        if not any(cells) or repeats_header:
            continue
        if (
            cells[0].startswith("#")
            and not os.path.isfile(path.parent / cells[0])
            and not any(map(is_image, cells[1:]))
        ):
            continue
        if any(cells[width:]):
            raise DataError(
                f"{path}, line {line}: has {counted(len(cells), 'cell')} for {counted(width, 'column')}. Put double "
                f"quotes around a value that contains {layout.delimiter!r}. Several labels for one image are not "
                "supported."
            )
        yield Record(f"line {line}", (cells + [""] * width)[:width])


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

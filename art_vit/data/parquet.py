"""Parquet files in Hugging Face's layout: a column of encoded images and a column of labels."""

import json
import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from art_vit.spelling import words

from .dataset import Dataset
from .decoding import decode_image
from .errors import DataError, reading
from .labels import Labelling, ModelClasses, from_one_hot, several_labels
from .request import Request, choose_labels
from .splits import split_named
from .spool import Spool
from .stamps import Stamps

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
_SHARD_NAME = re.compile(r"(.+)-\d+-of-\d+")


class _RowGroup(NamedTuple):
    path: Path
    number: int
    first_row: int  # in its file
    first_index: int  # in the dataset


class ParquetImages(Dataset):
    def __init__(self, paths: list[Path], request: Request) -> None:
        self._groups: list[_RowGroup] = []
        self._spool = Spool()
        self._paths = paths
        self._stamps = Stamps(paths)
        with _opened(paths[0]) as file:
            schema = file.schema_arrow
        self._image_column = _find_image_column(paths[0], schema)
        label_column = _find_label_column(paths[0], schema, request.labels)
        names = _stored_names(schema, label_column) if label_column else None
        labels = []
        size = 0
        for path in paths:
            with _opened(path) as file:
                if not file.schema_arrow.equals(schema):
                    raise DataError(f"{path}: has other columns than {paths[0].name}. Keep one dataset in a folder.")
                if label_column and _stored_names(file.schema_arrow, label_column) != names:
                    raise DataError(f"{path}: has other classes than {paths[0].name}. Keep one dataset in a folder.")
                file_start = size
                for number in range(file.num_row_groups):
                    self._groups.append(_RowGroup(path, number, size - file_start, size))
                    size += file.metadata.row_group(number).num_rows
                if label_column:
                    labels += file.read(columns=[label_column]).column(0).to_pylist()
        if size == 0:
            raise DataError(f"{paths[0]}: has no rows. Choose another file or split.")
        super().__init__(size, self._label(labels, names, request.model))

    def _label(self, labels: list, stored_names: list[str] | None, model: ModelClasses) -> Labelling:
        if all(label is None for label in labels):
            return Labelling()
        if all(isinstance(label, list) for label in labels):
            labels = self._one_of_each(labels, stored_names)
        for index, label in enumerate(labels):
            if not isinstance(label, int | float | str):
                raise DataError(f"{self._place(index)}: the label is {label!r}. Give each row one class index or name.")
        if isinstance(labels[0], str):
            return model.from_cells(labels, self._place)
        return model.from_indices(np.array(labels), self._place, stored_names)

    def _one_of_each(self, lists: list[list], stored_names: list[str] | None) -> list:
        lengths = set(map(len, lists))
        if len(lengths) == 1 and min(lengths) > 1 and not stored_names:
            return from_one_hot(np.array(lists), self._place).tolist()
        for index, labels in enumerate(lists):
            if len(labels) > 1:
                raise several_labels(self._place(index), labels)
        return [labels[0] if labels else None for labels in lists]

    def _locate(self, index: int) -> tuple[int, _RowGroup, int]:
        position = bisect_right(self._groups, index, key=lambda group: group.first_index) - 1
        group = self._groups[position]
        return position, group, index - group.first_index

    def _name(self, index: int) -> str:
        _, group, row = self._locate(index)
        return f"{group.path.name}[{group.first_row + row}]"

    def _place(self, index: int) -> str:
        _, group, row = self._locate(index)
        return f"{group.path}, row {group.first_row + row}"

    def _picture(self, index: int) -> Image.Image:
        position, group, row = self._locate(index)
        encoded = self._spool.record(position, row, lambda: self._read_group(group))
        if not encoded:
            raise DataError(f"{self._place(index)}: holds no image bytes. Export the data with its images embedded.")
        return decode_image(encoded, self._place(index))

    def _contents(self) -> Iterator[bytes]:
        for number, path in enumerate(self._paths):
            self._stamps.remember(number, path)
        for group in self._groups:
            yield from self._read_group(group)

    def _read_group(self, group: _RowGroup) -> Iterator[bytes]:
        self._stamps.check(self._paths.index(group.path), group.path)
        with _opened(group.path) as file:
            for batch in file.iter_batches(64, [group.number], [self._image_column], use_threads=False):
                for cell in batch.column(0).to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def open_parquet_folder(root: Path, files: list[str], request: Request) -> Dataset:
    by_split = defaultdict(list)
    for file in files:
        own_names = [*file.removesuffix(".parquet").split("/"), _stem_of(file)]
        asked = request.split in own_names and not split_named(request.split or "")
        by_split[request.split if asked and request.split else _split_of(file)].append(root / file)
    splits = by_split.keys() - {""}
    paths = by_split[request.choose_split(splits, root) if splits else ""]
    if len(folders := sorted({str(path.parent) for path in paths})) > 1:
        raise DataError(f"{root}: holds several datasets, such as {folders[0]} and {folders[1]}. Name one of them.")
    # `test` and `test_ood` both have the word "test", and are two splits all the same.
    series = {name for name in map(_stem_of, paths) if any(map(split_named, words(name)))}
    if len(series) > 1 and (any(map(split_named, series)) or any(map(_series_of, paths))):
        chosen = request.choose_split(series, root)
        paths = [path for path in paths if _stem_of(path) == chosen]
    return ParquetImages(paths, request)


def holds_images(path: Path) -> bool:
    with _opened(path) as file:
        return any(_holds_bytes(field.type) for field in file.schema_arrow)


def read_rows(path: Path) -> list[dict[str, object]]:
    with _opened(path) as file:
        return file.read().to_pylist()


def _split_of(file: str) -> str:
    """The split in a path such as `data/test-00000-of-00002.parquet` or `test/0000.parquet`; empty if none."""
    for part in reversed(file.split("/")):
        for word in re.findall("[A-Za-z]+", part):
            if split := split_named(word):
                return split
    return "" if _series_of(file) in ("data", "part") else _series_of(file)


def _stem_of(file: str | Path) -> str:
    """The file's name without its number."""
    return _series_of(file) or Path(file).stem.rstrip("0123456789-_.")


def _series_of(file: str | Path) -> str:
    """What the names of a set of shards start with; empty for any other file."""
    shard = _SHARD_NAME.match(Path(file).name)
    return shard[1] if shard else ""


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    # By default Arrow fetches a column's whole row group at once, and that may be the whole file.
    with (
        reading(path, "Download or export the Parquet file again.", pa.ArrowException),
        pa.OSFile(os.fsencode(path)) as stream,  # Arrow takes a name that is not UTF-8 only as bytes
        pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file,
    ):
        yield file


def _find_image_column(path: Path, schema: pa.Schema) -> str:
    columns = [field.name for field in schema if _holds_bytes(field.type)]
    if len(columns) > 1:
        columns = [name for name in columns if name in ("image", "img")]
    if len(columns) != 1:
        raise DataError(
            f"{path}: it is unclear which of the columns {schema.names} holds the images. "
            "Store them as encoded bytes in a column called 'image'."
        )
    return columns[0]


def _find_label_column(path: Path, schema: pa.Schema, wanted: str | None) -> str | None:
    columns = [field.name for field in schema if not _holds_bytes(field.type)]
    if wanted is None:
        usual = [name for name in columns if name.lower() in _LABEL_COLUMNS]
        if usual:
            return "label" if "label" in usual else usual[0]
        declared = [name for name in columns if _stored_names(schema, name)]
        if len(declared) == 1:
            return declared[0]
    return choose_labels(columns, wanted, path)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" for field in kind)
    return kind in (pa.binary(), pa.large_binary())


def _stored_names(schema: pa.Schema, column: str) -> list[str] | None:
    try:
        return [str(name) for name in json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]]
    except (KeyError, TypeError, ValueError):  # only the `datasets` library writes this note
        return None

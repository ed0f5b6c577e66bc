"""Chooses the labels of a folder's images: its class folders, a table, or a file for each image."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from art_vit.spelling import loosely, writable

from .dataset import Dataset
from .errors import DataError, reading
from .folders import ImageFiles, open_class_folders
from .label_table import LabelTable, Row, images_of
from .labels import Labelling, several_labels
from .layout import images_of_classes, refuse_masks
from .request import FOLDER_LABELS, NO_LABELS, OR_NONE, Request
from .splits import split_hinted
from .surroundings import SHEET_SUFFIXES, Surroundings


def open_images(around: Surroundings, request: Request) -> Dataset:
    folder = around.folder
    images = images_of_classes(folder, request)
    if request.ignores_labels:
        return ImageFiles(folder.path, _without_other_splits(images, around, request), Labelling())
    if request.labels == FOLDER_LABELS:
        if not folder.folders:
            raise DataError(f"{folder.path}: holds no class folders, but labels is {FOLDER_LABELS!r}. Leave it unset.")
        return open_class_folders(folder.path, images, request.model)
    if request.labels is not None:
        return _open_named(around, request.labels, request)
    tables = around.tables()
    if len(folder.folders) > 1 or request.model.knows(folder.folders):
        return _open_classes(around, images, tables, request)
    if dataset := _open_one_of(tables, around, request):
        return dataset
    if around.sidecars:
        return ImageFiles(folder.path, images, _label_by_sidecars(around, images, request))
    if unread := [file for file in around.unreadable() if file not in tables]:
        raise _unreadable(unread[0])
    if not folder.folders:
        return ImageFiles(folder.path, images, Labelling())
    try:
        return open_class_folders(folder.path, images, request.model)
    except DataError as error:  # a single folder, which may be no class at all
        raise DataError(f"{error} {OR_NONE}") from None


def _unreadable(file: Path) -> DataError:
    return DataError(
        f"{file}: may hold the labels, but cannot be matched to the images. Save it as CSV, with the columns "
        f"'file' and 'label'. {OR_NONE}"
    )


def _open_named(around: Surroundings, labels: str, request: Request) -> Dataset:
    """`labels` is a table, a table and its column, or a column of a table that names the images."""
    file, _, column = labels.rpartition(":")
    for name, wanted in ((labels, None), (file, column)):
        for start in (around.folder, around.split_folder or around.root, around.root):
            if os.path.isfile(path := Path(os.path.normpath(start.path / os.path.expanduser(name)))):
                table = LabelTable(path, around.folder)
                if dataset := _open_table(table, around, replace(request, labels=wanted), vouched=True):
                    return dataset
                raise DataError(f"{path}: names no image in {around.folder.path}. Choose another table or split.")
    if dataset := _open_one_of(around.tables(), around, request):
        return dataset
    raise DataError(
        f"{around.root.path}: has no table called {labels!r}, and none that names the images. "
        f"Set labels to a table's path from this folder, or to {FOLDER_LABELS!r}."
    )


def _open_one_of(paths: list[Path], around: Surroundings, request: Request) -> Dataset | None:
    tables = [table for path in paths if (table := LabelTable(path, around.folder)).may_hold_labels]
    splits = {around.split_of(table.path) or "" for table in tables}
    if len(splits) > 1 and "" not in splits:  # train.csv and test.csv for one folder of images
        chosen = request.choose_split(splits, around.root.path)
        tables = [table for table in tables if around.split_of(table.path) == chosen]
    if len(tables) > 1:
        names = ", ".join(repr(around.name(table.path)) for table in tables[:8])
        raise DataError(
            f"{around.root.path}: several tables name the images. Set labels to one of: {names}, "
            f"or to FILE:COLUMN. {OR_NONE}"
        )
    return _open_table(tables[0], around, request) if tables else None


def _rows(table: LabelTable, around: Surroundings, request: Request, vouched: bool = False) -> list[Row]:
    """The table's rows for the chosen split."""
    # A table for the whole tree may name a.png in two splits, and then it must not be taken for this one's.
    for_this_split = table.has_splits or around.split_of(table.path) or around.is_in_split(table.path)
    rows = table.rows(request, around.folder if for_this_split else around.root, vouched=vouched)
    rows = [row._replace(image=Path(os.path.normpath(row.image))) for row in rows]
    return [row for row in rows if not around.split_folder or around.is_in_split(row.image)]


def _open_table(table: LabelTable, around: Surroundings, request: Request, vouched: bool = False) -> Dataset | None:
    rows = _rows(table, around, request, vouched)
    folder = around.folder
    if not rows:
        return None
    if split := around.split_of(table.path):
        if split_hinted(request.split or "") == split:
            request.splits_read.append(split)
    elif len(rows) < len(folder.images) and not table.has_splits:
        message = f"{table.path} names {len(rows)} of the {len(folder.images)} images."
        if not vouched:
            raise DataError(
                f"{message} Add the others, or set labels to {around.name(table.path)!r} to leave them out."
            )
        request.notes.append(writable(f"{message} The others are left out."))
    return images_of(rows, folder.path, table.labelling(rows, request))


def _open_classes(around: Surroundings, images: list[str], tables: list[Path], request: Request) -> Dataset:
    """Read class folders, unless a table says otherwise."""
    folder = around.folder
    certain = request.model.knows(folder.folders)
    for file in around.unreadable():
        if file.stem.lower() == "labels" and file.suffix.lower() in SHEET_SUFFIXES:
            raise _unreadable(file)
    images = _in_stated_split(images, tables, around, request)
    try:
        if not certain:
            refuse_masks(folder)
        by_folder = open_class_folders(folder.path, images, request.model)
    except DataError:
        if by_table := _open_one_of(tables, around, request):
            return by_table
        raise
    assert by_folder.labels is not None
    labels = dict(zip(by_folder.names, by_folder.labels.tolist(), strict=True))
    unread = [error for path in tables if (error := _compare(path, around, labels, request))]
    if unread and not certain:
        raise DataError(f"{unread[0]} If the folders are the classes, set labels to {FOLDER_LABELS!r}.")
    return by_folder


def _in_stated_split(images: list[str], tables: list[Path], around: Surroundings, request: Request) -> list[str]:
    """Only the images of the wanted split, where a table beside the class folders has a column of splits."""
    for path in [] if request.splits_read else tables:
        try:
            table = LabelTable(path, around.folder)
        except DataError:
            continue  # `_compare` reports it.
        if table.has_splits:
            listed = {row.image for row in _rows(table, around, replace(request, labels=NO_LABELS))}
            return [image for image in images if around.folder.path / image in listed]
    return images


def _without_other_splits(images: list[str], around: Surroundings, request: Request) -> list[str]:
    """For unlabelled images. The user has set the tables aside, so their faulty rows are no error."""
    splits: dict[Path, str] = {}
    for path in [] if request.splits_read else around.tables():
        with suppress(DataError):
            splits |= LabelTable(path, around.folder).stated_splits(around.folder)
    names = set(splits.values())
    try:
        chosen = request.choose_split(names, around.folder.path)
    except DataError:
        would_mix_splits = len(names) > 1 and any(map(split_hinted, names))
        if would_mix_splits or (names and request.is_split_given):
            raise
        return images
    return [image for image in images if splits.get(around.folder.path / image, chosen) == chosen]


def _compare(path: Path, around: Surroundings, labels: dict[str, int], request: Request) -> DataError | None:
    """Refuse a table that contradicts the `labels` of the class folders. Return why, where it cannot be compared."""
    root = around.folder.path
    try:
        table = LabelTable(path, around.folder)
        rows = _rows(table, around, request) if table.may_hold_labels else []
        rows = [row for row in rows if row.image.is_relative_to(root)]
        images = [writable(row.image.relative_to(root).as_posix()) for row in rows]
        pairs = {
            (loosely(image.partition("/")[0]), loosely(row.label)) for image, row in zip(images, rows, strict=True)
        }
        if _restates_folders(pairs, around, request):
            return None
        stated = table.labelling(rows, request).labels
    except DataError as error:
        return error
    assert stated is not None
    for row, image, label in zip(rows, images, stated, strict=True):
        if labels.get(image, label) != label:
            raise DataError(
                f"{path}, {row.place}: gives {image!r} the label {row.label!r}, which is not its folder's. "
                f"Set labels to {around.name(path)!r} or to {FOLDER_LABELS!r}."
            )
    return None


def _restates_folders(pairs: set[tuple[str, str]], around: Surroundings, request: Request) -> bool:
    """Whether each (folder, label) is one name twice, or a folder with a number of the table's own."""
    if all(folder == label for folder, label in pairs):
        return True
    folders, labels = map(set, zip(*pairs, strict=True))
    numbers_are_free = request.model.count is None or request.model.knows(around.folder.folders)
    return numbers_are_free and len(folders) == len(labels) == len(pairs) and all(label.isdigit() for label in labels)


def _label_by_sidecars(around: Surroundings, images: list[str], request: Request) -> Labelling:
    """Each image has a text file, whose lines hold a class and perhaps the numbers of a box."""
    cure = f"List the images with one class each in a labels.csv. {OR_NONE}"
    texts = []
    files = []
    for image in images:
        found = around.sidecars.get(image, [])
        if len(found) != 1 or found[0].suffix.lower() not in (".txt", ".cls"):
            other = next(iter(around.sidecars.values()))[0]
            raise DataError(f"{other}: may hold a label, but {image!r} has no single .txt file of its own. {cure}")
        with reading(found[0], "Save it as UTF-8.", UnicodeDecodeError):
            lines = [line.split() for line in found[0].read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        if not lines or not all(len(line) == 1 or (len(line) >= 5 and line[0].isdigit()) for line in lines):
            raise DataError(f"{found[0]}: holds neither one class nor YOLO's boxes. {cure}")
        if len(classes := sorted({line[0] for line in lines})) > 1:
            raise several_labels(str(found[0]), ", ".join(classes))
        texts.append(classes[0])
        files.append(str(found[0]))
    return request.model.from_text(texts, files.__getitem__)

"""Finds the reader for what the user named."""

import os
from collections.abc import Sequence
from pathlib import Path

from .cifar import CIFAR_NAMES, CifarImages
from .dataset import Dataset
from .errors import DataError
from .folders import ImageFiles, files_below, is_image, open_image_folder, visible_entries
from .label_table import open_label_table
from .labels import Labelling, ModelClasses
from .npz import NpzImages
from .splits import choose_split, split_named

_CHOICES = "Give a folder of images, an image, a .csv, .parquet or .npz file, cifar10:FOLDER or cifar100:FOLDER."
# Passing over one of these would silently drop the user's labels.
_MISNAMED_TABLES = {f"labels.{suffix}" for suffix in ("xlsx", "xls", "ods", "numbers", "tsv", "csv.csv", "csv.txt")}


def open_dataset(
    source: str | Path,
    *,
    split: str | None = None,
    class_names: Sequence[str] | None = None,
    nb_classes: int | None = None,
) -> Dataset:
    """Open a user's images, with labels mapped to the classes of the model.

    :param source: A folder, an image, a CSV, Parquet or npz file, `cifar10:ROOT` or `cifar100:ROOT`.
    :param split: Which split to read; by default the test split. A source without splits is read whole.
    :param class_names: The model's class names, in the order of its outputs.
    :param nb_classes: The number of the model's outputs.
    :raises DataError: If the source cannot be read, or its labels cannot be mapped without guessing.
    """
    names = None if class_names is None else list(class_names)
    if names and nb_classes not in (None, len(names)):
        raise DataError(f"There are {len(names)} class names for {nb_classes} classes. Give one name per class.")
    model = ModelClasses(names or None, len(names) if names else nb_classes)

    scheme, colon, root = str(source).partition(":")
    if colon and scheme.lower() in CIFAR_NAMES:
        if not root:
            raise DataError(f"{source} names no folder. Say where to keep the download, as in {scheme}:data.")
        return CifarImages(scheme.lower(), _absolute(root), split, model)
    path = _absolute(source)
    if not str(source) or not os.path.exists(path):
        raise DataError(f"{str(source)!r}: there is no such file or folder. {_CHOICES}")
    return _open_folder(path, split, model) if path.is_dir() else _open_file(path, split, model)


def _absolute(path: str | Path) -> Path:
    # Workers may have another working folder. Links stay, as Hugging Face's cache links to files with no suffix.
    return Path(os.path.expanduser(path)).absolute()


def _open_file(path: Path, split: str | None, model: ModelClasses) -> Dataset:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return open_label_table(path, split, model)
    if suffix == ".npz":
        return NpzImages(path, split, model)
    if suffix == ".parquet":
        from .parquet import ParquetImages

        return ParquetImages([path], model)
    if is_image(path.name):
        return ImageFiles(path.parent, [path.name], Labelling())
    raise DataError(f"{path}: this kind of file is not read. {_CHOICES}")


def _open_folder(root: Path, split: str | None, model: ModelClasses) -> Dataset:
    entries = visible_entries(root)
    for entry in entries:
        if entry.name.lower() == "labels.csv":
            return open_label_table(Path(entry), split, model)
    folders = [entry.name for entry in entries if os.path.isdir(entry)]
    splits = [name for name in folders if split_named(name)]
    # Alone among other folders, "train" is more likely a class of vehicles.
    if len(splits) > 1 or (splits and splits == folders):
        return _open_folder(root / choose_split(splits, split, root), split, model)

    files = list(files_below(root))
    if shards := [file for file in files if file.lower().endswith(".parquet")]:
        from .parquet import open_parquet_folder

        return open_parquet_folder(root, shards, split, model)
    for entry in entries:
        if entry.name.lower() in _MISNAMED_TABLES:
            raise DataError(f"{entry.path}: labels are only looked for in labels.csv. Save it as CSV under that name.")
    if images := [file for file in files if is_image(file)]:
        return open_image_folder(root, images, model)
    raise DataError(f"{root}: holds no images and no Parquet files. {_CHOICES}")

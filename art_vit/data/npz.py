"""NumPy archives, read an image at a time and never unpickled."""

import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from art_vit.plurals import counted

from .dataset import Dataset
from .errors import DataError, reading
from .images import within
from .labels import Labelling, ModelClasses, from_one_hot
from .request import Request, choose_labels
from .splits import split_named
from .spool import Spool
from .stamps import Stamps

_IMAGE_KEYS = ("x", "images", "image", "imgs", "data", "arr_0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr_1", "y_true")


class NpzImages(Dataset):
    def __init__(self, path: Path, request: Request) -> None:
        self._path = path
        self._spool = Spool()
        self._stamps = Stamps([path])
        with self._archive() as archive:
            self._key, others = _choose_keys(path, archive.namelist(), request)
            with archive.open(f"{self._key}.npy") as stream:
                self._shape, _, self._dtype = _read_header(stream)
            self._check_layout()
            labelling = Labelling()
            if label_key := self._choose_label_key(archive, others, request.labels):
                with archive.open(f"{label_key}.npy") as stream:
                    labelling = self._label(npy.read_array(stream, allow_pickle=False), label_key, request.model)
        super().__init__(self._shape[0], labelling)
        if self._dtype != np.uint8:
            self._check_range()

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        cure = "Save it again with numpy.savez, from arrays of numbers and not of Python objects."
        with (
            reading(self._path, cure, zipfile.BadZipFile, zlib.error, ValueError, EOFError),
            zipfile.ZipFile(self._path) as archive,
        ):
            yield archive

    def _choose_label_key(self, archive: zipfile.ZipFile, others: dict[str, str], wanted: str | None) -> str | None:
        if wanted is not None:
            return choose_labels(list(others), wanted, self._path)
        for usual in _LABEL_KEYS:
            if keys := [key for key, role in others.items() if role == usual]:
                return keys[0]
        fitting = []
        for key in others:
            with archive.open(f"{key}.npy") as stream:
                shape = _read_header(stream)[0]
            if len(shape) in (1, 2) and self._shape[0] in shape:
                fitting.append(key)
        return choose_labels(fitting, None, self._path)

    def _check_layout(self) -> None:
        shape = self._shape
        place = f"{self._path}, array {self._key!r}"
        if self._dtype.kind not in "uif":
            raise DataError(f"{place}: has type {self._dtype}. Stack the images into one uint8 or float array.")
        if 0 in shape:
            raise DataError(f"{place}: is empty, with shape {shape}. Save at least one image.")
        if not (len(shape) == 3 or (len(shape) == 4 and {shape[1], shape[3]} & {1, 3})):
            raise DataError(
                f"{place}: has shape {shape}. Reshape it to (N, C, H, W) or (N, H, W, C) with 1 or 3 channels, "
                "or to (N, H, W)."
            )
        if len(shape) == 3 and shape[2] == 3:
            raise DataError(f"{place}: has shape {shape}, which looks like one colour image. Add a first axis.")

    def _check_range(self) -> None:
        white = 1 if self._dtype.kind == "f" else 255
        for index, record in enumerate(self._records()):
            pixels = np.frombuffer(record, self._dtype)
            if not within(pixels, white):
                raise DataError(
                    f"{self._path}, {self._key}[{index}]: has values from {pixels.min():g} to {pixels.max():g}, but "
                    f"{self._dtype} images must lie in 0..{white}. Undo any normalisation, and save them as uint8 "
                    "in 0..255 or as floats in 0..1."
                )

    def _label(self, labels: np.ndarray, key: str, model: ModelClasses) -> Labelling:
        def locate(index: int) -> str:
            return f"{self._path}, {key}[{index}]"

        if labels.ndim not in (1, 2) or len(labels) != self._shape[0] or labels.size == 0:
            raise DataError(
                f"{self._path}: {key!r} has shape {labels.shape} for {counted(self._shape[0], 'image')}. "
                "Give one label or one-hot row per image."
            )
        if labels.size > len(labels):
            labels = from_one_hot(labels, locate)
        if labels.dtype.kind in "US":
            texts = (np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels).ravel().tolist()
            return model.from_cells(texts, locate)
        return model.from_indices(labels.ravel(), locate)

    def _name(self, index: int) -> str:
        return f"{self._path.name}:{self._key}[{index}]"

    def _picture(self, index: int) -> np.ndarray:
        pixels = np.frombuffer(self._spool.record(0, index, self._records), self._dtype).reshape(self._shape[1:])
        if pixels.ndim == 2:
            return pixels[..., None]
        return pixels if pixels.shape[2] in (1, 3) else pixels.transpose(1, 2, 0)

    def _contents(self) -> Iterator[bytes]:
        yield f"{self._dtype.str} {self._shape}".encode()
        yield from self._image_contents()

    def _image_contents(self) -> Iterator[bytes]:
        self._stamps.remember(0, self._path)
        return self._records()

    def _records(self) -> Iterator[bytes]:
        self._stamps.check(0, self._path)
        with self._archive() as archive, archive.open(f"{self._key}.npy") as stream:
            shape, fortran_order, dtype = _read_header(stream)
            if fortran_order:  # every image is spread over the whole array
                stream.seek(0)
                yield from (image.tobytes() for image in npy.read_array(stream, allow_pickle=False))
                return
            length = math.prod(shape[1:]) * dtype.itemsize
            for _ in range(shape[0]):
                record = stream.read(length)
                if len(record) < length:
                    raise EOFError(f"{self._key!r} ends early")
                yield record


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = npy.read_magic(stream)
    return npy.read_array_header_1_0(stream) if major == 1 else npy.read_array_header_2_0(stream)


def _choose_keys(path: Path, members: list[str], request: Request) -> tuple[str, dict[str, str]]:
    """The key of the images, such as `x_test`, and the other keys that may go with it, each without its split."""
    keys = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
    by_split: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        words = re.split("[_-]", key.lower())
        its_split = next(filter(None, map(split_named, words)), "")
        by_split[its_split]["_".join(word for word in words if not split_named(word))] = key
    splits = {name for name, roles in by_split.items() if roles.keys() & _IMAGE_KEYS}
    if not splits:
        raise DataError(
            f"{path}: none of the arrays {keys} is named as images. Call the images 'x' and the labels 'y'."
        )
    unsplit = splits == {""} or ("" in splits and request.split is None and "test" not in splits)
    roles = by_split["" if unsplit else request.choose_split(splits - {""}, path)]
    image_key = next(roles[role] for role in _IMAGE_KEYS if role in roles)
    others = {key: role for role, key in roles.items() if key != image_key}
    # A key of a split that has no images, such as `y_test` beside `x`, keeps its whole name and must be asked for.
    strays = {key: "" for name, group in by_split.items() if name not in splits for key in group.values()}
    return image_key, others | strays

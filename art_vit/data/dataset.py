"""What every source of images offers."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from art_vit.spelling import writable

from .errors import DataError
from .images import Shape, as_displayed, checked_geometry, fit_picture
from .labels import Labelling


class Dataset(ABC):
    """Images that are read on demand, with their labels. Get one from `open_dataset`.

    `labels` holds the model's class indices (int64), and `class_names[label]` is a label's name. Either can be `None`.
    `own_names` are the classes as the data itself calls them. `notes` has the text of each `DataWarning`, for a report.
    """

    notes: Sequence[str] = ()

    def __init__(self, size: int, labelling: Labelling) -> None:
        self._size = size
        self.labels: np.ndarray | None = labelling.labels
        self.class_names: list[str] | None = labelling.class_names
        self.own_names: list[str] | None = labelling.own_names

    def __len__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "names"}

    @cached_property
    def names(self) -> Sequence[str]:
        """One name per image, which does not depend on where the data lies."""
        return [writable(self._name(index)) for index in range(len(self))]

    def load(self, indices: Sequence[int] | np.ndarray, shape: Shape, **geometry: Any) -> np.ndarray:
        """Return the images at `indices`: float32 in 0..1, with shape (N, C, H, W). See `prepare_image`."""
        checked = checked_geometry(shape, **geometry)
        batch = np.empty((len(indices), *shape), dtype=np.float32)
        for position, wanted in enumerate(indices):
            if not -len(self) <= wanted < len(self):
                raise IndexError(f"There is no image {wanted} among {len(self)}.")
            index = range(len(self))[wanted]
            picture = self._picture(index)
            try:
                batch[position] = fit_picture(picture, shape, checked)
            except DataError as error:
                raise DataError(f"{self._name(index)}: {error}") from error
            except MemoryError:
                raise DataError(f"{self._name(index)}: is too large for the free memory. Scale it down.") from None
        return batch

    def stored_shape(self, index: int) -> Shape:
        """(C, H, W) of one image as a viewer shows it, where C is 1 or 3."""
        picture = self._picture(index)
        if isinstance(picture, np.ndarray):
            return 1 if picture.shape[2] == 1 else 3, picture.shape[0], picture.shape[1]
        image = as_displayed(picture)
        return len(image.getbands()), image.height, image.width

    def fingerprint(self, *, with_labels: bool = True) -> str:
        """The SHA-256 of the stored images and the labels, in order. Names and locations do not count."""
        digest = hashlib.sha256()
        for content in self._contents():
            digest.update(len(content).to_bytes(8, "little"))
            digest.update(content)
        if with_labels and self.labels is not None:
            digest.update(self.labels.astype("<i8").tobytes())
        return digest.hexdigest()

    def digests(self) -> list[str]:
        """The SHA-256 of each stored image, in the order of `names`. Labels and locations do not count."""
        return [hashlib.sha256(content).hexdigest() for content in self._image_contents()]

    def _image_contents(self) -> Iterator[bytes]:
        """The stored data, an image at a time."""
        return self._contents()

    @abstractmethod
    def _name(self, index: int) -> str: ...

    @abstractmethod
    def _picture(self, index: int) -> Image.Image | np.ndarray:
        """One image at its stored size; an array is H x W x C."""

    @abstractmethod
    def _contents(self) -> Iterator[bytes]:
        """The stored data, a piece at a time."""

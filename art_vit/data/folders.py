"""Images that are files: class folders and unlabelled photographs."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from .dataset import Dataset
from .decoding import decode_image
from .errors import DataError, reading
from .labels import Labelling, ModelClasses
from .stamps import Stamps


class ImageFiles(Dataset):
    """Image files, named by their paths below `root`."""

    def __init__(self, root: Path, files: list[str], labelling: Labelling) -> None:
        super().__init__(len(files), labelling)
        self._root = root
        self._files = files
        self._stamps = Stamps(os.path.join(root, file) for file in files)

    def _name(self, index: int) -> str:
        return self._files[index]

    def _picture(self, index: int) -> Image.Image:
        path = self._root / self._files[index]
        try:
            return decode_image(path, path)
        finally:  # afterwards, so that a change while it is read is noticed too
            self._stamps.check(index, path)

    def _contents(self) -> Iterator[bytes]:
        for index, file in enumerate(self._files):
            with reading(self._root / file, "Restore the file, or make it readable."):
                content = (self._root / file).read_bytes()
            self._stamps.remember(index, self._root / file, content)
            yield content


def open_class_folders(root: Path, images: list[str], model: ModelClasses) -> Dataset:
    """Label `images` by the folder below `root` that each lies in."""
    if loose := [image for image in images if "/" not in image]:
        raise DataError(
            f"{root}: holds both folders of images and loose images such as {loose[0]!r}, whose class is unclear. "
            "Move the loose ones into class folders or away, or list the images in a labels.csv."
        )
    folders = [image.partition("/")[0] for image in images]
    return ImageFiles(root, images, model.from_text(folders, lambda index: str(root / folders[index])))

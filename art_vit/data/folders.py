"""Images that are files: class folders and unlabelled photographs."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from .dataset import Dataset
from .decoding import decode_image
from .errors import DataError, reading
from .labels import Labelling, ModelClasses

# HEIC is listed so that a phone's photographs are reported when Pillow cannot read them, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif"),
)
_STRAY_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


class ImageFiles(Dataset):
    """Image files, named by their paths below `root`."""

    def __init__(self, root: Path, files: list[str], labelling: Labelling) -> None:
        super().__init__(len(files), labelling)
        self._root = root
        self._files = files

    def _name(self, index: int) -> str:
        return self._files[index]

    def _picture(self, index: int) -> Image.Image:
        path = self._root / self._files[index]
        return decode_image(path, path)

    def _contents(self) -> Iterator[bytes]:
        for file in self._files:
            with reading(self._root / file, "Restore the file, or make it readable."):
                content = (self._root / file).read_bytes()
            yield content


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """The folder's entries in sorted order, without what operating systems and tools leave behind."""
    with reading(folder, "Make the folder readable."), os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _STRAY_NAMES]
    return sorted(visible, key=lambda entry: entry.name)


def files_below(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """The relative path of every visible file. Links are followed, except back into a folder above."""
    ancestors = (*ancestors, folder.resolve())
    for entry in visible_entries(folder):
        if not os.path.isdir(entry):
            yield entry.name
        elif Path(entry).resolve() not in ancestors:
            yield from (f"{entry.name}/{file}" for file in files_below(Path(entry), ancestors))


def open_image_folder(root: Path, images: list[str], model: ModelClasses) -> Dataset:
    """Label `images` by the folder below `root` that each lies in, or not at all if they all lie in `root`."""
    loose = [image for image in images if "/" not in image]
    if len(loose) == len(images):
        return ImageFiles(root, images, Labelling())
    if loose:
        raise DataError(
            f"{root}: holds both folders of images and loose images such as {loose[0]!r}, whose class is unclear. "
            "Move the loose ones into class folders or away, or list the images in a labels.csv."
        )
    folders = [image.partition("/")[0] for image in images]
    return ImageFiles(root, images, model.from_text(folders, lambda index: str(root / folders[index])))

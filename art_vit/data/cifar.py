"""CIFAR-10 and CIFAR-100 through torchvision, which downloads them and checks their checksums."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .dataset import Dataset
from .errors import reading
from .labels import Labelling
from .request import Request, choose_labels

CIFAR_NAMES = ("cifar10", "cifar100")


class CifarImages(Dataset):
    def __init__(self, name: str, root: Path, request: Request) -> None:
        self._dataset_name = name
        self._root = root
        self._split = request.choose_split(("train", "test"), name)
        source = self._open()
        self._pixels: np.ndarray | None = source.data
        labelling = Labelling()
        if choose_labels(["label"], request.labels, name):
            labelling = request.model.from_indices(np.array(source.targets), self._name, source.classes)
        super().__init__(len(source), labelling)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_pixels": None}

    def _open(self) -> Any:
        from torchvision import datasets

        loader = getattr(datasets, self._dataset_name.upper())
        cure = f"Without a network, fetch {loader.url} elsewhere and put it in that folder."
        with reading(f"{self._dataset_name}:{self._root}", cure, RuntimeError):
            return loader(self._root, train=self._split == "train", download=True)

    def _name(self, index: int) -> str:
        return f"{self._dataset_name}-{self._split}[{index}]"

    def _picture(self, index: int) -> np.ndarray:
        if self._pixels is None:
            self._pixels = self._open().data
        return self._pixels[index]

    def _contents(self) -> Iterator[bytes]:
        return (self._picture(index).tobytes() for index in range(len(self)))

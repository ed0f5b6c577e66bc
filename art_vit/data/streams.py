"""A data set as one estimator takes it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .dataset import Dataset
from .images import geometry_of


class ImageStream:
    """Indexed like an array of the estimator's input shape, but reads each image only when asked."""

    def __init__(self, data: Dataset, estimator: Any) -> None:
        self._data = data
        self._estimator = estimator

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        estimator = self._estimator
        shape = estimator.input_shape
        C, H, W = shape if estimator.channels_first else (shape[2], *shape[:2])
        x = self._data.load(indices, (C, H, W), **geometry_of(estimator)._asdict())
        return x if estimator.channels_first else np.ascontiguousarray(np.moveaxis(x, 1, 3))

    def batches(self, batch_size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self), batch_size):
            yield self[np.arange(start, min(start + batch_size, len(self)))]

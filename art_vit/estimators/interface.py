"""The type of any ART classifier: ours, a stock one, or a black box."""

from typing import Any, Protocol

import numpy as np


class Classifier(Protocol):
    """What every ART classifier has. `clip_values` is a pair of numbers or of arrays, or None."""

    @property
    def input_shape(self) -> tuple[int, ...]: ...

    @property
    def nb_classes(self) -> int: ...

    @property
    def clip_values(self) -> Any: ...

    def predict(self, x: np.ndarray, batch_size: int = ...) -> np.ndarray: ...

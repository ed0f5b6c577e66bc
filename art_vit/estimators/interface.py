"""The type of any ART classifier, and what all of ours share, whether they have gradients or only answer."""

from typing import Any, Protocol

import numpy as np

from art_vit.data.images import Geometry
from art_vit.errors import UserError

_PICKLE_KEY = "art_vit"
_PICKLE_VERSION = 1
# The names of attributes in pickles without a version.
_RENAMED = {"_added": "added_processors", "_true": "estimator"}


class Classifier(Protocol):
    """What every ART classifier has. `clip_values` is a pair of numbers or of arrays, or None."""

    @property
    def input_shape(self) -> tuple[int, ...]: ...

    @property
    def nb_classes(self) -> int: ...

    @property
    def clip_values(self) -> Any: ...

    def predict(self, x: np.ndarray, batch_size: int = ...) -> np.ndarray: ...


class Estimator:
    """Says what its classes are and how its images are cropped, and pickles as its model and its arguments."""

    class_names: list[str] | None = None
    reject_class: int | None = None
    crop_pct = 1.0
    interpolation = "bicubic"
    crop_mode = "center"
    crop_fill: tuple[float, ...] = (0.0,)

    def _describe_like(self, source: object, *more_names: str) -> None:
        for name in "class_names", *Geometry._fields, *more_names:
            setattr(self, name, getattr(source, name))

    def _pop_arguments(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Take out of `attributes` those that `_build` makes, and return the arguments that it needs for them."""
        raise NotImplementedError

    def _build(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def _packed(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """The version and the arguments, beside the other attributes, such as a subclass's."""
        arguments = self._pop_arguments(attributes)
        return {**attributes, _PICKLE_KEY: {"version": _PICKLE_VERSION, "arguments": arguments}}

    def __getstate__(self) -> dict[str, Any]:
        return self._packed(dict(vars(self)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _PICKLE_KEY not in state:
            state = self._packed({_RENAMED.get(name, name): value for name, value in state.items()})
        attributes = dict(state)
        stored = attributes.pop(_PICKLE_KEY)
        if stored["version"] > _PICKLE_VERSION:
            raise UserError(f"This {type(self).__name__} was pickled by a newer art-vit. Upgrade it to load the file.")
        vars(self).update(attributes)  # A subclass's `_check_params` may need them.
        self._build(**stored["arguments"])
        vars(self).update(attributes)

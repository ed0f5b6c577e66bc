"""What an exported file says of itself, under the key `art_vit` of its metadata."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from art_vit.errors import UserError
from art_vit.estimators.signature import MeanAndStd
from art_vit.models import ModelLoadError
from art_vit.models.stored import KEY, Interpolation, first_problem

if TYPE_CHECKING:
    from onnx import ModelProto


class Description(BaseModel):
    """What a client must know. The defences' settings are not among it."""

    channels_first: bool
    crop_pct: Annotated[float, Field(ge=0.01, le=100)]
    interpolation: Interpolation
    class_names: list[str] | None
    reject_class: PositiveInt | None
    clip_values: tuple[Any, Any] | None

    @classmethod
    def of(cls, classifier: object) -> Self:
        values = {name: np.asarray(getattr(classifier, name)).tolist() for name in cls.model_fields}
        names = values["class_names"]
        return cls.model_validate({**values, "class_names": names and list(map(str, names))})

    @classmethod
    def read(cls, model: "ModelProto", path: Path) -> Self | None:
        text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
        try:
            return None if text is None else cls.model_validate_json(text)
        except ValidationError as error:
            raise ModelLoadError(f"`{KEY}` in the metadata of {path} is damaged. {first_problem(error)}") from error

    @property
    def layout(self) -> str:
        return "NCHW" if self.channels_first else "NHWC"

    def preprocessing(self, given: MeanAndStd | None) -> MeanAndStd:
        """From pixels in 0…1 to those that the file takes."""
        try:
            low, high = np.array(self.clip_values or (np.nan, np.nan), float)
        except (TypeError, ValueError):
            low = high = np.array(np.nan)
        if not (np.isfinite(high - low) & (high > low)).all():
            if given is None:
                raise ModelLoadError(
                    "The file states no range of pixels. Give the mean and std that the model expects, as "
                    "`preprocessing`."
                )
            return given
        if given is not None:
            raise UserError("This file was exported with its normalisation inside. Leave out `preprocessing`.")
        return -low / (high - low), 1 / (high - low)

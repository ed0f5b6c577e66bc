"""A module with the size, normalisation and class names that belong to it, and the folder that holds them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from art_vit.errors import UserError
from art_vit.models.architecture import library_of
from art_vit.models.folders import CONFIG, replacing_model, write_json, write_weights
from art_vit.models.stored import FORMAT, KEY, EstimatorSettings, StoredClassifier
from art_vit.models.transformers_processor import ImageSettings, processor_config
from art_vit.progress import without_transformers_bars


@dataclass
class Pretrained:
    """A module that takes normalised images, and how its images are made. `config` is timm's `config.json`.

    `estimator` is what `save_pretrained` stored beside it, such as its defences. The module itself has none of them.
    """

    module: Any
    input_shape: tuple[int, int, int]
    nb_classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 1.0
    interpolation: str = "bicubic"
    class_names: list[str] | None = None
    config: dict[str, Any] | None = None
    estimator: EstimatorSettings | None = None
    crop_mode: str = "center"
    crop_fill: tuple[float, ...] = (0.0,)

    def __str__(self) -> str:
        """For messages, where the repr would list every layer and class name."""
        return type(self.module).__name__

    def replace_head(self, nb_classes: int, class_names: list[str] | None = None) -> None:
        """Put a new, untrained head on the module."""
        if self.config is not None:
            self.module.reset_classifier(nb_classes)
        elif library_of(self.module) == "transformers":
            for path, layer in self.module.named_modules():
                if isinstance(layer, nn.Linear) and "classifier" in path:
                    self.module.set_submodule(path, nn.Linear(layer.in_features, nb_classes))
            self.module.num_labels = self.module.config.num_labels = nb_classes
        else:
            raise UserError(
                f"The head of a {self} cannot be replaced. Have its factory build it for {nb_classes} classes."
            )
        self.nb_classes = nb_classes
        self.class_names = class_names

    def save(self, folder: str | Path) -> None:
        """Write a folder that `load_pretrained` reads, as does timm or transformers."""
        is_own = self.estimator is not None and self.config is None and library_of(self.module) != "transformers"
        with replacing_model(Path(folder)) as new:
            self.write(new, own_module=is_own)

    def write(self, folder: Path, own_module: bool) -> None:
        """Fill an empty folder. For an `own_module`, no library is told how to build it."""
        if own_module or self.config is not None:
            write_weights(self.module, folder)
            config = {} if own_module else {**(self.config or {}), **self._timm_description()}
        else:
            config = self._write_with_transformers(folder)
        if self.estimator is not None:
            config[KEY] = self.stored(own_module).model_dump()
        write_json(folder / CONFIG, config)

    def stored(self, own_module: bool) -> StoredClassifier:
        described = {name: value for name, value in vars(self).items() if name in StoredClassifier.model_fields}
        own = type(self.module).__name__ if own_module else None
        return StoredClassifier.model_validate({"format": FORMAT, "kind": "classifier", "own_module": own, **described})

    def _write_with_transformers(self, folder: Path) -> dict[str, Any]:
        with without_transformers_bars():
            self.module.save_pretrained(folder)
        order = tuple(range(self.input_shape[0]))
        mean, std = self._for_unit_range()
        settings = ImageSettings(
            self.input_shape[1:], mean, std, order, self.crop_pct, self.interpolation, self.crop_mode
        )
        write_json(folder / "preprocessor_config.json", processor_config(settings))
        config = json.loads((folder / CONFIG).read_bytes())
        config.pop(KEY, None)
        names = self._output_names()
        if not names and self.nb_classes not in (0, self.module.config.num_labels):
            names = [f"LABEL_{index}" for index in range(self.nb_classes)]  # The user has replaced the head.
        if names:
            config |= {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
        return config

    def _timm_description(self) -> dict[str, Any]:
        mean, std = self._for_unit_range()
        source = getattr(self.module, "pretrained_cfg", {})
        data = {
            "input_size": self.input_shape,
            "mean": mean,
            "std": std,
            "crop_pct": self.crop_pct,
            "interpolation": self.interpolation,
            "crop_mode": self.crop_mode,
            "num_classes": self.nb_classes,
            **{key: source.get(key) for key in ("first_conv", "classifier", "fixed_input_size")},
        }
        names = {"label_names": self._output_names()} if self.class_names else {}
        return {"num_classes": self.nb_classes, "pretrained_cfg": data, **names}

    def _output_names(self) -> list[str] | None:
        """A single score stands for the second of two classes."""
        return self.class_names[-1:] if self.class_names and self.nb_classes == 1 else self.class_names

    def _for_unit_range(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The normalisation as the libraries state it: for each channel, of pixels in 0…1."""
        if self.estimator is None:
            return self.mean, self.std

        def by_channel(values: Any) -> np.ndarray:
            array = np.asarray(values, float)
            array = array.reshape(-1, 1, 1) if array.shape == self.input_shape[:1] else array
            return np.broadcast_to(array, (1, *self.input_shape))[0].mean((1, 2))

        low, high = map(by_channel, self.estimator.clip_values or (0, 1))
        low, span = (low, high - low) if np.isfinite(high - low).all() else (0 * by_channel(0), by_channel(1))
        mean = (by_channel(self.mean) - low) / span
        std = by_channel(self.std) / span
        return tuple(mean.round(8).tolist()), tuple(std.round(8).tolist())

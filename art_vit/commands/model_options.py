"""The model that a command names, and its images: from a name, a folder, an ONNX file or a URL."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from art_vit.data import Dataset, open_dataset
from art_vit.defences.foreign import with_gradient
from art_vit.errors import UserError
from art_vit.estimators import Ensemble, OnnxClassifier, VisionClassifier, load_classifier
from art_vit.estimators.inputs import real_classes
from art_vit.studies.deployed import is_onnx, is_url, open_endpoint, open_onnx_file, shown
from art_vit.studies.names import make_defence, split_defences

_SIZE = re.compile(r"(?:([13])[x×,])??(\d{1,6})(?:[x×,](\d{1,6}))?")


@dataclass
class ModelOptions:
    """`endpoint` has the options that only a URL takes, which are None where they were not given."""

    source: str
    defences: list[str]
    size: str | None
    classes: str | None
    endpoint: dict[str, Any]
    arguments: list[str]
    precision: str
    device: str | None

    @property
    def name(self) -> str:
        path = Path(self.source).expanduser()
        base = path.resolve().name if not is_url(self.source) and path.exists() else shown(self.source)
        return " with ".join(filter(None, [base, "+".join(self.defences)]))

    def opened(
        self, data: dict[str, Any], max_calls: int | None, surrogates: list[VisionClassifier | Ensemble]
    ) -> tuple[Any, Dataset]:
        """The classifier, and the images with its labels. `data` has the arguments of `open_dataset`."""
        arguments = dict(map(model_argument, self.arguments))
        names = [name.strip() for name in self.classes.split(",")] if self.classes else None
        endpoint = {name: value for name, value in self.endpoint.items() if value is not None}
        model: Any
        if is_url(self.source):
            runs_here = {"device": None if surrogates else self.device, "precision": self._has_precision(surrogates)}
            _refuse("a URL", defence=self.defences, **runs_here)
            # A surrogate's gradients are of use only if its classes have the target's order.
            names = names or next((each.class_names for each in surrogates if each.class_names), None)
            images = open_dataset(**data, class_names=names)
            options = {"max_calls": max_calls, **arguments, **endpoint}
            model = open_endpoint(self.source, images, self._shape, names, **options)
            if model.class_names:
                return model, images
        elif is_onnx(self.source):
            _refuse("an ONNX file", defence=self.defences, precision=self._has_precision(surrogates), **endpoint)
            model = open_onnx_file(self.source, self._shape, names, device=self.device, **arguments)
            if isinstance(model, OnnxClassifier) and self.device != "cpu":
                _refuse("a file that runs in onnxruntime on the CPU", device=self.device)
        else:
            _refuse("a PyTorch model", size=self.size, classes=self.classes, **endpoint)
            model = self._defended(self.local(self.source, **({"model_args": arguments} if arguments else {})))
        return model, open_dataset(**data, class_names=model.class_names, nb_classes=real_classes(model))

    def local(self, source: str, **options: Any) -> VisionClassifier | Ensemble:
        """With the defences that its folder holds."""
        if is_url(source) or Path(source).is_file():
            raise UserError(
                f"{shown(source)} is not a model name or a model folder. Give a name, or a folder that "
                "`save_pretrained` wrote."
            )
        return load_classifier(source, precision=self.precision, device=self.device, **options)

    def _has_precision(self, surrogates: list[Any]) -> bool:
        return self.precision != "auto" and not surrogates

    def _defended(self, model: VisionClassifier | Ensemble) -> VisionClassifier | Ensemble:
        parts = [part for text in self.defences for part in split_defences(text)]
        if not parts:
            return model
        if isinstance(model, Ensemble):
            raise UserError("--defence does not apply to an ensemble. Save it with its members' defences.")
        side = sorted(model.input_shape)[1]
        added = [with_gradient(make_defence(*part, side), model.input_shape, model.device) for part in parts]
        return model.with_defences([*model.defences, *added])

    @property
    def _shape(self) -> tuple[int, int, int] | None:
        if self.size is None:
            return None
        if (found := _SIZE.fullmatch(self.size.strip().lower())) is None:
            raise UserError(f"Write --size as 224, as 240x320 (height first) or as 1x28x28, not as {self.size!r:.40}.")
        return int(found[1] or 3), int(found[2]), int(found[3] or found[2])


def model_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"Write --model-arg as NAME=VALUE, such as img_size=32, not {text!r}.")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except json.JSONDecodeError:
        return name, value


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value:
            raise UserError(f"--{name.replace('_', '-')} does not apply to {kind}.")
